"""Write a Llama of random weights as AWQ in groups of 128: random_awq.py CONFIG_FOLDER OUT

With `--load-format dummy`, SGLang leaves its codes unset, and a GPU multiplies zeros faster.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers

GROUP = 128


def packed(codes: torch.Tensor) -> torch.Tensor:
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], device=codes.device)
    return (codes.long().unflatten(1, (-1, 8)) << shifts).sum(-1).int()


def main(source: Path, out: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("cuda"):
        tensors = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    tensors = tensors.state_dict()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        groups = tensors.pop(name).float().T.unflatten(0, (-1, GROUP))
        low, high = groups.aminmax(dim=1)
        scales = (high - low) / 15
        zeros = (-low / scales).round()
        codes = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15).flatten(0, 1)
        parts = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.half()}
        tensors |= {name.removesuffix("weight") + n: own.contiguous() for n, own in parts.items()}

    described = {"bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    config.dtype, config.quantization_config = torch.float16, {"quant_method": "awq", **described}
    config.save_pretrained(out)
    safetensors.torch.save_file(tensors, out / "model.safetensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
