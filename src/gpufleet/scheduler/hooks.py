"""Joins the hooks of the installed plugins, so that the pass makes one call for each, or none."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.allocation import Allocation
from gpufleet.model.job import Job
from gpufleet.model.reason import Reason
from gpufleet.model.sharing import GpuShare
from gpufleet.scheduler.jobs.queue import Entry, WaitQueue
from gpufleet.scheduler.plugin import Plugin, ReservedNodes

JobHook = Callable[[Entry], None] | None
_Methods = list[Callable[..., Any]]

_NAMES = [name for name, each in vars(Plugin).items() if callable(each) and name not in ("attach", "save", "restore")]


class Hooks:
    """Each hook of `Plugin`, or None if no plugin overrides it."""

    before_arrival: Callable[[Job], Job] | None
    check_arrival: Callable[[Job], Reason | None] | None
    on_arrive: JobHook
    on_queued: JobHook
    on_update: JobHook
    on_nominate: JobHook
    on_adopt: Callable[[Entry, Allocation, GpuShare | None], None] | None
    on_start: JobHook
    on_speed: JobHook
    on_progress: Callable[[Entry, float, float], None] | None
    on_gpu_memory: Callable[[Entry, int], None] | None
    on_revoke: JobHook
    on_stop_failed: JobHook
    on_interrupt: JobHook
    on_leave: JobHook
    on_finish: JobHook
    on_end: JobHook
    on_fleet_changed: Callable[[Sequence[NodeState]], None] | None
    before_events: Callable[[], None] | None
    before_scheduling: Callable[[], None] | None
    before_queue: Callable[[WaitQueue], None] | None
    check_limits: Callable[[Entry], Reason | None] | None
    on_over_limit: Callable[[Entry], bool] | None
    reserved_against: Callable[[Entry], ReservedNodes | None] | None
    on_only_reserved_room: Callable[[Entry], bool] | None
    on_no_room: Callable[[Entry], bool] | None
    on_blocked: JobHook
    after_scheduling: Callable[[bool], None] | None
    update_speeds: Callable[[], None] | None
    next_wake: Callable[[], float] | None

    def register(self, plugins: Collection[Plugin]) -> None:
        """These plugins, in this order, in place of any others."""
        for name in _NAMES:
            methods = [
                getattr(each, name) for each in plugins if getattr(type(each), name) is not getattr(Plugin, name)
            ]
            joined = partial(_JOINED_BY.get(name, _call_all), methods)
            setattr(self, name, joined if len(methods) > 1 else next(iter(methods), None))


def _call_all(methods: _Methods, *arguments: object) -> None:
    for method in methods:
        method(*arguments)


def _first_answer(methods: _Methods, entry: Entry | Job) -> Any:
    for method in methods:
        if answer := method(entry):
            return answer
    return None


def _any_true(methods: _Methods, entry: Entry) -> bool:
    return any(method(entry) for method in methods)


def _earliest(methods: _Methods) -> Any:
    return min([method() for method in methods])


def _one_after_another(methods: _Methods, job: Job) -> Job:
    for method in methods:
        job = method(job)
    return job


_JOINED_BY: dict[str, Callable[..., Any]] = {
    "before_arrival": _one_after_another,
    "check_arrival": _first_answer,
    "check_limits": _first_answer,
    "on_over_limit": _any_true,
    "reserved_against": _first_answer,
    "on_only_reserved_room": _any_true,
    "on_no_room": _any_true,
    "next_wake": _earliest,
}
