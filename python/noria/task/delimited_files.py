"""The cells of a CSV or TSV file: which delimiter it has, and whether its double quotes enclose values or are text."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from noria._core import BadInput
from noria.task.tables import HEADER_LINES, Record, fits, has_column, split_at_header
from noria.text_files import MAX_LINE_CHARACTERS, format_suffix, read_lines

# Excel's way to name the delimiter.
_SEP_LINE = re.compile(r'"?sep=([,;\t|])"?[,;\t|\s]*', re.IGNORECASE)
_ESCAPED = re.compile(r'"(?:[^"]*"")+[^"]*"')


def read_records(path: Path, known_column: str) -> Iterator[Record]:
    """`known_column` tells which line is the header, and so which delimiter it uses."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    delimiter, header = _find_delimiter(path, known_column)
    if delimiter == "\t" and _quotes_are_text(path, known_column):
        return _unquoted_records(path)
    # A header typed as "a, b" shows that the space is part of the delimiter.
    return _quoted_records(path, delimiter, spaced=f"{delimiter} " in header)


def _find_delimiter(path: Path, known_column: str) -> tuple[str, str]:
    """With the header's line. csv.Sniffer would choose a letter in a file of one column."""
    top = list(itertools.islice(filter(str.strip, read_lines(path)), HEADER_LINES)) or [""]
    delimiters = ",;\t|" if format_suffix(path) == ".csv" else "\t,;|"
    if named := _SEP_LINE.fullmatch(top[0]):
        delimiters, top = named[1], top[1:] or [""]

    def names(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])

    for line in top:
        if fitting := [each for each in delimiters if has_column(names(line, each), known_column)]:
            return max(fitting, key=lambda each: len(names(line, each))), line
    return max(delimiters, key=lambda each: len(names(top[0], each))), top[0]


def _quoted_records(path: Path, delimiter: str, spaced: bool = False) -> Iterator[Record]:
    reader, line = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=spaced, strict=True), 1
    try:
        for values in reader:
            if _is_content(line, values):
                yield line, values
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {line}: not CSV ({error}); look for a stray double quote") from None


def _unquoted_records(path: Path) -> Iterator[Record]:
    records = enumerate((line.removesuffix("\n").split("\t") for line in read_lines(path)), start=1)
    return (record for record in records if _is_content(*record))


def _is_content(line: int, values: list[str]) -> bool:
    return any(map(str.strip, values)) and not (line == 1 and _SEP_LINE.fullmatch(",".join([*values, ""])))


def _quotes_are_text(path: Path, known_column: str) -> bool:
    """Spreadsheets quote the values in a TSV file as in CSV, while people and most programs quote nothing.

    Quotes are text if each line is then a whole row, and CSV's rules would fail or join some of those rows.
    """
    _, (_, header), records = split_at_header(_unquoted_records(path), known_column)
    prompts = [place for place, name in enumerate(header) if has_column([name], known_column)]
    opens_a_quote = False
    for _, values in records:
        if not fits(values, header) or not all(values[place].strip() for place in prompts):
            return False
        if any(map(_ESCAPED.fullmatch, values)):
            return False
        opens_a_quote |= any(value.startswith('"') for value in values)
    if not opens_a_quote or any(name.startswith('"') for name in header):
        return False
    try:
        for _, values in split_at_header(_quoted_records(path, "\t"), known_column)[2]:
            # In a file of one column, any line is a whole row.
            if not fits(values, header) or (len(header) > 1 and any("\n" in value for value in values)):
                return True
    except BadInput:
        return True
    return False
