"""Our kernels compile with the installed Triton. That needs no GPU, and Gluon's API still moves."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

from sglang_accel_plugins import ExpertsLayer, Routed
from sglang_accel_plugins.gemlite.scheme import DEFAULT, parse
from sglang_accel_plugins.kernels import gpu
from sglang_accel_plugins.kernels.moe import tiles
from sglang_accel_plugins.kernels.norm_act import kernels
from sglang_accel_plugins.kernels.norm_act.torchao_kernels import absmax_kernel, round_kernel
from sglang_accel_plugins.kernels.w8a8 import gemm_kernels
from sglang_accel_plugins.kernels.w8a8.gated_kernel import gated_kernel
from sglang_accel_plugins.kernels.wna16.dequantize_kernel import dequantize_kernel
from sglang_accel_plugins.kernels.wna16.hopper_kernel import hopper_kernel
from sglang_accel_plugins.kernels.wna16.mma_kernel import mma_kernel
from sglang_accel_plugins.ops import experts
from sglang_accel_plugins.quant.layers.experts import Wna16Experts
from sglang_accel_plugins.quant.scheme import Scheme

TILE = {"GROUP": 64, "BLOCK_M": 8, "BLOCK_N": 128, "BLOCK_K": 128, "STAGES": 4}


def build(source, kernel, capability, dtype, word, bits, kind, **types):
    pointers = {"words_ptr": word, "counters_ptr": "i32", "partial_ptr": "fp32", **types}
    given = TILE | {"BITS": bits, "KIND": kind, "PDL": capability >= 90, "GATED": bits == 4}
    given |= {} if "fp8_scales_ptr" in types else {"fp8_scales_ptr": None}
    constants = {name: value for name, value in given.items() if name in kernel.arg_names}
    signature, aligned = {}, {}
    for index, name in enumerate(kernel.arg_names):
        variable = "*" + pointers.get(name, dtype) if name.endswith("_ptr") else "i32"
        signature[name] = "constexpr" if name in constants else variable
        if name.endswith("_ptr") or name in ("N", "K"):
            aligned[(index,)] = [["tt.divisibility", 16]]
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source(kernel, signature, constants, aligned), target).asm["ptx"]


@pytest.mark.parametrize("capability", [80, 90, 120])
@pytest.mark.parametrize(
    "weights",
    [
        ("fp16", "i32", 4, "centered"),
        ("bf16", "u8", 8, "plain"),
        ("bf16", "i16", 4, "plain"),
        ("bf16", "i32", 8, "fp8"),
        ("bf16", "i32", 8, "zero"),
    ],
)
def test_kernels_compile(capability, weights):
    fused = build(GluonASTSource, mma_kernel, capability, *weights, affine_ptr="i32")
    assert "mma.sync" in fused
    assert "cp.async" in fused
    assert "st.global.v4" in build(ASTSource, dequantize_kernel, capability, *weights)


def build_fp8(kernel, capability, **given):
    """`given` has a constant, None or a type for each argument that is not fp32 or an integer."""
    types = {n: t for n, t in given.items() if isinstance(t, str)}
    constants = {n: c for n, c in given.items() if n not in types}
    signature = {n: "*fp32" if n.endswith("_ptr") else "i32" for n in kernel.arg_names}
    signature |= types | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, signature, constants)
    return triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8}).asm["ptx"]


@pytest.mark.parametrize("capability", [89, 90, 100, 120])
def test_fp8_kernels_compile(capability):
    fp8, early = "*fp8e4nv", {"PDL": capability >= 90}
    tile = {"COLUMN_GROUP": 128, "BLOCK_M": 16, "BLOCK_N": 128, "BLOCK_K": 64, **early}
    shared = {"bias_ptr": "*bf16", "counters_ptr": "*i32", **tile}
    gated = {"x_ptr": fp8, "codes_ptr": fp8, "out_ptr": fp8}
    wide = {"x_ptr": "*bf16", "codes_ptr": "*i16", "x_scale_ptr": None, "gated_scale_ptr": None}
    int8 = {"x_ptr": "*i8", "codes_ptr": "*i8", "gated_scale_ptr": None}
    for form in (gated, wide, int8):
        assert "mma" in build_fp8(gemm_kernels.split_k_kernel, capability, **shared, **form)


@pytest.mark.parametrize("capability", [89, 90, 120])
def test_kernels_of_the_fp8_prefill_compile(capability):
    types = {"fp8_scales_ptr": "fp32", "out_ptr": "fp8e4nv"}
    unpack = build(ASTSource, dequantize_kernel, capability, "bf16", "i32", 4, "plain", **types)
    assert "e4m3x2.f16x2" in unpack, "it rounds by way of fp16, as the reference does"


@pytest.mark.parametrize("capability", [89, 90, 120])
@pytest.mark.parametrize("static", [False, True])
def test_kernels_for_fp8_activations_compile(capability, static):
    given = {"x_ptr": "*bf16", "out_ptr": "*fp8e4nv", "TILE": 4096, "PDL": capability >= 90}
    given["STATIC"] = static
    assert "satfinite" in build_fp8(kernels.quantize_kernel, capability, **given)
    for kernel in (kernels.norm_kernel, kernels.silu_mul_kernel):
        assert "satfinite" in build_fp8(kernel, capability, **given)


def test_kernels_for_16_bit_activations_compile():
    given = {"x_ptr": "*bf16", "out_ptr": "*bf16", "scale_ptr": None, "TILE": 4096, "PDL": False}
    for kernel in (kernels.norm_kernel, kernels.silu_mul_kernel):
        assert "bf16" in build_fp8(kernel, 80, **given, STATIC=False)


def test_gated_kernel_compiles():
    tiles = dict.fromkeys(("x_tiles", "out_tiles"), "tensordesc<fp8e4nv[128, 128]>")
    ptx = build_fp8(
        gated_kernel, 90, **tiles, code_tiles="tensordesc<fp8e4nv[2, 128, 128]>", TILE=128
    )
    assert "m64n256k32" in ptx


@pytest.mark.parametrize(("capability", "codes"), [(80, "*i8"), (90, "*fp8e4nv")])
def test_kernels_for_dynamic_inputs_compile(capability, codes):
    shared = {"x_ptr": "*bf16", "TILE": 4096, "PDL": capability >= 90}
    assert "max.f32" in build_fp8(absmax_kernel, capability, **shared)
    assert "div.rn" in build_fp8(round_kernel, capability, out_ptr=codes, **shared)


@pytest.mark.parametrize(
    ("bits", "kind", "x_bits"),
    [(4, "centered", 16), (8, "fp8", 16), (4, "plain", 8), (4, "zero", 16), (4, "zero", 8)],
)
@pytest.mark.parametrize("lower", [0, 64])
def test_hopper_kernel_compiles_without_a_wait_after_each_wgmma(bits, kind, x_bits, lower):
    """ptxas adds such waits in silence, and one small change of the loop has made it do so."""
    swizzled, plain = NVMMASharedLayout(128, x_bits, 2), NVMMASharedLayout(0, 32, 2)
    constants = {"BITS": bits, "KIND": kind, "GROUP": 64, "GATED": bits == 4}
    constants |= {"BLOCK_M": 256 + lower, "STAGES": 4} | ({} if lower else {"lower_x": None})
    depth, x_type = 1024 // x_bits, {16: "bf16", 8: "fp8e4nv"}[x_bits]
    signature = {n: "*bf16" if n.endswith("_ptr") else "i32" for n in hopper_kernel.arg_names}
    signature |= {
        "x": f"tensordesc<{x_type}[{256 if lower else 128}, {depth}],{swizzled!r}>",
        "lower_x": f"tensordesc<{x_type}[{lower}, {depth}],{swizzled!r}>",
        "words": f"tensordesc<i32[{depth * bits // 32}, 128],{plain!r}>",
        "affine": f"tensordesc<i32[{depth // 64}, 128],{plain!r}>",
        **dict.fromkeys(("partial_ptr", "row_scales_ptr", "column_scales_ptr"), "*fp32"),
        "counters_ptr": "*i32",
        **dict.fromkeys(constants, "constexpr"),
    }
    source = GluonASTSource(hopper_kernel, signature, constants)
    options = {"num_warps": 8, "maxnreg": 168}
    code = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["sass"]
    assert 0 < code.count("WARPGROUP.DEPBAR") <= code.count("GMMA.64x") / 2


@pytest.mark.parametrize(
    ("capability", "activations", "tokens", "instruction"),
    [
        (80, "16-bit", 1, "HMMA"),
        (89, "fp8", 200, "MMA"),
        (90, "16-bit", 200, "HGMMA"),
        (90, "fp8", 200, "QGMMA.64x16"),
        (90, "fp8", 2000, "QGMMA"),
    ],
)
def test_kernels_for_experts_compile(capability, activations, tokens, instruction, monkeypatch):
    """Through their launchers, with a driver that names a GPU and launches nothing."""
    target, built = GPUTarget("cuda", capability, 32), []
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: f"sm{capability}",
        get_current_stream=lambda _: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(gpu, "has_pdl", lambda: capability >= 90)

    def compile_only(kernel, *arguments, run=triton.JITFunction.run, **keywords):
        built.append(run(kernel, *arguments, **keywords | {"warmup": True}))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    place = (torch.bfloat16, torch.device("cpu"))
    scheme = Scheme.wna16(4, 64, act_order=True) if tokens == 200 else parse(DEFAULT)
    layer = Wna16Experts(ExpertsLayer("", 8, 8, 2, 512, 256, *place), scheme, True)
    ids = torch.zeros(tokens, 2, dtype=torch.int32)
    x = torch.zeros(tokens, 512, dtype=torch.bfloat16)
    gate_up, down = layer.projections(Routed(x, ids, ids), activations == "fp8")
    chosen = tiles.choose(down.weight, tokens, 2, 8, capability == 90)
    experts.run(x, ids, gate_up, down, chosen, layer.counters)

    gemms = [kernel for kernel in built if kernel.name == "grouped_kernel"]
    assert len(gemms) == 2
    for kernel in gemms:
        code = kernel.asm["sass"]
        assert instruction in code
        assert code.count("WARPGROUP.DEPBAR") <= code.count("GMMA.64x") / 2
        assert kernel.metadata.shared <= (227 if capability == 90 else 99) << 10
