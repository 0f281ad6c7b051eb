"""Whole zero points and act-order in the kernels, and others' checkpoints in the real engine."""

from dataclasses import replace

import pytest
import torch
import transformers

from sglang_accel_plugins import ExpertsLayer, LinearLayer, StoredMatrix
from sglang_accel_plugins.cli.compare.accuracy import SCORING_TEXT
from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.norm_act import fp8_tokens, launch
from sglang_accel_plugins.kernels.split_k import new_tile_counters
from sglang_accel_plugins.kernels.wna16.reference import dequantize, in_order, reference_gemm
from sglang_accel_plugins.quant.algorithms import text_samples
from sglang_accel_plugins.quant.formats.base import SavedWeight
from sglang_accel_plugins.quant.layers import experts_warm_up
from sglang_accel_plugins.quant.layers.checkpoint import CheckpointLinear
from sglang_accel_plugins.quant.layers.checkpoint_experts import CheckpointExperts
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme
from tests.engine.test_wna16 import save_blocks
from tests.gpu import test_experts
from tests.support import calibrated, experts, layers, models, one_gpu, packages, reference, wna16
from tests.support.engines import GPU, from_disk, request
from tests.support.every_kernel import check_every_kernel, forbid_compiling, offered, ours

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


class Random(SavedWeight):
    """Its zero points are random too, so an offset would be rounded."""

    def __init__(self, name, scheme, n, k, g_idx=None):
        super().__init__(name, scheme)
        group, self.g_idx = scheme.group or k, g_idx
        codes, zeros = (
            torch.randint(1 << scheme.bits, (n, width), dtype=torch.uint8, device=CUDA)
            for width in (k, k // group)
        )
        scales = (0.5 + torch.rand(zeros.shape, device=CUDA)) * 3 / k**0.5 / 2**scheme.bits
        on_gpu = None if g_idx is None else g_idx.cuda()
        self.matrix = QuantizedMatrix(codes, scales, group, zeros=zeros, g_idx=on_gpu)

    @property
    def shape(self):
        return tuple(self.matrix.codes.shape)

    def unpack(self, device=None):
        return self.matrix


def scattered(scheme, k):
    return torch.randperm(k) // scheme.group if scheme.act_order else None


def linear(scheme, n, k, dtype, fp8_prefill=False, ranks=1):
    torch.manual_seed(0)
    weight = Random("weight", scheme, n, ranks * k, scattered(scheme, ranks * k))
    layer = CheckpointLinear(LinearLayer("", k, (n,), dtype, CUDA), lambda _: None, fp8_prefill)
    layer.load_encoded(StoredMatrix("", weight.shape, torch.arange(n), torch.arange(n), 0), weight)
    layer.complete()
    return layer.parts[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("bits", "group", "in_fp8"), [(4, 128, 0), (8, 32, 0), (4, 32, 1)])
def test_every_kernel_gives_the_exact_weights(bits, group, in_fp8, dtype):
    weight = linear(Scheme.wna16(bits, group), 512, 1024, dtype, bool(in_fp8)).weight
    counts = (130,) if in_fp8 else (3, 31, 130)
    assert check_every_kernel(weight, counts) >= ours("unpack")
    m, one = (160, 448) if in_fp8 else (8, 1)  # FP8's largest number gets the scale 1.
    x = one * torch.eye(m, 1024, dtype=dtype, device=CUDA)
    x, counters = launch.quantize_carried(x) if in_fp8 else x, new_tile_counters(CUDA)
    for kernel in {own.name: own for own in offered(weight)[m]}.values():
        assert torch.equal(kernel(x, weight, None, counters), one * dequantize(weight)[:m]), kernel


def test_act_order_on_one_of_two_ranks():
    layer = linear(Scheme.wna16(4, 128, True), 256, 1024, torch.bfloat16, True, ranks=2)
    assert layer.weight.k > 1024
    layers.warm_up([layer])
    for m in (1, 33, 128, 129, 700):
        x = torch.randn(m, 1024, dtype=torch.bfloat16, device=CUDA)
        weight = layer.weight if m > 128 else replace(layer.weight, activations="16-bit")
        exact = fp8_tokens.rounded(x) if m > 128 else x.float()
        right = reference_gemm(in_order(exact, weight), weight)
        carried = launch.quantize_carried(x) if m > 128 else x.view(fp8_tokens.CARRIER)
        for given in (x, carried):
            assert layers.relative_error(layer.apply(given, None), right) < 0.01


@pytest.mark.parametrize(
    ("scheme", "ranks", "general"),
    [
        (Scheme.wna16(4, 128), 1, False),
        (Scheme.wna16(4, 64, True), 2, False),
        (Scheme.wna16(4, 32, True), 1, True),
        (Scheme.wna16(8, None), 1, False),
    ],
    ids=str,
)
def test_kernels_for_experts(scheme, ranks, general, monkeypatch):
    if general:
        monkeypatch.setattr(gpu, "is_hopper", lambda: False)
    torch.manual_seed(0)
    stored = {}
    for expert in range(24):
        g_idx = scattered(scheme, 512)
        for own in ("gate", "up"):
            stored[expert, own] = Random(f"{expert}.{own}", scheme, 256 * ranks, 512, g_idx)
        g_idx = scattered(scheme, 256 * ranks)
        stored[expert, "down"] = Random(f"{expert}.down", scheme, 512, 256 * ranks, g_idx)
    layer = ExpertsLayer("", 24, 24, 4, 512, 256, torch.bfloat16, CUDA, stored=(*stored.values(),))
    held = CheckpointExperts(layer, scheme, fp8_prefill=True)
    for (expert, own), weight in stored.items():
        rows = torch.arange(layer.shape(own)[0])
        held.load_encoded(expert, own, StoredMatrix("", weight.shape, rows, rows, 0), weight)
    experts_warm_up.warm_up("wna16", [held])
    forbid_compiling(monkeypatch)
    for tokens in test_experts.TOKENS:
        for call in test_experts.calls(layer, tokens):
            test_experts.assert_right(held, call, held.apply(call))


def scores(host, folder, prompts, first=(), variables=None, **settings):
    """A batch for the prefill kernels, and then few enough tokens for those of decoding."""
    calls = [["generate", request(prompts, 8)], ["generate", request([prompts[0][:8]], 32)]]
    engine = GPU | {"model_path": str(folder), "dtype": "float16"} | settings
    results, outcome = host.script(
        {"engine": engine, "calls": [*first, *calls]}, dry=False, variables=variables
    )
    assert results, outcome.log
    *updates, many, few = results[0]["answers"]
    assert all(update[0] for update in updates), updates
    return many + few, results[0]["info"]["accel_plugins"], outcome.statistics


def assert_within_rounding(label, answers, model):
    """The yardstick is the same weights under transformers in fp16."""
    exact = reference.logprobs(model.cuda().float(), answers)
    error = (reference.engine_logprobs(answers) - exact).abs()
    rounding = (reference.logprobs(model.half(), answers) - exact).abs()
    print(f"MEAN ERROR {label}: engine {error.mean():.4f}, yardstick {rounding.mean():.4f}")
    assert error.mean() < 2 * rounding.mean()
    return rounding.mean()


def smollm2(name):
    if not (folder := wna16.FOLDER / name).exists():
        pytest.skip(f"needs {name}, which tests/wna16-checkpoints/write.py makes")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.smollm2())
    return folder, text_samples.tokenize(text_samples.read(SCORING_TEXT, 8, 128), tokenizer, 8, 128)


def test_smollm2_scores_the_same_with_and_without(new_host):
    folder, prompts = smollm2("smollm2-awq")
    (ours, report, _), (stock, none, _) = (
        scores(new_host, folder, prompts, plugin=own, skip_tokenizer_init=True)
        for own in (["wna16"], [])
    )
    assert (report["wna16"]["backend"], report["wna16"]["layers"], none) == ("triton", 120, {})
    rounding = assert_within_rounding("AWQ", ours, wna16.load(folder))
    assert_within_rounding("AWQ in stock", stock, wna16.load(folder))
    both = [
        torch.tensor([s for a in own for s, *_ in a["meta_info"]["input_token_logprobs"][1:]])
        for own in (ours, stock)
    ]
    print(f"MEAN DIFFERENCE {(both[0] - both[1]).abs().mean():.4f}", [-s.mean() for s in both])
    assert (both[0] - both[1]).abs().mean() < 2 * rounding


def test_smollm2_in_act_order(old_host):
    folder, prompts = smollm2("smollm2-act-order")
    answers, report, _ = scores(old_host, folder, prompts, plugin="wna16", skip_tokenizer_init=True)
    own = report["wna16"]
    assert (own["scheme"], own["layers"]) == ("W4A16-64-act-order", 120)
    assert (own["fused_norms"], own["fused_activations"]) == (60, 30)
    assert_within_rounding("act-order", answers, wna16.load(folder))


def test_experts_in_act_order_on_two_ranks(new_host, tmp_path):
    host = new_host.with_path(packages.add_host_change(tmp_path, one_gpu.SHARE_ONE_GPU))
    folder, prompts = wna16.FOLDER / "gptq-experts", models.prompts(*range(40, 52))
    split = {"tp_size": 2, "disable_custom_all_reduce": True, "skip_tokenizer_init": True}
    given = (folder, prompts, [from_disk(folder)], one_gpu.ENGINE_VARIABLES)
    answers, report, _ = scores(host, *given, plugin="wna16", **split)
    assert (report["wna16"]["backend"], report["wna16"]["expert_layers"]) == ("triton", 1)
    assert_within_rounding("experts in act-order", answers, wna16.load(folder))


def test_shared_experts_in_16_bits_are_not_fused(new_host):
    folder, prompts = wna16.FOLDER / "compressed-experts", models.prompts(*range(40, 52))
    answers, report, _ = scores(new_host, folder, prompts, plugin="wna16", skip_tokenizer_init=True)
    assert (report["wna16"]["expert_layers"], report["wna16"]["decoded"]) == (1, 0)
    assert_within_rounding("shared experts", answers, wna16.load(folder))


def test_block_fp8_as_the_source(old_host, tmp_path):
    folder, plain = save_blocks(experts.build("Qwen3-MoE"), tmp_path)
    prompts = models.prompts(*range(40, 52))
    answers, report, statistics = scores(old_host, folder, prompts, plugin="gemlite")
    assert (report["gemlite"]["source"], report["gemlite"]["expert_layers"]) == ("fp8", 2)
    model = calibrated.load(plain, statistics, dtype=torch.float16, device="cuda")
    assert_within_rounding("FP8 as the source", answers, model)
