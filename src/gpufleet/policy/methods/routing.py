"""ECMP, and the two ways of pinning routes on shared links that vClos is compared with."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar
from zlib import crc32

import numpy as np

from gpufleet.fabric.routing import Paths, Router
from gpufleet.model.allocation import Allocation, Tasks
from gpufleet.model.wiring import Routed
from gpufleet.scheduler.placement.context import PlacementContext
from gpufleet.scheduler.placement.network import NetworkStage
from gpufleet.scheduler.view import Offer


@dataclass
class SharedLinkRouting(NetworkStage):
    """With `compact`, a job takes the fewest leaves and its ranks go leaf by leaf. Without, leaves are ignored."""

    routed: ClassVar[Routed] = Routed.PINNED

    compact: bool = True

    def connect(self, context: PlacementContext) -> Offer | None:
        offer = context.fewest_leaves() if self.compact else context.anywhere()
        if offer is None or len(offer[1].tasks) == 1:
            return offer
        tasks = context.by_leaf(offer[1].tasks) if self.compact else tuple(sorted(offer[1].tasks))
        router = context.router(tasks)
        if router is None:
            return offer[0], Allocation(tasks)
        if not router.connected():
            return context.one_leaf()
        return offer[0], Allocation(tasks, context.wiring(router, self.paths(context, tasks, router), self.routed))

    @abstractmethod
    def paths(self, context: PlacementContext, tasks: Tasks, router: Router) -> Paths: ...


@dataclass
class Ecmp(SharedLinkRouting):
    """A seeded hash of each flow."""

    routed = Routed.HASHED

    compact: bool = False

    def paths(self, context: PlacementContext, tasks: Tasks, router: Router) -> Paths:
        job = crc32(context.entry.job.id.encode())
        return router.hashed(np.random.default_rng([self.state.seed, job, tasks[0].node]))


@dataclass
class SourceRouting(SharedLinkRouting):
    """A leaf's i-th GPU always uses its i-th uplink."""

    def paths(self, context: PlacementContext, tasks: Tasks, router: Router) -> Paths:
        return router.by_source(context.ports(tasks))


@dataclass
class BalancedRouting(SharedLinkRouting):
    """Each flow takes the spine that carries least. With `colouring`, a job's own flows collide as little as can be."""

    colouring: bool = False

    def paths(self, context: PlacementContext, tasks: Tasks, router: Router) -> Paths:
        return (router.coloured() if self.colouring else None) or router.balanced()
