"""What `sglang-accel` settles before it starts an engine."""

import pytest

from sglang_accel_plugins import cli
from sglang_accel_plugins.cli import host_flags, results


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve"], "invalid choice"),
        (["tune", "--plugin", "gemlite"], "name a model"),
        (["generate", "--prompt", ""], "the prompt is empty"),
        (["compare", "m"], "required: --variant"),
        (["compare", "m", "--variant", "--x 'y"], "No closing quotation"),
        (["compare", "m", "--variant", "--x", "--repeats", "0"], "not a whole number above zero"),
        (["compare", "m", "--variant", "--x", "--json", "no/such/folder"], "cannot write a file"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        (["--plugin", "x"], ["--model-path", "default", "--plugin", "x"]),
        (["m", "--tp", "2"], ["--model-path", "m", "--tp", "2"]),
        (["--model-path=m"], ["--model-path=m"]),
    ],
)
def test_model_is_never_a_flags_value(arguments, flags):
    assert host_flags.parse(host_flags.new_parser("", ""), arguments, "default")[1] == flags


def test_table():
    def run(name, milliseconds, size):
        times = {kind: {"median": milliseconds} for kind in ("prefill_ms", "decode_step_ms")}
        memory = {"weight_bytes": size << 20, "load_peak_bytes": None}
        return {"name": name, "batches": {"1": times}, "accel_plugins": {"p": {}}, **memory}

    runs = [run("stock", 8, 2000), run("[b]\x1b[2J\né", 2, 800), {"name": "--y", "error": "No."}]
    results.add_ratios(runs)
    assert results.table(runs).splitlines() == [
        "                           stock         variant 1   variant 2",
        "prefill, batch 1         8.00 ms   2.00 ms (0.25x)           -",
        "decode step, batch 1     8.00 ms   2.00 ms (0.25x)           -",
        "weights                2,000 MiB   800 MiB (0.40x)           -",
        "",
        "Ratios are time or memory over stock's: less is better.",
        r"variant 1: [b]\x1b[2J\né (plugins: p)",
        "variant 2: --y (plugins: none)",
        "variant 2 failed: No.",
    ]
    assert results.table(runs[2:]) == "stock failed: No."
