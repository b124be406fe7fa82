"""Keeps a walk short in a queue that has far more request classes than could start."""

from heapq import heapify

from gpufleet.model.reason import Cause
from gpufleet.scheduler.features.preemption import MakeRoom
from gpufleet.scheduler.jobs.queue import Entry, SortKey
from gpufleet.scheduler.view import SchedulerView


def worth_trying(jobs: list[SortKey], state: SchedulerView) -> list[SortKey]:
    """A heap of these jobs, without those that could start only by outranking another or by sharing its GPU."""
    room = state.find(MakeRoom)
    kept: list[SortKey] = []
    for key in jobs:
        entry: Entry = key[-1]
        if not _still_lacks_gpus(entry) or (room and state.preemptible and room.has_rights(entry)):
            kept.append(key)
    heapify(kept)
    return kept


def _still_lacks_gpus(entry: Entry) -> bool:
    """It has been told so already."""
    reason, shape = entry.request_class.reason, entry.shape
    if reason is None or reason.cause is not Cause.CAPACITY:
        return False
    idle = 0
    for cluster in shape.options:
        idle += cluster.idle
    return idle < shape.whole_gpus
