"""Tables in UTF-8 text: delimited, or lined up with spaces."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from gpufleet.formats.files import check_lines
from gpufleet.formats.limits import LONGEST_LINE, MOST_COLUMNS
from gpufleet.formats.table.cells import HEADER_WITHIN_ROWS, Grid, Vocabulary, check_size, grid_of, text_schema
from gpufleet.model.errors import InputError

SPACES = " "
_DELIMITER = re.compile(r"[,;\t|]")
_SAMPLE_BYTES = 10_000
_LONGEST_HEADER = 100_000
_RULER = re.compile(rb"[ |+:]*--[-| +:]*(?:\n|\Z)")  # the line of dashes under a header


class Header(NamedTuple):
    """`line` counts from 1, and is 0 for names that are not in the file. The rows begin at the byte `end`."""

    names: Sequence[str]
    delimiter: str
    line: int = 0
    end: int = 0
    quote: str = '"'


def find_header(data: bytes, vocabulary: Vocabulary) -> Header:
    """The first line with most known names. Those above it are titles."""
    delimited, spaced, end = [], [], 0
    for number, raw in enumerate(islice(io.BytesIO(data), HEADER_WITHIN_ROWS), 1):
        end += len(raw)
        line = raw[:_LONGEST_HEADER].decode(errors="ignore").removesuffix("\n")
        if _DELIMITER.search(line):
            delimited.append(Header(_DELIMITER.split(line), "", number, end))
        elif line.strip():
            delimited.append(Header([line], "", number, end))
            spaced.append(Header(line.split(), SPACES, number, end))

    def score(header: Header) -> int:
        return vocabulary.score(header.names[: MOST_COLUMNS + 1])

    best = max(delimited, key=lambda header: (score(header), len(header.names) > 1), default=Header([], ","))
    # A title is words with spaces too, so those count only where no delimiter makes a header.
    by_spaces = max(spaced, key=score, default=best)
    return by_spaces if score(best) < 2 <= score(by_spaces) else _with_dialect(data, best)


def _with_dialect(data: bytes, header: Header) -> Header:
    """Most headers show their delimiter. For the others, CleverCSV finds it and the quotes from the rows."""
    start = data.rfind(b"\n", 0, max(header.end - 1, 0)) + 1
    line = data[start : header.end][:_LONGEST_HEADER].decode(errors="ignore").removesuffix("\n")
    delimiters, quote = sorted({*_DELIMITER.findall(line)}) or [","], '"'
    if len(delimiters) > 1 or line.startswith("'"):
        from clevercsv import Sniffer

        sample = data[start : header.end + _SAMPLE_BYTES].decode(errors="ignore")
        if dialect := Sniffer().sniff(sample.rpartition("\n")[0] or sample, delimiters):
            delimiters = [dialect.delimiter or delimiters[0]]
            quote = "'" if dialect.quotechar == line[0] == "'" else quote
    names = next(csv.reader([line], delimiter=delimiters[0], quotechar=quote, skipinitialspace=True), [])
    return header._replace(names=names, delimiter=delimiters[0], quote=quote)


def read_text(path: Path, data: bytes, header: Header) -> Grid:
    line_count = count_lines(path, data, header)
    if header.delimiter == SPACES:
        return _lined_up(path, data, header)
    if ruler := _RULER.match(data, header.end):
        header = header._replace(line=header.line + 1, end=ruler.end())
    grid = _by_polars(data, header, line_count) or _by_python(path, data, header)
    return grid._replace(decimal_comma=header.delimiter == ";")


def count_lines(path: Path, data: bytes, header: Header) -> int:
    """Refuses a text that is too large in any direction."""
    check_lines(data, path)
    count = data.count(b"\n") + (not data.endswith(b"\n"))
    check_size(path, count - header.line, len(header.names))
    return count


def _by_polars(data: bytes, header: Header, line_count: int) -> Grid | None:
    """The fast way, for text in which every line is one row and every quote is in its place."""
    quote = header.quote.encode()
    quoted = data.find(quote, header.end) >= 0
    if line_count <= header.line or (quoted and (data.count(quote, header.end) % 2 or b" " + quote in data)):
        return None
    with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException):
        cells = pl.read_csv(
            data,
            has_header=False,
            skip_lines=header.line,
            separator=header.delimiter,
            schema=text_schema(len(header.names)),
            quote_char=header.quote if quoted else None,
        )
        if len(cells) == line_count - header.line:
            return Grid(header.names, cells, pl.int_range(header.line + 1, line_count + 1, eager=True))
    return None


def _by_python(path: Path, data: bytes, header: Header) -> Grid:
    rows, lines, width = [], [], len(header.names)
    for line, row in _csv_rows(path, data, header):
        if any(cell.strip() for cell in row[width:]):
            raise InputError(
                f"{path}, line {line}: {len(row)} cells under a header of {width}. "
                f"Put quotes around any cell that contains {header.delimiter!r}."
            )
        rows.append(row[:width] + [""] * (width - len(row)))
        lines.append(line)
    return grid_of(header.names, rows, lines)


def _csv_rows(path: Path, data: bytes, header: Header) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    # The extra line ends up inside a cell only if a quote is never closed, which would hide jobs too.
    text = io.StringIO(data[header.end :].decode() + "\n\0")
    reader = csv.reader(text, delimiter=header.delimiter, quotechar=header.quote, skipinitialspace=True)
    line = header.line + 1
    with suppress(csv.Error):
        for row in reader:
            if row == ["\0"]:
                return
            if not row or not row[-1].endswith("\0"):
                if row:
                    yield line, row
                line = header.line + reader.line_num + 1
    raise InputError(f"{path}, line {line}: a quote opens here and is never closed. Close or remove it.")


def _lined_up(path: Path, data: bytes, header: Header) -> Grid:
    """Dashes under the header give the columns' widths. Without them, no cell can be blank."""
    lines = [
        (n, line) for n, line in enumerate(data[header.end :].decode().split("\n"), header.line + 1) if line.strip()
    ]
    ruler = lines[0][1] if lines and _RULER.match(data, header.end) else None
    starts, width = [dashes.start() for dashes in re.finditer("-+", ruler or "")], len(header.names)
    lines = [(number, line) for number, line in lines if line != ruler]
    rows = []
    for number, line in lines:
        if len(starts) == width:
            row = [line[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        elif len(row := re.split(r"\s{2,}", line.strip())) != width:
            row = line.split(maxsplit=width - 1 if header.names[-1].casefold() == "reason" else -1)
        if len(row) != width:
            raise InputError(f"{path}, line {number}: {len(row)} cells under a header of {width}. Use a delimiter.")
        rows.append(row)
    return grid_of(header.names, rows, [number for number, _ in lines])
