"""The pods of the packing experiment."""

from pathlib import Path

import polars as pl

from gpufleet.formats.table.hints import Hints
from gpufleet.formats.trace.fields import require
from gpufleet.formats.trace.layouts import recognise
from gpufleet.formats.trace.requests import requests_of


def read_pods(path: Path) -> pl.DataFrame:
    """The requests of any trace. It needs no times."""
    (jobs,) = recognise([path], Hints())
    jobs.table.hints = None  # `pack` takes none
    require(jobs, ["gpus"])
    return requests_of(jobs.table, jobs.read)
