"""What `sglang-accel` settles before it starts an engine."""

import os
import subprocess
from importlib import metadata

import pytest

from sglang_accel_plugins import cli
from sglang_accel_plugins.cli import host_flags
from tests.support.engines import ACCEL


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["server"], "invalid choice"),
        (["serve"], "name a model"),
        (["tune", "--plugin", "gemlite"], "name a model"),
        (["generate", "--prompt", ""], "the prompt is empty"),
        (["compare", "m", "--accuracy-budget", "nan"], "not a percentage"),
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json", "same.svg"], "each need a file of their own"),
        (["--chart", "chart.png"], "name it .svg"),
        (["--text", "missing.txt"], "Cannot read missing.txt"),
        (["--config", "missing.yaml"], "Cannot read missing.yaml"),
        ([], "Found neither config.json"),
    ],
)
def test_compare_stops_before_it_measures(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["compare", str(tmp_path), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_too_little_text_is_refused_at_once(llama, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("Hi")
    given = ["--text", str(tmp_path / "a.txt"), "--json", str(tmp_path / "a.json")]
    assert cli.main(["compare", llama, *given]) == 1
    assert "too little text: at most 2 tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["--version"], f"sglang-accel {metadata.version('sglang-accel-plugins')}"),
        (["serve", "--help"], "--torchao-config"),
    ],
)
def test_version_and_help(arguments, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(arguments)
    assert shown in capsys.readouterr().out


def test_any_text_prints_in_an_ascii_locale(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quant_algo": "FP8", "ignore": ["\\u00e9"]}')
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert rb"Excluded:   \xe9" in subprocess.check_output(
        [*ACCEL, "inspect", tmp_path], env=ascii_only
    )


def test_flags_come_before_the_config_file(tmp_path):
    (tmp_path / "a.yaml").write_text("model: saved\ndevice: cpu\nplugin: [gemlite]\ntp: 4")
    known = host_flags.peek(["--config", str(tmp_path / "a.yaml"), "--tp-size", "2"])
    assert (known.model_path, known.device, known.tp_size) == ("saved", "cpu", 2)
