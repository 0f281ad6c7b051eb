"""Calibrate a 16-bit model, and write it as a 4-bit or an FP8 checkpoint."""

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sglang_accel_plugins.checkpoint import ModelFiles
from sglang_accel_plugins.cli import inspect, out_folder
from sglang_accel_plugins.cli.host_flags import positive
from sglang_accel_plugins.cli.terminal import printable
from sglang_accel_plugins.core import architectures
from sglang_accel_plugins.core.requirements import library_problems
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.quant.algorithms import text_samples
from sglang_accel_plugins.quant.calibration import MAX_TOKENS
from sglang_accel_plugins.quant.formats import modelopt
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.plugin import TO_QUANTIZE

_INT4 = {name.upper(): scheme for name, scheme in SCHEMES.items() if scheme.bits == 4}
_TRANSFORMERS = {"transformers": ">=5.5"}
_LIBRARIES = {
    "torchao": TO_QUANTIZE | _TRANSFORMERS,
    "modelopt-fp8": {"nvidia-modelopt": ">=0.49,<0.50", "accelerate": ">=1", **_TRANSFORMERS},
}


def main(arguments: Sequence[str]) -> int:
    options = new_parser().parse_args(arguments)
    out = Path(os.path.realpath(options.out))
    try:
        is_tested = _quantize(options, out)
    except OSError as error:
        raise AccelError(f"Cannot write {out}: {error}") from None
    serving = f"Serve it with: sglang serve --model-path {shlex.quote(str(out))}"
    print(printable(f"Wrote {out}. {serving if is_tested else 'SGLang may not load it.'}"))
    return 0


def _quantize(options: argparse.Namespace, out: Path) -> bool:
    """Returns whether such a checkpoint is known to load."""
    # The quick checks come first, since the libraries take half a minute to import.
    inputs = [Path(given) for given in (options.model, options.calibration) if given]
    out_folder.check(out, inputs, options.force)
    files = ModelFiles(options.model, options.revision)
    if method := inspect.describe(files)[1].method:
        raise AccelError(f"{options.model} is already quantized ({method}). Use the 16-bit model.")
    model_config = files.read_json("config.json") or {}
    scheme = _INT4.get(options.algorithm)
    if scheme and options.kv_cache:
        raise AccelError(f"A checkpoint in {scheme} has no KV cache scales. Drop --kv-cache.")
    risk = None if scheme else _load_risk(model_config, options.algorithm)
    if risk and not options.any_architecture:
        raise AccelError(f"{risk} To write it all the same, add --any-architecture.")
    sizes = (options.samples, options.max_length)
    own = text_samples.read(options.calibration, *sizes) if options.calibration else None
    extra = "torchao" if scheme else "modelopt-fp8"
    if problems := list(library_problems(_LIBRARIES[extra])):
        raise AccelError(f"quantize needs the {extra} extra. {' '.join(map(str, problems))}")

    with contextlib.redirect_stdout(sys.stderr), out_folder.writing(out, options.force) as draft:
        from sglang_accel_plugins.quant.algorithms import source

        device = source.choose_device(options.device)
        original = source.Source(files, options.trust_remote_code, options.dtype)
        architecture = architectures.name_of(model_config)
        model, tokenizer = original.load(architecture, "cpu" if scheme else device)
        source.check_room(model, scheme.bits if scheme else 8, draft)
        samples = _samples(options, own, model, tokenizer)
        if scheme:
            from sglang_accel_plugins.quant.algorithms import layerwise
            from sglang_accel_plugins.quant.formats.torchao import writing

            state = layerwise.quantize(model, scheme, samples, device, writing.pack)
            with source.failing_as(f"Cannot write the checkpoint in {draft.parent}"):
                writing.write(model, state, scheme.group or 0, draft)
                tokenizer.save_pretrained(draft)
        else:
            from sglang_accel_plugins.quant.algorithms import modelopt_export

            modelopt_export.calibrate(model, options.algorithm, options.kv_cache, samples)
            modelopt_export.write(model, tokenizer, draft)
    return not risk


def _samples(
    options: argparse.Namespace, own: list[text_samples.Passage] | None, model: Any, tokenizer: Any
) -> list[list[int]]:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    length = min(options.max_length, context or options.max_length)
    if not own and options.algorithm in _INT4:
        count = min(options.samples, max(MAX_TOKENS // length, 1))
        return text_samples.tokenize_built_in(tokenizer, count, length)
    text = own or text_samples.help_topics(bool(tokenizer.chat_template))
    return text_samples.tokenize(text, tokenizer, options.samples, length)


def _load_risk(model_config: Mapping[str, Any], algorithm: str) -> str | None:
    """Why SGLang may fail to load the checkpoint, or None if it is known to load."""
    if obstacle := architectures.obstacle(model_config, algorithm):
        fix = (
            "" if architectures.obstacle(model_config, modelopt.STATIC) else " Use --algorithm FP8."
        )
        return f"This model would not load in {algorithm}: {obstacle}.{fix}"
    if (name := architectures.name_of(model_config)) not in architectures.TESTED:
        return f"The architecture {name} is not among those that are known to load in FP8."
    return None


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sglang-accel quantize", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or an id on the Hugging Face Hub")
    add("out", metavar="OUT", type=Path, help="the folder to make")
    add(
        "--algorithm",
        type=str.upper,
        choices=(*modelopt.ALGORITHMS, *_INT4),
        default=modelopt.STATIC,
        help="in any case; default: FP8",
    )
    add("--kv-cache", action="store_true", help="also calibrate an FP8 KV cache")
    add("--calibration", type=Path, metavar="FILE", help=".txt or .jsonl; default: built-in text")
    add("--samples", type=positive, default=128, metavar="N", help="the most samples; default: 128")
    add(
        "--max-length", type=positive, default=512, metavar="N", help="tokens in each; default: 512"
    )
    add("--device", choices=("cuda", "cpu"), help="default: cuda, if there is one")
    add(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="default: the model's; for FP8, float32 is faster on many CPUs, and is then stored",
    )
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add("--any-architecture", action="store_true", help="also a model that may not load in SGLang")
    add("--force", action="store_true", help="replace a checkpoint at OUT; other files there stay")
    return parser
