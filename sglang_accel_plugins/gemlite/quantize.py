"""Choose codes, scales and offsets with torchao's HQQ."""

import functools

import torch
from torchao.quantization import quant_primitives

from sglang_accel_plugins.kernels.packed import PackedWeight, pack

_SLAB = 1 << 24  # The solver holds about eight fp32 copies of what it is given.
# On a GPU it would work in fp16, where a group of large and nearly equal weights overflows.
_SOLVER = functools.partial(quant_primitives.optimize_weights_proximal_legacy, dtype=torch.float32)


def quantize_into(packed: PackedWeight, first_output: int, weight: torch.Tensor) -> None:
    """Store [outputs, inputs] weights in their columns of `packed`."""
    for slab in torch.split(weight, max(1, _SLAB // packed.depth)):
        # Padding meets only zero inputs. Repeating a weight keeps its group's range as it is.
        padding = slab[:, -1:].expand(-1, packed.depth - slab.shape[1])
        codes, scale, zero, _ = quant_primitives._choose_qparams_and_quantize_affine_hqq(
            torch.cat([slab, padding], dim=1),
            nbits=packed.bits,
            group_size=packed.group,
            compute_dtype=torch.float32,
            device=weight.device,
            raw_output=True,
            optimize_weights=_SOLVER,
        )
        columns = slice(first_output, first_output + len(slab))
        packed.words[:, columns] = pack(codes, packed.bits, packed.packing)
        packed.affine[:, columns] = torch.stack([scale.T, (-zero * scale).T], dim=-1)
        first_output = columns.stop
