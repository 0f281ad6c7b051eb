"""The manual says what the code does."""

import re
import runpy
import shlex
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from sglang_accel_plugins import cli, hookspecs

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def test_the_page_of_flags_is_current():
    made = runpy.run_path(str(ROOT / "docs" / "make_flags.py"))["page"]()
    assert PAGES[ROOT / "docs" / "flags.md"] == made, (
        "Run: python docs/make_flags.py > docs/flags.md"
    )


def test_the_guide_shows_the_example_whole_and_every_hook():
    guide, example = PAGES[ROOT / "docs" / "writing-a-plugin.md"], ROOT / "examples" / "int8-layers"
    files = [example / "pyproject.toml", *sorted(example.glob("int8_layers/*.py"))]
    assert [*blocks(guide, "toml"), *blocks(guide, "python")] == [f.read_text() for f in files]
    assert set(re.findall(r"^\| `(accel_\w+)\(", guide, re.M)) == {
        name for name in vars(hookspecs) if name.startswith("accel_")
    }


def test_links_between_pages_lead_somewhere():
    def anchors(text):
        headings = re.findall(r"^#+ (.*)", text, re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, *link)
        for page, text in PAGES.items()
        for link in re.findall(r"\]\(((?:docs/)?[a-z0-9-]+\.md|)#?([\w-]*)\)", text)
    ]
    assert len(links) > 50
    for page, file, anchor in links:
        target = PAGES[page.parent / file if file else page]
        assert not anchor or anchor in anchors(target), (page.name, file, anchor)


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
