"""The cells of an Excel workbook, as the text that they show."""

import contextlib
import datetime
import re
import warnings
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.task.tables import Record, has_column, split_at_header

SUFFIXES = (".xlsx", ".xlsm")
# Formats such as 000, 0.00 and 0%. Any other gives the number itself.
_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


def read_records(path: Path, known_column: str, split: str) -> Iterator[Record]:
    """Of the sheet that has `known_column`, or among several, of the one that is named `split`."""
    import openpyxl

    # About styles and extensions that it would drop if it saved the file.
    warnings.filterwarnings("ignore", module="openpyxl")
    try:
        with contextlib.ExitStack() as files:
            # A formula's result and the fact that it is a formula are read separately.
            results, formulas = (
                openpyxl.load_workbook(files.enter_context(path.open("rb")), read_only=True, data_only=only)
                for only in (True, False)
            )
            name = _choose_sheet(path, results, known_column, split)
            yield from _checked_records(path, results[name], formulas[name])
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"cannot read {path} as an Excel workbook ({error}); save it as CSV") from None


def _choose_sheet(path: Path, book: Any, known_column: str, split: str) -> str:
    def has_prompts(sheet: Any) -> bool:
        records = enumerate(list(map(_text_of, cells)) for cells in _cells(sheet))
        _, (_, header), _ = split_at_header((record for record in records if any(record[1])), known_column)
        return has_column(header, known_column)

    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    names: list[str] = [sheet.title for sheet in list(filter(has_prompts, visible)) or visible[:1]]
    chosen = [name for name in names if has_column([name], split)] or names
    if len(chosen) > 1:
        raise BadInput(
            f"{path}: the sheets {names} all have a {known_column!r}; "
            "dataset_train_split and dataset_test_split choose one"
        )
    return chosen[0]


def _cells(sheet: Any) -> Iterator[Any]:
    # Some programs write a wrong size, which would cut the table short.
    sheet.reset_dimensions()
    yield from sheet.iter_rows()


def _checked_records(path: Path, results: Any, formulas: Any) -> Iterator[Record]:
    width = 0
    for number, (cells, sources) in enumerate(zip(_cells(results), _cells(formulas), strict=True), start=1):
        for cell, source in zip(cells, sources, strict=True):
            if cell.data_type == "e":
                raise BadInput(f"{path}, cell {cell.coordinate}: it holds the error {cell.value}")
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise BadInput(
                    f"{path}, cell {source.coordinate}: its formula has no result; save the file from a spreadsheet"
                )
        values = list(map(_text_of, cells))
        if any(value.strip() for value in values):
            # A workbook leaves out the empty cells at the end of a row.
            width = max(width, len(values))
            yield number, values + [""] * (width - len(values))


def _text_of(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        # How a workbook spells a carriage return.
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)


def _number_text(value: float, number_format: str) -> str:
    # A spreadsheet keeps 15 digits.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if not (plain := _PLAIN_FORMAT.fullmatch(number_format)):
        return f"{number:f}"
    digits, decimals, percent = plain.groups("")
    shown = (number * (100 if percent else 1)).quantize(Decimal(f"1e-{len(decimals)}"), ROUND_HALF_UP)
    whole, point, fraction = f"{abs(shown):f}".partition(".")
    return f"{'-' * (shown < 0)}{whole.zfill(len(digits))}{point}{fraction}{percent}"
