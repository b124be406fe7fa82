"""Excel workbooks."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from gpufleet.formats.files import check_unpacked_size
from gpufleet.formats.limits import MOST_COLUMNS
from gpufleet.formats.table.cells import HEADER_WITHIN_ROWS, Grid, Vocabulary, check_size, grid_of
from gpufleet.formats.table.hints import Hints
from gpufleet.model.errors import InputError, suggest

_ROWS_IN_A_SHEET = 2**20
_BYTES_IN_A_CELL = 8
_FORMULA_WITHOUT_VALUE = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>')
_GROUPED = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def read_workbook(path: Path, data: bytes, vocabulary: Vocabulary, hints: Hints | None) -> Grid:
    """The sheet with most known names in a header, unless the hints name one. A formula gives its saved value."""
    import openpyxl

    try:
        uncalculated = _check_archive(path, data)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            title = _choose(path, sheets, vocabulary, hints)
            rows, grouped = _filled_rows(path, len(data), sheets[title])
            top = max(islice(rows, HEADER_WITHIN_ROWS), key=lambda number: vocabulary.score(rows[number]), default=0)
            if uncalculated:
                formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True, keep_links=False)[title]
                _refuse_formulas(path, formulas, rows.get(top, []), vocabulary)
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part makes its parsers raise
        raise InputError(f"{path}: the workbook is damaged ({error!s:.80}). Save it again, or as CSV.") from None
    width = max(map(len, rows.values()), default=0)
    check_size(path, len(rows), width)
    check_unpacked_size(path, len(data), len(rows) * width * _BYTES_IN_A_CELL)
    numbers = [number for number in rows if number >= top]
    header, *body = [rows[number] + [""] * (width - len(rows[number])) for number in numbers] or [[]]
    return grid_of(header, body, numbers[1:])._replace(decimal_comma=grouped)


def _check_archive(path: Path, data: bytes) -> bool:
    """Returns whether it has formulas that were never calculated, as in a workbook that a script wrote."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        parts = archive.infolist()
        if not any(part.filename.endswith("workbook.xml") for part in parts):
            raise InputError(
                f"{path}: this zip archive is no .xlsx workbook. Unpack it, or save the table as .xlsx or CSV."
            )
        check_unpacked_size(path, len(data), sum(part.file_size for part in parts))
        sheets = (archive.open(part).read(part.file_size) for part in parts if "worksheets/" in part.filename)
        return any(b"</f>" in sheet and _FORMULA_WITHOUT_VALUE.search(sheet) for sheet in sheets)


def _refuse_formulas(path: Path, sheet: Any, header: list[str], vocabulary: Vocabulary) -> None:
    """They would read as blank cells."""
    for number, values in enumerate(_rows(sheet), 1):
        for heading, value in zip(header, values, strict=False):
            if str(value).startswith("=") and vocabulary.name_of(heading) in vocabulary:
                raise InputError(
                    f"{path}, row {number}: {heading} is a formula with no saved value. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _choose(path: Path, sheets: dict[str, Any], vocabulary: Vocabulary, hints: Hints | None) -> str:
    if hints and hints.sheet is not None:
        if hints.sheet not in sheets:
            raise InputError(f"{path}: there is no sheet '{hints.sheet}'. {suggest(hints.sheet, sheets)}")
        return hints.sheet
    scores = {
        title: max((vocabulary.score(_cells(row)) for row in islice(_rows(sheet), HEADER_WITHIN_ROWS)), default=0)
        for title, sheet in sheets.items()
    }
    best = max(scores, key=scores.__getitem__)
    if len(candidates := [title for title, score in scores.items() if score and score >= min(scores[best], 3)]) > 1:
        advice = "Choose one with --sheet, or put their rows on one." if hints else "Keep only one."
        raise InputError(f"{path}: the sheets {', '.join(candidates)[:200]} each have such a table. {advice}")
    return best


def _filled_rows(path: Path, packed: int, sheet: Any) -> tuple[dict[int, list[str]], bool]:
    """The rows by their numbers, and whether any number was typed as text in which a point may group thousands.

    A sheet stores no blank cells and each text once, so its size is counted as it is read.
    """
    rows, size, grouped = {}, 0, False
    for number, values in enumerate(_rows(sheet), 1):
        if cells := _cells(values):
            rows[number] = cells
            grouped = grouped or any(isinstance(value, str) and _GROUPED.fullmatch(value) for value in values)
        size += len(cells) * _BYTES_IN_A_CELL + sum(map(len, cells))
        check_unpacked_size(path, packed, size)
    return rows, grouped


def _rows(sheet: Any) -> Iterator[Sequence[object]]:
    sheet.reset_dimensions()  # many writers state them wrongly
    return islice(sheet.iter_rows(values_only=True), _ROWS_IN_A_SHEET)


def _cells(values: Sequence[object]) -> list[str]:
    cells = [_text(value) for value in values[: MOST_COLUMNS + 1]]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _text(value: object) -> str:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, float):
        return f"{value:.15g}"  # all that a spreadsheet keeps
    return "" if value is None else str(value)
