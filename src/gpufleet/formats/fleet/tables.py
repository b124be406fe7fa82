"""Fleets from tables: what `sinfo` prints, lists of nodes, and Helios's GPUs by day."""

import re
from dataclasses import replace

import polars as pl

from gpufleet.formats.hosts import expand_hosts
from gpufleet.formats.limits import MOST_GPUS_IN_A_NODE, MOST_NODES
from gpufleet.formats.quantities import BYTES_IN
from gpufleet.formats.table import Table, columns
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Cluster, Node
from gpufleet.model.units import CPU, UNLIMITED
from gpufleet.translate.slurm import values as slurm
from gpufleet.translate.slurm.nodes import PARTITION, node_from_record

SINFO = "sinfo -N -o '%N|%P|%T|%c|%m|%G'"
ALIBABA_2020 = ["machine", "gpu_type", "cap_cpu", "cap_mem", "cap_gpu"]

_NAMES = {
    "node": ["sn", "node_name", "node", "machine", "machine_id", "hostname", "host", "name"],
    "gpus": ["gpus", "gpu", "gpu_capacity_num", "cap_gpu", "number_of_gpus", "gpu_count", "gpu_num", "num_gpus"],
    "gpu_type": ["gpu_type", "gpu_model", "model"],
    "cpus": ["cpus", "cpu_milli", "cpu_num", "cap_cpu"],
    "memory": ["memory", "cap_mem", *(f"memory_{unit}" for unit in BYTES_IN)],
    "cluster": ["cluster"],
}
_SINFO = ["node_list", "hostnames", "gres", "cpus_a_i_o_t", "tmp_disk"]
KNOWN = {*_SINFO, "date", "total", "avail", *(name for names in _NAMES.values() for name in names)}
_HELIOS_NODE = 8


def clusters_in(table: Table, name: str, notes: list[str]) -> list[Cluster]:
    """`name` is for a cluster that the table does not name."""
    present = table.cells.columns
    if "node_list" in present or "hostnames" in present:
        return [Cluster(name, tuple(_sinfo(table, notes)))]
    read = {field: column for field, names in _NAMES.items() for column in reversed(names) if column in present}
    for field in ("node", "gpus"):
        if field not in read:
            raise InputError(
                f"{table.path}, header: there is no '{field}' column. A list of nodes has node and gpus, "
                "and may have gpu_type, cpus, memory and cluster. A fleet file is YAML."
            )
    return _node_list(table, read, name)


def _sinfo(table: Table, notes: list[str]) -> list[Node]:
    if "gres" not in table.cells:
        raise InputError(f"{table.path}: this output of sinfo lacks the GPUs. Export it with: {SINFO}")
    hosts = "node_list" if "node_list" in table.cells else "hostnames"
    table = table.where(table.cells[hosts].is_not_null() & (table.cells[hosts] != "n/a"))  # a partition with no nodes
    cpus = "cpus" if "cpus" in table.cells else "cpus_a_i_o_t"
    nodes: dict[str, Node] = {}
    down = set[str]()
    for row, cells in enumerate(table.cells.iter_rows(named=True)):
        column = hosts
        try:
            names = expand_hosts(cells[hosts])
            column = "gres"
            node = node_from_record({"NodeName": "", "Gres": _whole_gres(cells["gres"] or "")})
            if cells.get(column := cpus):
                count = slurm.parse_count(_exact(cells[cpus]).rpartition("/")[2])
                node = replace(node, cpus=(count if cpus == "cpus" else count // max(len(names), 1)) * CPU or UNLIMITED)
            if cells.get(column := "memory"):
                memory = node_from_record({"NodeName": "", "RealMemory": _exact(cells["memory"])}).memory
                node = replace(node, memory=memory)
        except ValueError as advice:
            table.fail(column, row, f"{str(advice).removesuffix('.')}.")
        partition = (cells.get("partition") or "").removesuffix("*")  # which marks the default one
        for name in names:  # a node is listed in each of its partitions
            labels = {*node.labels, *nodes.get(name, node).labels, *[(PARTITION + partition, "true")] * bool(partition)}
            nodes[name] = replace(node, name=name, labels=tuple(sorted(labels)))
        down.update(names if is_out_of_service(cells.get("state") or "") else ())
        if len(nodes) > MOST_NODES:
            table.fail(hosts, row, f"A fleet can have at most {MOST_NODES:,} nodes.")
    notes += out_of_service(len(down))
    return list(nodes.values())


def _whole_gres(text: str) -> str:
    if re.search(r"(^|,)gpu(:[^:,(]*[^\d:,(]\d*)?:?$", text):
        raise ValueError(f"sinfo cut off the count. Export with: {SINFO}")
    return text


def _exact(text: str) -> str:
    if text.endswith("+"):
        raise ValueError(f"sinfo has merged nodes that differ. Export with: {SINFO}")
    return text


def is_out_of_service(state: str) -> bool:
    return bool(
        re.search("(?<!power_)(?<!powered_)(?<!powering_)down|drain|drng|fail|maint|future|inval", state.casefold())
    )


def out_of_service(count: int) -> list[str]:
    return [f"Nodes that were out of service, and are included: {count:,}."] if count else []


def _node_list(table: Table, read: dict[str, str], name: str) -> list[Cluster]:
    names, count = table.cells[read["node"]], len(table.cells)
    if count > MOST_NODES:
        raise InputError(f"{table.path}: a fleet can have at most {MOST_NODES:,} nodes. Check the file.")
    table.refuse(names.name, names.is_null(), "Give the node a name.")
    table.refuse(names.name, names.str.contains(r"(?i)^(grand )?(total|sum):?$"), "That is no node. Remove the row.")
    gpus = columns.whole_numbers(table, read["gpus"])
    table.refuse(read["gpus"], gpus.is_null(), "Write a number.")
    table.refuse(read["gpus"], gpus > MOST_GPUS_IN_A_NODE, "That is too many for one node. Check the column.")
    cpus = memory = None
    if column := read.get("cpus"):
        cpus = columns.numbers(table, column) * (1 if column == "cpu_milli" else CPU)
    if column := read.get("memory"):
        table.units.setdefault(column, column.rpartition("_")[2])
        memory = columns.sizes(table, column)
    for field, amounts in (("cpus", cpus), ("memory", memory)):
        if amounts is not None:
            table.refuse(read[field], amounts.is_null(), "Write a number.")
    rows = table.cells.select(
        cluster=pl.col(read["cluster"]).fill_null(name) if "cluster" in read else pl.lit(name),
        name=names,
        gpus=gpus,
        gpu_type=pl.col(read["gpu_type"]).fill_null("") if "gpu_type" in read else pl.lit(""),
        cpus=_limit(cpus),
        memory=_limit(memory),
    )
    repeated = ~rows.select(pl.struct("cluster", "name").is_first_distinct()).to_series()
    table.refuse(names.name, repeated, "An earlier node has the same name. Rename one.")
    return [
        Cluster(part["cluster"][0], tuple(Node.uniform(*row) for row in part.drop("cluster").iter_rows()))
        for part in rows.partition_by("cluster")
    ]


def _limit(amounts: pl.Series | None) -> pl.Expr:
    return pl.lit(amounts, pl.Float64).round().cast(pl.Int64).fill_null(UNLIMITED)


def is_helios(table: Table) -> bool:
    return table.cells.columns[0] == "date" and table.cells.columns[-1] == "total" and len(table.cells) > 0


def helios_clusters(table: Table, headings: list[str], notes: list[str]) -> list[Cluster]:
    """As they were on the last day. `headings` are the columns as written, since the trace spells its clusters so."""
    clusters, total = [], 0
    for heading, column in list(zip(headings, table.cells.columns, strict=False))[1:-1]:
        gpus = columns.whole_numbers(table, column)[-1] or 0
        if (total := total + gpus) > MOST_NODES * _HELIOS_NODE:
            table.fail(column, len(table.cells) - 1, f"A fleet can have at most {MOST_NODES:,} nodes.")
        sizes = [min(_HELIOS_NODE, gpus - first) for first in range(0, gpus, _HELIOS_NODE)]
        if sizes:
            clusters.append(
                Cluster(heading, tuple(Node.uniform(f"{heading}-{n}", size) for n, size in enumerate(sizes)))
            )
    notes.append(f"These are the clusters of the last day, {table.cells['date'][-1]}, in nodes of {_HELIOS_NODE} GPUs.")
    return clusters
