"""The te backend: Transformer Engine's userbuffers.

TE's modules support only one token count in a process, so this uses the buffers and the GEMM
function that they are built on.
"""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import torch

from sglang_accel_plugins import ParallelLinear, ParallelModel
from sglang_accel_plugins.kernels.layout import pad_rows
from sglang_accel_plugins.te_overlap import buckets
from sglang_accel_plugins.te_overlap.collectives import Chunked, to_send
from sglang_accel_plugins.te_overlap.install import te_problems


class Userbuffers(Chunked):
    """Layers that TE cannot serve fall back to `Chunked`.

    All layers share a bucket's buffers. That is safe because all-gathers and reduce-scatters
    alternate, and no rank can finish one before all ranks have finished the one before.
    """

    backend = "te"

    def __init__(self, model: ParallelModel, sizes: Sequence[int]) -> None:
        super().__init__(model)
        self.label, self.sizes, self.hidden = "te", sizes, model.blocks[0][0].inputs
        served = [layer for block in model.blocks for layer in block if self.serves(layer)]
        self.layers = len(served)
        self._kinds = sorted({self._kind(layer) for layer in served}, key=str)
        self.buffer_bytes = sum(sizes) * self.hidden * sum(t.itemsize for _, t in self._kinds)
        self._buffers: dict[tuple[int, bool, torch.dtype], Any] = {}
        self._helper: Any = None

    def serves(self, layer: ParallelLinear) -> bool:
        weight = layer.fp8.codes if layer.fp8 else layer.weight
        if weight is None or any(size % 16 for size in weight.shape):
            return False
        if layer.fp8 and layer.fp8.gated_scale is not None and layer.biased:
            return False
        if layer.gathers:
            return self.model.dtype.itemsize == 2
        # TE's reduce-scatter reads any 16-bit type as bf16, and splits N into four slices.
        return self.model.dtype == torch.bfloat16 and len(weight) % 64 == 0

    def _kind(self, layer: ParallelLinear) -> tuple[bool, torch.dtype]:
        return layer.gathers, torch.uint8 if layer.gathers and layer.fp8 else self.model.dtype

    def obstacle(self) -> str | None:
        if not self.layers:
            return "it needs 16-bit layers, or FP8 with static scales through modelopt-fp8"
        if self.ranks not in (2, 4, 8):
            return "it needs --tp 2, 4 or 8"
        if 2 * self.sizes[-1] * self.hidden >= 2**31:
            return "its buffers have to be under 2 GiB each: lower --chunked-prefill-size"
        if problems := te_problems():
            return " ".join(map(str, problems))
        import transformer_engine_torch as tex

        if tex.ubuf_built_with_mpi():
            return "this build starts over MPI: build it without NVTE_UB_WITH_MPI"
        return multicast_obstacle(tex.device_supports_multicast())

    def set_up(self) -> None:
        import transformer_engine_torch as tex

        # The TP group is also TE's world group, so ranks outside it need not join.
        self._helper = tex.CommOverlapHelper(self.model.cpu_group, self.model.cpu_group)
        for size in self.sizes:
            for gathers, dtype in self._kinds:
                shape = [size, self.hidden]
                # As in TE's modules: a ring all-gather, and a reduce-scatter in four stages.
                self._buffers[size, gathers, dtype] = (
                    tex.CommOverlapP2P(
                        shape, dtype, self._helper, self.ranks, tex.CommOverlapType.AG
                    )
                    if gathers
                    else tex.CommOverlap(shape, dtype, self._helper, self.ranks)
                )

    def release(self) -> None:
        self._buffers.clear()  # Before the helper, which they use. Freeing one frees them all.
        self._helper = None
        # A failure in TE can leave a CUDA error behind, which the next kernel would raise.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self.model.device)

    def padded(self, tokens: int) -> int:
        size = buckets.find(self.sizes, tokens)
        assert size is not None, "the plan sends no larger prefill here"
        return size

    def gather_and_multiply(self, layer: ParallelLinear, part: torch.Tensor) -> torch.Tensor:
        if not self.serves(layer):
            return super().gather_and_multiply(layer, part)
        import transformer_engine_torch as tex

        size = len(part) * self.ranks
        buffer = self._buffers[(size, *self._kind(layer))]
        buffer.copy_into_buffer(to_send(layer, part), local_chunk=True)
        whole = buffer.get_buffer(shape=[size, self.hidden])
        if layer.fp8 is None or len(layer.fp8.scales) == 1:
            return self._multiply(layer, whole, layer.bias, buffer, tex.CommOverlapType.AG)
        return _rescale(layer, self._multiply(layer, whole, None, buffer, tex.CommOverlapType.AG))

    def multiply_and_scatter(self, layer: ParallelLinear, x: torch.Tensor) -> torch.Tensor:
        if not self.serves(layer):
            return super().multiply_and_scatter(layer, x)
        import transformer_engine_torch as tex

        size = self.padded(len(x))
        buffer = self._buffers[(size, *self._kind(layer))]
        result = x.new_empty((size // self.ranks, self.hidden), dtype=self.model.dtype)
        whole = pad_rows(to_send(layer, x), size)
        self._multiply(layer, whole, layer.bias, buffer, tex.CommOverlapType.RS, result)
        return result

    def _multiply(
        self,
        layer: ParallelLinear,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        buffer: Any,
        collective: Any,
        scattered: torch.Tensor | None = None,
    ) -> torch.Tensor:
        from transformer_engine.pytorch.cpp_extensions import general_gemm

        operands: tuple[Any, Any] = layer.weight, x
        if fp8 := layer.fp8:
            operands = _as_fp8(fp8.codes, fp8.scales[:1]), _as_fp8(x, fp8.input_scale)
        output: torch.Tensor = general_gemm(
            operands[0],
            operands[1],
            out_dtype=self.model.dtype,
            bias=bias,
            use_split_accumulator=True,
            ub=buffer,
            ub_type=collective,
            extra_output=scattered,
        )[0]
        return output


def multicast_obstacle(supported: bool) -> str | None:
    if supported or os.environ.get("UB_SKIPMC") == "1":
        return None
    return "these GPUs have no CUDA multicast: set UB_SKIPMC=1 to use CUDA IPC"


def _as_fp8(codes: torch.Tensor, scale: torch.Tensor) -> Any:
    """Wrap FP8 values for TE without a copy. Its `scale_inv` is what checkpoints call scale."""
    from transformer_engine.pytorch.constants import DType
    from transformer_engine.pytorch.tensor.storage.float8_tensor_storage import Float8TensorStorage

    return Float8TensorStorage(
        data=codes.view(torch.uint8), fp8_scale_inv=scale, fp8_dtype=DType.kFloat8E4M3
    )


def _rescale(layer: ParallelLinear, output: torch.Tensor) -> torch.Tensor:
    """Apply each shard's own scale. TE takes one per weight, so the GEMM used the first."""
    assert layer.fp8 is not None
    scales = layer.fp8.scales
    if layer.fp8.gated_scale is not None:
        from sglang_accel_plugins.kernels.norm_act import launch

        return launch.silu_mul_static(output, scales, layer.fp8.gated_scale)
    output.view(len(output), len(scales), -1).mul_((scales / scales[0])[:, None])
    return output if layer.bias is None else output.add_(layer.bias)
