"""How far an engine with SmolLM2-135M is from the unquantized model."""

import functools
from pydoc_data.topics import topics

import torch
import transformers

from sglang_accel_plugins.cli.compare import accuracy
from tests.support import models, reference


def texts():
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.smollm2())
    long_topics = [topics[key] for key in sorted(topics) if len(topics[key]) > 3000][:8]
    return {
        "help topics": [tokenizer.encode(topic)[:256] for topic in long_topics],
        "prose": accuracy.tokenize(accuracy.read_text(None, 8), tokenizer, 8, 256),
    }


def request(samples):
    """For an engine that returns hidden states."""
    sampling = {"temperature": 0, "max_new_tokens": 1}
    return {"input_ids": samples, "sampling_params": sampling, "return_hidden_states": True}


@functools.cache
def _unquantized(device):
    return reference.load(models.smollm2(), device=device)


def kl(samples, answers, device="cpu"):
    """The mean over all tokens. The head is not quantized, so the states give the distributions."""
    model, divergences = _unquantized(device), []
    for sample, answer in zip(samples, answers, strict=True):
        exact = model(torch.tensor([sample], device=device)).logits[0, :-1].log_softmax(-1)
        states = torch.tensor(answer["meta_info"]["hidden_states"][0], device=device)[:-1]
        ours = model.lm_head(states).log_softmax(-1)
        divergences.append((exact.exp() * (exact - ours)).sum(-1))
    print(f"KL {(mean := torch.cat(divergences).mean().item()):.4f}")
    return mean
