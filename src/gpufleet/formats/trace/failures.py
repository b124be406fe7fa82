"""The list of node failures for a replay."""

from pathlib import Path

import polars as pl

from gpufleet.formats.table import columns, read_table
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet

_COLUMNS = ["time", "node", "cluster", "duration"]


def read_failures(path: Path, fleet: Fleet) -> pl.DataFrame:
    """`time` on the trace's clock, `node` as a position in `Fleet.nodes`, and `duration`, which may be null."""
    table = read_table(path, _COLUMNS)
    for name in ("time", "node"):
        if name not in table.cells.columns:
            raise InputError(f"{path}, header: there is no '{name}' column. Add it: time and node are required.")
    times = columns.moments(table, "time")
    table.refuse("time", times.is_null(), "Give the time of the failure, as the trace gives submit_time.")

    numbers: dict[tuple[str | None, str], list[int]] = {}
    for number, (cluster, node) in enumerate(fleet.node_names):
        numbers[cluster, node] = [number]
        numbers.setdefault((None, node), []).append(number)
    clusters = table.cells.get_column("cluster", default=None)
    nodes = []
    for row, node in enumerate(table.cells["node"]):
        matches = numbers.get((None if clusters is None else clusters[row], node), [])
        if not matches:
            table.fail("node", row, f"The fleet has no such node. Its names look like {fleet.nodes[0].name}.")
        if len(matches) > 1:
            table.fail("node", row, "Several clusters have a node of that name. Add a cluster column.")
        nodes += matches
    durations = columns.seconds(table, "duration") if "duration" in table.cells.columns else None
    failures = pl.DataFrame({"time": times, "node": pl.Series(nodes, dtype=pl.Int64)})
    return failures.with_columns(duration=pl.lit(durations, pl.Float64))
