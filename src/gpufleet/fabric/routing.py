"""Ways to give each flow a path: an uplink of its source's leaf, and one of its target's to the same spine."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from gpufleet.fabric.colouring import colours_of
from gpufleet.fabric.links import Links
from gpufleet.fabric.traffic import Traffic
from gpufleet.model.arrays import Bools, Ints
from gpufleet.model.wiring import FLOW

Paths = tuple[Ints, Ints]

_CLOSED = 1 << 36  # a load that no usable link reaches
_WORSE_LINK = 1 << 12  # the more loaded of a path's two links decides, and their sum breaks ties
_UNTOUCHED = FLOW // 64  # added to links that the job does not use yet, so that it leaves whole links to others


@dataclass
class Router:
    """Routes one job's traffic over the open uplinks of its `leaves`."""

    links: Links
    leaves: tuple[int, ...]
    traffic: Traffic

    def connected(self) -> bool:
        """Whether every flow has a path. The other methods assume it."""
        spines = self._open_by_spine.sum(axis=2)
        return bool(spines.all(axis=0).any() or (spines @ spines.T)[self._ends].all())

    def hashed(self, random: np.random.Generator) -> Paths:
        """ECMP: the leaf and the spine each pick one of their next hops, evenly."""
        first, second = random.integers(1 << 30, size=(2, len(self.traffic.source)))
        return self._descend(self._nth_uplink(first), second)

    def by_source(self, ports: Ints) -> Paths:
        """The i-th GPU of a leaf takes its i-th uplink, or the i-th of those that are left. `ports` is i, by rank."""
        port = ports[self.traffic.source]
        own = port % self.links.fabric.uplinks
        up = np.where(self._usable[*self._ends, own], own, self._nth_uplink(port))
        return self._descend(up, up)

    def balanced(self) -> Paths:
        """Each flow in turn takes the spine whose two links carry least. A rank's steps are done at once."""
        return _balanced(self.traffic, self._load.shape, self._load.tobytes())

    def coloured(self) -> Paths | None:
        """Each colour takes the spine that carries least on all the job's leaves. None if no spine reaches all."""
        if not self._open_by_spine.any(axis=2).all(axis=0).any():
            return None
        load, each, chosen = self._load.max(axis=0), np.arange(len(self.leaves)), []
        for _ in range(colours_of(self.traffic).max(initial=0) + 1):
            least = load.min(axis=2)
            spine = (least.max(axis=0) * _WORSE_LINK + least.sum(axis=0)).argmin()
            link = load[:, spine].argmin(axis=1)
            load[each, spine, link] += FLOW
            chosen.append(spine * self.links.fabric.links + link)
        return by_colour(self.traffic, np.array(chosen).T)

    @cached_property
    def _ends(self) -> tuple[Ints, Ints]:
        return self.traffic.leaf[self.traffic.source], self.traffic.leaf[self.traffic.target]

    @cached_property
    def _open_by_spine(self) -> Bools:
        return self.links.by_spine(self.links.open()[list(self.leaves)])

    @cached_property
    def _load(self) -> Ints:
        load = self.links.load[:, list(self.leaves)].reshape(2, *self._open_by_spine.shape)
        return np.where(self._open_by_spine, load, _CLOSED)

    @cached_property
    def _usable(self) -> Bools:
        """For each two leaves, the first one's uplinks that lead to the second."""
        usable = self._open_by_spine[:, None] & self._open_by_spine.any(axis=2, keepdims=True)
        return usable.reshape(len(self.leaves), len(self.leaves), -1)

    def _nth_uplink(self, numbers: Ints) -> Ints:
        return _nth(self._usable, self._ends, numbers)

    def _descend(self, up: Ints, numbers: Ints) -> Paths:
        parallel = self.links.fabric.links
        spine = up // parallel
        return up, spine * parallel + _nth(self._open_by_spine, (self._ends[1], spine), numbers)


def by_colour(traffic: Traffic, uplinks: Ints) -> Paths:
    """`uplinks` has, for each of the job's leaves, the one for each colour."""
    colours = colours_of(traffic)
    return uplinks[traffic.leaf[traffic.source], colours], uplinks[traffic.leaf[traffic.target], colours]


@lru_cache(maxsize=64)  # a waiting job is tried on the same leaves in pass after pass
def _balanced(traffic: Traffic, shape: tuple[int, ...], loads_before: bytes) -> Paths:
    before = np.frombuffer(loads_before, dtype=np.int64).reshape(shape)
    sources, targets, parallel = traffic.leaf[traffic.source], traffic.leaf[traffic.target], shape[-1]
    load = np.repeat(before[:, :, None], len(traffic.volumes), axis=2)  # direction, leaf, step, spine, link
    untouched = np.full(shape, _UNTOUCHED)
    paths = np.empty((2, len(sources)), dtype=np.int64)
    firsts = np.flatnonzero(np.diff(traffic.source, prepend=-1)).tolist()
    for first, last in zip(firsts, [*firsts[1:], len(sources)], strict=True):
        steps, each = traffic.step[first:last], np.arange(last - first)
        ends = sources[first:last], targets[first:last]
        up, down = (load[way, leaf, steps] + untouched[way, leaf] for way, leaf in enumerate(ends))
        least_up, least_down = up.min(axis=2), down.min(axis=2)
        spine = (np.maximum(least_up, least_down) * _WORSE_LINK + least_up + least_down).argmin(axis=1)
        for way, (leaf, loads) in enumerate(zip(ends, (up, down), strict=True)):
            link = loads[each, spine].argmin(axis=1)
            load[way, leaf, steps, spine, link] += FLOW
            untouched[way, leaf, spine, link] = 0
            paths[way, first:last] = spine * parallel + link
    return paths[0], paths[1]


def _nth(allowed: Bools, rows: tuple[Ints, Ints], numbers: Ints) -> Ints:
    """In each of these rows, the position of the n-th entry that is true, counting round."""
    found: Ints = np.argsort(~allowed, axis=2, kind="stable")[*rows, numbers % allowed.sum(axis=2)[rows]]
    return found
