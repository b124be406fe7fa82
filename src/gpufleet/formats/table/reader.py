"""Tables as people save them, read as text with the line of every row, and written safely for spreadsheets."""

import re
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn, TextIO

import polars as pl

from gpufleet.formats.files import decode, read_bytes
from gpufleet.formats.table.cells import Grid, Vocabulary
from gpufleet.formats.table.extra_rows import totals_rows, units_in_first_row
from gpufleet.formats.table.hints import Hints
from gpufleet.formats.table.text import find_header, read_text
from gpufleet.formats.table.typed import read_json_lines, read_parquet
from gpufleet.formats.table.workbook import read_workbook
from gpufleet.model.errors import InputError

# What a spreadsheet would run as a formula, behind any apostrophes that earlier guarding added.
_FORMULA = r"'*[=+\-@\t\r]"
_PARQUET, _ZIP = b"PAR1", b"PK\x03\x04"
_ROWS_AT_ONCE = 250_000


@dataclass
class Table:
    """Trimmed text cells, null where blank, under normalised column names. `lines` has each row's line number."""

    path: Path
    cells: pl.DataFrame
    lines: pl.Series
    decimal_comma: bool = False  # the delimiter suggests that 1,5 means one and a half
    hints: Hints | None = None  # None for a file that no option can explain
    units: dict[str, str] = field(default_factory=dict)  # of the bare numbers in a column
    counted_in: str = "line"

    def where(self, kept: pl.Series) -> "Table":
        return self if kept.all() else replace(self, cells=self.cells.filter(kept), lines=self.lines.filter(kept))

    def refuse(self, column: str, wrong: pl.Series, advice: str, option: str = "") -> None:
        """Raise an error at the first row for which `wrong` is true, if there is one."""
        if wrong.any():
            self.fail(column, wrong.arg_true()[0], advice, option)

    def fail(self, column: str, row: int, advice: str, option: str = "") -> NoReturn:
        """`option` is another way to settle it."""
        value = self.cells[column][row]
        shown = "is blank" if value is None else f"is '{value!s:.60}'"
        other = f" Or give {option.format(column=column)}." if option and self.hints else ""
        raise InputError(f"{self.path}, {self.counted_in} {self.lines[row]}: {column} {shown}. {advice}{other}")


def read_table(path: Path, known: Collection[str]) -> Table:
    """Text, Excel, Parquet or JSON Lines. The header is the first row with most `known` names, below any titles."""
    return table_in(path, read_content(path), Vocabulary(known))


def read_content(path: Path) -> bytes:
    """A workbook or Parquet as it is, and anything else as UTF-8."""
    data = read_bytes(path)
    return data if is_binary(data) else decode(data, path).encode()


def is_binary(data: bytes) -> bool:
    return data.startswith((_PARQUET, _ZIP))


def table_in(path: Path, content: bytes, vocabulary: Vocabulary, hints: Hints | None = None) -> Table:
    if content.startswith(_PARQUET):
        return tidy(path, read_parquet(path, content), vocabulary, hints, counted_in="row")
    if content.startswith(_ZIP):
        return tidy(path, read_workbook(path, content, vocabulary, hints), vocabulary, hints, counted_in="row")
    if re.match(rb"\s*\{", content):
        return tidy(path, read_json_lines(path, content), vocabulary, hints)
    return tidy(path, read_text(path, content, find_header(content, vocabulary)), vocabulary, hints)


def tidy(path: Path, grid: Grid, vocabulary: Vocabulary, hints: Hints | None, counted_in: str = "line") -> Table:
    """Name the columns, trim the cells, and drop the rows that hold no data: blanks, headers, units and totals."""
    positions: dict[str, int] = {}
    for index, name in enumerate(map(vocabulary.name_of, grid.header)):
        if name in positions and name in vocabulary:
            raise InputError(f"{path}: the column '{name}' appears twice. Remove or rename one.")
        positions.setdefault(name or f"column_{index + 1}", index)
    if not positions:
        raise InputError(f"{path}: the file has no columns. Export it again.")
    cells = pl.DataFrame({name: _trimmed(grid.cells[str(index)]) for name, index in positions.items()})
    heading = {name: grid.header[index].strip() or None for name, index in positions.items()}
    is_header = pl.all_horizontal(pl.col(name).eq_missing(text) for name, text in heading.items())
    kept = cells.select(~(pl.all_horizontal(pl.all().is_null()) | is_header)).to_series()
    table = Table(path, cells, grid.lines, grid.decimal_comma, hints, counted_in=counted_in).where(kept)
    if (units := units_in_first_row(table.cells)) is not None:
        table = replace(table, cells=table.cells[1:], lines=table.lines[1:], units=units)
    totals = totals_rows(table.cells)
    return table.where(~pl.int_range(len(table.cells), eager=True).is_in(totals)) if totals else table


def _trimmed(cells: pl.Series) -> pl.Series:
    text = cells.str.strip_chars()
    if text.str.starts_with("'").any():
        text = pl.select(unguarded(pl.lit(text))).to_series()
    return text.replace("", None)


def write_table(frame: pl.DataFrame, path: Path | TextIO, progress: Callable[[float], None] | None = None) -> None:
    """CSV in which a leading apostrophe keeps text from being run as a formula. `read_table` removes it."""
    guarded = pl.col(pl.String).str.replace(f"^({_FORMULA})", "'${1}").replace("", None)
    with path.open("wb") if isinstance(path, Path) else nullcontext(path) as file:
        for first in range(0, len(frame) or 1, _ROWS_AT_ONCE):
            if progress:
                progress(first / (len(frame) or 1))
            rows = frame.slice(first, _ROWS_AT_ONCE).with_columns(guarded)
            rows.write_csv(file, include_header=not first, float_scientific=False)


def unguarded(text: pl.Expr) -> pl.Expr:
    return text.str.replace(f"^'({_FORMULA})", "${1}")
