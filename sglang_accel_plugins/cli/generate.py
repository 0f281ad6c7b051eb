"""Generate text on the real engine, and show what the plugins did."""

import argparse
from collections.abc import Sequence

from sglang_accel_plugins.cli import host_flags
from sglang_accel_plugins.core.report import describe
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.host import engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def new_parser() -> argparse.ArgumentParser:
    parser = host_flags.new_parser("generate", f"{__doc__} MODEL is {MODEL} by default.", "[MODEL]")
    parser.add_argument(
        "--prompt", default="What is the capital of France?", metavar="TEXT", help="what to ask"
    )
    parser.add_argument(
        "--max-new-tokens", type=host_flags.positive, default=48, metavar="N", help="default: 48"
    )
    return parser


def main(arguments: Sequence[str]) -> int:
    parser = new_parser()
    options, flags = host_flags.parse(parser, arguments, MODEL)
    if not options.prompt:
        parser.error("the prompt is empty")

    with engine.running(["--log-level", "warning", *host_flags.prepare(flags)]) as running:
        tokenizer, prompt = running.tokenizer_manager.tokenizer, options.prompt
        if tokenizer is None:
            raise AccelError("Text needs a tokenizer. Drop --skip-tokenizer-init.")
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        ids = tokenizer.encode(prompt, add_special_tokens=not tokenizer.chat_template)
        sampling = {"temperature": 0, "max_new_tokens": options.max_new_tokens}
        text = running.generate(input_ids=ids, sampling_params=sampling)["text"]
        report = running.get_server_info()["accel_plugins"]
    print("\n".join(describe(report)) or "No plugin is on: this is stock SGLang.")
    print(f"\n> {options.prompt}\n{text}")
    return 0
