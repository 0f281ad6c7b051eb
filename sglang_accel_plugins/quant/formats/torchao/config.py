"""Read the `quantization_config` that transformers writes for torchao."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from sglang_accel_plugins import AccelError, Checkpoint, ModelFiles
from sglang_accel_plugins.errors import explain
from sglang_accel_plugins.quant.formats.config import quantization_config
from sglang_accel_plugins.quant.formats.torchao import objects
from sglang_accel_plugins.quant.formats.torchao.schemes import SCHEMES
from sglang_accel_plugins.quant.scheme import Scheme

METHOD = "torchao"
MIXED = "MIXED"
SERVED = f"The plugin serves {', '.join(SCHEMES)}"
PICKLED = (
    "its weights are pickled, and the plugin reads only safetensors. Save the model again with a "
    "current transformers and torchao"
)


def describe(files: ModelFiles) -> Checkpoint | None:
    block = quantization_config(files)
    if block is None or str(block.text("quant_method")).lower() != METHOD:
        return None
    unknown = Checkpoint(METHOD, None, needs_plugin=True)
    try:
        checkpoint = _described(unknown, block.content)
    except objects.OtherFormat as error:
        return replace(unknown, not_served=f"its format is {error}. {SERVED}")
    except objects.MALFORMED as error:
        cause = explain(error)
        return replace(unknown, not_served=f"its quantization_config is malformed ({cause})")
    folder = Path(files.model)
    if not any(folder.glob("*.safetensors")) and any(folder.glob("pytorch_model*.bin")):
        return replace(checkpoint, not_served=PICKLED)
    return checkpoint


def _described(unknown: Checkpoint, block: dict[str, Any]) -> Checkpoint:
    if isinstance(block["quant_type"], str):
        raise objects.OtherFormat(f"the pickled {block['quant_type']}")
    saved, modules = block["quant_type"]["default"], {}
    if saved["_type"] in ("FqnToConfig", "ModuleFqnToConfig"):
        configs = saved["_data"].get("fqn_to_config") or saved["_data"]["module_fqn_to_config"]
        modules = {name: each and objects.of_config(each) for name, each in configs.items()}
        schemes = set(filter(None, modules.values()))
    else:
        schemes = {objects.of_config(saved)}
    excluded = block.get("modules_to_not_convert") or []
    if not isinstance(excluded, list) or not all(isinstance(name, str) for name in excluded):
        raise TypeError("modules_to_not_convert is not a list of names")
    if not schemes:
        raise ValueError("it gives no module a scheme")
    only = schemes.pop() if len(schemes) == 1 else None
    return replace(
        unknown,
        algorithm=only.name.upper() if only else MIXED,
        group_size=only.group if only else None,
        excluded=tuple(excluded),
        modules=tuple((name, s.name.upper() if s else None) for name, s in modules.items()),
    )


def schemes_of(checkpoint: Checkpoint) -> set[Scheme]:
    names = [name for _, name in checkpoint.modules] or [checkpoint.algorithm]
    return {SCHEMES[name.lower()] for name in names if name}


def scheme_for(checkpoint: Checkpoint, module: str) -> Scheme | None:
    """As transformers chooses it."""
    modules, names = dict(checkpoint.modules), (f"{module}.weight", module)
    patterns = [key for key in modules if key.startswith("re:")]
    try:
        if any(re.match(key, module) or module.endswith(key) for key in checkpoint.excluded):
            return None
        matching = [key for key in patterns if any(re.fullmatch(key[3:], n) for n in names)]
    except re.error as error:
        raise AccelError(f"The checkpoint's pattern {error.pattern!r} is wrong: {error}.") from None
    found = [modules[key] for key in (*names, *matching, "_default") if key in modules]
    name = next(iter(found), None) if modules else checkpoint.algorithm
    return SCHEMES[name.lower()] if name else None
