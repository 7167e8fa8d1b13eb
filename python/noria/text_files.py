"""The lines of a text file that a person or a spreadsheet has saved: UTF-8, UTF-16 or cp1252, compressed or not."""

import bz2
import gzip
import lzma
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from noria._core import BadInput

MAX_LINE_CHARACTERS = 64 << 20
COMPRESSIONS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# In order of preference, since nearly any bytes are valid cp1252. With more choice, small files are misjudged.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_BLOCK_BYTES = 1 << 16
# No character of these encodings is cut after such a pair of bytes.
_WHOLE_CHARACTERS = re.compile(rb"(?:..)*[^\xd8-\xdb][\x00-\x7f]|", re.DOTALL)
_UNDECODED = re.compile("[\udc80-\udcff]")
# What cp1252 makes of other text: UTF-8's sequences, another alphabet, and another code page's accents within a word.
_NOT_CP1252 = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|([\x80-\xff])(?!\1)[\x80-\xff]{3}|[a-z][\x83\x86-\x8f\xb3\xb9\xbf][a-z]"
)


def format_suffix(path: Path) -> str:
    """Such as `.csv` for `Rows.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_lines(path: Path) -> Iterator[str]:
    """With every kind of line end as "\\n", and no byte-order marks. Throws BadInput, naming the line if it can."""
    opener = COMPRESSIONS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            encoding = _encoding_of(file)
        # Bytes that do not decode are kept as lone surrogates until their line is known.
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), start=1):
                if problem := _problem_with(line, number, encoding):
                    raise BadInput(f"{path}, line {number}: {problem}")
                # Files that were joined with `cat` have a mark at each joint.
                yield line.removeprefix("\ufeff")
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _encoding_of(file: IO[bytes]) -> str:
    from charset_normalizer import from_bytes

    # A file may be larger than memory, and its plain ASCII says nothing.
    sample = next((block for block in iter(lambda: file.read(_BLOCK_BYTES), b"") if not block.isascii()), b"")
    sample += file.read(_BLOCK_BYTES)
    if file.read(1) and (whole := _WHOLE_CHARACTERS.match(sample)):
        sample = whole[0]
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    return min((match.encoding for match in matches), key=_ENCODINGS.index, default=_ENCODINGS[0])


def _problem_with(line: str, number: int, encoding: str) -> str | None:
    if len(line) == MAX_LINE_CHARACTERS:
        return f"longer than {MAX_LINE_CHARACTERS} characters"
    if number == 1 and "\0" in line:
        return "not text, or UTF-16 without a byte-order mark; save the file as UTF-8"
    if not line.isascii() and (
        _UNDECODED.search(line) or (encoding == "cp1252" and _NOT_CP1252.search(line.encode(encoding)))
    ):
        return "the file is not all in one of UTF-8, UTF-16 and Windows-1252; save it as UTF-8"
    return None
