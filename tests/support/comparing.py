"""Run `sglang-accel compare` on a text of our own, and score that text with transformers."""

import json
import math

import torch
import transformers

from tests.support import models
from tests.support.engines import TIMEOUT

# Each run has a process group of its own, so they cannot share a rendezvous file.
NO_RENDEZVOUS = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": ""}
PARAGRAPHS = [models.TEXT[start:][:size].decode() for start, size in ((0, 200), (9000, 70))]
PARAGRAPHS = [" ".join(text.split()) for text in PARAGRAPHS]
FOUR_BITS = "--torchao-config gemlite-32-4-64"
SUGGESTED = {  # For a 16-bit model, with the plugins that each turns on.
    "stock": [],
    FOUR_BITS: ["gemlite"],
    f"{FOUR_BITS} --torchao-prefill fp8": ["gemlite"],
    f"{FOUR_BITS} --torchao-prefill fp8 --quantize-head": ["gemlite"],
    "--torchao-config int8wo": ["torchao"],
    "--torchao-config fp8dq-per_row": ["torchao"],
}


def compare(host, folder, *arguments, device="cpu"):
    (folder / "own.txt").write_text("\r\n\r\n".join(PARAGRAPHS), encoding="utf-8-sig")
    flags = ("--device", device, "--text", folder / "own.txt", "--json", folder / "out.json")
    variables = NO_RENDEZVOUS | {"SGLANG_ACCEL_CACHE_DIR": str(folder / "cache")}
    settings = {"variables": variables, "warm": device == "cpu", "timeout": 3 * TIMEOUT}
    outcome = host.accel("compare", *arguments, *flags, **settings)
    document = json.loads((folder / "out.json").read_text())
    return outcome, document, {run["name"]: run for run in document["runs"]}


@torch.no_grad()
def scored(folder, model):
    """The perplexity, and the likeliest token at each place."""
    tokenizer, losses, likeliest = transformers.AutoTokenizer.from_pretrained(folder), [], []
    for paragraph in PARAGRAPHS:
        ids = torch.tensor(tokenizer.encode(paragraph), device=model.device)
        logits = model(ids[None]).logits[0, :-1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
        likeliest.append(logits.argmax(-1))
    return math.exp(torch.cat(losses).mean()), torch.cat(likeliest)
