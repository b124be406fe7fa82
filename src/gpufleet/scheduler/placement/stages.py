"""The stages that choose a cluster and nodes, and the plainest way to choose nodes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.placement.tightest import tightest_fit
from gpufleet.scheduler.plugin import Stage
from gpufleet.scheduler.view import NodeChoice, Score


class ChooseCluster(Stage, ABC):
    """Prefers some clusters to others. The search ends once `enough` of the `candidates` have had room."""

    enough: float = math.inf

    def candidates(self, entry: Entry) -> Iterable[ClusterState]:
        """Every cluster of `entry.shape.options`, the most promising first."""
        return entry.shape.options

    @abstractmethod
    def score(self, entry: Entry, cluster: ClusterState, node_score: Score) -> Score:
        """The score of starting the job here, given that of its best node. The lowest wins."""


class Place(Stage, ABC):
    """Chooses nodes inside a cluster. With a level to `pack`, it is first shown the fewest and fullest domains."""

    pack: str = ""

    @abstractmethod
    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest, /) -> NodeChoice | None:
        """The best of `nodes` for one task. None only if it fits none."""

    def pick_whole(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, count: int) -> list[NodeState]:
        """Up to `count` of these equal, empty nodes, for a gang to fill."""
        return list(islice(cluster.members(nodes), count))

    def narrow(self, cluster: ClusterState, nodes: NodeSet, task: TaskRequest, count: int) -> NodeSet:
        """The nodes to `pick` from for `count` tasks that each need their own, if the stage chooses those together."""
        return nodes


@dataclass
class TightestFit(Place):
    """The node with the fewest idle GPUs that fits. A share goes to the fullest GPU that has room."""

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        return tightest_fit(cluster, nodes, task)
