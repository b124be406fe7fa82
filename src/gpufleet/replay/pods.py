"""What only the fleet says about the pods in a trace."""

from collections import defaultdict

import polars as pl

from gpufleet.formats.trace.groups import alternatives, format_groups, parse_groups
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import TaskGroup
from gpufleet.model.units import GPU
from gpufleet.translate.kubernetes.gpus import TYPE_LABELS
from gpufleet.translate.kubernetes.nodes import REPLICAS, GpuPool
from gpufleet.translate.kubernetes.queues import team_of


def with_their_teams(rows: pl.DataFrame, fleet: Fleet) -> pl.DataFrame:
    """Whether a pod's queue or its namespace is its team depends on which of them the fleet lists."""
    teams = {queue.name for queue in fleet.queues}
    if not teams or not (rows["pod_namespace"] != "").any():
        return rows
    pairs = rows.select("team", "pod_namespace").iter_rows()
    return rows.with_columns(team=pl.Series([team_of(team, ns, teams) if ns else team for team, ns in pairs]))


def as_on_their_nodes(rows: pl.DataFrame, fleet: Fleet) -> pl.DataFrame:
    """A type that a pod selected by a provider's label is that of the nodes with the label.

    In a gang with several task groups, a GPU on a divided node is a part of a card.
    """
    replicas, types = {}, defaultdict[str, set[str]](set)
    for node in fleet.nodes:
        for key, value in node.labels:
            if key == REPLICAS and value.isdecimal() and int(value):
                replicas[node.name] = int(value)
            elif key in TYPE_LABELS:
                types[value].update(device.type for device in node.devices)
    if not replicas and not types:
        return rows

    def named(gpu_types: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({*gpu_types, *(other for name in gpu_types for other in types.get(name, ()))}))

    def on_node(group: TaskGroup, node: str) -> TaskGroup:
        divided = node in replicas and group.gpus >= GPU
        gpus = GpuPool(node, replicas=replicas[node]).amount(group.gpus // GPU) if divided else group.gpus
        return group._replace(gpus=gpus, gpu_types=named(group.gpu_types))

    texts, totals = rows["task_groups"].to_list(), rows["gpus"].to_list()
    for index in (rows["task_groups"] != "").arg_true():
        groups = [on_node(group, rows["ran_on_node"][index]) for group in parse_groups(texts[index])]
        texts[index], totals[index] = format_groups(groups), sum(group.count * group.gpus for group in groups)
    renamed = {text: "|".join(named(alternatives(text))) for text in rows["gpu_type"].unique()}
    return rows.with_columns(
        pl.col("gpu_type").replace(renamed), task_groups=pl.Series(texts), gpus=pl.Series(totals, dtype=pl.Int64)
    )
