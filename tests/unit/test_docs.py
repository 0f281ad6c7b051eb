"""The manual says what the code does."""

import inspect
import re
import runpy
import shlex
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import sglang_accel_plugins
from sglang_accel_plugins import cli, hookspecs

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(sglang_accel_plugins.__file__).parent
OUTSIDE_DOCS = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")]
PAGES = {page: page.read_text() for page in (*OUTSIDE_DOCS, *sorted(ROOT.glob("docs/*.md")))}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def without_code(text):
    return re.sub(r"```.*?```", "", text, flags=re.S)


def test_the_page_of_flags_is_current():
    made = runpy.run_path(str(ROOT / "docs" / "make_flags.py"))["page"]()
    assert PAGES[ROOT / "docs" / "flags.md"] == made, (
        "Run: python docs/make_flags.py > docs/flags.md"
    )


def test_the_guide_shows_every_hook_with_its_arguments():
    guide = PAGES[ROOT / "docs" / "writing-a-plugin.md"]
    shown = re.findall(r"^\| `(accel_\w+)\((.*?)\)`", guide, re.M)
    assert {name: set(re.findall(r"\w+", arguments)) for name, arguments in shown} == {
        name: set(inspect.signature(hook).parameters)
        for name, hook in vars(hookspecs).items()
        if name.startswith("accel_")
    }


def anchors(page):
    headings = re.findall(r"^#+ (.*)", without_code(page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = (page.parent / file).resolve() if file else page
    # ci/test runs away from the source, so look for source files in the installed package.
    if target.is_relative_to(ROOT / PACKAGE.name):
        target = PACKAGE.parent / target.relative_to(ROOT)
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_to_pages_and_files_lead_somewhere():
    links = [
        (page, link)
        for page, text in PAGES.items()
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", without_code(text))
    ]
    assert len(links) > 50
    assert [(page, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_commands_in_the_manual_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts = "".join(block for text in PAGES.values() for block in blocks(text, "sh"))
    commands = re.findall(r"^sglang-accel (.*)", scripts.replace("\\\n", " "), re.M)
    assert len(commands) > 8
    for name, *arguments in (shlex.split(command, comments=True) for command in commands):
        if hasattr(cli.COMMANDS[name], "new_parser"):
            parser = cli.COMMANDS[name].new_parser()
            _, for_sglang = parser.parse_known_args(arguments)
            assert parser.usage or not for_sglang, (name, for_sglang)


def test_the_extras_leave_sglangs_pins_alone():
    """ci/test installs all extras but te-overlap after SGLang, as users do."""
    if metadata.version("sglang") != "0.5.23" or not any(metadata.distributions(name="gemlite")):
        pytest.skip("needs the environment of ci/test")
    needs = map(Requirement, metadata.requires("sglang"))
    pins = {n.name: n.specifier for n in needs if not n.marker or n.marker.evaluate({"extra": ""})}
    assert str(pins["torch"]).startswith("==")
    for name, pin in pins.items():
        assert pin.contains(metadata.version(name), prereleases=True), name
