"""Score two texts in the real engine: accuracy.py MODEL "FLAGS OF ONE" "FLAGS OF ANOTHER" ...

Prints each one's perplexity, and its KL divergence from the first one. An engine returns its last
hidden states, and the model's head, as that engine holds it, turns those into whole distributions.
"""

import shlex
import sys
from pydoc_data.topics import topics

import torch
import transformers

from sglang_accel_plugins import HeadLayer
from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.cli.compare import accuracy
from sglang_accel_plugins.host import engine
from sglang_accel_plugins.kernels.wna16.reference import dequantize
from sglang_accel_plugins.quant.layers.head import QuantizedHead

SAMPLES = 8


def texts(tokenizer):
    long_topics = [topics[key] for key in sorted(topics) if len(topics[key]) > 3000][:SAMPLES]
    return {
        "help topics": [tokenizer.encode(topic)[: accuracy.SAMPLE_LENGTH] for topic in long_topics],
        "prose": accuracy.tokenize(accuracy.read_text(None, SAMPLES), tokenizer, SAMPLES, 256),
    }


def request(samples):
    """For an engine with --enable-return-hidden-states."""
    sampling = {"temperature": 0, "max_new_tokens": 1}
    return {"input_ids": samples, "sampling_params": sampling, "return_hidden_states": True}


def logprobs(answers, head):
    """[tokens, vocabulary], for each token but the first of a sample."""
    states = [torch.tensor(each["meta_info"]["hidden_states"][0])[:-1] for each in answers]
    return (torch.cat(states) @ head.T).log_softmax(-1)


def in_8_bits(head):
    outputs, inputs = head.shape
    held = QuantizedHead(HeadLayer("head", inputs, (outputs,), head.dtype, head.device))
    held.load(0, head)
    return dequantize(held.weight).T[:outputs, :inputs]


def kl(first, own):
    return torch.nn.functional.kl_div(own, first, reduction="batchmean", log_target=True).item()


def main(model, *variants):
    shared = ["--model-path", model, "--enable-return-hidden-states", "--disable-radix-cache"]
    samples = texts(transformers.AutoTokenizer.from_pretrained(model))
    head = transformers.AutoModelForCausalLM.from_pretrained(model).lm_head.weight.data.float()
    config = transformers.AutoConfig.from_pretrained(model)
    head /= getattr(config, "logits_scaling", 1)  # Granite's.
    first = {}
    for variant in variants:
        with engine.running(host_flags.prepare([*shared, *shlex.split(variant)])) as running:
            reports = running.get_server_info()["accel_plugins"].values()
            held = in_8_bits(head) if any("quantized_head" in own for own in reports) else head
            for name, text in samples.items():
                own = logprobs(running.generate(**request(text)), held)
                tokens = torch.tensor([token for sample in text for token in sample[1:]])
                perplexity = torch.nn.functional.nll_loss(own, tokens).exp()
                figures = (
                    f"KL {kl(first.setdefault(name, own), own):.4f}, perplexity {perplexity:.3f}"
                )
                print(f"{variant}, {name}: {figures}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
