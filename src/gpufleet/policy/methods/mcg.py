"""MCG-Sched (Wu et al., IEEE TPDS 2025), reconstructed from a third party's reproduction, with its defaults."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Interval

from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.units import GPU
from gpufleet.policy.fragmentation import Fragmentation, FreeResources
from gpufleet.policy.scoring import GroupedPlace, best_way
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.placement.stages import ChooseCluster
from gpufleet.scheduler.stages import BLOCKED, STARTED, Outcome, QueueTraversal
from gpufleet.scheduler.view import NodeChoice

_SAME_SCORE = 1e-7


@dataclass
class QueueAware(GroupedPlace):
    """The node whose fragmentation grows least, for a mix of past jobs and, by `queue_weight` (λ), waiting ones."""

    queue_weight: Annotated[float, Ge(0)] = 1.0

    def on_demand(self) -> None:
        self._for_past = self._for_waiting = Fragmentation(self.state.demand.shares())
        self._waiting: dict[JobShape, int] = {}

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        if not nodes & cluster.candidates(task):
            return None
        self.follow_demand()
        self._follow_queue(entry)
        choices = []
        for left, group in self.groups[cluster].current(task).items():
            if group.nodes & nodes and (ways := left.after(task)):
                before = self.unusable(left)
                if best := best_way([(self.unusable(after) - before, part) for part, after in ways], task):
                    choices.append(group.choice(*best, nodes))
        return min(choices, key=lambda choice: choice[0], default=None)

    def unusable(self, left: FreeResources) -> float:
        """F under the mix (p + λq) / (1 + λ). It is linear in the mix, so each half can be tabulated apart."""
        if not self._waiting:
            return self._for_past(left)
        return (self._for_past(left) + self.queue_weight * self._for_waiting(left)) / (1 + self.queue_weight)

    def _follow_queue(self, entry: Entry) -> None:
        classes = entry.request_class.queue.classes if self.queue_weight else []
        waiting: dict[JobShape, int] = {}
        for request_class in classes:
            if others := len(request_class.keys) - (request_class is entry.request_class):
                waiting[request_class.shape] = waiting.get(request_class.shape, 0) + others
        if waiting != self._waiting:
            total, self._waiting = sum(waiting.values()), waiting
            self._for_waiting = Fragmentation({shape: count / total for shape, count in waiting.items()})


@dataclass
class Balance(ChooseCluster):
    """Weighs the variance of the clusters' utilization after the placement, by `weight` (w), against the node's score.

    The node's score is some tens of times the variance, so at a `scale` of 1 balance does little but break ties.
    """

    weight: Annotated[float, Interval(ge=0, le=1)] = 0.5
    scale: Annotated[float, Ge(0)] = 1.0

    def candidates(self, entry: Entry) -> Iterable[ClusterState]:
        """Also sums the utilizations, once for all the scores that follow."""
        uses = [cluster.held / (cluster.gpus * GPU) for cluster in self.state.ledger.clusters.values() if cluster.gpus]
        self._sums = len(uses) or 1, sum(uses), sum(use * use for use in uses)
        return entry.shape.options

    def score(self, entry: Entry, cluster: ClusterState, node_score: float) -> float:
        (count, total, squares), size = self._sums, cluster.gpus * GPU or 1
        before, added = cluster.held / size, entry.shape.gpus / size
        variance = (squares + added * (2 * before + added)) / count - ((total + added) / count) ** 2
        return (1 - self.weight) * node_score + self.weight * self.scale * variance


@dataclass
class AdaptiveWindow(QueueTraversal):
    """Starts the first jobs of the queue in order of score. The window grows while the scores keep improving.

    It has a `budget` (L). A new best score adds 1, an equal one takes `tie_cost` (alpha), and any other takes 1.
    With `skip`, a job that does not fit holds up nobody.
    """

    budget: Annotated[float, Ge(0)] = 10.0
    tie_cost: Annotated[float, Interval(ge=0, le=1)] = 0.05
    skip: bool = False

    def walk(self, queue: WaitQueue, try_start: Callable[[Entry], Outcome]) -> Entry | None:
        blocked: set[RequestClass] = set()
        while window := self.window(
            queue, [request_class for request_class in queue.classes if request_class not in blocked]
        ):
            for entry in window:
                if entry.request_class in blocked:
                    continue
                outcome = try_start(entry)
                if outcome is not STARTED:
                    if not self.skip and outcome is BLOCKED:
                        return entry
                    blocked.add(entry.request_class)
                elif queue.standing:
                    break  # the start has changed its team's standing
        return None

    def window(self, queue: WaitQueue, classes: list[RequestClass]) -> list[Entry]:
        """The jobs of the next window, best score first."""
        scores: dict[RequestClass, float] = {}  # the state does not change here, so the jobs of a class score alike
        window, best, budget = [], math.inf, self.budget
        for entry in queue.in_order(classes):
            request_class = entry.request_class
            if request_class not in scores:
                offer = None if request_class.stuck_at == queue.epoch else self.state.placer.offer(entry)
                scores[request_class] = offer[0] if offer else math.inf
            window.append(entry)
            if scores[request_class] < best - _SAME_SCORE:
                best, budget = scores[request_class], budget + 1
            else:
                budget -= self.tie_cost if scores[request_class] - best <= _SAME_SCORE else 1
            if budget < 0:
                break
        # A better score does not outweigh quota, priority or fair share, which is all of a sort key but its last three.
        return sorted(window, key=lambda entry: (*queue.sort_key(entry.key)[:-3], scores[entry.request_class]))
