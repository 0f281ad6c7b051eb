"""Quantize to 4 bits in groups of 64 as others do: other_quantizers.py MODEL OUT plain|gptq|awq

OUT holds the rounded weights in fp32, for accuracy.py. GPTQ and AWQ are llm-compressor's, with its
defaults, zero points, and our built-in text.
"""

import sys

import safetensors.torch
import torch
import transformers

from sglang_accel_plugins.gemlite.scheme import DEFAULT, parse
from sglang_accel_plugins.quant.algorithms import grid, text_samples


def compress(model, tokenizer, method):
    from compressed_tensors.quantization import fake_quantize
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    torch.Tensor.pin_memory = lambda tensor: tensor  # Its AWQ would otherwise need a GPU.
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 64}
    scheme = {
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    recipe = (
        [GPTQModifier(**scheme)]
        if method == "gptq"
        else [AWQModifier(), QuantizationModifier(**scheme)]
    )
    samples = text_samples.tokenize_built_in(tokenizer, 16, 512)
    text = Dataset.from_list([{"input_ids": s, "attention_mask": [1] * len(s)} for s in samples])
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=text,
        recipe=recipe,
        num_calibration_samples=len(text),
    )
    for name, own in model.named_modules():
        if name.endswith("_proj"):
            given = (own.weight, own.weight_scale, own.weight_zero_point)
            own.weight.copy_(fake_quantize(*given, own.quantization_scheme.weights))


@torch.no_grad()
def main(source, out, method):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    names = set(model.state_dict()) - set(model.all_tied_weights_keys)
    if method == "plain":
        for name, weight in model.named_parameters():
            if name.endswith("_proj.weight"):
                weight.copy_(grid.round_plainly(weight, parse(DEFAULT), 64).dequantize())
    else:
        compress(model, tokenizer, method)
    tokenizer.save_pretrained(out)
    transformers.AutoConfig.from_pretrained(source).save_pretrained(out)
    state = model.state_dict()
    safetensors.torch.save_file({name: state[name] for name in names}, f"{out}/model.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
