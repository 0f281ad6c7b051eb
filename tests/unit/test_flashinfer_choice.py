"""Which layers the flashinfer plugin takes, and on which machines it starts."""

import pytest
import torch
from sglang.kernels import fused_op
from sglang.srt.layers.activation import SiluAndMul, SituAndMul
from sglang.srt.layers.layernorm import Gemma4RMSNorm, LayerNorm, RMSNorm
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod

from sglang_accel_plugins import AccelError, EngineInfo, flashinfer
from tests.support import packages
from tests.support.norm_act import operators, plug


class Renamed(RMSNorm):
    pass


class Doubled(RMSNorm):
    def forward_native(self, x):
        return 2 * super().forward_native(x)


def before_static_fp8():
    linear = torch.nn.Module()
    linear.quant_method = Fp8LinearMethod(Fp8Config(True, "static"))
    linear.input_scale = torch.ones(())
    norm = RMSNorm(64)
    norm.fuse_input_quant(linear)
    return norm


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: RMSNorm(64, fp32_residual=True), "fp32 residual"),
        (lambda: RMSNorm(64, override_orig_dtype=torch.float32), "result of another type"),
        (lambda: RMSNorm(64, var_hidden_size=32), "variance over part of the row"),
        (lambda: RMSNorm(64, cast_x_before_out_mul=True), "rounding before the weight"),
        (lambda: RMSNorm(64, force_native=True), "asks for SGLang's PyTorch code"),
        (lambda: RMSNorm(16392), "wider than 16,384"),
        (before_static_fp8, "SGLang fuses it with FP8 quantization"),
        (lambda: Gemma4RMSNorm(64, scale_shift=0.5), "adds 0.5 to its weight"),
        (lambda: Doubled(64), "Doubled has code of its own"),
        (lambda: torch.nn.RMSNorm(64), "RMSNorm has code of its own"),
        (SituAndMul, "SituAndMul has code of its own"),
    ],
)
def test_left_alone_and_reported(make, reason):
    layer = make()
    before = dict(vars(layer))
    report = plug(torch.nn.Sequential(layer), "cpu", torch.float32)
    ((given, count),) = report["left_alone"].items()
    assert (report["layers"], count) == (0, 1)
    assert reason in given
    assert vars(layer) == before


def test_what_is_taken_keeps_its_class():
    layers = [RMSNorm(64, has_weight=False), Renamed(64), SiluAndMul()]
    other_weight = RMSNorm(64, weight_dtype=torch.float16)
    model = torch.nn.Sequential(*layers, other_weight, LayerNorm(64))
    assert plug(model, "cpu", torch.float32) == {
        "backend": "reference",
        "norms": 3,
        "activations": 1,
        "layers": 4,
        "left_alone": {},
        "notes": {"a weight of another type, so on SGLang's PyTorch code": 1},
    }
    assert [type(layer) for layer in layers] == [RMSNorm, Renamed, SiluAndMul]
    with operators() as called:
        model[:3](torch.randn(2, 64))
    assert called == ["norm", "norm", "gate"]


def test_fused_all_reduce_ends_in_the_plugin_where_it_has_nothing_to_reduce():
    norm, x = RMSNorm(64), torch.randn(2, 64)
    plug(torch.nn.Sequential(norm), "cpu", torch.float32)
    with operators() as called:
        torch.testing.assert_close(norm.forward_with_allreduce_fusion(x), norm.forward_native(x))
    assert called == ["norm"]


def test_forced_backend_would_bypass_the_plugin(monkeypatch):
    monkeypatch.setattr(fused_op, "_forced_backend", fused_op.KernelBackend.TORCH)
    report = plug(torch.nn.Sequential(RMSNorm(64)), "cpu", torch.float32)
    assert report["left_alone"] == {"SGLANG_FORCE_FUSED_OP_BACKEND is set": 1}


def test_fp32_is_refused_on_a_gpu():
    with pytest.raises(AccelError, match="Use --dtype float16 or bfloat16"):
        flashinfer.accel_check(EngineInfo("cuda", torch.float32, None, False))


def test_missing_compiler_and_wrong_version(tmp_path, monkeypatch):
    def causes():
        return " ".join(problem.cause for problem in flashinfer.accel_problems("cuda"))

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(packages.add(tmp_path / "old", "flashinfer_python", "0.6.9"))
    assert "flashinfer-python 0.6.9 is not supported" in causes()
    assert "nvcc, which was not found" in causes()
    assert not list(flashinfer.accel_problems("cpu"))

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert "nvcc" not in causes()
