"""The torchao plugin's kernels and layers, beside torchao's own on the same GPU."""

import pytest
import torch
from torch.nn import functional

from sglang_accel_plugins.kernels.norm_act.launch import quantize_as_torchao
from sglang_accel_plugins.kernels.wna16.reference import dequantize
from sglang_accel_plugins.quant.algorithms.on_load import quantize
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.matrix import CODE_TYPES
from sglang_accel_plugins.utils import environment
from tests.support import schemes
from tests.support.every_kernel import check_every_kernel, forbid_compiling, offered, ours
from tests.support.layers import relative_error, torchao_linear, warm_up, with_outliers

pytestmark = pytest.mark.gpu
both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
DYNAMIC = [scheme for scheme in schemes.ALL if "dq" in scheme]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(environment.CACHE_DIR, str(tmp_path))


@both_types
@pytest.mark.parametrize("scheme", ["int4wo-32", "int8wo", "fp8wo"])
def test_every_weight_only_kernel_on_odd_shapes(scheme, dtype):
    ran = set()
    for shape in [(1040, 4160), (16, 32), (208, 352)]:
        weight = torchao_linear(scheme, *shape, dtype, "cuda")[0].weight
        ran |= check_every_kernel(weight, (1, 3, 9, 31, 33, 130, 777, 2050))
    assert ran - {"hopper", "hopper-waves"} == ours("fused", "unpack")


@pytest.mark.parametrize("scheme", DYNAMIC)
def test_dummy_weights_pass_the_check_of_kernels(scheme):
    linear, weight = torchao_linear(scheme, 6144, 4096, torch.bfloat16, "cuda")
    linear.load(0, weight.uniform_(-1e-3, 1e-3, generator=torch.Generator("cuda").manual_seed(0)))
    assert warm_up([linear])["shapes"] == 1


@both_types
def test_each_8_bit_code_is_widened_exactly(dtype):
    for scheme in ("int8wo", "fp8wo"):
        weight = torchao_linear(scheme, 16, 256, dtype, "cuda")[0].weight
        codes = torch.arange(4096, device="cuda").to(torch.uint8)
        weight.words.copy_(codes.masked_fill(codes & 127 == 127, 1).view(torch.int32).view(64, 16))
        identity = torch.eye(256, dtype=dtype, device="cuda")
        for kernel in offered(weight)[8]:
            if getattr(kernel, "split_k", 1) == 1:
                counters = torch.zeros(1, dtype=torch.int32, device="cuda")
                assert torch.equal(kernel(identity, weight, None, counters), dequantize(weight))


@both_types
@pytest.mark.parametrize("scheme", DYNAMIC)
def test_inputs_are_rounded_as_torchao_rounds_them(scheme, dtype):
    scheme = SCHEMES[scheme]
    for rows, width in [(1, 100), (5, 3584), (700, 14336)]:
        x = with_outliers(rows, width, dtype)
        x[1:2] = 0
        codes, scale = quantize_as_torchao(x, CODE_TYPES[scheme.codes], scheme.per_tensor)
        theirs = quantize(x, scheme)
        assert torch.equal(scale, theirs.scales[:, 0])
        assert torch.equal(codes.float(), theirs.codes.float())


def test_one_row_that_overflows_spoils_no_other():
    x = with_outliers(4, 256)
    x[0] = 0
    clean, _ = quantize_as_torchao(x, CODE_TYPES["fp8"], per_tensor=True)
    x[0, :2] = torch.tensor([torch.nan, torch.inf])
    assert torch.equal(quantize_as_torchao(x, clean.dtype, True)[0].float()[1:], clean.float()[1:])


def test_large_equal_weights_that_overflow_torchaos_solver():
    linear, weight = torchao_linear("int4wo-64", 16, 128, torch.bfloat16, "cuda")
    weight[5, :64] = 7
    linear.load(0, weight)
    assert relative_error(dequantize(linear.weight).T, weight) < 0.02


@pytest.mark.parametrize(("scheme", "tunes"), [*((s, 0) for s in schemes.ALL), ("int8dq", 1)])
def test_warm_layer_matches_torchao_and_compiles_nothing(scheme, tunes, monkeypatch):
    monkeypatch.setenv(environment.TUNE, str(tunes))
    linear, weight = torchao_linear(scheme, 768, 1280, torch.bfloat16, "cuda")
    theirs = schemes.quantized(weight, scheme)
    assert warm_up([linear])["tuned"] == tunes
    forbid_compiling(monkeypatch)

    def check(out, x, bias=None):
        # torchao rounds up to three times on the way to its result, and we do once or twice.
        expected = functional.linear(x.contiguous(), theirs, bias)
        assert relative_error(out, expected) < torch.finfo(out.dtype).eps * 0.75, len(x)

    if scheme not in DYNAMIC:
        identity = torch.eye(1280, dtype=weight.dtype, device="cuda")
        assert torch.equal(linear.apply(identity, None).T, schemes.values(theirs).bfloat16())
    for rows in (1, 2, 16, 17, 48, 100, 255, 257, 512, 513, 1500, 3000):
        x, bias = with_outliers(rows, 1281)[:, 1:], with_outliers(1, 768)[0] / 9  # Strided.
        check(linear.apply(x, bias), x, bias)
    assert linear.apply(x[:0], None).shape == (0, 768)
    assert linear.apply(x.view(30, 100, -1), None).shape == (30, 100, 768)

    monkeypatch.undo()
    doubled = torch.compile(lambda x: linear.apply(x * 2, None), fullgraph=True, dynamic=True)
    for rows in (8, 600):
        x, graph = with_outliers(rows, 1280), torch.cuda.CUDAGraph()
        doubled(x)
        with torch.cuda.graph(graph):
            out = doubled(x)
        for _ in range(3):
            x.copy_(with_outliers(rows, 1280))
            graph.replay()
            check(out, x * 2)


@pytest.mark.parametrize("scheme", DYNAMIC)
def test_dynamic_layer_of_an_odd_shape_in_float16(scheme):
    linear, weight = torchao_linear(scheme, 50, 200, torch.float16, "cuda")
    warm_up([linear])
    matrix = quantize(weight, SCHEMES[scheme]).dequantize()
    for rows in (1, 37, 1100):
        x = with_outliers(rows, 200, torch.float16)
        expected = quantize(x, SCHEMES[scheme]).dequantize() @ matrix.T
        assert relative_error(linear.apply(x, None), expected) < 1e-3


def test_chain_of_gemms_gives_the_same_every_time():
    """Each kernel starts while the one before it runs, and programs share tiles."""
    linear, _ = torchao_linear("int4wo-64", 2048, 2048, torch.bfloat16, "cuda")
    warm_up([linear])
    for rows in (1, 32, 200):
        x, graph = with_outliers(rows, 2048), torch.cuda.CUDAGraph()
        expected = x
        for _ in range(8):
            expected = linear.apply(expected, None)
            torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            out = x
            for _ in range(8):
                out = linear.apply(out, None)
        for _ in range(200):
            graph.replay()
            assert torch.equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_int8_activations_are_smoothed_in_the_kernel(dtype):
    linear, weight = torchao_linear("int8dq", 256, 1000, dtype, "cuda")
    x = with_outliers(64, 1000, dtype)
    linear.calibrate(linear.measure(x, None).cpu())
    linear.load(0, weight)
    assert linear.smoothing.min() < 0.5
    warm_up([linear])
    by = linear.smoothing.to(dtype)
    expected = schemes.own(schemes.quantized((weight / by).float(), "int8dq"))((x * by).float())
    exact = x.float() @ weight.float().T
    assert relative_error(linear.apply(x, None), exact) < 1.2 * relative_error(expected, exact)
