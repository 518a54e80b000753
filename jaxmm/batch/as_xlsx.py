"""Writes a table as an Excel workbook, a row at a time. Text stays text, and numbers numbers."""

import re
from decimal import Decimal
from functools import cache
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jaxmm.batch.replacing import replacing
from jaxmm.batch.table import Cell, Number, Table
from jaxmm.common.progress import warn
from jaxmm.errors import SettingsError

MOST_ROWS = 2**20 - 1  # of a sheet, under its names
MOST_COLUMNS = 2**14
_MOST_CHARACTERS = 2**15 - 1  # of a cell, in UTF-16
_MOST_DIGITS = 15  # that a spreadsheet keeps of a number
_MOST_DECIMALS = 30  # that it can show
_USUAL_NUMBER = re.compile(
    r"-?[0-9]{1,300}(\.(?P<decimals>[0-9]{1,300}))?|.{1,20}[eE][+-]?[0-9]{1,2}"
)
_WIDTH = 22  # of a column, in characters


def write_xlsx(table: Table, path: Path) -> None:
    """Warns of whatever is past the format's limits."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    names = table.names[:MOST_COLUMNS]
    if len(table.names) > MOST_COLUMNS:
        first = table.names[MOST_COLUMNS]
        warn(f"A sheet holds {MOST_COLUMNS:,} columns, so {path.name} lacks those from {first} on.")
    with replacing(path) as new, TemporaryDirectory() as scratch:
        book = Workbook(new, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        writer = _Writer(book, names, path.name)
        rows = table.rows()
        writer.add_sheet(islice(rows, MOST_ROWS))
        for row in rows:
            warn(f"A sheet holds {MOST_ROWS:,} results, so another one starts with {row[0]}.")
            writer.add_sheet(chain([row], islice(rows, MOST_ROWS - 1)))
        try:
            book.close()
        except FileCreateError as error:
            raise SettingsError(f"Cannot write {path}: {error.args[0].strerror}.") from None


class _Writer:
    def __init__(self, book: Any, names: list[str], file_name: str) -> None:
        self._book = book
        self._names = names
        self._file_name = file_name
        self._style = cache(lambda **options: book.add_format(options))

    def add_sheet(self, rows: Any) -> None:
        sheet = self._book.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(self._names) - 1, _WIDTH)
        for number, row in enumerate(chain([self._names], rows)):
            for column, (name, cell) in enumerate(zip(self._names, row, strict=False)):
                if problem := self._write(sheet, number, column, cell):
                    warn(f"In {self._file_name}, the {name:.80} of {row[0]!s:.200} {problem}.")

    def _write(self, sheet: Any, row: int, column: int, cell: Cell) -> str | None:
        """Returns what was wrong with the cell, if anything."""
        if isinstance(cell, bool):
            sheet.write_boolean(row, column, cell)
        elif isinstance(cell, Number) and (shown := _number_format(cell)):
            sheet.write_number(row, column, float(cell), self._style(num_format=shown))
        elif cell is not None:
            units = cell.encode("utf-16-le", "backslashreplace")
            text = units[: 2 * _MOST_CHARACTERS].decode("utf-16-le", "ignore")
            self._write_text(sheet, row, column, text)
            if len(units) > 2 * _MOST_CHARACTERS:
                return f"is cut at the {_MOST_CHARACTERS:,} characters that a cell holds"
            if isinstance(cell, Number):
                return "is text, since a spreadsheet would round that number"
        return None

    def _write_text(self, sheet: Any, row: int, column: int, text: str) -> None:
        style = self._style(num_format="@", bold=row == 0)
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for XML
            sheet.write_rich_string(row, column, text[0], style, text[1:], style)
        else:
            sheet.write_string(row, column, text, style)


def _number_format(number: Number) -> str | None:
    """The one that shows it as it was written. None if a spreadsheet cannot hold it."""
    match = _USUAL_NUMBER.fullmatch(number)
    if not match:
        return None
    digits = "".join(map(str, Decimal(number).as_tuple().digits)).rstrip("0")
    if len(digits) > _MOST_DIGITS:
        return None
    decimals = len(match["decimals"] or "")
    if "e" in number.lower() or decimals > _MOST_DECIMALS:
        return "General"
    return f"0.{'0' * decimals}" if decimals else "0"
