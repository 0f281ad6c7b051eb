"""The text that a model is calibrated or scored on: the user's, or a built-in one."""

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sglang_accel_plugins import reading
from sglang_accel_plugins.errors import AccelError

LARGEST_FILE = 256 << 20
_Item = TypeVar("_Item")


class Text(NamedTuple):
    place: str
    """Where it stands, for errors."""
    content: str | list[dict[str, Any]]
    """Plain text, or chat messages."""


def read(path: Path) -> list[Text]:
    """Each paragraph of a .txt file, or each line of a .jsonl file."""
    kind = path.suffix.lower()
    if kind not in (".txt", ".jsonl"):
        raise AccelError(f"{path} is neither a .txt nor a .jsonl file.")
    try:
        data = reading.read_bytes(path, LARGEST_FILE)
        whole = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        if "\0" in whole:
            raise UnicodeError("it has null bytes")
    except UnicodeError as error:
        raise AccelError(f"{path} is not UTF-8 text: {error}. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise AccelError(f"Cannot read {path}: {error}.") from None
    if kind == ".txt":
        texts = [Text(str(path), part.strip()) for part in re.split(r"\n\s*\n", whole)]
    else:
        lines = enumerate(whole.split("\n"), 1)
        texts = [_record(f"{path}, line {number}", line) for number, line in lines if line.strip()]
    if not (texts := [text for text in texts if text.content]):
        raise AccelError(f"{path} holds no text.")
    return texts


def _record(place: str, line: str) -> Text:
    try:
        record = reading.parse_json(line)
    except json.JSONDecodeError as error:
        raise AccelError(f"{place} is not valid JSON: {error.msg}.") from None
    except ValueError as error:
        raise AccelError(f"Cannot read {place}: {error}.") from None
    if isinstance(record, dict):
        fields = {key.lower(): value for key, value in record.items()}
        record = fields.get("messages") or fields.get("text")
    if isinstance(record, str):
        return Text(place, record if record.strip() else "")
    if isinstance(record, list) and all(map(_is_message, record)):
        # Many templates drop a message whose role they do not know.
        return Text(place, [turn | {"role": turn["role"].strip().lower()} for turn in record])
    raise AccelError(
        f'{place} should be {{"text": "..."}} or {{"messages": [{{"role": "...", "content": '
        '"..."}, ...]}.'
    )


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or "tool_calls" in message)
    )


def built_in(chat: bool) -> list[Text]:
    """Python's own help topics. With `chat`, every second one is an assistant's answer."""
    from pydoc_data.topics import topics

    texts = []
    for number, name in enumerate(sorted(topics)):
        messages = [
            {"role": "user", "content": f"Please explain {name} in Python."},
            {"role": "assistant", "content": topics[name]},
        ]
        texts.append(Text("The built-in text", messages if chat and number % 2 else topics[name]))
    return texts


def tokenize(
    texts: Sequence[Text] | None, tokenizer: Any, count: int, length: int
) -> list[list[int]]:
    """At most `count` samples of at most `length` tokens, from all over the texts.

    A long text gives several. Each starts as a request does, since a model's first token is often
    where its activations are largest.
    """
    start = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    samples = []
    for text in _spread(texts or built_in(bool(tokenizer.chat_template)), count):
        tokens = _tokens(text, tokenizer)
        tokens = tokens[len(start) :] if tokens[: len(start)] == start else tokens
        step = max(length - len(start), 1)
        samples += [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    if not samples:
        raise AccelError("The text gives no tokens. Check the model's tokenizer.")
    return _spread(samples, count)


def _tokens(text: Text, tokenizer: Any) -> list[int]:
    content = text.content
    if not isinstance(content, str) and not tokenizer.chat_template:
        raise AccelError(f"{text.place} has chat messages, but the model has no chat template.")
    try:
        if not isinstance(content, str):
            content = tokenizer.apply_chat_template(content, tokenize=False)
        return list(tokenizer.encode(content, add_special_tokens=False, verbose=False))
    except Exception as error:  # A template may raise whatever it likes.
        raise AccelError(f"{text.place} was refused by the model's tokenizer: {error}") from None


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]
