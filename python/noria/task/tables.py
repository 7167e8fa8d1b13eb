"""From the cells of a table, delimited or in a workbook, to rows: which line is the header, and which are not data."""

import itertools
import re
from collections.abc import Iterable, Iterator

from noria._core import BadInput

# The cells of one row that is not blank, with the line at which it starts.
Record = tuple[int, list[str]]
# How far down a header may be.
HEADER_LINES = 20
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum)\s*:?", re.IGNORECASE)
_FIGURE = re.compile(r"[\W\d]*|=.*")
_RULE = re.compile(r"\s*:?-{3,}:?\s*")
_FENCE = "```"


def has_column(values: Iterable[str], name: str) -> bool:
    return name.casefold() in _spelling(values)


def fits(values: list[str], header: list[str]) -> bool:
    """Whether there is a value for each named column, and none beyond the header."""
    if len(values) == len(header):
        return True
    reaches = not any(name.strip() for name in header[len(values) :])
    return reaches and not any(value.strip() for value in values[len(header) :])


def split_at_header(records: Iterator[Record], known_column: str) -> tuple[list[Record], Record, Iterator[Record]]:
    """The titles, the header and the rest. The header is the first record with that column, or else the very first."""
    top = list(itertools.islice(records, HEADER_LINES)) or [(1, [])]
    place = next((place for place, (_, values) in enumerate(top) if has_column(values, known_column)), 0)
    return top[:place], top[place], itertools.chain(top[place + 1 :], records)


def table_rows(
    records: Iterator[Record], known_column: str, where: str, unit: str = "line"
) -> Iterator[tuple[int, dict[str, str]]]:
    titles, (header_line, header), records = split_at_header(records, known_column)
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise BadInput(f"{where}, {unit} {header_line}: the column {repeated[0]!r} appears twice")
    # Joined files repeat their titles and their header, perhaps with the columns in another order.
    not_data = [_spelling(values) for _, values in titles]
    not_data += [[_FENCE]] if any(values[0].startswith(_FENCE) for _, values in titles) else []
    by_spelling = {name.casefold(): name for name in names}
    columns = _spelling(names)
    # Most rows are cleared by their first value alone.
    suspects = {"", *columns, *itertools.chain(*not_data)}
    line, values = header_line, header
    for line, values in records:
        is_plain = line > header_line + 1 and values[0].strip().casefold() not in suspects
        spelling = [] if is_plain else _spelling(values)
        if spelling == columns and len(set(columns)) == len(columns):
            names = [by_spelling.get(value.strip().casefold(), "") for value in values]
        elif spelling in not_data or (line == header_line + 1 and all(map(_RULE.fullmatch, spelling))):
            continue
        elif fits(values, names):
            # A column without a name is a spreadsheet's margin or a table's index.
            yield line, {name: value for name, value in zip(names, values, strict=False) if name}
        else:
            raise BadInput(
                f"{where}, {unit} {line}: {len(values)} values for the {len(columns)} columns {[*filter(None, names)]} "
                f"of {unit} {header_line}; a value that contains the delimiter must be in double quotes"
            )
    if line > header_line and _is_totals(values):
        raise BadInput(
            f"{where}, {unit} {line}: the last row, {values!r:.80}, looks like a row of totals; "
            "delete it, or move it up if it is data"
        )


def _spelling(values: Iterable[str]) -> list[str]:
    return sorted(filter(None, (value.strip().casefold() for value in values)))


def _is_totals(values: list[str]) -> bool:
    words = [value.strip() for value in values if not _FIGURE.fullmatch(value)]
    return len(values) > 1 and len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))
