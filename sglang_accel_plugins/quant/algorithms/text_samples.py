"""The text that a model is calibrated or scored on: the user's, or a built-in one."""

import bisect
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from sglang_accel_plugins.errors import AccelError
from sglang_accel_plugins.utils import reading

MAX_FILE_BYTES = 256 << 20
_CHARACTERS_PER_TOKEN = 10  # Generous: English has about four.
_BUILT_IN = Path(__file__).with_name("calibration.txt")
_SPEAKER = re.compile(r"^(User|Assistant): ", re.MULTILINE)


class Passage(NamedTuple):
    origin: str
    """The file and line, for error messages."""
    content: str | list[dict[str, Any]]
    """Plain text, or chat messages."""
    for_template: Mapping[str, Any] = {}
    """Further arguments for the chat template, such as `tools`."""


def read(path: Path, count: int, length: int) -> list[Passage]:
    """Evenly spaced passages of a file, enough for `count` samples of `length` tokens.

    The whole file is validated, but only those passages are kept in memory.
    """
    window = length * _CHARACTERS_PER_TOKEN
    if not (total := sum(len(str(passage.content)) for passage in _passages(path, window))):
        raise AccelError(f"{path} holds no text.")
    kept, position, spacing = [], 0, total / count
    for passage in _passages(path, window):
        offset, size = position % spacing, len(str(passage.content))
        if offset < window or offset + size > spacing:
            kept.append(passage)
        position += size
    return kept


def _passages(path: Path, max_chars: int) -> Iterator[Passage]:
    """Each paragraph of a .txt file, or each line of a .jsonl file. Long ones come in pieces."""
    kind = path.suffix.lower()
    if kind not in (".txt", ".jsonl"):
        raise AccelError(f"{path} is neither a .txt nor a .jsonl file.")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        if not path.is_file():
            raise ValueError("it is not a regular file")
        with (
            path.open("rb") as data,
            io.TextIOWrapper(data, json.detect_encoding(data.peek())) as file,
        ):
            yield from (_paragraphs if kind == ".txt" else _records)(file, str(path), max_chars)
    except UnicodeError as error:
        raise AccelError(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.") from None
    except AccelError:
        raise
    except (OSError, ValueError) as error:
        raise AccelError(f"Cannot read {path}: {error}.") from None


def _paragraphs(file: IO[str], origin: str, max_chars: int) -> Iterator[Passage]:
    paragraph = ""
    for line in itertools.chain(iter(lambda: file.readline(max_chars), ""), ["\n"]):
        if "\0" in line:
            raise UnicodeError("it has null bytes")
        paragraph += line
        if line.isspace() or len(paragraph) >= max_chars:
            if content := paragraph.strip():
                yield Passage(origin, content)
            paragraph = ""


def _records(file: IO[str], origin: str, max_chars: int) -> Iterator[Passage]:
    for number, line in enumerate(file, 1):
        passage = _record(f"{origin}, line {number}", line) if line.strip() else Passage(origin, "")
        if not isinstance(content := passage.content, str):
            yield from [passage] if content else []
        elif content.strip():
            for first in range(0, len(content), max_chars):
                yield passage._replace(content=content[first : first + max_chars])


def _record(origin: str, line: str) -> Passage:
    try:
        record, fields = reading.parse_json(line), {}
        if isinstance(record, dict):
            fields = {key.lower(): value for key, value in record.items()}
            record = fields.get("messages") or fields.get("text")
        if isinstance(record, str):
            return Passage(origin, record)
        if isinstance(record, list) and all(map(_is_message, record)):
            return Passage(origin, [*map(_as_served, record)], _for_template(fields))
    except json.JSONDecodeError as error:
        raise AccelError(f"{origin} is not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise AccelError(f"Cannot read {origin}: {error}.") from None
    raise AccelError(
        f'{origin} should be {{"text": "..."}} or {{"messages": [{{"role": "...", "content": '
        '"..."}, ...]}.'
    )


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
    )


def _as_served(message: dict[str, Any]) -> dict[str, Any]:
    """Normalize a message as SGLang's chat API does before it applies the template."""
    for call in _nested(message.get("tool_calls"), list, "tool_calls"):
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict) and "arguments" in function:
            function["arguments"] = _nested(function["arguments"], dict, "arguments")
    # Many templates drop a message whose role they do not know.
    role = message["role"].strip().lower()
    return message | {"role": role, "content": message.get("content") or ""}


def _for_template(fields: Mapping[str, Any]) -> dict[str, Any]:
    lists = {key: _nested(fields.get(key), list, key) for key in ("tools", "documents")}
    more = _nested(fields.get("chat_template_kwargs"), dict, "chat_template_kwargs")
    return {key: value for key, value in lists.items() if value} | dict(more)


def _nested(value: Any, kind: type, key: str) -> Any:
    """A list or an object, which APIs and data sets often hold as a string of JSON."""
    value = reading.parse_json(value) if value and isinstance(value, str) else value or kind()
    if not isinstance(value, kind):
        raise ValueError(f"{key} should be {'a list' if kind is list else 'an object'}")
    return value


def built_in(chat: bool) -> list[Passage]:
    """Our own text. With `chat`, its dialogues are messages."""
    passages = []
    for paragraph in _BUILT_IN.read_text(encoding="utf-8").strip().split("\n\n"):
        turns = _SPEAKER.split(paragraph)[1:] if chat else []
        messages = [
            {"role": speaker.lower(), "content": words.strip()}
            for speaker, words in zip(turns[::2], turns[1::2], strict=True)
        ]
        passages.append(Passage("The built-in text", messages or paragraph))
    return passages


def tokenize_built_in(tokenizer: Any, count: int, length: int) -> list[list[int]]:
    try:
        return tokenize(built_in(chat=True), tokenizer, count, length)
    except AccelError:  # There is no chat template, or it wants more than two speakers' words.
        return tokenize(built_in(chat=False), tokenizer, count, length)


def help_topics(chat: bool) -> list[Passage]:
    """Python's own, for FP8's input scales. With `chat`, every second is an assistant's answer."""
    from pydoc_data.topics import topics

    passages = []
    for number, name in enumerate(sorted(topics)):
        messages = [
            {"role": "user", "content": f"Please explain {name} in Python."},
            {"role": "assistant", "content": topics[name]},
        ]
        content = messages if chat and number % 2 else topics[name]
        passages.append(Passage("The built-in text", content))
    return passages


def tokenize(
    passages: Sequence[Passage], tokenizer: Any, count: int, length: int
) -> list[list[int]]:
    """At most `count` samples of at most `length` tokens, spread over the passages.

    Long passages are split, and short ones are joined if there are too many. Each sample starts
    with BOS if requests do, since a model's largest activations are often at the first token.
    """
    start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    step, pieces = max(length - len(start), 1), []
    max_chars = length * _CHARACTERS_PER_TOKEN * (1 + count // len(passages))
    for passage in passages:
        tokens = _tokens(passage, tokenizer, max_chars)
        tokens = tokens[len(start) :] if tokens[: len(start)] == start else tokens
        pieces += [tokens[first : first + step] for first in range(0, len(tokens), step)]
    if not pieces:
        raise AccelError("The text gives no tokens. Check the model's tokenizer.")
    if len(pieces) > count:
        gap = tokenizer.encode("\n\n", add_special_tokens=False)
        pieces = _spread([piece + gap * (len(piece) < step) for piece in pieces], count, step)
    return [start + piece for piece in pieces]


def _tokens(passage: Passage, tokenizer: Any, max_chars: int) -> list[int]:
    origin, content, for_template = passage
    if not isinstance(content, str) and not tokenizer.chat_template:
        raise AccelError(f"{origin} has chat messages, but the model has no chat template.")
    try:
        if not isinstance(content, str):
            content = tokenizer.apply_chat_template(content, **for_template, tokenize=False)
        return list(tokenizer.encode(content[:max_chars], add_special_tokens=False, verbose=False))
    except Exception as error:  # A chat template can raise any exception.
        raise AccelError(f"{origin} was refused by the model's tokenizer: {error}") from None


def _spread(pieces: Sequence[list[int]], count: int, length: int) -> list[list[int]]:
    """Evenly spaced samples. Each starts at a piece, and ends when full or at the next sample."""
    tokens = [*itertools.chain(*pieces)]
    edges = [*itertools.accumulate(map(len, pieces), initial=0)]
    firsts = {edges[bisect.bisect(edges, n * len(tokens) // count) - 1] for n in range(count)}
    spans = itertools.pairwise([*sorted(firsts), len(tokens)])
    return [tokens[first : min(stop, first + length)] for first, stop in spans]
