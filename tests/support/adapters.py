"""LoRA adapters."""

import json

import torch
from safetensors.torch import save_file

_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def save(sizes, folder, rank=8, targets=_TARGETS):
    """An adapter for a model like `sizes`. Returns a function that applies it to another."""
    generator, pairs, tensors = torch.Generator().manual_seed(0), {}, {}
    for name, module in sizes.named_modules():
        if name.endswith(targets):
            b, a = (0.1 * torch.randn(n, rank, generator=generator) for n in module.weight.shape)
            pairs[name] = a @ b.T
            tensors[f"base_model.model.{name}.lora_A.weight"] = a.T.contiguous()
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))

    def apply(model):
        for name, change in pairs.items():
            hook = lambda _, given, out, change=change: out + given[0] @ change  # noqa: E731
            model.get_submodule(name).register_forward_hook(hook)
        return model

    return apply
