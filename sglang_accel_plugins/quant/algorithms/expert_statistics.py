"""The statistics of the weighted fit, for each expert of a layer.

A token counts for an expert as much as its routing weight lets an error through. Each expert also
gets a little of the whole layer's tokens, which is all there is for one that the text never chose.
"""

from collections.abc import Callable

import torch

from sglang_accel_plugins.quant.algorithms import weighted_fit

_BORROWED = 0.25
"""What the layer's tokens weigh for each expert, beside an average expert's own."""


def measure(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    all_experts: int,
    intermediate: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """[experts, 2, K of gate and up + K of down]. From ids, `intermediate` makes down's input."""
    numbers = torch.arange(experts, device=ids.device)
    energies = weights.float().square().flatten()
    borrowed = _BORROWED * energies.sum() / all_experts

    def of_down(chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        skipped = (chosen < 0).view(-1, 1)  # Their rows are not written.
        return shares @ weighted_fit.squares(intermediate(chosen).masked_fill(skipped, 0))

    own = (ids.flatten() == numbers[:, None]) * energies
    by_token = own.view(experts, *ids.shape).sum(2) + borrowed / len(x)
    # Down's inputs differ by expert, so each has to compute its share of the layer's tokens.
    in_turn = torch.arange(ids.numel(), device=ids.device) % experts
    dealt = (in_turn == numbers[:, None]) * (borrowed * experts / ids.numel())
    down = of_down(ids, own) + of_down(in_turn.view(ids.shape), dealt)
    return torch.cat([by_token @ weighted_fit.squares(x), down], 2).transpose(0, 1).contiguous()
