"""What `sglang-accel quantize` reads, and where it may write."""

import json
import re
import tracemalloc

import pytest
import transformers

from sglang_accel_plugins import AccelError, cli
from sglang_accel_plugins.cli import out_folder
from sglang_accel_plugins.cli.compare.accuracy import SCORING_TEXT
from sglang_accel_plugins.quant.algorithms.text_samples import help_topics, tokenize
from sglang_accel_plugins.quant.algorithms.text_samples import read as read_text

CHAT = [{"role": "user", "content": "Hi"}]


def read(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_text(folder / name, 8, 64)


def test_paragraphs_as_windows_saves_them(tmp_path):
    passages = read(tmp_path, "a.TXT", "\ufeffOne\r\ntwo\r\n \r\n\r\nThrée\r\n")
    assert [text.content for text in passages] == ["One\ntwo", "Thrée"]


def test_every_kind_of_record(tmp_path):
    typed = [{"role": "User ", "content": "Hi"}]
    records = [{"Text": "a\u2028b", "id": 1}, "plain", {"messages": CHAT}, typed, {"text": " "}]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    passages = read(tmp_path, "a.jsonl", f"\ufeff{lines}")
    assert [text.content for text in passages] == ["a\u2028b", "plain", CHAT, CHAT]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "x", "neither a .txt nor a .jsonl"),
        ("a.txt", " \n\n", "a.txt holds no text"),
        ("a.txt", "é".encode("latin-1"), "a.txt is not UTF-8"),
        ("a.txt", b"binary\0data", "a.txt is not UTF-8"),
        ("a.jsonl", '"a"\n\n{"text": }', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", json.dumps({"messages": CHAT, "tools": 3}), "line 1: tools should be a list"),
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
    passages = read(tmp_path, "a.txt", "aabbccdd")
    assert tokenizer.batch_decode(tokenize(passages, tokenizer, 2, 2)) == ["aa", "cc"]

    tokenizer.bos_token, tokenizer.add_bos_token = "!", True
    samples = tokenize(passages, tokenizer, 9, 5)
    assert tokenizer.batch_decode(samples) == ["!aabb", "!ccdd"]


def test_chat_goes_through_the_template(llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    passages = read(tmp_path, "a.jsonl", json.dumps(CHAT))
    with pytest.raises(AccelError, match="line 1 has chat messages, but the model has no chat"):
        tokenize(passages, tokenizer, 1, 99)
    tokenizer.chat_template = "<{{ messages[0].role }}>{{ messages[0].content }}"
    assert tokenizer.batch_decode(tokenize(passages, tokenizer, 1, 99)) == ["<user>Hi"]


@pytest.mark.parametrize("as_string", [False, True])
def test_tools_reach_the_template_as_they_do_when_serving(llama, tmp_path, as_string):
    spell = json.dumps if as_string else lambda value: value
    call = {"function": {"name": "add", "arguments": spell({"a": 1})}}
    messages = [*CHAT, {"role": "assistant", "content": None, "tool_calls": [call]}]
    record = {"messages": messages, "tools": spell([{"function": {"name": "add"}}])}
    record["chat_template_kwargs"] = {"mood": "calm"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = (
        "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.a }} "
        "{{ messages[1].content + mood }}"
    )
    passages = read(tmp_path, "a.jsonl", json.dumps(record))
    assert tokenizer.batch_decode(tokenize(passages, tokenizer, 1, 99)) == ["add 1 calm"]


@pytest.mark.parametrize(
    ("name", "line"),
    [("a.txt", "{} "), ("a.txt", "{}\n"), ("a.txt", "{}\n\n"), ("a.jsonl", '"{}"\n')],
    ids=["one line", "no blank line", "short paragraphs", "short records"],
)
def test_a_large_file_gives_full_samples_in_little_memory(llama, tmp_path, name, line):
    sentence = "Sentence {:06} of a long file, which goes on and on for some megabytes."
    (tmp_path / name).write_text("".join(line.format(sentence.format(n)) for n in range(30_000)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tracemalloc.start()
    samples = tokenize(read_text(tmp_path / name, 4, 256), tokenizer, 4, 256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / name).stat().st_size / 2
    assert [len(sample) for sample in samples] == [256] * 4
    numbers = [int(re.search(r"\d{6}", text)[0]) for text in tokenizer.batch_decode(samples)]
    assert numbers[0] < 7000 < numbers[2] < 22_000 < numbers[3]


def test_the_scoring_text_shares_no_phrase_with_the_calibration_text():
    def phrases(passages):
        words = re.findall(r"\w+", " ".join(text.content for text in passages).lower())
        return {tuple(words[n : n + 6]) for n in range(len(words) - 5)}

    scored = phrases(read_text(SCORING_TEXT, 32, 256))
    assert len(scored) > 5000
    assert not scored & phrases(help_topics(chat=False))


def test_force_never_replaces_the_source_or_other_files(tmp_path, capsys):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"quantization_config": {"bits": 4}}')
    (tmp_path / "notes").write_text("mine")
    for out, message in {
        ".": "would replace",
        "model": "would replace",
        "notes": "is no checkpoint that quantize writes",
        "new": "is already quantized",
    }.items():
        assert cli.main(["quantize", str(tmp_path / "model"), str(tmp_path / out), "--force"]) == 1
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "notes"]


def test_force_never_replaces_what_the_source_links_to(tmp_path, capsys):
    source, out = tmp_path / "model", tmp_path / "out"
    for file in (out / "hf_quant_config.json", out / "original" / "model.safetensors"):
        file.parent.mkdir()
        file.write_text("{}")
    source.mkdir()
    (tmp_path / "between").symlink_to(file)
    (source / "model.safetensors").symlink_to("../between")
    assert cli.main(["quantize", str(source), str(out), "--force"]) == 1
    assert f"would replace {source / 'model.safetensors'}" in capsys.readouterr().err


def test_a_loop_of_links_is_one_line(llama, tmp_path, capsys):
    (loop := tmp_path / "loop").symlink_to("loop")
    assert cli.main(["quantize", llama, str(loop)]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "Too many levels of symbolic links" in line


@pytest.mark.parametrize(
    ("config", "algorithm", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "FP8", "for GPT2LMHeadModel cannot load"),
        ({"architectures": ["GraniteMoeHybridForCausalLM"]}, "FP8", "cannot load ModelOpt's"),
        ({"architectures": ["AfmoeForCausalLM"]}, "FP8_PB_WO", "Use --algo"),
        ({"architectures": ["BloomForCausalLM"]}, "FP8", "add --any-architecture"),
    ],
)
def test_what_would_not_load_is_refused_by_its_config(tmp_path, capsys, config, algorithm, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cli.main(["quantize", str(tmp_path), str(tmp_path / "a"), "--algorithm", algorithm]) == 1
    assert cause in capsys.readouterr().err


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def contents(folder):
    files = (f for f in folder.rglob("*") if f.is_file() and f.name != out_folder.MANIFEST)
    return {str(file.relative_to(folder)): file.read_text() for file in files}


@pytest.mark.parametrize("has_manifest", [True, False], ids=["ours", "without a manifest"])
def test_only_what_we_wrote_is_deleted(tmp_path, has_manifest):
    out, shard = tmp_path / "out", "model-00001-of-00002.safetensors"
    with out_folder.writing(out, force=False) as draft:
        write(draft, dict.fromkeys([shard, "config.json", "chat_template.jinja"], "old"))
        write(draft, {"tokenizer.json": "same"})
    if not has_manifest:
        (out / out_folder.MANIFEST).unlink()
    mine = dict.fromkeys([".git/HEAD", "README.md", "adapter_model.safetensors", "a/b.txt"], "mine")
    write(out, mine | {"chat_template.jinja": "edited"})
    new = {"model.safetensors": "new", "config.json": "new", "chat_template.jinja": "new"}
    with out_folder.writing(out, force=True) as draft:
        write(draft, new | {"README.md": "the source's", "tokenizer.json": "same"})
    kept = {"chat_template.jinja.orig": "edited", "tokenizer.json": "same"}
    assert contents(out) == new | mine | kept
    assert list(tmp_path.iterdir()) == [out]


def fill(folder, meanwhile):
    with out_folder.writing(folder, force=False) as draft:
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
    assert sorted(path.name for path in tmp_path.glob("*/*")) == [
        "ours",
        out_folder.MANIFEST,
        "theirs",
    ]
