"""Small models, built on the spot."""

import os
from pydoc_data.topics import topics

import huggingface_hub
import tokenizers
import torch
import transformers

TEXT = "".join(topics[key] for key in sorted(topics)).encode()
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 0,
}


def build(config, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def llama(seed=0, **changes):
    return build(transformers.LlamaConfig(**SMALL | changes), seed)


def with_outliers(model):
    """The same function, but a few of each norm's results are 64 times as large."""
    for layer in model.requires_grad_(False).model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for norm in (layer.input_layernorm, layer.post_attention_layernorm):
            norm.weight[3::37] *= 64
        for linear in (
            attention.q_proj,
            attention.k_proj,
            attention.v_proj,
            mlp.gate_proj,
            mlp.up_proj,
        ):
            linear.weight[:, 3::37] /= 64
    return model


def smollm2():
    """The published model, from the folder that SGLANG_ACCEL_TEST_MODEL names or from the Hub."""
    return os.environ.get("SGLANG_ACCEL_TEST_MODEL") or huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )


def trained_llama(device, family=transformers.LlamaConfig, **changes):
    """A byte-level model that has learnt some English, so that its activations are realistic."""
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "initializer_range": 0.02}
    model = build(family(**SMALL | sizes | changes)).to(device).train()
    text = torch.tensor(list(TEXT), device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(300):
        starts = torch.randint(len(text) - 256, (32, 1), device=device)
        batch = text[starts + torch.arange(256, device=device)]
        with torch.autocast(device, torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss < 2.5, "a model that has learnt nothing scores 5.5"
    return model.eval()


def save(model, folder, **settings):
    """Write a checkpoint with a tokenizer that has one token for each byte."""
    model.save_pretrained(folder, **settings)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def unserved(model):
    """The names of the experts' layers and of their routers."""
    return [
        name for name, _ in model.named_modules() if ".experts" in name or name.endswith(".gate")
    ]


def prompts(*lengths):
    return [list(TEXT[3001 * i :][:length]) for i, length in enumerate(lengths)]
