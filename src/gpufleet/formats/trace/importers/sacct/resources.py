"""What each record of `sacct` asked for and was given, and the task groups that follow from that."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from gpufleet.formats.table import Table, columns
from gpufleet.formats.trace.importers.sacct.export import first_of
from gpufleet.model.job import TaskGroup
from gpufleet.model.units import GPU
from gpufleet.translate.slurm import values as slurm
from gpufleet.translate.slurm.jobs import task_groups

MPS_PER_GPU = 100
"""Unless the fleet says otherwise: Slurm's manual counts MPS in percent."""

_COUNTS = ("cpus", "memory", "nodes", "shards")
_TRES = pl.Struct({"gpus": pl.Int64, "mps": pl.Int64, "types": pl.String, **dict.fromkeys(_COUNTS, pl.Int64)})
_TYPED = re.compile(r"gres/(?:gpu|shard|mps):([^=,]+)=([^,]+)")
_MPS = re.compile(r"gres/mps(?::[^=,]+)?=([^,]+)")


class Component(NamedTuple):
    """The totals of a job, or of one component of a heterogeneous job. Types are written as `a100=1,v100=2`."""

    gpus: int
    shards: int
    mps: int
    cpus: int
    memory: int
    nodes: int
    asked_types: str | None  # None if the export does not say what was asked for
    given_types: str

    def groups(self, shards_per_gpu: int = 0, mps_per_gpu: int = MPS_PER_GPU) -> tuple[TaskGroup, ...]:
        """A shard of unknown size counts as a whole GPU on each node."""
        counts = counts_by_type(self.asked_types or "")
        tres = slurm.Tres(self.gpus, tuple(counts), self.cpus, self.memory, self.nodes)
        nodes = max(self.nodes, 1)
        if not self.gpus and (self.shards or self.mps):
            parts, whole = (self.shards, shards_per_gpu) if self.shards else (self.mps, mps_per_gpu)
            (group,) = task_groups(tres._replace(gpus=nodes))
            return (group._replace(gpus=_part_of_gpus(-(-parts // nodes), whole)),)
        if len(counts) > 1 and sum(counts.values()) == self.gpus and not any(n % nodes for n in counts.values()):
            (group,) = task_groups(tres._replace(nodes=nodes))
            return tuple(
                scaled(group, count // nodes * GPU)._replace(gpu_types=(name,), spread=group.spread and not number)
                for number, (name, count) in enumerate(counts.items())
            )
        return task_groups(tres)


def scaled(task: TaskGroup, gpus: int) -> TaskGroup:
    """With these GPUs, and CPUs and memory in proportion."""
    return task._replace(gpus=gpus, cpus=task.cpus * gpus // task.gpus, memory=task.memory * gpus // task.gpus)


def _part_of_gpus(parts: int, in_a_gpu: int) -> int:
    if not in_a_gpu:
        return GPU
    return max(parts * GPU // in_a_gpu, 1) if parts < in_a_gpu else -(-parts // in_a_gpu) * GPU


def counts_by_type(text: str) -> dict[str, int]:
    return {name: int(count) for name, _, count in (item.partition("=") for item in text.split(",") if item)}


def format_components(components: Sequence[Component]) -> str:
    return json.dumps(components, separators=(",", ":"))


def parse_components(text: str) -> list[Component]:
    return [Component(*fields) for fields in json.loads(text)]


def resources_of(table: Table) -> pl.DataFrame:
    """The fields of `Component`, for each row."""
    asked, given = _resources(table, "req"), _resources(table, "alloc")
    used = given.select(pl.col(name).fill_null(asked[name]) for name in given.columns)
    nodes, cpus = _filled(used["nodes"], table, "nnodes"), _filled(used["cpus"], table, "alloc_cpus", "ncpus")
    return used.select(
        pl.col("gpus", "shards", "mps").fill_null(0),
        cpus=cpus,
        memory=_memory(table, used["memory"], cpus, nodes).fill_null(0).cast(pl.Int64),
        nodes=nodes,
        asked_types=asked["types"],
        given_types=given["types"].fill_null(""),
    )


def _filled(counts: pl.Series, table: Table, *names: str) -> pl.Series:
    if counts.null_count() and (name := first_of(table, names)):
        counts = counts.fill_null(columns.distinct(table, name, _least_count, pl.Int64()))
    return counts.fill_null(0)


def _least_count(text: str) -> int:
    return slurm.parse_count(text.partition("-")[0])  # a pending job may ask for a range of nodes


def _resources(table: Table, kind: str) -> pl.DataFrame:
    """What was asked for or allocated, null where it is not said. Slurm before 20.11 could keep GPUs in GRES."""
    found = pl.DataFrame(schema=_TRES.to_schema()).clear(len(table.cells))
    if f"{kind}_tres" in table.cells:
        found = columns.distinct(table, f"{kind}_tres", _tres, _TRES).struct.unnest()
    if f"{kind}_gres" in table.cells:
        gpus = columns.distinct(table, f"{kind}_gres", lambda text: sum(slurm.parse_gres(text).values()), pl.Int64())
        gpus *= _filled(found["nodes"], table, "nnodes").clip(1) if kind == "req" else 1
        found = found.with_columns(gpus=pl.max_horizontal("gpus", gpus))
    return found


def _tres(text: str) -> dict[str, object]:
    tres = slurm.parse_tres(text)
    typed = sorted((name, slurm.parse_count(count)) for name, count in _TYPED.findall(text))
    return {name: getattr(tres, name) or None for name in _COUNTS} | {
        "gpus": tres.gpus,
        "mps": max(map(slurm.parse_count, _MPS.findall(text)), default=None),
        "types": ",".join(f"{name}={count}" for name, count in typed if count),
    }


def _memory(table: Table, memory: pl.Series, cpus: pl.Series, nodes: pl.Series) -> pl.Series:
    """Before 21.08, `ReqMem` ends in c if it is for each CPU, and in n if it is for each node."""
    if not memory.null_count() or "req_mem" not in table.cells:
        return memory
    amount = columns.distinct(table, "req_mem", lambda text: slurm.parse_memory(text.rstrip("cn?")), pl.Float64())
    text = table.cells["req_mem"]
    times = pl.when(text.str.ends_with("c")).then(cpus).when(text.str.ends_with("n")).then(nodes).otherwise(1)
    return memory.cast(pl.Float64).fill_null((amount * pl.select(times).to_series().clip(1)).clip(0, 2**62))
