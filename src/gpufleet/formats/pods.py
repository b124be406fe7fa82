"""The inputs of the packing experiment: a list of pods, and Alibaba's list of nodes."""

from pathlib import Path

import polars as pl

from gpufleet.formats import columns
from gpufleet.formats.table import read_table
from gpufleet.formats.trace import KNOWN, fields_of, requests_of
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Cluster, Fleet, Node

_NODE_COLUMNS = ["sn", "cpu_milli", "memory_mib", "gpu", "model"]
MOST_GPUS_IN_A_NODE = 1024


def read_pods(path: Path) -> pl.DataFrame:
    """The requests of any trace. It needs no times."""
    table = read_table(path, KNOWN)
    return requests_of(table, fields_of(table, required=["gpus"]))


def read_node_list(path: Path) -> Fleet:
    """One cluster, named after the file."""
    table = read_table(path, _NODE_COLUMNS)
    if missing := [name for name in _NODE_COLUMNS if name not in table.cells.columns]:
        raise InputError(
            f"{path}, header: there is no '{missing[0]}' column. A node list has {', '.join(_NODE_COLUMNS)}, "
            "and a fleet file is YAML."
        )
    table.refuse("sn", table.cells["sn"].is_null(), "Give the node a name.")
    table.refuse(
        "sn", table.cells["sn"].str.contains(r"(?i)^(grand )?(total|sum):?$"), "That is no node. Remove the row."
    )
    table.refuse("sn", ~table.cells["sn"].is_first_distinct(), "An earlier node has the same name. Rename one.")
    cpus, mebibytes, gpus = (columns.whole_numbers(table, name) for name in _NODE_COLUMNS[1:-1])
    for name, values in zip(_NODE_COLUMNS[1:-1], (cpus, mebibytes, gpus), strict=True):
        table.refuse(name, values.is_null(), "Write a number.")
    table.refuse("gpu", gpus > MOST_GPUS_IN_A_NODE, "That is too many for one node. Check the column.")
    if not gpus.sum():
        raise InputError(f"{path}: no node has a GPU. Check the gpu column.")
    rows = zip(table.cells["sn"], gpus, table.cells["model"].fill_null(""), cpus, mebibytes, strict=True)
    nodes = tuple(Node(name, count, model, cpu, mebi * 2**20) for name, count, model, cpu, mebi in rows)
    return Fleet((Cluster(path.name.partition(".")[0] or "nodes", nodes),))
