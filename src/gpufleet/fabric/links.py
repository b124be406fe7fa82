"""The load on each link of one cluster's leaf-spine network, and who owns it."""

from dataclasses import replace

import numpy as np

from gpufleet.model.arrays import Bools
from gpufleet.model.fleet import Fabric
from gpufleet.model.wiring import Wiring


class Links:
    """Tables have a row for each leaf and a column for each uplink. Loads have those twice: up, then down."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        self.working = np.ones((len(fabric.leaves), fabric.uplinks), dtype=np.bool_)
        for place in fabric.failed:
            self.working[place] = False
        self.owners = np.zeros(self.working.shape, dtype=np.int64)
        self.load = np.zeros((2, *self.working.shape), dtype=np.int64)
        self.sent = np.zeros_like(self.load)  # the part of the load that comes from jobs with a comm_share
        self.spine_ports: list[int] = self.by_spine(self.working).sum(axis=(0, 2)).tolist()  # left to patch to
        self.touched = 0  # links whose load has changed since speeds were last worked out

    def by_spine(self, table: Bools) -> Bools:
        """With its last axis split into spines and their parallel links."""
        return table.reshape(*table.shape[:-1], self.fabric.spines, self.fabric.links)

    def open(self) -> Bools:
        """The uplinks that flows may share."""
        return np.where(self.owners, False, self.working)

    def unused(self) -> Bools:
        """The uplinks that a job could have to itself."""
        return np.where(self.load.any(axis=0), False, self.open())

    def post(self, wiring: Wiring, sign: int, for_real: bool) -> None:
        if flows := wiring.flows:
            self.load.ravel()[flows.links] += sign * flows.load
            if wiring.sends:
                self.sent.ravel()[flows.links] += sign * flows.load
                self.touched |= flows.mask if for_real else 0
        else:
            self.owners[np.array(wiring.leaves)[:, None], wiring.own] += sign
            for spine in wiring.patched_to:
                self.spine_ports[spine] -= sign * len(wiring.leaves)

    def renumbered(self, wiring: Wiring, old: Fabric) -> Wiring | None:
        """A wiring of the `old` fabric, on the same cables of this one. None if some of them are gone."""
        new, numbers = self.fabric, {name: number for number, name in enumerate(self.fabric.leaves)}
        names = [old.leaves[leaf] for leaf in wiring.leaves]
        if new.links != old.links or new.spines < old.spines or not numbers.keys() >= set(names):
            return None
        leaves, flows = tuple(numbers[name] for name in names), wiring.flows
        if flows:
            renumber = np.zeros(len(old.leaves), dtype=np.int64)
            renumber[list(wiring.leaves)] = leaves
            way, leaf, uplink = np.unravel_index(flows.links, (2, len(old.leaves), old.uplinks))
            links = np.ravel_multi_index((way, renumber[leaf], uplink), self.load.shape)
            flows = replace(flows, links=np.asarray(links), mask=sum(1 << link for link in links.tolist()))
        return replace(wiring, leaves=leaves, flows=flows)
