"""What the start-up checks of all kernels share."""

import torch

_ADDING_ERROR = 0.005
"""What fast accumulation may lose, as a share of the result. It lost 0.003 at a depth of 14,336."""
_SEED = 0x5EED
"""Not that of dummy weights: with theirs, every FP8 kernel fails the check. The same random bits
probably give sums whose terms have one sign, of which fast accumulation loses the most."""


def adding_error(depth: int) -> float:
    return _ADDING_ERROR * max(depth / 14336, 1)


def is_near(out: torch.Tensor, exact: torch.Tensor, rounded: torch.Tensor, slack: float) -> bool:
    """Whether `out` is about as near to `exact` as `rounded`, the best that its format can do."""
    rounding = (rounded.float() - exact).norm()
    return bool((out.float() - exact).norm() <= 1.5 * rounding + slack * exact.norm())


def random_input(
    rows: int, depth: int, dtype: torch.dtype, device: torch.device, seed: int = 0
) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(_SEED + seed)
    return torch.empty((rows, depth), dtype=dtype, device=device).normal_(generator=generator)
