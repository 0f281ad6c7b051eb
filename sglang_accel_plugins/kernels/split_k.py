"""Split-K: several programs share an output tile, and the last one to finish adds their sums."""

import torch

MAX_SPLIT_TILES = 1024


def new_tile_counters(device: torch.device) -> torch.Tensor:
    """Count the programs that have finished each tile. A kernel leaves them at zero.

    GEMMs that may run at once, on different streams, each need their own.
    """
    return torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)
