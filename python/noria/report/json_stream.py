"""The JSON objects of a log, a piece of the file at a time. None stands for a line or an item that is not one."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

PIECE_BYTES = 1 << 16
LONGEST_RECORD = 64 << 20
Found = dict[str, Any] | None
_ARRAY = re.compile(rb'"log_history"\s*:\s*\[|\A(?:\xef\xbb\xbf)?\s*\[(?=\s*[{\]])')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def parse_line(line: bytes) -> Found:
    try:
        found = json.loads(line.removeprefix(codecs.BOM_UTF8).decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def array_start(head: bytes) -> int | None:
    """Where the records begin in a `trainer_state.json` or a bare list, given the file's first piece."""
    match = _ARRAY.search(head)
    return match.end() if match else None


def lines(head: bytes, rest: BinaryIO) -> Iterator[bytes]:
    """With their ends. One that is longer than LONGEST_RECORD comes in parts."""
    *whole, begun = head.split(b"\n")
    yield from (line + b"\n" for line in whole)
    line = begun + rest.readline(LONGEST_RECORD)
    while line:
        yield line
        line = rest.readline(LONGEST_RECORD)


def array_items(head: bytes, rest: BinaryIO) -> Iterator[Found]:
    """One at a time, so that those before a cut are kept."""
    decode, parser = codecs.getincrementaldecoder("utf-8")("replace").decode, json.JSONDecoder()
    text, position = decode(head), 0
    while (gap := _BETWEEN_ITEMS.match(text, position)) and not text.startswith("]", gap.end()):
        try:
            found, position = parser.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            text, position = text[gap.end() :], 0
            more = rest.read(max(PIECE_BYTES, len(text))) if len(text) < LONGEST_RECORD else b""
            if not more:
                yield None
                return
            text += decode(more)
        else:
            yield found if isinstance(found, dict) else None
