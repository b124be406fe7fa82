"""What a finished run did to the network, from its tables."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from gpufleet.fabric.traffic import layout_of, traffic_of
from gpufleet.formats.routes.stored import Cells, StoredWiring
from gpufleet.formats.run_tables import SCHEMAS
from gpufleet.model.allocation import TaskAllocation
from gpufleet.model.fleet import Fabric, Fleet
from gpufleet.model.units import GPU
from gpufleet.model.wiring import FLOW


@dataclass(frozen=True)
class CrossLeafRun:
    """One run of a job across leaves."""

    job: str
    cluster: str
    start: float
    end: float
    wiring: StoredWiring


def cross_leaf_runs(
    fleet: Fleet, jobs: pl.DataFrame, allocations: pl.DataFrame, routes: pl.DataFrame
) -> Iterator[CrossLeafRun]:
    """One for each row of `routes`. The rows of a run's allocation are in order of ranks."""
    wired = {
        cluster.name: (cluster.fabric, {node.name: index for index, node in enumerate(cluster.nodes)})
        for cluster in fleet.clusters
        if cluster.fabric
    }
    runs = allocations.join(routes, on=["job_id", "run"], how="semi", maintain_order="left").group_by("job_id", "run")
    runs_of = runs.agg("node", "devices", pl.first("cluster", "start_time", "end_time"))
    rows = routes.join(runs_of, on=["job_id", "run"], maintain_order="left")
    for row in rows.join(jobs.select("job_id", "collective"), on="job_id", maintain_order="left").iter_rows(named=True):
        fabric, index_of = wired[row["cluster"]]
        tasks = tuple(
            TaskAllocation("", index_of[node], tuple(map(int, devices.split())), GPU, 0, 0)
            for node, devices in zip(row["node"], row["devices"], strict=True)
        )
        leaves, layout = layout_of(tasks, fabric.leaf_of.__getitem__)
        cells = Cells(*(row[name] for name in Cells._fields))
        wiring = StoredWiring(cells, fabric, leaves, traffic_of(row["collective"], layout))
        yield CrossLeafRun(row["job_id"], row["cluster"], row["start_time"], row["end_time"], wiring)


def link_loads(fleet: Fleet, runs: Iterator[CrossLeafRun], span: float) -> pl.DataFrame:
    """Each link's flows: the mean in each direction until `span`, and the most in either at any time."""
    loads = {cluster.name: _Loads(cluster.fabric) for cluster in fleet.clusters if cluster.fabric}
    for run in runs:
        loads[run.cluster].add(run, span)
    tables = [each.table().select(pl.lit(name).alias("cluster"), pl.all()) for name, each in loads.items()]
    return pl.concat(tables) if tables else pl.DataFrame(schema=SCHEMAS["links"])


class _Loads:
    """Takes runs in order of their starts."""

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._now, self._mean, self._peak = np.zeros((3, 2 * len(fabric.leaves) * fabric.uplinks))
        self._running: list[tuple[float, np.ndarray, np.ndarray]] = []

    def add(self, run: CrossLeafRun, span: float) -> None:
        for end, links, load in self._running:
            if end <= run.start:
                self._now[links] -= load
        flows = run.wiring.flows()
        links, load = flows.links, flows.load / FLOW
        self._running = [*(each for each in self._running if each[0] > run.start), (run.end, links, load)]
        self._now[links] += load
        self._peak[links] = np.maximum(self._peak[links], self._now[links])
        self._mean[links] += load * (min(run.end, span) - min(run.start, span)) / span

    def table(self) -> pl.DataFrame:
        fabric = self._fabric
        leaf, spine, link = np.indices((len(fabric.leaves), fabric.spines, fabric.links)).reshape(3, -1)
        up, down = self._mean.reshape(2, -1)
        columns = pl.Series(fabric.leaves)[leaf], spine, link, up, down, self._peak.reshape(2, -1).max(axis=0)
        return pl.DataFrame(dict(zip(list(SCHEMAS["links"])[1:], columns, strict=True)))
