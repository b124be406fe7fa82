"""A picture of a fabric: hosts, leaves, spines and cores from left to right, so that it can be read on a phone."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeVar

import polars as pl

from gpufleet.formats.run import Run
from gpufleet.model.fabric import Fabric
from gpufleet.model.fleet import Cluster
from gpufleet.report.wording import shortened

T = TypeVar("T")

BANDS = 3  # of load, each an equal part of the busiest link's
_ROW = 18  # pixels
_MOST_PICTURES, _MOST_PODS, _MOST_LEAVES, _MOST_ABOVE, _LISTED_LINKS = 6, 16, 64, 16, 5
_WIDE, _NARROW = 95, 44  # characters across the picture, on a desktop and on a phone

Column = tuple[float, float]
"""Its left and right edges, in percent of the width."""

_TWO_TIERS: dict[str, Column] = {"Hosts": (0, 16), "Leaves": (21, 48), "Spines": (77, 100)}
_THREE_TIERS: dict[str, Column] = {"Hosts": (0, 13), "Leaves": (17, 40), "Spines": (54, 72), "Cores": (85, 100)}


class Box(NamedTuple):
    """A switch, some hosts, or several neighbours where there are too many to draw."""

    column: Column
    y: float
    label: str
    short_label: str  # for a narrow screen
    title: str


class Line(NamedTuple):
    """The links between two boxes. `band` is 0 if they carried nothing, and None if none of them works."""

    band: int | None
    lower: Box
    upper: Box
    title: str = ""


class Pod(NamedTuple):
    top: float
    height: float
    name: str


@dataclass
class FabricPicture:
    cluster: str
    columns: dict[str, Column]
    counts: dict[str, int]
    height: float = _ROW
    boxes: list[Box] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    merged: bool = False
    measure: str = ""  # of the loads, in words
    most_load: float = 0.0
    missing_links: int = 0
    busiest: list[dict[str, object]] = field(default_factory=list)


def fabric_pictures(run: Run) -> list[FabricPicture]:
    """For the largest clusters that have a fabric."""
    wired = sorted([each for each in run.fleet.clusters if each.fabric and each.gpus], key=lambda each: -each.gpus)
    return [_Drawing(each).with_links(run.links.filter(cluster=each.name)) for each in wired[:_MOST_PICTURES]]


def with_loads(links: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    """With a column `load`, and what that measures.

    The means end with the last submission, so they are all 0 if jobs used the links only later.
    """
    means = links.with_columns(load=pl.max_horizontal("mean_up", "mean_down"))
    if (means["load"] > 0).any():
        return means, "Mean flows on a link over time, in the busier direction"
    return links.with_columns(load="peak"), "Most flows on a link at once, all after the last submission"


class _Drawing:
    def __init__(self, cluster: Cluster) -> None:
        assert cluster.fabric
        self._fabric = fabric = cluster.fabric
        self._hosts = _hosts_by_leaves(cluster, fabric)
        self._box_of: dict[str, dict[str, int]] = defaultdict(dict)  # by column and the name of a switch
        pods = range(len(fabric.pods) or 1)
        self._spines = [_named(fabric.spine_name(pod, spine) for spine in range(fabric.spines)) for pod in pods]
        cores = _named(fabric.core_name(plane, core) for plane in range(fabric.spines) for core in range(fabric.cores))
        counts = self._hosts.total(), len(fabric.leaves), sum(map(len, self._spines)), len(cores)
        columns = _THREE_TIERS if fabric.pods else _TWO_TIERS
        self._picture = picture = FabricPicture(cluster.name, columns, dict(zip(columns, counts, strict=False)))
        sections = _in_parts(pods, _MOST_PODS)
        for section in sections:
            self._add_pods(section, _MOST_LEAVES // len(sections))
        if cores:
            self._add_switches("Cores", cores, min(_MOST_ABOVE, int(picture.height // _ROW) - 1), _ROW)
        self._add_hosts()

    def with_links(self, links: pl.DataFrame) -> FabricPicture:
        picture = self._picture
        links = links.with_columns(mean=pl.max_horizontal("mean_up", "mean_down"))
        links, picture.measure = with_loads(links)
        links = links.with_columns(
            to=pl.when(pl.col("to") == "").then(pl.format("spine{}", "spine")).otherwise("to"),  # as in older runs
        )
        busiest = links.filter(pl.col("load") > 0).sort("load", descending=True, maintain_order=True)
        picture.busiest = busiest.head(_LISTED_LINKS).select("leaf", "to", "link", "mean", "peak").to_dicts()
        picture.most_load = busiest["load"][0] if len(busiest) else 0.0
        picture.missing_links = int((~links["working"]).sum())
        names = list(picture.columns)
        for tier, (below, above) in enumerate(pairwise(names[1:]), 1):
            between = links.filter(tier=tier).with_columns(
                lower=pl.col("leaf").replace_strict(self._box_of[below], default=None),
                upper=pl.col("to").replace_strict(self._box_of[above], default=None),
            )
            pairs = between.drop_nulls(["lower", "upper"]).group_by("lower", "upper", maintain_order=True)
            for lower, upper, load, works in pairs.agg(pl.max("load"), pl.any("working")).iter_rows():
                ends = picture.boxes[lower], picture.boxes[upper]
                band = min(BANDS, 1 + int(BANDS * load / picture.most_load)) if load else 0 if works else None
                title = f"{ends[0].title} to {ends[1].title}: {load:.3g} flows" * (band == BANDS)
                picture.lines.append(Line(band, *ends, title))
        picture.lines.sort(key=lambda line: 0.5 if line.band is None else line.band)  # the busiest on top
        return picture

    def _add_pods(self, pods: Sequence[int], most_rows: int) -> None:
        fabric, picture = self._fabric, self._picture
        in_order = dict.fromkeys([*(leaf for leaves in self._hosts for leaf in leaves), *range(len(fabric.leaves))])
        leaves = [fabric.leaves[leaf] for leaf in in_order if fabric.pod(leaf) in pods]
        spines = [name for pod in pods for name in self._spines[pod]]
        most_spines = min(_MOST_ABOVE, most_rows)
        start, top = picture.height, picture.height + _ROW * bool(fabric.pods)
        picture.height = top + _ROW * max(len(_in_parts(leaves, most_rows)), len(_in_parts(spines, most_spines)))
        self._add_switches("Leaves", leaves, most_rows, top)
        self._add_switches("Spines", spines, most_spines, top)
        if fabric.pods:
            picture.pods.append(Pod(start, picture.height - start, _label([fabric.pods[pod] for pod in pods])))
            picture.height += _ROW / 3

    def _add_switches(self, column: str, names: Sequence[str], most: int, top: float) -> None:
        """Evenly, from `top` down to the end of the picture so far."""
        picture, parts = self._picture, _in_parts(names, most)
        short = _shortened(names, merged=len(parts) < len(names))
        picture.merged |= len(parts) < len(names)
        left, right = picture.columns[column]
        wide, narrow = (int(characters * (right - left) / 100) for characters in (_WIDE, _NARROW))
        for number, part in enumerate(parts):
            self._box_of[column] |= dict.fromkeys(part, len(picture.boxes))
            y = top + (picture.height - top) * (number + 0.5) / len(parts)
            title, short_label = _label(part), _label([short[name] for name in part])
            label = title if len(title) <= wide else shortened(short_label, wide)
            picture.boxes.append(Box((left, right), round(y, 1), label, shortened(short_label, narrow), title))

    def _add_hosts(self) -> None:
        """Hosts are in one box if they have a leaf in common, and the box has a line to each of their leaves."""
        picture, groups = self._picture, list[tuple[set[int], int]]()
        for leaves, count in self._hosts.items():
            boxes = {self._box_of["Leaves"][self._fabric.leaves[leaf]] for leaf in leaves}
            joined = [group for group in groups if group[0] & boxes]
            groups = [group for group in groups if group not in joined]
            groups.append((boxes.union(*(each for each, _ in joined)), count + sum(each for _, each in joined)))
        for boxes, count in groups:
            switches = [picture.boxes[number] for number in sorted(boxes)]
            y = switches[len(switches) // 2].y / 2 + switches[(len(switches) - 1) // 2].y / 2
            label = f"{count:,} host{'s' * (count != 1)}"
            picture.boxes.append(hosts := Box(picture.columns["Hosts"], y, label, f"{count:,}", label))
            picture.lines += [Line(0, hosts, switch) for switch in switches]


def _hosts_by_leaves(cluster: Cluster, fabric: Fabric) -> Counter[tuple[int, ...]]:
    """How many hosts with GPUs have NICs on each set of leaves, in order of those."""
    of_hosts = [tuple(dict.fromkeys(nic.leaf for nic in nics)) for nics in fabric.nics]
    of_hosts = of_hosts or [(leaf,) for leaf in fabric.leaf_of]
    return Counter(sorted(leaves for node, leaves in zip(cluster.nodes, of_hosts, strict=True) if node.gpus and leaves))


def _named(names: Iterable[str]) -> list[str]:
    """A switch that an irregular fabric lacks has no name, and a core may be in several planes."""
    return list(dict.fromkeys(filter(None, names)))


def _in_parts(items: Sequence[T], most: int) -> list[Sequence[T]]:
    size = -(-len(items) // most) or 1
    return [items[first : first + size] for first in range(0, len(items), size)]


def _label(names: Sequence[str]) -> str:
    return names[0][:80] + f" +{len(names) - 1}" * (len(names) > 1)


def _shortened(names: Sequence[str], merged: bool) -> dict[str, str]:
    """Without the words that they all have. A merged box has no room for the letters before a number either."""
    words = {name: re.findall(r"[^\W_]+", name) for name in names}
    common = set.intersection(*map(set, words.values())) if len(names) > 1 else set()
    short = {name: "-".join(word for word in its if word not in common) or name for name, its in words.items()}
    return {name: re.sub(r"^[^\W\d]+(?=\d)", "", text) for name, text in short.items()} if merged else short
