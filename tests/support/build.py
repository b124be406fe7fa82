"""Small fleets, traces and command lines."""

import json
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pytest

from gpufleet import read_trace
from gpufleet.cli import main
from gpufleet.model.fleet import Cluster, Fabric, Fleet, Node

PROFILES = Path(__file__).with_name("profiles.csv")


def fleet_of(nodes, teams=(), fabric=None, clouds=(), cap=None, **node_settings):
    """`nodes` lists the GPUs of n0, n1 and so on, or maps each cluster to such a list for east0, east1 and so on."""
    clusters = nodes if isinstance(nodes, dict) else {"n": nodes}
    return Fleet(
        tuple(
            Cluster(
                name,
                tuple(Node.uniform(f"{name}{index}", gpus, **node_settings) for index, gpus in enumerate(sizes)),
                fabric and fabric_of(len(sizes), **fabric),
            )
            for name, sizes in clusters.items()
        ),
        tuple(teams),
        tuple(clouds),
        cap,
    )


def fabric_of(nodes, nodes_per_leaf, **settings):
    leaf_of = tuple(node // nodes_per_leaf for node in range(nodes))
    return Fabric(tuple(f"leaf{leaf}" for leaf in range(leaf_of[-1] + 1)), leaf_of, **settings)


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def trace_of(jobs, name="trace.csv"):
    """Each job is a dictionary of columns, or (id, submit_time, duration, gpus) with perhaps such a dictionary."""
    names = ("job_id", "submit_time", "duration", "gpus")
    rows = [job if isinstance(job, dict) else dict(zip(names, job, strict=False), **dict(*job[4:])) for job in jobs]
    pl.DataFrame(rows, infer_schema_length=None).write_csv(name)
    return read_trace(name)


def column(run, name):
    return dict(run.jobs.select("job_id", name).iter_rows())


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(capsys, line):
    with pytest.raises(SystemExit) as stop:
        main(line.split() if isinstance(line, str) else [str(word) for word in line])
    return Result(stop.value.code, *capsys.readouterr())
