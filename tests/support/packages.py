"""Put packages on a path, as pip would install them."""

from pathlib import Path

SCALER = Path(__file__).with_name("scaler.py").read_text()
NIBBLES = Path(__file__).with_name("nibbles.py").read_text()
WITHOUT_CUDA = Path(__file__).with_name("without_cuda.py").read_text()
CLASHING = """
from sglang_accel_plugins import Option, hookimpl
accel_options = hookimpl(lambda: [Option("tp_size", "Mine.", int)])
"""


def add(folder, name, version="1", entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    return folder


def add_plugin(folder, name, source, group="sglang_accel_plugins", attribute=""):
    module = f"{name}_plugin"  # Not plain `name`: driver.py has this folder first on its path.
    add(folder, name, entry_points=f"[{group}]\n{name} = {module}{attribute}\n")
    (folder / f"{module}.py").write_text(source)
    return folder


def add_host_change(folder, source):
    """A plugin of SGLang's own that runs before ours, and so changes the host that we meet."""
    return add_plugin(folder, "change", source, "sglang.srt.plugins", ":change")
