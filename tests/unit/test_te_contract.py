"""What we use of Transformer Engine, against its real Python source. That is read, not run.

Its compiled extension has no such source. For that, TE's own calls of it are the contract.
"""

import ast
import inspect
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from sglang_accel_plugins.te_overlap import install, userbuffers
from tests.support import packages

OURS = ast.parse(inspect.getsource(userbuffers))
FOLDER = os.environ.get("SGLANG_ACCEL_TEST_TE")
needs_te = pytest.mark.skipif(not FOLDER, reason="needs TE's source, which ci/test installs")


def te_module(name):
    path = Path(FOLDER, *name.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def calls(tree, name):
    """Of a function, or of a method of any object."""
    return [c for c in nodes(tree, ast.Call) if ast.unparse(c.func).rpartition(".")[2] == name]


def definition(module, name):
    tree = te_module(module)
    for node in tree.body:
        if getattr(node, "name", None) == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.level == 1 and node.names[0].name == "*":
            inner = f"{module}.{node.module}"
            if f"'{name}'" in ast.unparse(te_module(inner)):  # In its __all__.
                return definition(inner, name)
    raise AssertionError(f"{module} has no {name}")


def check_arguments(call, function):
    """Catch-all parameters do not count: they would swallow a name that TE has dropped."""
    taken = function.args
    positional = [a.arg for a in taken.args if a.arg not in ("self", "cls")]
    required = set(positional[: len(positional) - len(taken.defaults)])
    required |= {a.arg for a, d in zip(taken.kwonlyargs, taken.kw_defaults, strict=True) if not d}
    assert len(call.args) <= len(positional)
    given = {*positional[: len(call.args)], *(keyword.arg for keyword in call.keywords)}
    assert required <= given <= {*positional, *(a.arg for a in taken.kwonlyargs)}


@needs_te
def test_version():
    (found,) = metadata.distributions(name="transformer-engine", path=[FOLDER])
    assert found.version.startswith(f"{install.VERSION}.")


@needs_te
def test_python_names_and_arguments():
    imports = [i for i in nodes(OURS, ast.ImportFrom) if i.module.startswith("transformer_engine")]
    checked = set()
    for module, name in ((i.module, alias.name) for i in imports for alias in i.names):
        found = definition(module, name)
        for call in calls(OURS, name):
            makers = [f for f in found.body if getattr(f, "name", "") == "__new__"]
            check_arguments(call, makers[0] if makers else found)
            checked.add(name)
        members = {target.id for a in nodes(found, ast.Assign) for target in nodes(a, ast.Name)}
        for attribute in nodes(OURS, ast.Attribute):
            if ast.unparse(attribute.value) == name:
                assert attribute.attr in members
                checked.add(name)
    assert checked == {"general_gemm", "Float8TensorStorage", "DType"}


@needs_te
def test_extension_names_and_arguments():
    theirs = te_module("transformer_engine.pytorch.module.base")

    def names(tree):
        return {n for a in nodes(tree, ast.Attribute) if (n := ast.unparse(a)).startswith("tex.")}

    assert "tex.CommOverlapP2P" in names(OURS) <= names(theirs)
    ours = [c for c in nodes(OURS, ast.Call) if ast.unparse(c.func).startswith(("tex.", "buffer."))]
    assert {"copy_into_buffer", "get_buffer", "CommOverlap"} <= {call.func.attr for call in ours}
    for call in ours:
        keywords = {keyword.arg for keyword in call.keywords}
        assert any(
            len(call.args) == len(own.args) and keywords <= {k.arg for k in own.keywords}
            for own in calls(theirs, call.func.attr)
        ), ast.unparse(call)


def diagnose(folder):
    """What `doctor` says of the plugin, and the error of `--te-backend te` on a GPU."""
    code = """
import dataclasses, json
from sglang_accel_plugins import AccelError, EngineInfo, Settings, te_overlap
problems = [dataclasses.asdict(problem) for problem in te_overlap.accel_problems("cpu")]
settings = Settings(options=(("te_backend", "te"),))
try:
    te_overlap.accel_check(settings, EngineInfo("cuda", None, None, False))
except AccelError as error:
    print(json.dumps([problems, str(error)]))
"""
    env = os.environ | {"PYTHONPATH": str(folder)}
    problems, error = json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))
    assert not any(problem["blocks"] for problem in problems)
    assert all(problem["fix"] in error for problem in problems)
    return error


@needs_te
def test_install_with_only_the_python_part():
    error = diagnose(FOLDER)
    assert "no core and no torch extension" in error
    assert "pip install --no-build-isolation 'transformer-engine[pytorch,core-cu13]==2.21" in error


# TE 2.21.0 raises these. Its core is too large to install here, at 370 MB.
OLD_CUBLAS = 'OSError("te.so: undefined symbol: cublasLtGroupedMatrixLayoutInit_internal")'
NO_EXTENSION = 'FileNotFoundError("Could not find shared object file for Transformer Engine torch")'


@pytest.mark.parametrize(
    ("version", "raised", "said"),
    [
        ("2.21.0", OLD_CUBLAS, ["'nvidia-cublas>=13.2,<14'", "has no torch extension"]),
        ("2.21.0", NO_EXTENSION, ["has no torch extension", "--no-build-isolation"]),
        ("2.21.0", 'AssertionError("version mismatch")', ["AssertionError: version mismatch"]),
        ("2.2.0", "SystemExit", ["2.2.0 is not supported"]),
    ],
)
def test_broken_install(tmp_path, version, raised, said):
    for name in ("transformer_engine", "transformer_engine_cu13"):
        packages.add(tmp_path, name, version)
    (tmp_path / "transformer_engine.py").write_text(f"raise {raised}")
    error = diagnose(tmp_path)
    assert all(part in error for part in said), error
