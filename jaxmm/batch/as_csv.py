"""Writes a table as CSV, in which no text can run as a formula."""

import csv
import re
from pathlib import Path

from jaxmm.batch.replacing import replacing
from jaxmm.batch.table import Cell, Number, Table

_SIGNS = "=+@\uff1d\uff0b\uff20\uff0d-"  # and their wide forms
_FORMULA = re.compile(rf'[\s\0"]*[{_SIGNS}]')
_NEGATIVE_NUMBER = re.compile(r"-[0-9][0-9.,]*")
# In many countries a spreadsheet parts cells at semicolons, and so takes our quotes for text. Then
# a cell also starts after any semicolon or line break.
_AFTER_A_BREAK = re.compile(r"(?<=[;\r\n])")
# What a formula needs to call a function or a program, or to read another file.
_REACHES_OUT = re.compile(r"[(|\uff08\uff5c]|'[!#]|\][^\]]{0,200}!")


def write_csv(table: Table, path: Path) -> None:
    """In UTF-8 with a byte-order mark, without which Excel would misread accents."""
    with (
        replacing(path) as new,
        new.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_text, table.names))
        for row in table.rows():
            writer.writerow(map(_text, row))


def _text(cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, Number) or _NEGATIVE_NUMBER.fullmatch(cell):
        return cell
    first, *others = _AFTER_A_BREAK.split(cell)
    guard = "'" if _FORMULA.match(cell) else ""
    # A piece that opens a quote can run on into the next ones.
    may_run_on = '"' in cell and bool(_REACHES_OUT.search(cell))

    def guarded(piece: str) -> str:
        runs_on = may_run_on and '"' in piece
        is_dangerous = _FORMULA.match(piece) and (runs_on or _REACHES_OUT.search(piece))
        return f"'{piece}" if is_dangerous else piece

    return "".join([guard, first, *map(guarded, others)])
