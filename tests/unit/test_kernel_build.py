"""Our kernels compile with the installed Triton. That needs no GPU, and Gluon's API still moves."""

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from sglang_accel_plugins.kernels.fused_kernel import fused_kernel
from sglang_accel_plugins.kernels.unpack_kernel import unpack_kernel

TILE = {"GROUP": 64, "TILE_ROWS": 8, "TILE_WIDTH": 128, "TILE_DEPTH": 128, "STAGES": 4}


def build(source, kernel, capability, dtype, word, bits):
    pointers = {
        "words_ptr": word,
        "affine_ptr": "i32",
        "arrivals_ptr": "i32",
        "partial_ptr": "fp32",
    }
    constants = {k: v for k, v in (TILE | {"BITS": bits}).items() if k in kernel.arg_names}
    signature, aligned = {}, {}
    for index, name in enumerate(kernel.arg_names):
        variable = "*" + pointers.get(name, dtype) if name.endswith("_ptr") else "i32"
        signature[name] = "constexpr" if name in constants else variable
        if name.endswith("_ptr") or name in ("width", "depth"):
            aligned[(index,)] = [["tt.divisibility", 16]]
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(source(kernel, signature, constants, aligned), target).asm["ptx"]


@pytest.mark.parametrize("capability", [80, 90, 120])
@pytest.mark.parametrize("weights", [("fp16", "i32", 4), ("bf16", "u8", 8), ("bf16", "i16", 2)])
def test_kernels_compile(capability, weights):
    fused = build(GluonASTSource, fused_kernel, capability, *weights)
    assert "mma.sync" in fused
    assert "cp.async" in fused
    assert "st.global.v4" in build(ASTSource, unpack_kernel, capability, *weights)
