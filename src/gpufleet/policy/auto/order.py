"""The least expected work first, with ageing."""

import math
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt, Interval

from gpufleet.model.units import DAY, HOUR
from gpufleet.policy.auto.weights import LARGE_JOB_WEIGHT, Ranks
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.stages import Order
from gpufleet.scheduler.view import SchedulerView

_SHORTEST_REVIEW = 128.0


@dataclass
class ExpectedWork(Order):
    """Rank is expected time, times GPUs to the power `size`, over an urgency that `early`, `ceiling` and `late` shape.

    A job that can be stopped is judged by its best chance of finishing soon (its Gittins index), since it
    can be given up on. One that cannot is judged by its mean, cut at `horizon` seconds because a heavy
    tail makes the whole mean all noise. Its GPUs count twice over, as a mistake cannot be undone, and if
    it is a large job, its wait counts `large` times.
    """

    uses_estimates = True

    size: Annotated[float, Interval(ge=0, le=4)] = 0.5
    early: Annotated[float, Ge(1)] = 3 * HOUR
    ceiling: Annotated[float, Ge(1)] = 4.0
    late: Annotated[float, Ge(1)] = 20 * HOUR
    horizon: Annotated[float, Gt(0)] = DAY
    large: Annotated[float, Gt(0)] = LARGE_JOB_WEIGHT

    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._ranks = Ranks(state, self.size, self.early, self.ceiling, self.late, self.horizon, self.large)

    def rank(self, entry: Entry) -> float:
        return self._ranks.of(entry)

    def review_at(self, entry: Entry) -> float:
        now = self.state.now
        return math.inf if entry.allocation.tasks else next_review(now, (now - entry.since) / 2)


def next_review(now: float, step: float) -> float:
    """The step is rounded down to a power of two, and the time to a multiple of it, so that jobs share wake-ups."""
    step = 2.0 ** int(math.log2(max(_SHORTEST_REVIEW, step)))
    return (now // step + 1) * step
