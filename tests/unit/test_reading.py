"""Config, YAML and text files: as people save them, and past the limits."""

import json
import time
from pathlib import Path

import pytest

from sglang_accel_plugins import AccelError, ModelFiles
from sglang_accel_plugins.host import config_file
from sglang_accel_plugins.quant.algorithms import text_samples

SAVED = pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
LINE_ENDS = pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n\n"])


def save(path, lines, end="\n", encoding="utf-8"):
    path.write_bytes(end.join(lines).encode(encoding))
    return path


def read_yaml(folder, *lines, **style):
    return config_file.read(str(save(folder / "serve.yaml", lines, **style)))


@SAVED
@LINE_ENDS
def test_yaml(tmp_path, encoding, end):
    lines = ["---", "# für uns", "Torchao_Config: int8wo ", "PLUGIN:", "- flashinfer", "tp-size: 2"]
    assert read_yaml(tmp_path, *lines, "te-backend:", end=end, encoding=encoding) == {
        "torchao-config": "int8wo",
        "plugin": ["flashinfer"],
        "tp-size": 2,
    }


def test_keys_of_the_host_stay_as_they_are(tmp_path):
    assert read_yaml(tmp_path, "TP_Size: 2", "dtype:") == {"TP_Size": 2, "dtype": None}
    assert read_yaml(tmp_path, "# nothing") == {}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["plugin: gemlite", "Plugin: flashinfer"], "has plugin twice"),
        (["plugin: gemlite", "plugin: flashinfer"], "has plugin twice"),
        (["plugin:", "\t- gemlite"], "Cannot read .*serve.yaml: .* line 2"),
        (["!!int"], "Cannot read .*serve.yaml"),
        (["- plugin"], "a line such as `tp-size: 2`"),
        (["on: 1"], "a line such as `tp-size: 2`"),
        (["plugin: !!python/name:os.getcwd"], "could not determine a constructor"),
        (["#" * (256 << 10), ""], "larger than 256 KiB"),
        (["a: " + "[" * 32 + "]" * 32], "nests deeper than 32 levels"),
        (["a: " + "[" * 99_999], "nests deeper than 32 levels"),
        (["a: &a [*a]"], "nests deeper than 32 levels"),
        (
            ["0: &0 {a: 1}", *(f"{n + 1}: &{n + 1} {{<<: [{f'*{n},' * 9}]}}" for n in range(9))],
            "more than 100,000 values",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_yaml_is_refused_at_once(tmp_path, lines, message):
    start = time.process_time()
    with pytest.raises(AccelError, match=message):
        read_yaml(tmp_path, *lines)
    assert time.process_time() - start < 5


@SAVED
@LINE_ENDS
def test_json_lines(tmp_path, encoding, end):
    file = save(tmp_path / "a.JSONL", ['{"TEXT": "Grüße"}', '"二"', ""], end, encoding)
    assert [text.content for text in text_samples.read(file, 8, 64)] == ["Grüße", "二"]


@SAVED
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_paragraphs(tmp_path, encoding, end):
    file = save(tmp_path / "a.txt", ["", "Eins", "zwölf", "\t", "", "Drei"], end, encoding)
    assert [text.content for text in text_samples.read(file, 8, 64)] == ["Eins\nzwölf", "Drei"]


def test_nesting_up_to_the_limit(tmp_path):
    def nested(levels):
        return '{"text": "a", "more": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    readers = {
        "a.jsonl": lambda file: {"text": text_samples.read(file, 8, 64)[0].content},
        "a.json": lambda file: ModelFiles(str(tmp_path)).read_json(file.name),
        "a.yaml": lambda file: config_file.read(str(file)),
    }
    for name, read in readers.items():
        assert read(save(tmp_path / name, [nested(32)]))["text"] == "a"
        with pytest.raises(AccelError, match=f"{name}.*: it nests deeper than 32 levels"):
            read(save(tmp_path / name, [nested(33)]))


def test_size_up_to_the_limit(tmp_path):
    files = ModelFiles(str(tmp_path))
    save(tmp_path / "a.json", [json.dumps({"a": 1}).ljust(32 << 20)])
    assert files.read_json("a.json") == {"a": 1}
    save(tmp_path / "a.json", [json.dumps({"a": 1}).ljust(32 << 20), ""])
    with pytest.raises(AccelError, match="larger than 32 MiB"):
        files.read_json("a.json")


def test_text_without_an_end_or_past_the_limit(tmp_path):
    (tmp_path / "a.txt").symlink_to(Path("/dev/zero"))
    with pytest.raises(AccelError, match="not a regular file"):
        text_samples.read(tmp_path / "a.txt", 8, 64)
    with (tmp_path / "b.txt").open("wb") as file:
        file.truncate((256 << 20) + 1)
    with pytest.raises(AccelError, match="larger than 256 MiB"):
        text_samples.read(tmp_path / "b.txt", 8, 64)
