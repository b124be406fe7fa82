"""Tries the jobs of a queue in its order, and keeps that short where there are far more classes than could start."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush

from gpufleet.model.reason import Cause
from gpufleet.scheduler.features.team_order import TeamOrder
from gpufleet.scheduler.jobs.queue import Entry, SortKey, WaitQueue
from gpufleet.scheduler.preemption.stage import MakeRoom
from gpufleet.scheduler.stages import BLOCKED, PASSED_OVER, SET_ASIDE, Outcome
from gpufleet.scheduler.view import SchedulerView


def walk_in_order(
    state: SchedulerView,
    queue: WaitQueue,
    try_start: Callable[[Entry], Outcome],
    skip: bool,
    depth: int,
    breadth: int | None,
) -> Entry | None:
    """That of `TryInOrder`, which says what the settings mean."""
    if len(queue.heads) == 1 and len(keys := queue.heads[0][-1].request_class.keys) == 1:  # the commonest pass
        only = keys[0][-1]
        return only if try_start(only) is BLOCKED and not skip else None
    teams = state.find(TeamOrder) if queue.standing else None
    next_of_each_class: list[SortKey] = [*(teams.heads_in_order(queue) if teams else queue.heads)]
    blocked = 0
    while next_of_each_class:
        row = heappop(next_of_each_class)
        entry: Entry = row[-1]
        if teams and teams.may_have_moved(entry) and (present := queue.sort_key(entry.key)) > row:
            heappush(next_of_each_class, present)  # a start has moved its team back
            continue
        outcome = try_start(entry)
        if outcome is SET_ASIDE:
            continue
        if outcome is BLOCKED:
            if not skip:
                return entry
            blocked += 1
            if breadth and not blocked % breadth:
                next_of_each_class = _worth_trying(next_of_each_class, state)
            continue
        if outcome is PASSED_OVER:
            depth -= 1
            if depth <= 0 or not skip:
                continue
        elif teams and entry.nomination:  # the teams of its victims have moved forward
            next_of_each_class = sorted([queue.sort_key(each[-1].key) for each in next_of_each_class])
        if entry.request_class.keys and (after := entry.request_class.after(entry.key)):
            heappush(next_of_each_class, queue.sort_key(after))
    return None


def _worth_trying(jobs: list[SortKey], state: SchedulerView) -> list[SortKey]:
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
