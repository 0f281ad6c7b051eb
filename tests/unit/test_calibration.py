"""What `sglang-accel quantize` reads, and where it may write."""

import json

import pytest
import transformers

from sglang_accel_plugins import AccelError, cli
from sglang_accel_plugins.files import new_folder
from sglang_accel_plugins.texts import read as read_text
from sglang_accel_plugins.texts import tokenize

CHAT = [{"role": "user", "content": "Hi"}]


def read(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_text(folder / name)


def test_paragraphs_as_windows_saves_them(tmp_path):
    texts = read(tmp_path, "a.TXT", "\ufeffOne\r\ntwo\r\n \r\n\r\nThrée\r\n")
    assert [text.content for text in texts] == ["One\ntwo", "Thrée"]


def test_every_kind_of_record(tmp_path):
    typed = [{"role": "User ", "content": "Hi"}]
    records = [{"Text": "a\u2028b", "id": 1}, "plain", {"messages": CHAT}, typed, {"text": " "}]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    texts = read(tmp_path, "a.jsonl", f"\ufeff{lines}")
    assert [text.content for text in texts] == ["a\u2028b", "plain", CHAT, CHAT]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "x", "neither a .txt nor a .jsonl"),
        ("a.txt", " \n\n", "a.txt holds no text"),
        ("a.txt", "é".encode("latin-1"), "a.txt is not UTF-8"),
        ("a.txt", b"binary\0data", "a.txt is not UTF-8"),
        ("a.jsonl", '"a"\n\n{"text": }', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}', 'a.jsonl, line 1 should be {"text"'),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', "line 1 should be"),
    ],
)
def test_bad_text(tmp_path, name, data, message):
    with pytest.raises(AccelError) as error:
        read(tmp_path, name, data)
    assert message in str(error.value)


def test_samples_come_from_all_over_the_text(llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    texts = read(tmp_path, "a.txt", "aabbccdd")
    assert tokenizer.batch_decode(tokenize(texts, tokenizer, 2, 2)) == ["aa", "cc"]

    tokenizer.bos_token, tokenizer.add_bos_token = "!", True
    samples = tokenize(texts, tokenizer, 9, 5)
    assert tokenizer.batch_decode(samples) == ["!aabb", "!ccdd"]


def test_chat_goes_through_the_template(llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    texts = read(tmp_path, "a.jsonl", json.dumps(CHAT))
    with pytest.raises(AccelError, match="line 1 has chat messages, but the model has no chat"):
        tokenize(texts, tokenizer, 1, 99)
    tokenizer.chat_template = "<{{ messages[0].role }}>{{ messages[0].content }}"
    assert tokenizer.batch_decode(tokenize(texts, tokenizer, 1, 99)) == ["<user>Hi"]


def test_force_never_replaces_the_source_or_other_files(tmp_path, capsys):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"quantization_config": {"bits": 4}}')
    (tmp_path / "notes").write_text("mine")
    for out, message in {
        ".": "would replace",
        "model": "would replace",
        "notes": "is no ModelOpt checkpoint",
        "new": "is already quantized",
    }.items():
        assert cli.main(["quantize", str(tmp_path / "model"), str(tmp_path / out), "--force"]) == 1
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "notes"]


def fill(folder, meanwhile):
    with new_folder(folder, replace=False) as draft:
        (draft / "ours").touch()
        meanwhile()


def test_an_interrupted_folder_leaves_nothing(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path / "out", interrupt)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_appeared_meanwhile_is_kept_and_so_is_ours(tmp_path):
    with pytest.raises(OSError, match="The result is in"):
        fill(tmp_path / "out", lambda: (tmp_path / "out" / "theirs").mkdir(parents=True))
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["ours", "theirs"]
