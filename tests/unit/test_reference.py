"""The check that the GPU tests apply to 16-bit engines, tried on transformers' scores."""

import pytest
import torch

from tests.support import models, reference, schemes

PROMPTS = models.prompts(*[250] * 8)


def as_answers(scores):
    """In the engine's format. The first token of a prompt has no score."""
    answers = []
    for prompt, own in zip(PROMPTS, scores.view(len(PROMPTS), -1).tolist(), strict=True):
        scored = list(zip([None, *own], prompt, strict=True))
        answers.append({"meta_info": {"input_token_logprobs": scored, "output_token_logprobs": []}})
    return answers


@pytest.mark.parametrize("scheme", ["int8dq", "fp8dq-per_tensor", "fp8dq-per_row"])
def test_unquantized_scores_do_not_pass_for_quantized_ones(scheme):
    def score(dtype, gemm=None, **config):
        model = models.llama(**config).requires_grad_(False).bfloat16().to(dtype)
        if gemm:
            schemes.replace_projections(model, gemm)
        return reference.logprobs(model, as_answers(torch.zeros(len(PROMPTS), 249)))

    def quantized(weight):
        gemm = schemes.on_cpu(weight.float(), scheme)
        return lambda x: gemm(x.float()).to(x.dtype)

    def weights_only(weight):
        # One-hot activations lose next to nothing to quantization, so this gives the weight.
        return schemes.in_fp32(quantized(weight)(torch.eye(weight.shape[1])).T)

    exact, rounded = score(torch.float32, quantized), score(torch.bfloat16, quantized)
    references = (exact, rounded, score(torch.float32), score(torch.float32, weights_only))
    # Another attention kernel rounds differently, as an engine's does.
    right = score(torch.bfloat16, quantized, attn_implementation="eager")
    assert not torch.equal(right, rounded)
    reference.assert_as_near(scheme, as_answers(right), *references)

    wrong = score(torch.bfloat16)
    assert (wrong - exact).abs().mean() < 2 * (rounded - exact).abs().mean()
    with pytest.raises(AssertionError, match="do not show the quantization"):
        reference.assert_as_near(scheme, as_answers(wrong), *references)
