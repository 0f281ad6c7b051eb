"""What a scale tensor has to look like, and which of its values belong to this rank."""

import torch

from sglang_accel_plugins import AccelError, StoredMatrix


def checked(name: str, scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`scale` as fp32 of this shape. On disk it may have more or fewer axes of length 1."""
    if [n for n in scale.shape if n != 1] != [n for n in shape if n != 1]:
        raise AccelError(
            f"{name} has the shape {tuple(scale.shape)}, where the checkpoint's algorithm "
            f"needs {shape}. Check quant_algo in its config."
        )
    scale = scale.float()
    if len(bad := scale[~(scale.isfinite() & (scale > 0))]):
        raise AccelError(f"{name} holds {float(bad[0])}, but a scale is finite and above zero.")
    return scale.reshape(shape)


def place(
    matrix: StoredMatrix,
    scale: torch.Tensor,
    block: tuple[int, int],
    target: torch.Tensor,
    group: tuple[int, int],
) -> None:
    """Write a weight's scales, one for each `block`, to a layer's, one for each `group`."""
    name = f"{matrix.name}.weight_scale"
    blocks = tuple(-(-size // step) for size, step in zip(matrix.shape, block, strict=True))
    scale = checked(name, scale, blocks)
    columns = matrix.first_column + torch.arange(target.shape[1], device="cpu") * group[1]
    values = scale[:, (columns // block[1]).clamp(0, blocks[1] - 1)][matrix.rows // block[0]]
    local, groups = target.to("cpu", copy=True), matrix.outputs // group[0]
    local[groups] = values
    if not torch.equal(local[groups], values) or (blocks[1] > 1 and columns[0] % group[1]):
        raise AccelError(f"This model's loader cuts {matrix.name} across the blocks of {name}.")
    target.copy_(local)
