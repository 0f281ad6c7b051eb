"""Calibrate a 16-bit model with NVIDIA ModelOpt, and write it as an FP8 checkpoint."""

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
from sglang_accel_plugins.quant.formats import modelopt

_LIBRARIES = {"nvidia-modelopt": ">=0.49,<0.50", "accelerate": ">=1", "transformers": ">=5.5"}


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
    if (risk := _load_risk(model_config, options.algorithm)) and not options.any_architecture:
        raise AccelError(f"{risk} To write it all the same, add --any-architecture.")
    sizes = (options.samples, options.max_length)
    own = text_samples.read(options.calibration, *sizes) if options.calibration else None
    if problems := list(library_problems(_LIBRARIES)):
        raise AccelError(f"quantize needs the modelopt-fp8 extra. {' '.join(map(str, problems))}")

    with contextlib.redirect_stdout(sys.stderr), out_folder.writing(out, options.force) as draft:
        from sglang_accel_plugins.quant.algorithms import modelopt_export

        source = modelopt_export.Source(files, options.trust_remote_code, options.dtype)
        model, tokenizer = source.load(architectures.name_of(model_config), options.device)
        modelopt_export.check_room(model, draft)
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        length = min(options.max_length, context or options.max_length)
        text = own or text_samples.for_calibration(bool(tokenizer.chat_template))
        samples = text_samples.tokenize(text, tokenizer, options.samples, length)
        modelopt_export.calibrate(model, options.algorithm, options.kv_cache, samples)
        modelopt_export.write(model, tokenizer, draft)
    return not risk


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
        choices=modelopt.ALGORITHMS,
        default=modelopt.STATIC,
        help="default: FP8",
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
        help="default: the model's; float32 is faster on many CPUs, and is then what is stored",
    )
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add("--any-architecture", action="store_true", help="also a model that may not load in SGLang")
    add("--force", action="store_true", help="replace a checkpoint at OUT; other files there stay")
    return parser
