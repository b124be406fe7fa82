"""The lines of Slurm's configuration files, and the nodes in slurm.conf."""

import glob
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpufleet.formats.errors import Fail, at_line
from gpufleet.formats.files import decode, read_bytes
from gpufleet.formats.hosts import expand_hosts
from gpufleet.formats.limits import DEEPEST, MOST_INCLUDES, MOST_NODES
from gpufleet.model.fleet import Node
from gpufleet.translate.slurm import values as slurm
from gpufleet.translate.slurm.nodes import node_from_record

_INCLUDE = re.compile(r'include\s++"?(.+?)"?', re.IGNORECASE)
_PAIR = re.compile(r'\b(\w++)\s*+=\s*+("[^"]*+"|[^\s"]*+)')
_CPU_FACTORS = [("boards",), ("socketsperboard", "sockets"), ("corespersocket",), ("threadspercore",)]


def statements(path: Path, text: str | None = None) -> Iterator[tuple[str, Fail]]:
    """Lines without their comments, with continued lines joined and included files put in."""
    return _statements(path, text or decode(read_bytes(path), path), (), [])


def _statements(path: Path, text: str, including: tuple[Path, ...], included: list[Path]) -> Iterator[tuple[str, Fail]]:
    lines = enumerate((line.partition("#")[0].rstrip() for line in text.split("\n")), 1)
    for number, line in lines:
        parts = [line]
        while parts[-1].endswith("\\"):
            parts[-1:] = parts[-1][:-1], next(lines, (0, ""))[1]
        line, fail = "".join(parts).strip(), at_line(path, number)
        if not (include := _INCLUDE.fullmatch(line)):
            yield from [(line, fail)] if line else []
            continue
        within = (*including, path.resolve())
        for other in _files(path, include[1], fail):
            included.append(other)
            if other.resolve() in within:
                fail(f"{other} includes itself. Remove this line.")
            if len(included) > MOST_INCLUDES or len(within) > DEEPEST:
                fail(f"at most {MOST_INCLUDES:,} files can be included, {DEEPEST} deep. Join some.")
            yield from _statements(other, _text_of(other), within, included)


def _files(path: Path, pattern: str, fail: Fail) -> list[Path]:
    names = sorted(glob.glob(pattern, root_dir=path.parent))  # noqa: PTH207 (the pattern may be absolute)
    if not (files := [path.parent / name for name in names if (path.parent / name).is_file()]):
        fail(f"there is no file {path.parent / pattern} to include. Copy it there, or correct the path.")
    return files


def _text_of(path: Path) -> str:
    data = read_bytes(path)
    return decode(data, path) if data.strip() else ""


def read_nodes(path: Path, text: str) -> tuple[str, list[Node]]:
    """The cluster's name, if it is given, and its nodes."""
    name, defaults, nodes = "", dict[str, str](), list[Node]()
    for line, fail in statements(path, text):
        values = {key.casefold(): value.strip('"') for key, value in _PAIR.findall(line)}
        name = values.get("clustername", name)
        if next(iter(values), "") != "nodename":
            continue
        if values["nodename"].casefold() == "default":
            defaults |= values
            continue
        try:
            node = _node(defaults | values)
            nodes += [replace(node, name=each) for each in expand_hosts(values["nodename"])]
        except ValueError as advice:
            fail(f"cannot read this node. {str(advice).removesuffix('.')}.")
        if len(nodes) > MOST_NODES:
            fail(f"a fleet can have at most {MOST_NODES:,} nodes. Check the ranges.")
    return name, nodes


def _node(values: dict[str, str]) -> Node:
    factors = [values[key] for keys in _CPU_FACTORS for key in [key for key in keys if key in values][:1]]
    if "sockets" in values and "socketsperboard" not in values and "boards" in values:
        factors = factors[1:]  # Sockets counts those of all boards
    cpus = str(math.prod(map(slurm.parse_count, factors))) if factors else ""
    record = {"CPUTot": values.get("cpus") or values.get("procs") or cpus}
    keys = ("NodeName", "Gres", "RealMemory", "MemSpecLimit")
    return node_from_record(record | {key: values.get(key.casefold(), "") for key in keys})
