"""The learned placer. One actor chooses among the nodes if a job fits, and between waiting and the cloud if not."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Annotated

import numpy as np
from annotated_types import Interval

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.model.errors import InputError
from gpufleet.model.units import GPU, HOUR
from gpufleet.policy.methods.lhrs.actor import PARAMETERS, Actor, Decision
from gpufleet.policy.methods.lhrs.rule import Lhrs
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.placement.stages import TightestFit
from gpufleet.scheduler.view import NodeChoice, SchedulerView

_NODES_ON_OFFER = 6
_FOR_EACH_GPU_LEFT = -1.5  # the rule's logit for a node


@dataclass
class LearnedRent(Lhrs):
    """The actor takes the place of balking. Wait limits still end every wait, so the delay budget still holds.

    `parameters` come from `gpufleet train`, and `features` is the version of their meaning.
    """

    features: Annotated[int, Interval(ge=1, le=1)] = 1
    parameters: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.parameters) not in (0, PARAMETERS):
            raise InputError(f"Setting burst.parameters needs {PARAMETERS} numbers. Run gpufleet train again.")

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self.log: list[Decision] | None = None  # given a list, it explores and writes down what it did
        self._actor = Actor(np.array(self.parameters or [0.0] * PARAMETERS))

    def balks(self, entry: Entry, patience: float) -> bool:
        notes = self.state.notes(entry)  # so a job is thought about again only as it ages
        if "balks" not in notes:
            soonest = self.monitor.soonest_start(entry)
            odds = min(max(math.log((1 + patience) / (1 + self.balk * soonest)), -4.0), 4.0)
            wait, go = [1, 0, odds / 4, _scaled(soonest), _scaled(patience)], [0, 1.0, 0, 0, 0]
            notes["balks"] = self.choose(entry, [wait, go], [odds, 0.0])
        return bool(notes["balks"])

    def choose(self, entry: Entry, actions: list[list[float]], priors: list[float]) -> int:
        gpus = math.log2(1 + entry.job.request.gpus / GPU) / 4
        shares = self.load.gpus, self.load.cpus, self.load.waiting, self.load.ending_soon
        state = [*(min(share, 2.0) for share in shares), self.tuner.ease - 1, gpus, _scaled(self.lasts(entry))]
        inputs, opinions = np.array([state + action for action in actions]), np.array(priors)
        chances = self._actor.chances(inputs, opinions)
        if self.log is None:
            return int(chances.argmax())
        (taken,) = self.state.random.choices(range(len(actions)), chances.tolist())
        self.log.append(Decision(self.state.now, inputs, opinions, taken))
        return taken


@dataclass
class LearnedPlace(TightestFit):
    """Offers the actor of `burst=learned` the few tightest nodes that fit. Without that stage it is best fit."""

    def pick(self, entry: Entry, cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeChoice | None:
        placer = self.state.find(LearnedRent)
        if placer is None or task.share < GPU:
            return super().pick(entry, cluster, nodes, task)
        offered: list[NodeState] = []
        for alike in cluster.by_idle[task.gpus :]:
            fitting = (node for node in cluster.members(alike & nodes) if node.fits(task))
            offered += (node for index, node in enumerate(islice(fitting, 2)) if node.tasks or not index)
        offered = offered[:_NODES_ON_OFFER]
        if not offered:
            return None
        node, mine = offered[0], _scaled(placer.lasts(entry))
        if len(offered) > 1:
            lasting = [_scaled(placer.monitor.empty_in(each)) for each in offered]
            left = [each.idle - task.gpus for each in offered]
            actions = [[0, 0, gpus / 8, theirs, abs(theirs - mine)] for gpus, theirs in zip(left, lasting, strict=True)]
            node = offered[placer.choose(entry, actions, [_FOR_EACH_GPU_LEFT * gpus for gpus in left])]
        return node.idle - task.gpus, node, None


def _scaled(seconds: float) -> float:
    """0 for an hour, and about ±1 for a day or two minutes."""
    return math.log((60 + seconds) / HOUR) / 3.5
