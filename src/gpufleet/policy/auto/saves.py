"""When to stop jobs that save only at intervals: now, or once one of them has saved."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import RUNNING

_LEAST_LATENESS = 10.0  # seconds


class StopTime(NamedTuple):
    """At `time` the victims lose `lost` seconds in all. `saver` has then just saved, unless the time is now."""

    time: float
    lost: float
    saver: Entry | None = None


def next_save(victim: Entry, now: float) -> float:
    """A save that is late is expected after as long again."""
    assert victim.attempt
    time = victim.attempt.next_save(victim.job, now)
    return time if time > now else now + max(now - time, _LEAST_LATENESS)


def cheapest_time(victims: Iterable[Entry], now: float, weight: float, latest: float = math.inf) -> StopTime:
    """The time with the least sum of waiting and lost work, which counts `weight` times."""
    saves = {each: next_save(each, now) for each in victims if each.job.periodic and each.state is RUNNING}
    unsaved = {each: each.lost_by_stop(now) for each in saves}

    def lost_at(time: float) -> float:
        return sum(
            unsaved[each] + (time - now) * each.speed
            if time < save
            else (time - save) * each.speed % each.job.checkpoint_interval
            for each, save in saves.items()
        )

    choices = [StopTime(now, sum(unsaved.values()))]
    choices += [StopTime(save, lost_at(save), each) for each, save in saves.items() if save <= latest]
    return min(choices, key=lambda choice: weight * choice.lost + choice.time - now)
