"""Finding and choosing plugins."""

import json
import pickle
import subprocess
import sys
import uuid
from importlib.metadata import EntryPoint

import pytest
import torch

from sglang_accel_plugins import (
    AccelError,
    Checkpoint,
    EngineInfo,
    LinearLayer,
    ModelFiles,
    Option,
    Settings,
)
from sglang_accel_plugins.core.active_plugins import ActivePlugins
from sglang_accel_plugins.core.manager import Manager
from sglang_accel_plugins.core.report import Count, describe, join_stages
from sglang_accel_plugins.settings import read_settings
from tests.support import packages

GEMLITE = EntryPoint("gemlite", "sglang_accel_plugins.gemlite", "")
ENGINE = EngineInfo("cpu", torch.float32, None, False)


@pytest.fixture
def beside_gemlite(tmp_path, monkeypatch):
    def make(source, name="other"):
        module = f"plugin_{uuid.uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(f"from sglang_accel_plugins import *\n{source}")
        monkeypatch.syspath_prepend(tmp_path)
        return Manager([GEMLITE, EntryPoint(name, module, "")])

    return make


def chosen(manager, **values):
    return [plugin.name for plugin in manager.select(read_settings(values, manager.options))]


def test_selection(beside_gemlite):
    manager = beside_gemlite(packages.SCALER)
    assert chosen(manager) == chosen(manager, torchao_config="") == []
    assert chosen(manager, torchao_config="gemlite-4-64") == ["gemlite"]
    assert chosen(manager, plugin=" other, gemlite,") == ["gemlite", "other"]
    assert chosen(manager, plugin="Other", torchao_config="GemLite-4-64") == ["gemlite", "other"]
    assert chosen(manager, down_factor=0) == ["other"]
    assert chosen(manager, torchao_config="gemlite-4-64", no_plugin=("gemlite",)) == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"plugin": "gemlit"}, "Unknown plugin 'gemlit'. Installed plugins: gemlite, other."),
        ({"no_plugin": ["x"]}, "Unknown plugin 'x'"),
        ({"plugin": "other", "no_plugin": "other"}, "Both --plugin and --no-plugin"),
        ({"plugin": True}, "plugin takes a plugin's name or a list"),
        ({"torchao_config": 4}, "torchao_config takes a str, not 4"),
        ({"down_factor": True}, "down_factor takes a float, not True"),
        ({"torchao_config": "int3"}, "'int3' turns on no plugin .* Valid gemlite schemes"),
    ],
)
def test_bad_requests(beside_gemlite, values, message):
    with pytest.raises(AccelError, match=message):
        chosen(beside_gemlite(packages.SCALER), **values)


def test_plugins_share_an_option(beside_gemlite):
    manager = beside_gemlite("""
accel_options = hookimpl(lambda: [Option("torchao_config", "Or int3.")])
accel_wanted = hookimpl(lambda settings: settings.get("torchao_config") == "int3")
""")
    assert chosen(manager, torchao_config="int3") == ["other"]
    with pytest.raises(AccelError, match=r"Valid gemlite schemes.* Or int3"):
        chosen(manager, torchao_config="int2")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_there", "No module named 'not_there'"),
        ("raise SystemExit('no driver')", "SystemExit: no driver"),
        ("def broken(:", "SyntaxError"),
        ("accel_options = hookimpl(lambda: [Option('My-Flag', '')])", "a name such as my_option"),
        ("accel_options = hookimpl(lambda: [Option('mine', None)])", "needs a help text"),
        ("accel_wanted = hookimpl(lambda settings: 1 / 0)", "accel_wanted raised ZeroDivision"),
        ("accel_linaer = hookimpl(lambda: None)", "unknown hook 'accel_linaer'"),
        ("accel_check = hookimpl(lambda setings: None)", "setings"),
        ("accel_options = hookimpl(lambda: [Option('torchao_config', '', int)])", "another type"),
    ],
)
def test_broken_plugin_stops_only_those_who_ask_for_it(beside_gemlite, source, cause):
    manager = beside_gemlite(source)
    assert chosen(manager, plugin="gemlite") == ["gemlite"]
    with pytest.raises(AccelError, match=f"(?s)The other plugin failed to load: .*{cause}"):
        chosen(manager, plugin="other")


def test_option_of_a_plugin_that_breaks_later_is_not_dropped(beside_gemlite):
    manager = beside_gemlite(f"{packages.SCALER}\naccel_wanted = hookimpl(lambda settings: 1 / 0)")
    with pytest.raises(AccelError, match=r"down_factor belongs to a plugin that failed \(other: "):
        chosen(manager, down_factor=2)


def test_plugin_that_breaks_on_a_checkpoint_leaves_it_to_the_others(tmp_path, monkeypatch):
    source = "from sglang_accel_plugins import *\naccel_checkpoint = hookimpl(lambda files: 1 / 0)"
    (tmp_path / "first_in_line.py").write_text(source)
    (tmp_path / "hf_quant_config.json").write_text('{"quant_algo": "FP8"}')
    monkeypatch.syspath_prepend(tmp_path)
    ours = EntryPoint("modelopt-fp8", "sglang_accel_plugins.modelopt_fp8", "")
    manager = Manager([EntryPoint("a", "first_in_line", ""), ours])
    assert manager.describe(ModelFiles(str(tmp_path)))[0] == "modelopt-fp8"
    assert "accel_checkpoint raised ZeroDivisionError" in manager.broken["a"]


def test_check_of_the_machine_that_raises_is_a_problem(beside_gemlite):
    manager = beside_gemlite("accel_problems = hookimpl(lambda device: 1 / 0)")
    [problem] = manager.plugins["other"].problems("cpu")
    assert problem.blocks
    assert "ZeroDivisionError" in problem.cause


def test_two_plugins_with_one_name(beside_gemlite):
    with pytest.raises(AccelError, match="two installed packages"):
        chosen(beside_gemlite("", name="gemlite"), plugin="gemlite")


def test_switch_that_is_off_is_not_given():
    assert read_settings({"fast": False}, [Option("fast", "", bool)]) == Settings()


def test_plugin_that_takes_no_layer_is_an_error():
    active = ActivePlugins(Manager([GEMLITE]).select(Settings(("gemlite",))), Settings(), ENGINE)
    assert active.offer(LinearLayer("conv", 4, (64,), torch.float32, torch.device("cpu"))) is None
    with pytest.raises(AccelError, match=r"no layer of this model \(fewer than 32 inputs\)"):
        active.check_each_took_some(LinearLayer)


def test_taking_no_layer_of_a_checkpoint_is_an_error_only_for_a_named_plugin():
    def serve(*named):
        settings = Settings(named, checkpoint=Checkpoint("modelopt", "FP8"))
        entry = EntryPoint("modelopt-fp8", "sglang_accel_plugins.modelopt_fp8", "")
        active = ActivePlugins(Manager([entry]).select(settings), settings, ENGINE)
        active.leave_stored("experts")
        active.close_stored({})
        return active.report()["modelopt-fp8"]

    assert (serve()["layers"], serve()["left_alone"]) == (0, {"experts": 1})
    with pytest.raises(AccelError, match=r"no layer of this model \(experts\)"):
        serve("modelopt-fp8")


def test_pipeline_stages_add_up():
    stage = {"p": {"backend": "b", "layers": 4, "left_alone": {"why": 1}, "notes": {"padding": 2}}}
    assert describe(join_stages([stage, stage])) == [
        "accel plugin p: backend=b layers=8; 4 with padding; 2 left alone: why"
    ]
    assert stage["p"]["layers"] == 4


def test_any_count_adds_up_and_nothing_else_does():
    def stage(**details):
        entry = {"layers": 4, "weight_bytes": 10, "left_alone": {}, "notes": {}} | details
        return pickle.loads(pickle.dumps({"p": entry}))  # As it comes from a rank.

    first = stage(experts=Count(3), shapes=4, weight_share=0.5, packed=True)
    last = stage(experts=Count(2), heads=Count(1), shapes=5, weight_share=0.7, packed=True)
    assert json.dumps(join_stages([first, last])["p"]) == (
        '{"layers": 8, "weight_bytes": 20, "left_alone": {}, "notes": {}, "experts": 5, '
        '"shapes": 4, "weight_share": 0.5, "packed": true, "heads": 1}'
    )
    assert type(join_stages([first])["p"]["experts"]) is int


def test_finding_plugins_imports_nothing_heavy():
    code = """
import sys, sglang_accel_plugins.cli, sglang_accel_plugins.core.manager as manager
assert "gemlite" in manager.installed().plugins
print(*{"torch", "triton", "gemlite", "torchao", "sglang"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
