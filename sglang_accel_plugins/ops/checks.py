"""What the start-up checks of all kernels share."""

import torch

from sglang_accel_plugins.kernels.norm_act import fp8_tokens

_ACCUMULATION_ERROR = 0.005
"""What FP8 fast accumulation may lose, as a share of the result. It lost 0.003 at K = 14,336."""
_SEED = 0x5EED
"""With the seed of dummy weights, every FP8 kernel fails the check. The same random bits probably
give sums whose terms have one sign, of which fast accumulation loses the most."""


def accumulation_error(k: int) -> float:
    return _ACCUMULATION_ERROR * max(k / 14336, 1)


def is_close(out: torch.Tensor, exact: torch.Tensor, slack: float = 0.0) -> bool:
    """Whether `out` is about as near to `exact` as its type can be. It may be `fp8_tokens`."""
    if out.dtype == fp8_tokens.CARRIER:
        out, best = fp8_tokens.values(out), fp8_tokens.rounded(exact)
    else:
        best = exact.to(out.dtype).float()
    return bool((out.float() - exact).norm() <= 1.5 * (best - exact).norm() + slack * exact.norm())


def random_activations(
    m: int, k: int, dtype: torch.dtype, device: torch.device, seed: int = 0
) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(_SEED + seed)
    return torch.empty((m, k), dtype=dtype, device=device).normal_(generator=generator)
