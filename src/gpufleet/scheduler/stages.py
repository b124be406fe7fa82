"""The stages that order and walk a queue. The others are in `placement`, or beside the feature that asks them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto

from gpufleet.scheduler.jobs.queue import Entry, Rank, WaitQueue
from gpufleet.scheduler.plugin import ReservedNodes, Stage


class Outcome(Enum):
    """Of trying to start a job."""

    STARTED = auto()  # or nominated
    PASSED_OVER = auto()  # this job cannot start, but the next of its class might
    BLOCKED = auto()  # no job of its class can start
    SET_ASIDE = auto()  # nor here, but for a reason of their own that should hold up nobody else


STARTED, PASSED_OVER, BLOCKED, SET_ASIDE = Outcome


class Order(Stage, ABC):
    """Orders the queue, within each priority."""

    @abstractmethod
    def rank(self, entry: Entry) -> Rank:
        """Lower goes first, and ties go by arrival. Never negative. Asked of running jobs too."""

    def review_at(self, entry: Entry) -> float:
        """When this job's rank is next worth asking for. Until then a waiting job keeps its place."""
        return math.inf


class FairShare(Stage, ABC):
    """Orders teams. Their standing comes after quota and priority, and before a job's rank."""

    @abstractmethod
    def standing(self, entry: Entry) -> tuple[float, ...]:
        """For each queue from the top of the tree down to the job's owner. Lower goes first.

        Starting a job moves no team forward.
        """

    def changes_at(self, entry: Entry) -> float:
        """The earliest that the standing may change, unless a job under the same top queue starts or leaves."""
        return self.state.now


class QueueTraversal(Stage, ABC):
    """Decides which waiting jobs are tried, and in what order."""

    @abstractmethod
    def walk(self, queue: WaitQueue, try_start: Callable[[Entry], Outcome]) -> Entry | None:
        """Call `try_start` on jobs of the queue. Return the job that holds up the rest, if one does."""


class ReservationStage(Stage, ABC):
    """Keeps later jobs from delaying one that could not start. It hears of those through `on_blocked`."""

    @abstractmethod
    def reserved_against(self, entry: Entry) -> ReservedNodes | None: ...
