"""Tables as people save them, read as text with the line of every row, and written safely for spreadsheets."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import polars as pl

from gpufleet.formats.files import decode, read_bytes
from gpufleet.model.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 100
# What a spreadsheet would run as a formula, behind any apostrophes that earlier guarding added.
_FORMULA = r"'*[=+\-@\t\r]"

Row = tuple[int, list[str]]


@dataclass
class Table:
    """Trimmed text cells, null where blank, under normalised column names. `lines` has each row's line number."""

    path: Path
    cells: pl.DataFrame
    lines: pl.Series
    decimal_comma: bool = False  # the delimiter suggests that 1,5 means one and a half

    def refuse(self, column: str, wrong: pl.Series, advice: str) -> None:
        """Raise an error at the first row for which `wrong` is true, if there is one."""
        rows = wrong.arg_true()
        if len(rows):
            self.fail(column, rows[0], advice)

    def fail(self, column: str, row: int, advice: str) -> NoReturn:
        value = self.cells[column][row]
        shown = "is blank" if value is None else f"is '{value[:60]}'"
        raise InputError(f"{self.path}, line {self.lines[row]}: {column} {shown}. {advice}")


def read_table(path: Path, known: Collection[str]) -> Table:
    """CSV, Parquet or JSON Lines. Title rows are passed over: the header is the first row with most `known` names."""
    data = read_bytes(path)
    if data.startswith(b"PAR1"):
        return _from_parquet(path, data, known)
    if data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path}: this is a workbook or a zip archive. Save the table as CSV.")
    text = decode(data, path)
    if re.match(r"\s*\{", text):
        return _from_json_lines(path, text, known)
    return _from_csv(path, text, known)


def write_table(frame: pl.DataFrame, path: Path) -> None:
    """CSV in which a leading apostrophe keeps text from being run as a formula. `read_table` removes it."""
    guarded = pl.col(pl.String).str.replace(f"^({_FORMULA})", "'${1}").replace("", None)
    frame.with_columns(guarded).write_csv(path, float_scientific=False)


def unguarded(text: pl.Expr) -> pl.Expr:
    return text.str.replace(f"^'({_FORMULA})", "${1}")


def normalise(name: str) -> str:
    """`Submit Time`, `submitTime` and `Submit time (s)` all become `submit_time`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", name.strip())
    plain = re.sub(r"[\W_]+", "_", spaced.casefold()).strip("_")
    return re.sub(r"_(s|secs?|seconds)$", "", plain)


def _from_csv(path: Path, text: str, known: Collection[str]) -> Table:
    top = text.split("\n", _HEADER_WITHIN_LINES)
    candidates = (
        (number, delimiter, next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(top[:_HEADER_WITHIN_LINES])
        for delimiter in _DELIMITERS
        if line.strip()
    )
    number, delimiter, header = max(candidates, key=lambda c: len({normalise(name) for name in c[2]} & {*known}))
    body = "\n".join(top[number + 1 :])
    cells, lines = _parse_plain(body, delimiter, len(header)) or _parse_quoted(
        path, body, delimiter, header, number + 1
    )
    return _tidy(Table(path, cells, lines + number + 1, decimal_comma=delimiter == ";"), header, known)


def _parse_plain(body: str, delimiter: str, width: int) -> tuple[pl.DataFrame, pl.Series] | None:
    """The fast way, for text with no quotes, where every line is one row."""
    if '"' in body or not body.strip():
        return None
    schema = {str(index): pl.String for index in range(width)}
    try:
        cells = pl.read_csv(body.encode(), has_header=False, separator=delimiter, schema=schema, quote_char=None)
    except pl.exceptions.PolarsError:
        return None
    if len(cells) != body.count("\n") + (not body.endswith("\n")):
        return None
    return cells, pl.int_range(1, len(cells) + 1, eager=True)


def _parse_quoted(
    path: Path, body: str, delimiter: str, header: list[str], skipped: int
) -> tuple[pl.DataFrame, pl.Series]:
    rows, lines, width = [], [], len(header)
    for line, row in _csv_rows(path, body, delimiter, skipped):
        if any(cell.strip() for cell in row[width:]):
            raise InputError(
                f"{path}, line {line + skipped}: {len(row)} cells under a header of {width}. "
                f"Put quotes around any cell that contains {delimiter!r}."
            )
        rows.append(row[:width] + [""] * (width - len(row)))
        lines.append(line)
    schema = {str(index): pl.String for index in range(width)}
    return pl.DataFrame(rows, schema, orient="row"), pl.Series(lines, dtype=pl.Int64)


def _csv_rows(path: Path, body: str, delimiter: str, skipped: int) -> Iterator[Row]:
    # The extra line is swallowed only by a quote that is never closed, which would swallow jobs too.
    reader = csv.reader(io.StringIO(body + "\n\0"), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if row == ["\0"]:
                return
            if not row or not row[-1].endswith("\0"):
                yield line, row
                line = reader.line_num + 1
    except csv.Error:
        pass
    raise InputError(f"{path}, line {line + skipped}: a quote opens here and is never closed. Close or remove it.")


def _from_parquet(path: Path, data: bytes, known: Collection[str]) -> Table:
    try:
        frame = pl.read_parquet(io.BytesIO(data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"{path}: the Parquet file is damaged ({error}). Export it again.") from None
    cells = pl.DataFrame([_as_text(column).alias(str(index)) for index, column in enumerate(frame)])
    return _tidy(Table(path, cells, pl.int_range(1, len(frame) + 1, eager=True)), frame.columns, known)


def _as_text(column: pl.Series) -> pl.Series:
    if isinstance(column.dtype, pl.Duration):
        column = column.dt.total_microseconds() / 1e6
    elif column.dtype == pl.List(pl.String):
        column = column.list.join("|")
    elif column.dtype.is_nested() or column.dtype == pl.Binary:
        return pl.Series([None if value is None else str(value) for value in column.to_list()], dtype=pl.String)
    return column.cast(pl.String)


def _from_json_lines(path: Path, text: str, known: Collection[str]) -> Table:
    records, lines = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                record = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number}: this is not a JSON object. Write one job on each line.")
            records.append(record)
            lines.append(number)
    header = list(dict.fromkeys(key for record in records for key in record))
    columns = {str(index): [_json_text(record.get(key)) for record in records] for index, key in enumerate(header)}
    return _tidy(Table(path, pl.DataFrame(columns, dict.fromkeys(columns, pl.String)), pl.Series(lines)), header, known)


def _json_text(value: object) -> str | None:
    if isinstance(value, list):
        return "|".join(map(str, value))
    return None if value is None else str(value)


def _tidy(table: Table, header: list[str], known: Collection[str]) -> Table:
    """Name the columns, trim the cells, and drop blank rows and repeats of the header."""
    positions: dict[str, int] = {}
    for index, name in enumerate(map(normalise, header)):
        if name in positions and name in known:
            raise InputError(f"{table.path}: the column '{name}' appears twice. Remove or rename one.")
        positions.setdefault(name or f"column_{index + 1}", index)
    if not positions:
        raise InputError(f"{table.path}: the file has no columns. Export it again.")
    cells = table.cells.select(
        unguarded(pl.col(str(index)).str.strip_chars()).replace("", None).alias(name)
        for name, index in positions.items()
    )
    is_header = pl.all_horizontal(pl.col(name).eq_missing(header[i].strip() or None) for name, i in positions.items())
    kept = cells.select(~(pl.all_horizontal(pl.all().is_null()) | is_header)).to_series()
    return Table(table.path, cells.filter(kept), table.lines.filter(kept), table.decimal_comma)
