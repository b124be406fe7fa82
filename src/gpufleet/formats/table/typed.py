"""Tables whose cells have types: Parquet and JSON Lines. Like all others, they are read as text."""

import io
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from gpufleet.formats.files import check_lines, check_unpacked_size
from gpufleet.formats.table.cells import Grid, check_size, grid_of
from gpufleet.model.errors import InputError


def read_parquet(path: Path, data: bytes) -> Grid:
    import duckdb

    try:
        scan = pl.scan_parquet(io.BytesIO(data))
        check_size(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
        check_unpacked_size(path, len(data), _stored_size(data))
        frame = scan.collect()
        check_unpacked_size(path, len(data), sum(map(_text_size, frame)))
        cells = pl.DataFrame([_as_text(column).alias(str(index)) for index, column in enumerate(frame)])
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, duckdb.Error, OSError) as error:
        raise InputError(f"{path}: the Parquet file is damaged ({error}). Export it again.") from None
    return Grid(frame.columns, cells, pl.int_range(1, len(frame) + 1, eager=True))


def _stored_size(data: bytes) -> int:
    """What the footer says the pages unpack to, with a delimiter for each value. Polars does not tell it."""
    import duckdb

    with TemporaryDirectory() as folder, duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        file = Path(folder, "table.parquet")
        file.write_bytes(data)
        query = "SELECT total_uncompressed_size + 2 * num_values FROM parquet_metadata(?)"
        return sum(size for (size,) in database.execute(query, [str(file)]).fetchall())


def _text_size(column: pl.Series) -> int:
    """A text that repeats is stored once, and takes its room only when the cells are converted."""
    if isinstance(column.dtype, pl.Struct):
        return sum(map(_text_size, column.struct.unnest()))
    if isinstance(column.dtype, pl.List | pl.Array):
        return _text_size(column.explode())
    if isinstance(column.dtype, pl.Categorical | pl.Enum):
        return int(column.cat.len_bytes().cast(pl.Int64).sum())
    if isinstance(column.dtype, pl.String | pl.Binary):
        return int(column.cast(pl.Binary).bin.size().cast(pl.Int64).sum())
    return 0


def _as_text(column: pl.Series) -> pl.Series:
    if isinstance(column.dtype, pl.Duration):
        column = column.dt.total_microseconds() / 1e6
    elif column.dtype == pl.List(pl.String):
        column = column.list.join("|")
    elif column.dtype.is_nested() or column.dtype == pl.Binary:
        return pl.Series([_json_text(value) for value in column.to_list()], dtype=pl.String)
    return column.cast(pl.String)


def read_json_lines(path: Path, data: bytes) -> Grid:
    check_lines(data, path)
    check_size(path, data.count(b"\n"), 1)
    records, lines = [], []
    for number, line in enumerate(data.split(b"\n"), 1):
        if line.strip():
            try:
                record = json.loads(line.decode(), parse_int=str, parse_float=str, parse_constant=str)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(f"{path}, line {number}: this is not a JSON object. Write one job on each line.")
            records.append(record)
            lines.append(number)
    return from_records(path, records, lines)


def from_records(path: Path, records: list[dict[str, object]], lines: list[int]) -> Grid:
    header = list(dict.fromkeys(key for record in records for key in record))
    check_size(path, len(records), len(header))
    rows = [[_json_text(record.get(key)) for key in header] for record in records]
    return grid_of([_json_text(key) or "" for key in header], rows, lines)


def _json_text(value: object) -> str | None:
    if value is None:
        return None
    if any(isinstance(each, dict) for each in (value if isinstance(value, list) else [value])):
        return json.dumps(value, default=str)
    text = "|".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if text.isascii() else text.encode(errors="replace").decode()  # JSON can spell half a character
