"""The files that `usage` writes."""

from collections.abc import Iterable
from io import StringIO
from typing import Any

import polars as pl

from gpufleet.formats.files import PathLike
from gpufleet.formats.output import Output, write_json
from gpufleet.formats.table import write_table
from gpufleet.report.usage import render_usage

JSON, CSV, PAGE = "usage.json", "usage.csv", "usage.html"


def usage_output(out: PathLike, inputs: Iterable[PathLike] = ()) -> Output:
    return Output(out, [JSON, CSV, PAGE], inputs)


def save_usage(summary: dict[str, Any], output: Output) -> None:
    with output.writing() as scratch:
        write_json(summary, scratch / JSON)
        (scratch / CSV).write_text(csv_of(summary), encoding="utf-8")
        (scratch / PAGE).write_text(render_usage(summary), encoding="utf-8")


def csv_of(summary: dict[str, Any]) -> str:
    """The rows, with no total among them that a spreadsheet would add a second time."""
    schema = dict.fromkeys(summary["by"], pl.String) | dict.fromkeys(summary["total"], pl.Float64) | {"jobs": pl.Int64}
    text = StringIO()
    write_table(pl.DataFrame(summary["rows"], schema).with_columns(currency=pl.lit(summary["currency"])), text)
    return text.getvalue()
