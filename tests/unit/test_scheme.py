import pytest
import torch

from sglang_accel_plugins import AccelError, EngineInfo, Settings
from sglang_accel_plugins.core import manager, requirements
from sglang_accel_plugins.gemlite.scheme import parse


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("gemlite-32-4-64", (32, 4, 64)),
        ("gemlite-8-4-64", (8, 4, 64)),
        ("gemlite-8-64", (32, 8, 64)),
        ("gemlite-8-8-32", (8, 8, 32)),
        ("gemlite-16-4-1024", (16, 4, 1024)),
        ("gemlite-4-None", (32, 4, None)),
    ],
)
def test_names(name, fields):
    scheme = parse(name)
    assert (scheme.packing, scheme.bits, scheme.group) == fields
    assert parse(str(scheme)) == scheme


@pytest.mark.parametrize(
    "tail",
    [
        "",
        "-4",
        "-4-16",
        "-4-96",
        "-4-0",
        "-3-64",
        "-64-4-64",
        "-32-64",
        "-4-64-",
        "-4-64\n",
        "-4-" + "8" * 5000,
    ],
    ids=lambda tail: repr(tail[:12]),
)
def test_bad_names_list_the_valid_ones(tail):
    with pytest.raises(AccelError, match="packing 8, 16 or 32; bits 4 or 8"):
        parse("gemlite" + tail)


@pytest.mark.parametrize("name", ["gemlite-2-64", "gemlite-8-2-32", "gemlite-2-None"])
def test_two_bits_are_refused(name):
    with pytest.raises(AccelError, match=r"2 bits more than double .* Use gemlite-32-4-64"):
        parse(name)


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (EngineInfo("cuda", torch.float32, None, False), "Use --dtype float16 or bfloat16"),
        (EngineInfo("cpu", torch.float32, "awq", False), r"already quantized \(awq\)"),
        (EngineInfo("cpu", torch.float32, None, True), "--enable-deterministic-inference"),
        (EngineInfo("xpu", torch.float16, None, False), "does not run on 'xpu'"),
    ],
)
def test_engines_that_are_refused(engine, message):
    with pytest.raises(AccelError, match=message):
        manager.installed().plugins["gemlite"].check(Settings(), engine)


@pytest.mark.parametrize(("plugin", "least"), [("gemlite", (8, 0)), ("modelopt-fp8", (8, 9))])
def test_old_gpu(monkeypatch, plugin, least):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    problems = manager.installed().plugins[plugin].problems
    [problem] = problems("cuda")
    assert f"T4 has compute capability 7.5. Use a GPU with 8.{least[1]}" in str(problem)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: least)
    assert not problems("cuda")


def test_missing_library_is_an_error_on_cuda_and_not_in_a_dry_run(monkeypatch):
    real = requirements.installed_version
    monkeypatch.setattr(
        requirements, "installed_version", lambda n: None if n == "gemlite" else real(n)
    )
    plugin = manager.installed().plugins["gemlite"]
    plugin.check(Settings(), EngineInfo("cpu", torch.float16, None, False))
    with pytest.raises(AccelError, match=r"gemlite is missing\. Run: pip install 'gemlite>=0\.6"):
        plugin.check(Settings(), EngineInfo("cuda", torch.float16, None, False))
