"""Write a Llama of random FP8 weights in ModelOpt's layout: random_fp8.py CONFIG_FOLDER OUT

`--load-format dummy` will not do for timing FP8. Its values round to zero, and a GPU multiplies
zeros with less power and so at a higher clock. Input scales are calibrated on random tokens.
"""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers


def main(source: Path, out: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tensors = model.state_dict()

    def quantize(name: str, x: torch.Tensor) -> None:
        weight = tensors[f"{name}.weight"].float()
        tensors[f"{name}.weight_scale"] = scale = weight.abs().max() / 448
        tensors[f"{name}.weight"] = (weight / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}.input_scale"] = x.abs().max().float() / 448

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, x, name=name: quantize(name, x[0]))
    with torch.no_grad():
        model(torch.randint(config.vocab_size, (1, 1024), device="cuda"))

    config.save_pretrained(out)
    safetensors.torch.save_file(tensors, out / "model.safetensors")
    description = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    content = {"producer": {"name": "modelopt"}, "quantization": description}
    (out / "hf_quant_config.json").write_text(json.dumps(content))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
