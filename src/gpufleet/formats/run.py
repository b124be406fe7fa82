"""The results of one replay, in memory and as a folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from gpufleet.formats.files import PathLike, read_bytes
from gpufleet.formats.fleet import fleet_as_yaml, read_fleet
from gpufleet.formats.output import write_json
from gpufleet.formats.routes.stored import Cells
from gpufleet.formats.table import unguarded, write_table
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet

VERSION = 1

Summary = dict[str, Any]

_TEXT, _REAL, _WHOLE = pl.String(), pl.Float64(), pl.Int64()
_REASON = {"cause": _TEXT, "needs": _REAL, "has": _REAL, "other": _TEXT}
SCHEMAS: dict[str, dict[str, pl.DataType]] = {
    "jobs": {
        **dict.fromkeys(["job_id", "state"], _TEXT),
        **dict.fromkeys(["submit_time", "start_time", "end_time", "duration", "gpus", "delay"], _REAL),
        "restarts": _WHOLE,
        **dict.fromkeys(["slowdown_seconds", "lost_seconds", "cloud_cost"], _REAL),
        "workers": _WHOLE,
        **dict.fromkeys(["profile", "reason", "user", "team", "name", "cluster", "allowed_clusters"], _TEXT),
        "gpu_type": _TEXT,
        "cpus": _REAL,
        "memory_bytes": _WHOLE,
        "priority": _WHOLE,
        "time_limit": _REAL,
        "checkpointable": pl.Boolean(),
        "comm_share": _REAL,
        **dict.fromkeys(["collective", "network"], _TEXT),
        "may_burst": pl.Boolean(),
        "data_bytes": _WHOLE,
    },
    "allocations": {
        "job_id": _TEXT,
        "run": _WHOLE,
        "cluster": _TEXT,
        "node": _TEXT,
        "gpus": _REAL,
        "devices": _TEXT,
        "start_time": _REAL,
        "end_time": _REAL,
    },
    "outages": {"cluster": _TEXT, "node": _TEXT, "start_time": _REAL, "end_time": _REAL},
    "waits": {"job_id": _TEXT, "line": _WHOLE, "start_time": _REAL, "end_time": _REAL},
    "reasons": {"line": _WHOLE, "time": _REAL, **_REASON},
    "stops": {"job_id": _TEXT, "run": _WHOLE, "time": _REAL, "moved": pl.Boolean(), "lost_seconds": _REAL, **_REASON},
    "speeds": {"job_id": _TEXT, "run": _WHOLE, "time": _REAL, "speed": _REAL},
    "shares": {"job_id": _TEXT, "run": _WHOLE, **dict.fromkeys(["time", "share", "floor"], _REAL)},
    "routes": {"job_id": _TEXT, "run": _WHOLE, **dict.fromkeys(Cells._fields, _TEXT)},
    "rentals": {
        "job_id": _TEXT,
        "run": _WHOLE,
        **dict.fromkeys(["cloud", "instance"], _TEXT),
        "machines": _WHOLE,
        "spot": pl.Boolean(),
        **dict.fromkeys(["start_time", "end_time", "hourly_price", "transfer_cost", "cost"], _REAL),
    },
    "links": {
        **dict.fromkeys(["cluster", "leaf"], _TEXT),
        **dict.fromkeys(["spine", "link"], _WHOLE),
        **dict.fromkeys(["mean_up", "mean_down", "peak"], _REAL),
    },
}
RUN_FILES = [*(f"{name}.csv" for name in SCHEMAS), "replayed-fleet.yaml", "summary.json"]
_OPTIONAL_TABLES = {"speeds", "shares", "routes", "links", "rentals"}
_OPTIONAL_COLUMNS = {"comm_share": 0.0, "collective": "ring", "network": "", "may_burst": True, "data_bytes": 0}


@dataclass(frozen=True, eq=False)
class Run:
    """One replay. `summary` and the tables are the files of the same names, which docs/outputs.md describes."""

    summary: Summary
    jobs: pl.DataFrame
    allocations: pl.DataFrame
    waits: pl.DataFrame
    reasons: pl.DataFrame
    stops: pl.DataFrame
    outages: pl.DataFrame
    speeds: pl.DataFrame
    shares: pl.DataFrame
    routes: pl.DataFrame
    links: pl.DataFrame
    rentals: pl.DataFrame
    fleet: Fleet


def write_run(run: Run, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name in SCHEMAS:
        write_table(_with_short_numbers(getattr(run, name)), folder / f"{name}.csv")
    (folder / "replayed-fleet.yaml").write_text(fleet_as_yaml(run.fleet), encoding="utf-8")
    write_json(run.summary, folder / "summary.json")


def read_run(folder: PathLike) -> Run:
    """Open the folder that a replay wrote."""
    path = Path(folder) / "summary.json"
    try:
        summary = json.loads(read_bytes(path))
        version = int(summary["version"])
    except InputError:
        raise InputError(f"{path} is missing. Name the folder of one run, such as DIR/auto after compare.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path}: this is not the summary of a replay. Run the replay again.") from None
    if version > VERSION:
        raise InputError(f"{path}: version {version} is newer than this gpufleet reads. Upgrade gpufleet.")
    tables = {name: _read_table(path.with_name(f"{name}.csv"), schema) for name, schema in SCHEMAS.items()}
    return Run(summary, fleet=read_fleet(path.with_name("replayed-fleet.yaml")), **tables)


def _read_table(path: Path, schema: dict[str, pl.DataType]) -> pl.DataFrame:
    if path.stem in _OPTIONAL_TABLES and not path.exists():
        return pl.DataFrame(schema=schema)
    try:
        table = pl.read_csv(read_bytes(path), schema_overrides=schema, infer_schema=False)
        absent = {name: pl.lit(value) for name, value in _OPTIONAL_COLUMNS.items() if name not in table.columns}
        table = table.with_columns(**absent).select(*schema)
    except pl.exceptions.PolarsError:
        raise InputError(f"{path}: the file has been changed or damaged. Run the replay again.") from None
    return table.with_columns(unguarded(pl.col(pl.String)).fill_null(""))


def _with_short_numbers(table: pl.DataFrame) -> pl.DataFrame:
    """Write a column of whole numbers without decimals."""
    whole = [c.name for c in table if c.dtype == pl.Float64 and ((c == c.round()) & (c.abs() < 2**53)).all()]
    return table.cast(dict.fromkeys(whole, pl.Int64))
