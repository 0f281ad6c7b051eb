"""How tiles that each fill an SM spread over the GPU."""


def before_last_wave(down: int, across: int, sms: int) -> int:
    """The columns of tiles before a last wave that would leave half the SMs idle, or else 0.

    Tiles of half the height can then take the other columns, still in one wave.
    """
    whole = down * across // sms * sms // down
    return whole if 0 < 2 * down * (across - whole) <= sms else 0
