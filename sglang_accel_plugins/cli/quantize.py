"""Calibrate a 16-bit model with NVIDIA ModelOpt, and write it as an FP8 checkpoint."""

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from sglang_accel_plugins import texts
from sglang_accel_plugins.checkpoint import ModelFiles
from sglang_accel_plugins.cli import inspect
from sglang_accel_plugins.cli.host_flags import positive
from sglang_accel_plugins.cli.terminal import printable
from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.files import new_folder
from sglang_accel_plugins.modelopt_fp8 import config
from sglang_accel_plugins.requirements import library_problems

_LIBRARIES = {"nvidia-modelopt": ">=0.49,<0.50", "accelerate": ">=1", "transformers": ">=5.5"}


def main(arguments: Sequence[str]) -> int:
    options = new_parser().parse_args(arguments)
    out = options.out.resolve()
    # All that is quick to check comes before the libraries, which take half a minute to import.
    _check_place(out, options)
    if method := inspect.examine(ModelFiles(options.model, options.revision))["method"]:
        raise AccelError(f"{options.model} is already quantized ({method}). Use the 16-bit model.")
    own = texts.read(options.calibration) if options.calibration else None
    if problems := list(library_problems(_LIBRARIES)):
        raise AccelError(f"quantize needs the modelopt-fp8 extra. {' '.join(map(str, problems))}")

    try:
        with contextlib.redirect_stdout(sys.stderr), new_folder(out, options.force) as draft:
            from sglang_accel_plugins.modelopt_fp8 import export

            source = export.Source(
                options.model, options.revision, options.trust_remote_code, options.dtype
            )
            model, tokenizer = source.load(options.device)
            longest = getattr(model.config, "max_position_embeddings", None) or options.max_length
            length = min(options.max_length, longest)
            samples = texts.tokenize(own, tokenizer, options.samples, length)
            export.calibrate(model, options.algorithm, options.kv_cache, samples)
            export.write(model, tokenizer, draft)
    except OSError as error:
        raise AccelError(f"Cannot write {out}: {error}") from None
    print(
        printable(f"Wrote {out}. Serve it with: sglang serve --model-path {shlex.quote(str(out))}")
    )
    return 0


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sglang-accel quantize", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or an id on the Hugging Face Hub")
    add("out", metavar="OUT", type=Path, help="the folder to make")
    add(
        "--algorithm",
        type=str.upper,
        choices=config.ALGORITHMS,
        default=config.STATIC,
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
    add("--force", action="store_true", help="replace a checkpoint at OUT")
    return parser


def _check_place(out: Path, options: argparse.Namespace) -> None:
    for needed in filter(None, (options.model, options.calibration)):
        if os.path.exists(needed) and Path(needed).resolve().is_relative_to(out):
            raise AccelError(f"Writing {out} would replace {needed}. Name another folder.")
    if os.path.ismount(out) or out == Path.cwd():
        raise AccelError(f"{out} cannot be replaced whole. Name a new folder inside it.")
    if not os.path.exists(out) or (out.is_dir() and not any(out.iterdir())):
        return
    if not (out / "hf_quant_config.json").is_file():
        raise AccelError(f"{out} exists, and is no ModelOpt checkpoint. Name another folder.")
    if not options.force:
        raise AccelError(f"{out} exists. Name another folder, or replace it with --force.")
