"""GPTQ: round a weight an input at a time, and let the later inputs make up for each error.

Inputs go in order of importance. The groups are fitted beforehand, so the layout stays plain.
"""

import torch

from sglang_accel_plugins.quant.algorithms import grid, on_load, weighted_fit
from sglang_accel_plugins.quant.matrix import QuantizedMatrix
from sglang_accel_plugins.quant.scheme import Scheme

_TRUST = 0.75
"""How much of the measured correlations to use. A text may have fewer tokens than K."""
_BLOCK, _TOKENS = 128, 4096


class Gptq:
    """For the layers that get one input, [tokens, K]."""

    def __init__(self, x: torch.Tensor) -> None:
        hessian = x.new_zeros((x.shape[1], x.shape[1]), dtype=torch.float32)
        self._statistics = hessian.new_zeros((2, x.shape[1]))
        for tokens in torch.split(x, _TOKENS):
            hessian.addmm_(tokens.float().T, tokens.float())
            self._statistics += weighted_fit.measure(tokens)
        squares, importance = self._statistics[0], weighted_fit.importance_of(self._statistics)
        self._order = importance.argsort(descending=True, stable=True)
        # As correlations, shrunk, it is positive definite for any text. Factored backwards, it is
        # U D Uᵀ, and U holds what each input's error adds to the later ones, with no inverse.
        backwards = self._order.flip(0)
        norms = squares.sqrt().masked_fill(squares == 0, 1)
        hessian.div_(norms).div_(norms[:, None]).mul_(_TRUST).fill_diagonal_(1)
        upper = torch.linalg.cholesky(hessian[backwards[:, None], backwards]).flip(0, 1)
        upper *= importance.sqrt()[self._order, None]
        self._feedback = (upper / upper.diagonal()).T.contiguous()

    def quantize(self, weight: torch.Tensor, scheme: Scheme, group: int) -> QuantizedMatrix:
        k = weight.shape[1]
        slabs = list(on_load.quantize_in_slabs(weight, scheme, k, group, self._statistics))
        scales = torch.cat([slab.scales for slab in slabs]).T.contiguous()
        offsets = torch.cat([slab.offsets for slab in slabs if slab.offsets is not None])
        offsets, limits = offsets.T.contiguous(), grid.code_range(scheme)
        codes, inputs = slabs[0].codes.new_empty((k, len(weight))), self._order.tolist()
        errors = weight.T[self._order].float()  # A row is a weight until it has been rounded.
        for first in range(0, k, _BLOCK):
            block = slice(first, first + _BLOCK)
            targets = errors[block].addmm(self._feedback[block, :first], errors[:first])
            for at, target in enumerate(targets, first):
                scale, offset = scales[inputs[at] // group], offsets[inputs[at] // group]
                target = target + self._feedback[at, first:at] @ errors[first:at]
                codes[inputs[at]] = code = ((target - offset) / scale).round_().clamp_(*limits)
                errors[at] -= offset.addcmul(code, scale)
        return QuantizedMatrix(codes.T.contiguous(), scales.T, group, offsets.T)
