"""What a Slurm job's record means once the fleet is known: how large a shard is, how its GPUs were divided over
nodes that differ, and whether the type that it was given can be had.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import polars as pl

from gpufleet.formats.hosts import expand_hosts
from gpufleet.formats.trace.groups import group_columns
from gpufleet.formats.trace.importers.sacct.resources import (
    MPS_PER_GPU,
    Component,
    counts_by_type,
    parse_components,
    scaled,
)
from gpufleet.model.fleet import Fleet, Node
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.job import Request, TaskGroup
from gpufleet.model.units import GPU
from gpufleet.translate.slurm.nodes import MPS, SHARDS


def with_requests_on(fleet: Fleet, rows: pl.DataFrame) -> pl.DataFrame:
    texts = rows["slurm_components"].unique()
    if not (components := {text: parse_components(text) for text in texts if text}):
        return rows
    site = _Site(fleet)
    concerned = [text for text, each in components.items() if any(map(site.says_more_about, each))]
    by_node = [text for text in concerned if any(map(site.nodes_matter_to, components[text]))]
    keyed = rows.with_columns(
        key=pl.when(pl.col("slurm_components").is_in(by_node)).then("ran_on_node").otherwise(pl.lit(""))
    )
    distinct = keyed.filter(pl.col("slurm_components").is_in(concerned)).select("slurm_components", "key").unique()
    if distinct.is_empty():
        return rows
    found = pl.DataFrame([site.columns(components[text], hosts) for text, hosts in distinct.iter_rows()])
    updated = keyed.with_columns(needs=pl.lit("")).update(distinct.hstack(found), on=distinct.columns)
    selector = pl.concat_str(pl.col("node_selector", "needs").replace("", None), separator=",", ignore_nulls=True)
    return updated.with_columns(node_selector=selector).select(rows.columns)


def hosts_in(node_list: str) -> list[str]:
    """None, if sacct cut the list short or the job had no nodes."""
    with suppress(ValueError):
        return [] if node_list.endswith("+") or not node_list else expand_hosts(node_list)
    return []


class _Site:
    def __init__(self, fleet: Fleet) -> None:
        self._nodes = {node.name: node for node in fleet.nodes}
        self._types = {gpu_type_key(device.type) for node in fleet.nodes for device in node.devices}
        self._sizes = {node.gpus for node in fleet.nodes if node.gpus}
        self._divided = {label: [node for node in fleet.nodes if _parts(node, label)] for label in (SHARDS, MPS)}

    def says_more_about(self, component: Component) -> bool:
        return self.nodes_matter_to(component) or self._was_given_known_types(component)

    def nodes_matter_to(self, component: Component) -> bool:
        uneven = component.nodes > 1 and len(self._sizes) > 1 and component.gpus > component.nodes * min(self._sizes)
        return uneven or bool(self._divided.get(_label_of(component)))

    def columns(self, components: Sequence[Component], node_lists: str) -> dict[str, object]:
        """`needs` is a label that all the job's nodes must have."""
        groups, needs, lists = list[TaskGroup](), "", node_lists.split(" ")
        for number, listed in enumerate(components):
            each = listed._replace(asked_types=listed.given_types) if self._was_given_known_types(listed) else listed
            hosts = hosts_in(lists[number]) if len(lists) == len(components) else []
            nodes = [self._nodes[name] for name in hosts if name in self._nodes]
            if label := _label_of(each):
                sizes = self._sizes_of_parts(label, each, nodes)
                groups += each.groups(min(sizes, default=0), min(sizes, default=MPS_PER_GPU))
                needs = f"{label}={sizes.pop()}" if len(sizes) == len(components) == 1 else ""
            else:
                groups += _within(each.groups(), [node.gpus for node in nodes])
        return {"gpus": Request(tuple(groups)).gpus, "needs": needs} | group_columns(groups)

    def _was_given_known_types(self, component: Component) -> bool:
        """With no record of what it asked for, a job keeps to the types that it was given."""
        given = {gpu_type_key(name) for name in counts_by_type(component.given_types)}
        return component.asked_types is None and bool(given) and given <= self._types

    def _sizes_of_parts(self, label: str, component: Component, ran_on: Sequence[Node]) -> set[int]:
        """How many shards, or how much MPS, a GPU may have had."""
        types = {gpu_type_key(name) for name in counts_by_type(component.given_types or component.asked_types or "")}
        of_type = [node for node in self._divided[label] if gpu_type_key(node.gpu_type) in types] if types else []
        nodes = [node for node in ran_on if _parts(node, label)] or of_type or self._divided[label]
        return {_parts(node, label) for node in nodes}


def _label_of(component: Component) -> str:
    return "" if component.gpus else SHARDS if component.shards else MPS if component.mps else ""


def _parts(node: Node, label: str) -> int:
    return next((int(value) for key, value in node.labels if key == label and value.isdecimal()), 0)


def _within(groups: Sequence[TaskGroup], sizes: list[int]) -> Sequence[TaskGroup]:
    """Divided as evenly as the sizes of the nodes that the job ran on allow: 11 GPUs on 4 and 8 are 4 + 7."""
    request = Request(tuple(groups))
    left = request.gpus // GPU
    if len(sizes) != request.workers or left > sum(sizes) or max(each.gpus for each in groups) <= min(sizes) * GPU:
        return groups
    shares = []
    for number, size in enumerate(sorted(sizes)):
        shares.append(min(size, left // (len(sizes) - number)))
        left -= shares[-1]
    whole = groups[0]._replace(gpus=request.gpus, cpus=request.cpus, memory=request.memory)
    return [scaled(whole, gpus * GPU)._replace(count=count) for gpus, count in Counter(reversed(shares)).items()]
