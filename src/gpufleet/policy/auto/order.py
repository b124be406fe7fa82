"""The least expected work first, with ageing."""

import math
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Ge, Gt

from gpufleet.model.units import GPU, HOUR
from gpufleet.policy.queue import Entry
from gpufleet.policy.stage import Order

_SHORTEST_REVIEW = 128.0
_SMALLEST_GPUS = 0.1


@dataclass
class ExpectedWork(Order):
    """Rank is expected time, times GPUs to the power `size`, over 1 + `ageing` times hours waited to `ageing_power`.

    A job that can be stopped is judged by its best chance of finishing soon (its Gittins index), since it
    can be given up on. One that cannot is judged by its mean, cut at `horizon` seconds because a heavy
    tail makes the whole mean all noise.
    """

    uses_estimates = True

    size: Annotated[float, Ge(0)] = 0.5
    ageing: Annotated[float, Ge(0)] = 0.03
    ageing_power: Annotated[float, Gt(0)] = 2.0
    horizon: Annotated[float, Gt(0)] = 10 * HOUR

    def rank(self, entry: Entry) -> float:
        if not entry.placement:
            return self._rank(entry)
        notes = self.state.notes(entry)
        return notes.get("rank") or notes.setdefault("rank", self._rank(entry))

    def review_at(self, entry: Entry) -> float:
        """At steps that grow with the wait, on a grid so that jobs share their wake-ups."""
        if entry.placement:
            return math.inf
        now = self.state.now
        step = 2.0 ** int(math.log2(max(_SHORTEST_REVIEW, (now - entry.since) / 2)))
        return (now // step + 1) * step

    def _rank(self, entry: Entry) -> float:
        state, job = self.state, entry.job
        ran, forecast = entry.ran(state.now), state.estimator.forecast(job)
        if job.checkpointable:
            time = forecast.time_per_finish(ran, state.restart_cost)
        else:
            time = forecast.mean_remaining(ran, self.horizon)
            if time > self.horizon / 2:  # the median may lie beyond the cut
                time = max(time, forecast.remaining(ran))
        hours = max(0.0, state.now - job.submit_time - ran) / HOUR
        gpus = max(job.request.gpus / GPU, _SMALLEST_GPUS)
        return float((1 + time) * gpus**self.size / (1 + self.ageing * hours**self.ageing_power))
