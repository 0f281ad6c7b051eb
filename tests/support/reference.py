"""The right answers, from transformers and torchao alone. Nothing here uses our package."""

import functools
import math

import torch
import transformers
from torchao.quantization import quant_primitives

_SPLIT_BY_INPUT = ("o_proj", "down_proj")


def hqq(weight, bits, group):
    """The weight after HQQ, with scales and offsets kept in the weight's own type."""
    solver = functools.partial(
        quant_primitives.optimize_weights_proximal_legacy, dtype=torch.float32
    )
    group = math.gcd(group, weight.shape[1]) if group else weight.shape[1]
    codes, scale, zero, _ = quant_primitives._choose_qparams_and_quantize_affine_hqq(
        weight,
        nbits=bits,
        group_size=group,
        compute_dtype=torch.float32,
        device=weight.device,
        raw_output=True,
        optimize_weights=solver,
    )
    scale, offset = (t.to(weight.dtype).float()[..., None] for t in (scale, -zero * scale))
    return (codes.unflatten(1, (-1, group)) * scale + offset).flatten(1).to(weight.dtype)


def load(folder, bits=None, group=64, ranks=1, dtype=torch.float32, device="cpu"):
    """The model, with each rank's part of every projection quantized if `bits` is given."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=device
    )
    model.requires_grad_(False)
    for name, module in model.named_modules():
        if bits and name.endswith("_proj") and ".experts." not in name:
            for part in module.weight.chunk(ranks, dim=int(name.endswith(_SPLIT_BY_INPUT))):
                part.copy_(hqq(part, bits, group))
    return model


def with_8_bit_head(model):
    """Each group of 128 is rounded onto 256 values, from its least to its largest."""
    weight = model.lm_head.weight.data
    groups = weight.unflatten(1, (-1, math.gcd(128, weight.shape[1]))).float()
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = ((high - low) / 255).to(weight.dtype).float()
    rounded = ((groups - low) / step).round().clamp(0, 255) * step + low
    model.lm_head.weight = torch.nn.Parameter(rounded.flatten(1).to(weight.dtype), False)
    return model


def with_fp8_prefill(model, ranks=1):
    """Past 128 tokens, each rank rounds its part of a projection's input and weight to FP8."""

    def rounded(values, scale):
        return (values / scale).to(torch.float8_e4m3fn).float() * scale

    def gemm(x, weight):
        # For a weight, any power-of-two scale that brings it into range rounds it alike.
        scale = (weight.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        weight = rounded((weight / scale).half().float(), 1) * scale
        return rounded(x, x.abs().amax(-1, keepdim=True) / 448) @ weight.T

    def forward(linear, parts, x):
        if x.shape[-2] <= 128:
            return torch.nn.functional.linear(x, linear.weight, linear.bias)
        out = sum(map(gemm, x.float().chunk(parts, -1), linear.weight.float().chunk(parts, -1)))
        return (out if linear.bias is None else out + linear.bias).to(x.dtype)

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            parts = ranks if name.endswith(_SPLIT_BY_INPUT) else 1
            module.forward = functools.partial(forward, module, parts)
    return model


def logprobs(model, answers):
    """What `model` gives for each token that an engine scored, prompt and continuation alike."""
    scores = []
    for answer in answers:
        ids = torch.tensor([token for _, token, *_ in scored(answer)], device=model.device)
        logits = model(ids[None, :-1]).logits[0].float()
        scores.append(logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu())
    return torch.cat(scores)


def engine_logprobs(answers):
    return torch.tensor([score for answer in answers for score, *_ in scored(answer)[1:]])


def assert_close(ours, expected):
    """For fp32 engines. Quantizing these models moves a score a thousand times as far."""
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)


def assert_matches(answers, model):
    assert_close(engine_logprobs(answers), logprobs(model, answers))


def assert_as_near(label, answers, exact, rounded, unquantized, weights_only=None):
    """Check a 16-bit engine against `exact`, the quantized model's scores in fp32.

    The yardstick is `rounded`: the same model in another 16-bit implementation. Quantized
    activations amplify 16-bit rounding until unquantized scores are about as near to `exact` as
    right ones. So the engine must also reproduce the shift that quantizing causes in each score,
    in which rounding noise averages out. If the engine's activation scales depend on the batch,
    only the weights' shift is reproducible: pass `weights_only`, with unquantized activations.
    """
    ours = engine_logprobs(answers)
    error, rounding, quantizing = ((s - exact).abs() for s in (ours, rounded, unquantized))
    shift = (exact if weights_only is None else weights_only) - unquantized
    # About 1 for scores that have the whole shift, and 0 for unquantized ones.
    our_share, their_share = (
        ((s - unquantized) * shift.sign()).sum() / shift.abs().sum() for s in (ours, rounded)
    )
    print(
        f"MEAN ERROR {label}: engine {error.mean():.4f}, yardstick {rounding.mean():.4f}, "
        f"unquantized {quantizing.mean():.4f}; "
        f"share of the shift: engine {our_share:.2f}, yardstick {their_share:.2f}"
    )
    assert our_share > their_share / 2 > 0.1, "the scores do not show the quantization"
    assert error.mean() < 2 * rounding.mean()
    assert error.max() < 4 * rounding.max()


def scored(answer):
    return (
        answer["meta_info"]["input_token_logprobs"] + answer["meta_info"]["output_token_logprobs"]
    )
