"""Whether a trace asks more of the fleet, or of a part that some jobs must keep to, than any policy could give."""

from collections import Counter
from typing import NamedTuple

import polars as pl

from gpufleet.formats.run import Run
from gpufleet.formats.trace.groups import alternatives, parse_selector
from gpufleet.model.fleet import ANY_GPU, Fleet
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.job import Labels
from gpufleet.model.units import CPU, UNLIMITED

_MOST_PARTS, _MOST_NAMED = 200, 3
_FULL = 1.005  # less would be shown as 100%


class _GpuKind(NamedTuple):
    cluster: str
    type: str
    labels: Labels


class _Part(NamedTuple):
    """The GPUs that a job may use, as the columns of jobs.csv give them."""

    clusters: str
    gpu_type: str
    node_selector: str

    def holds(self, kind: _GpuKind) -> bool:
        return (
            (not self.clusters or kind.cluster in alternatives(self.clusters))
            and (not self.gpu_type or kind.type in (ANY_GPU, *map(gpu_type_key, alternatives(self.gpu_type))))
            and set(parse_selector(self.node_selector)) <= set(kind.labels)
        )

    def __str__(self) -> str:
        words = zip(("in", "of type", "on nodes with"), self, strict=True)
        return " ".join(["the GPUs", *(f"{word} {value:.80}" for word, value in words if value)])


def overloads(run: Run, at_home: bool) -> list[str]:
    """A warning, if so. Jobs that went to a cloud or shared a GPU by profile are not counted."""
    others = pl.concat([run.rentals["job_id"], run.shares["job_id"]]).implode()
    owned = run.jobs.filter(pl.col("state") == "finished", ~pl.col("job_id").is_in(others))
    if owned.is_empty():
        return []
    if not run.throughputs.is_empty():  # each job needed as long as the GPUs that it got took
        owned = owned.with_columns(pl.col("duration") + pl.col("slowdown_seconds"))
    # The last jobs get the time that an average job needs, and work that no fleet could do by then does not count.
    first, until = owned.select(first=pl.min("submit_time"), until=pl.max("submit_time") + pl.mean("duration")).row(0)
    if until <= first:
        return []
    share_of_time = pl.min_horizontal("duration", until - pl.col("submit_time")) / (until - first)
    demand = owned.group_by(
        pl.col("cluster" if at_home else "allowed_clusters").alias("clusters"),
        "gpu_type",
        "node_selector",
    ).agg((pl.col("gpus", "cpus") * share_of_time).sum())
    loads = _gpu_loads(run.fleet, demand)
    if all(node.cpus < UNLIMITED for node in run.fleet.nodes):
        loads["the CPUs"] = float(demand["cpus"].sum()) * CPU / sum(node.cpus for node in run.fleet.nodes)
    over = sorted(((load, part) for part, load in loads.items() if load > _FULL), reverse=True)
    asked = ", ".join(f"{load:,.0%} of {part}" for load, part in over[:_MOST_NAMED])
    return [
        f"The fleet is overloaded: on average the jobs ask for {asked}. The queue grows for as long as the trace "
        "lasts, so the delays depend on where it ends. Check that the fleet is complete, or size it with gpufleet plan."
    ] * bool(over)


def _gpu_loads(fleet: Fleet, demand: pl.DataFrame) -> dict[str, float]:
    """A part must serve all the jobs that can use nothing else. It is named only if it is fuller than the whole."""
    if not fleet.gpus:
        return {}
    whole = float(demand["gpus"].sum()) / fleet.gpus
    largest = demand.sort("gpus", *_Part._fields, descending=True).head(_MOST_PARTS)
    asked = {_Part(*part): gpus for *part, gpus, _ in largest.iter_rows()}
    keys = {label for part in asked for label in parse_selector(part.node_selector)}
    kinds = Counter[_GpuKind]()
    for cluster in fleet.clusters:
        for (devices, labels), count in Counter((node.devices, node.labels) for node in cluster.nodes).items():
            for device in devices:
                kinds[_GpuKind(cluster.name, gpu_type_key(device.type), tuple(sorted(keys.intersection(labels))))] += (
                    count
                )
    for clusters in {part.clusters for part in asked}:
        asked.setdefault(_Part(clusters, "", ""), 0.0)
    members = {part: frozenset(filter(part.holds, kinds)) for part in asked}
    loads = {"the GPUs": whole}
    for inside, part in {inside: part for part, inside in sorted(members.items(), reverse=True) if inside}.items():
        load = sum(gpus for other, gpus in asked.items() if members[other] <= inside) / sum(
            map(kinds.__getitem__, inside)
        )
        if load > whole * _FULL:
            loads[str(part)] = load
    return loads
