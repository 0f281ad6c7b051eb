"""Say what a checkpoint holds and who would serve it, from its config files alone."""

import argparse
import json
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sglang_accel_plugins.checkpoint import Checkpoint, ModelFiles
from sglang_accel_plugins.cli.terminal import printable
from sglang_accel_plugins.core import architectures, manager
from sglang_accel_plugins.errors import AccelError, abbreviated
from sglang_accel_plugins.quant.formats import fp8_source
from sglang_accel_plugins.quant.formats.config import quantization_config

_HOST = "sglang"
_MAX_SHOWN = 6
_EXCLUDES_EXPERTS = re.compile(r"(?<!shared_)experts|(mlp|moe|feed_forward|mixer)\.?\*$")


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sglang-accel inspect", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a folder, or an id on the Hugging Face Hub")
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(arguments: Sequence[str]) -> int:
    options = new_parser().parse_args(arguments)
    facts = examine(ModelFiles(options.model, options.revision))
    print(json.dumps(facts, indent=2) if options.json else "\n".join(map(printable, _lines(facts))))
    return 0


def describe(files: ModelFiles) -> tuple[str | None, Checkpoint]:
    """The plugin that knows the format, if one does. A 16-bit model has no `method`."""
    if os.path.isfile(files.model):
        raise AccelError(f"{files.model} is a file. Name the folder that holds config.json.")
    return manager.installed().describe(files) or (None, _without_plugin(files))


def examine(files: ModelFiles) -> dict[str, Any]:
    plugin, checkpoint = describe(files)
    config = files.read_json("config.json") or {}
    fp8_experts = checkpoint.method == "modelopt" and not any(
        map(_EXCLUDES_EXPERTS.search, checkpoint.excluded)
    )
    otherwise = None if checkpoint.needs_plugin else _HOST
    if checkpoint.method == "modelopt" and not checkpoint.not_served:
        obstacle = architectures.obstacle(config, str(checkpoint.algorithm), fp8_experts)
        checkpoint, otherwise = replace(checkpoint, not_served=obstacle), None
    facts = vars(checkpoint) | {"method": checkpoint.method or None}
    del facts["details"]
    facts["modules"] = dict(checkpoint.modules)
    facts["served_by"] = otherwise if checkpoint.not_served else plugin or _HOST

    limits = []
    is_left = not fp8_experts or checkpoint.algorithm == "FP8"
    is_served = checkpoint.method == "modelopt" and not checkpoint.not_served
    if architectures.has_experts(config) and is_served and is_left:
        fate = "are left to SGLang's FP8" if fp8_experts else "stay 16-bit"
        limits.append(f"Its MoE experts, usually most of the weights, {fate}.")
    name = architectures.name_of(config)
    if name and name not in architectures.TESTED and not checkpoint.not_served:
        limits.append(f"No plugin is tested with {name}, and SGLang may not have it.")
    return {"format": 1, **facts, "limits": limits, "command": _command(files, plugin, checkpoint)}


def _command(files: ModelFiles, plugin: str | None, checkpoint: Checkpoint) -> str | None:
    """The one that has the plugin serve the checkpoint."""
    if not plugin or checkpoint.not_served:
        return None
    revision = ["--revision", files.revision] if files.revision else []
    flags = [*revision, *["--plugin", plugin] * checkpoint.opt_in]
    return shlex.join(["sglang", "serve", "--model-path", files.model, *flags])


def _without_plugin(files: ModelFiles) -> Checkpoint:
    if files.read_json("config.json") is None:
        raise AccelError(
            f"Found neither config.json nor hf_quant_config.json at {files.model}. "
            "Name a model's folder, or an id on the Hugging Face Hub that can be reached from here."
        )
    if not (
        block := quantization_config(files) or quantization_config(files, "compression_config")
    ):
        return Checkpoint("", None)
    method = block.text("quant_method") or "unnamed"
    return Checkpoint(method.lower(), method.upper(), not_served="no plugin serves it as it is")


def _lines(facts: dict[str, Any]) -> list[str]:
    limits = [f"Limit: {sentence}" for sentence in facts["limits"]]
    if not facts["method"]:
        return ["Not quantized. A plugin can quantize its dense linear layers on load.", *limits]
    modules = [f"{name}: {own or 'none'}" for name, own in facts["modules"].items()]
    why_not = facts["not_served"]
    otherwise = "SGLang's own code, if that knows the format" if facts["served_by"] else "nobody"
    rows = {
        "Method": facts["method"],
        "Producer": facts["producer"],
        "Algorithm": facts["algorithm"] or ("unknown" if facts["needs_plugin"] else "none"),
        "Group size": facts["group_size"],
        "KV cache": facts["kv_cache"] or "not quantized",
        "Modules": abbreviated(modules, _MAX_SHOWN),
        "Excluded": abbreviated(facts["excluded"], _MAX_SHOWN),
        "Served by": f"{otherwise}: {why_not}" if why_not else f"{facts['served_by']} plugin",
        "Command": facts["command"],
        "In 4 bits": fp8_source.is_source(Checkpoint(facts["method"], facts["algorithm"]))
        and "add --torchao-config gemlite-32-4-64, for nearly half the memory",
    }
    lines = [f"{label + ':':12}{value}" for label, value in rows.items() if value]
    return lines + limits + [f"Warning: {sentence}" for sentence in facts["disagreements"]]
