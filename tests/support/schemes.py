"""torchao's own results, and transformers' checkpoints. Nothing here uses our package."""

import functools
import tempfile
from pathlib import Path

import torch
import transformers
from torch.nn import functional
from torchao import quantization as ao
from torchao.quantization import quant_primitives

from tests.support import models, reference

INT4_CHECKPOINTS = Path(__file__).parents[1] / "int4-checkpoints"
_FP8DQ = ao.Float8DynamicActivationFloat8WeightConfig
_CONFIGS = {
    **{
        f"int4wo-{group}": functools.partial(
            ao.Int4WeightOnlyConfig,
            group_size=group,
            int4_packing_format="tile_packed_to_4d",
            int4_choose_qparams_algorithm="hqq",
        )
        for group in (32, 64, 128, 256)
    },
    "int8wo": ao.Int8WeightOnlyConfig,
    "int8dq": ao.Int8DynamicActivationInt8WeightConfig,
    "fp8wo": ao.Float8WeightOnlyConfig,
    "fp8dq-per_tensor": functools.partial(_FP8DQ, granularity=ao.PerTensor()),
    "fp8dq-per_row": functools.partial(_FP8DQ, granularity=ao.PerRow()),
}
ALL = list(_CONFIGS)
ON_CPU = ("int8wo", "int8dq", "fp8wo")


def config(scheme):
    return _CONFIGS[scheme](set_inductor_config=False)


def quantized(weight, scheme):
    """What `quantize_` makes of a weight."""
    linear = torch.nn.Linear(1, 1, bias=False)
    linear.weight = torch.nn.Parameter(weight.contiguous(), requires_grad=False)
    ao.quantize_(linear, config(scheme))
    assert type(linear.weight) is not torch.nn.Parameter, "torchao has skipped it"
    return linear.weight


def values(weight):
    """The matrix that one of torchao's tensors stands for, in fp32."""
    if isinstance(weight, ao.Int4TilePackedTo4dTensor):
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        return functional.linear(identity, weight).T.float()
    return weight.dequantize(torch.float32)


def in_fp32(matrix, kind=None, granularity=None):
    """A GEMM in fp32, whose input torchao's `kind` of tensor rounds first."""

    def multiply(x):
        x = kind.from_hp(x.contiguous(), granularity=granularity).dequantize() if kind else x
        return x @ matrix.T

    return multiply


def own(weight):
    return lambda x: functional.linear(x.contiguous(), weight)


def emulated(weight):
    rounding = getattr(weight, "act_quant_kwargs", None)
    return in_fp32(values(weight), rounding and type(weight), rounding and rounding.granularity)


def on_cpu(weight, scheme):
    """torchao's own GEMM where it has one for a CPU, and else one from its primitives."""
    if scheme in ON_CPU:
        return own(quantized(weight, scheme))
    if scheme.startswith("fp8dq"):
        granularity = config(scheme).granularity[0]
        matrix = ao.Float8Tensor.from_hp(weight.contiguous(), granularity=granularity).dequantize()
        return in_fp32(matrix, ao.Float8Tensor, granularity)
    group, depth = config(scheme).group_size, weight.shape[1]
    padded = functional.pad(weight, (0, -depth % 1024))
    codes, scale, zero, _ = quant_primitives._choose_qparams_and_quantize_affine_hqq(
        padded, nbits=4, group_size=group, compute_dtype=weight.dtype, device="cpu"
    )
    matrix = (codes.view(-1, group).float() - 8) * scale + zero
    return in_fp32(matrix.view(padded.shape)[:, :depth].to(weight.dtype))


class Ranks(torch.nn.Module):
    """A linear layer as tensor parallelism cuts it. `gemm` turns a part into a function."""

    def __init__(self, linear, gemm, ranks, by_input):
        super().__init__()
        self.bias, self.by_input, weight = linear.bias, by_input, linear.weight
        if hasattr(self.bias, "qdata"):
            self.register_parameter("bias", torch.nn.Parameter(values(self.bias), False))
        step = weight.shape[by_input] // ranks
        cuts = [slice(rank * step, (rank + 1) * step) for rank in range(ranks)]
        parts = [weight[:, cut] if by_input else weight[cut] for cut in cuts]
        self.gemms = [gemm(part) for part in (parts if ranks > 1 else [weight])]

    def forward(self, x):
        if self.by_input:
            parts = x.chunk(len(self.gemms), -1)
            out = sum(gemm(part) for gemm, part in zip(self.gemms, parts, strict=True))
        else:
            out = torch.cat([gemm(x) for gemm in self.gemms], -1)
        return out if self.bias is None else out + self.bias


def replace_projections(model, gemm, ranks=1):
    """`gemm` gets each rank's part of a weight."""
    for name, module in list(model.named_modules()):
        if name.endswith("_proj") and isinstance(module, torch.nn.Linear):
            by_input = int(name.endswith(("o_proj", "down_proj")))
            model.set_submodule(name, Ranks(module, gemm, ranks, by_input))
    return model


def load_saved(folder, gemm=emulated, ranks=1, **place):
    """A torchao checkpoint as transformers loads it."""

    def of_part(weight):
        return own(weight) if type(weight) in (torch.Tensor, torch.nn.Parameter) else gemm(weight)

    return replace_projections(reference.load(folder, **place), of_part, ranks)


def save(model, folder, quant_type, device="cpu", **settings):
    """Have transformers quantize a model with torchao, and save it in several files."""
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        made = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            quantization_config=transformers.TorchAoConfig(quant_type, **settings),
            device_map=device,
        )
    return models.save(made, folder, max_shard_size="100KB")
