"""Cuts a text or JSON Lines file into windows of tokens."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from hf_sparse.cli.textfiles import read_lines

DEFAULT_LENGTH = 512

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CHARACTERS_PER_TOKEN = 8  # A first guess at how much of a long file to read.
_SPARE_TOKENS = 64  # Tokens just before a cut may differ from those of the whole text.


def window_length(config: Any, asked: int | None) -> int:
    most = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
    if asked and asked > most > 0:
        raise ValueError(f"The model takes {most} tokens at most. Pass --length {most} or less.")
    return asked or (min(DEFAULT_LENGTH, int(most)) if 0 < most < math.inf else DEFAULT_LENGTH)


def read_windows(path: Path, tokenizer: Any, length: int, count: int | None) -> torch.Tensor:
    """The first `count` whole windows, or all. A text shorter than one is one short window."""
    before, after = _special_tokens(tokenizer)
    width = length - len(before) - len(after)
    if width < 1:
        raise ValueError(f"Special tokens fill a window of {length}. Pass a larger --length.")
    tokens = _first_tokens(_texts(path, tokenizer), tokenizer, width * (count or math.inf))
    if not tokens:
        raise ValueError(f"{path} has no text. Give a file with some.")
    starts = range(0, max(1, len(tokens) - width + 1), width)[:count]
    return torch.tensor([before + tokens[start : start + width] + after for start in starts])


def _encode(tokenizer: Any, text: str, special: bool = False) -> list[int]:
    return tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts around a text, which the model expects in every window."""
    plain, marked = _encode(tokenizer, "a"), _encode(tokenizer, "a", special=True)
    at = next((i for i in range(len(marked)) if marked[i : i + len(plain)] == plain), None)
    return ([], []) if at is None else (marked[:at], marked[at + len(plain) :])


def _first_tokens(texts: Iterable[str], tokenizer: Any, wanted: float) -> list[int]:
    pieces, size, enough = [], 0, (wanted + _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN
    for text in texts:
        pieces.append(text)
        size += len(text)
        while size >= enough:
            tokens = _encode(tokenizer, "".join(pieces)[: int(enough)])
            if len(tokens) >= wanted + _SPARE_TOKENS:
                return tokens
            enough *= 2
    whole = "".join(pieces)
    return _encode(tokenizer, whole) if whole.strip() else []


def _texts(path: Path, tokenizer: Any) -> Iterator[str]:
    lines, ahead = itertools.tee(read_lines(path))
    first = next((line for line in ahead if line.strip()), "")
    del ahead  # Or it would hold on to every line.
    if path.suffix.lower() not in _JSON_SUFFIXES and not _is_json_object(first):
        yield from lines
        return
    separator = ""
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield separator + _record_text(line, tokenizer, f"{path}, line {number}")
            separator = "\n\n"


def _is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _record_text(line: str, tokenizer: Any, where: str) -> str:
    remedy = 'Write one {"text": "..."} or {"messages": [...]} a line.'
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where} is not JSON: {error.msg}. {remedy}") from None
    fields = {k.lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    if isinstance(text := fields.get("text", record), str):
        return text
    if not isinstance(fields.get("messages"), list):
        raise ValueError(f"{where} has no text. {remedy}")
    if not tokenizer.chat_template:
        raise ValueError(f'{where} is a chat, but the model has no chat template. Give "text".')
    return tokenizer.apply_chat_template(fields["messages"], tokenize=False)
