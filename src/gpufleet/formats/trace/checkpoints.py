"""The columns of a trace that say how each job saves its work."""

from collections.abc import Mapping

import polars as pl

from gpufleet.formats.table import Table, columns


def checkpoint_columns(table: Table, read: Mapping[str, str]) -> dict[str, pl.Expr]:
    """`checkpoint_interval` is null where the trace gives none."""
    kind, interval = pl.lit("false"), pl.lit(None, pl.Float64)
    if "checkpointable" in read:
        kind = pl.lit(columns.flags_or(table, read["checkpointable"], "periodic")).fill_null("false")
    periodic = kind == "periodic"
    if "periodic_checkpoints" in read:
        periodic |= pl.lit(columns.flags(table, read["periodic_checkpoints"])).fill_null(False)
    if "checkpoint_interval" in read:
        seconds = columns.seconds(table, read["checkpoint_interval"])
        table.refuse(read["checkpoint_interval"], seconds == 0, "Give a time above 0, or leave it blank.")
        interval = pl.lit(seconds)
    return {
        "checkpointable": periodic | (kind == "true"),
        "periodic_checkpoints": periodic,
        "checkpoint_interval": interval,
    }
