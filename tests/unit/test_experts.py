"""A layer of experts against transformers' own, for the kinds that the CPU engine cannot run."""

import pytest
import torch

from sglang_accel_plugins import ExpertActivation, ExpertsLayer, Routed
from sglang_accel_plugins.gemlite.scheme import parse
from sglang_accel_plugins.kernels.wna16.reference import dequantize
from sglang_accel_plugins.quant.algorithms import on_load
from sglang_accel_plugins.quant.layers.experts import Wna16Experts
from tests.support import architectures

EXPERTS, TOP_K, HIDDEN, TOKENS = 4, 2, 128, 50
# Not a whole number of groups, so that it is padded.
WIDTH = dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 80)


def new(scheme="gemlite-8-32", fp8_prefill=False, **traits):
    place = (torch.float32, torch.device("cpu"))
    layer = ExpertsLayer("experts", EXPERTS, EXPERTS, TOP_K, HIDDEN, 80, *place, **traits)
    return Wna16Experts(layer, parse(scheme), fp8_prefill)


def of_transformers(architecture, **changes):
    model = architectures.build(architecture, **changes)
    module = next(each for name, each in model.named_modules() if name.endswith(".experts"))
    for weight in module.parameters():
        weight.normal_(std=0.4)
    return module


def routed(tokens=TOKENS, top_k=TOP_K):
    ids = torch.rand(tokens, EXPERTS).topk(top_k).indices
    return Routed(torch.randn(tokens, HIDDEN), ids, torch.rand(tokens, top_k))


def load(layer, **stacks):
    for projection, stack in stacks.items():
        for expert, weight in enumerate(stack):
            layer.load(expert, projection, weight.contiguous())
    layer.complete()
    return layer


def assert_near(ours, right):
    assert (ours - right).norm() < 0.02 * right.norm()  # 8 bits cost 0.005 in each GEMM.


def test_gpt_oss_with_its_biases_and_clamps():
    theirs, call = of_transformers("GptOssForCausalLM", intermediate_size=80), routed()
    activation = ExpertActivation("silu", True, theirs.alpha, theirs.limit)
    both = theirs.gate_up_proj.mT
    layer = new(activation=activation, has_bias=True)
    load(layer, gate=both[:, 0::2], up=both[:, 1::2], down=theirs.down_proj.mT)
    assert (call.x @ theirs.gate_up_proj[0] > theirs.limit).any()
    biases = (theirs.gate_up_proj_bias, theirs.down_proj_bias)
    assert_near(layer.apply(Routed(*call[:3], *biases)), theirs(*call[:3]))


def test_nemotron_without_a_gate():
    theirs, call = of_transformers("NemotronHForCausalLM", **WIDTH), routed()
    layer = new(activation=ExpertActivation("relu2", False), scale=2.5)
    load(layer, up=theirs.up_proj, down=theirs.down_proj)
    assert_near(layer.apply(call), 2.5 * theirs(*call[:3]))


def test_llama_4_weighs_its_inputs():
    theirs = of_transformers(
        "Llama4ForConditionalGeneration", text_config={"intermediate_size": 80}
    )
    (gate, up), call = theirs.gate_up_proj.mT.chunk(2, 1), routed(top_k=1)
    layer = load(new(weighs_early=True), gate=gate, up=up, down=theirs.down_proj.mT)
    scores = torch.zeros(TOKENS, EXPERTS).scatter(1, call.ids, call.weights)
    right = theirs((scores.T[..., None] * call.x).flatten(0, 1)).view(EXPERTS, TOKENS, -1).sum(0)
    assert_near(layer.apply(call), right)


def random_stacks():
    return {own: torch.randn(EXPERTS, *new().layer.shape(own)) for own in ("gate", "up", "down")}


def test_fp8_starts_above_128_tokens():
    stacks, call = random_stacks(), routed(129)
    plain, ours = (load(new("gemlite-4-32", prefill), **stacks) for prefill in (False, True))
    few = Routed(*(part[:128] for part in call[:3]))
    assert torch.equal(ours.apply(few), plain.apply(few))
    assert 0.01 < (ours.apply(call) - plain.apply(call)).norm() / plain.apply(call).norm() < 0.1


@pytest.mark.parametrize("expert", [0, 3], ids=["on its own tokens", "on the layer's"])
def test_calibration_protects_the_inputs_that_matter(expert):
    """Input 40 is large in the first expert's tokens, and 9 in all. The last expert gets none."""
    stacks, call = random_stacks(), routed(400, top_k=1)
    call.ids.clamp_(max=2)
    call.x[:, 9] *= 100
    call.x[call.ids[:, 0] == 0, 40] *= 100
    layer = load(new("gemlite-4-32"), **stacks)
    statistics = layer.measure(call, None)
    assert (statistics[expert, :, : HIDDEN + 80] > 0).all()
    assert statistics[0, 0, 40] > 10 * statistics[1, 0, 40]
    layer.calibrate(statistics)
    gate = dequantize(load(layer, **stacks).gate_up.of_expert(expert))[:, 0:160:2].T
    errors = (gate - stacks["gate"][expert]).norm(dim=0)
    assert errors[9] < 0.2 * errors.median()


def test_experts_that_are_fitted_together_get_what_each_would_alone(monkeypatch):
    stacks, layers = random_stacks(), [new("gemlite-4-32", True) for _ in range(2)]
    statistics = load(layers[0], **stacks).measure(routed(), None)
    for layer, together in zip(layers, (1, 3), strict=True):
        monkeypatch.setattr(on_load, "how_many_together", lambda _, together=together: together)
        layer.calibrate(statistics)
        load(layer, **stacks)
    torch.testing.assert_close(*(each.gate_up.tensors + each.down.tensors for each in layers))
