"""Runs workloads kernel by kernel on a modelled GPU, under a controller's plans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.online.control import Partitioner, PartitionPlan
from gpufleet.chip.online.dispatch import Dispatcher
from gpufleet.chip.online.running import RunningWorkload, ScheduledWorkload
from gpufleet.chip.static.steady import HANDOVER_SECONDS

Watcher = Callable[[float, float, Sequence[RunningWorkload]], None]
"""Sees the start and the length of every stretch of time in which nothing changes, and who is running."""


@dataclass(frozen=True)
class Outcome:
    speeds: dict[str, float]
    """From each one's arrival to its end, as a share of its speed alone on the whole GPU."""
    plans: list[tuple[float, PartitionPlan]]


def simulate(
    gpu: Gpu,
    tenants: Sequence[ScheduledWorkload],
    controller: Partitioner,
    seconds: float,
    handover: float = HANDOVER_SECONDS,
    watch: Watcher | None = None,
) -> Outcome:
    """Tenants are let in by order of arrival, once there is room for their memory and their floor."""
    everyone = [RunningWorkload(tenant, gpu) for tenant in tenants]
    waiting = sorted(everyone, key=lambda one: one.tenant.arrival)
    chip = Dispatcher(gpu, handover)
    plans, ends = [], dict.fromkeys(everyone, seconds)
    now = decided = 0.0
    while now < seconds:
        while waiting and waiting[0].tenant.arrival <= now and _fit(gpu, [*chip.running, waiting[0]]):
            chip.running.append(waiting.pop(0))
        until = min([seconds, *(one.tenant.arrival for one in waiting if one.tenant.arrival > now)])
        if not chip.running:
            now = until
            continue
        plan = controller.decide({one.tenant.name: one.read_counters(now - decided) for one in chip.running})
        plans.append((now, plan))
        chip.adopt(plan)
        decided = now
        now, ended = _run(chip, now, min(until, now + plan.seconds), watch)
        if ended:
            chip.running.remove(ended)
            ends[ended] = now
    speeds = {one.tenant.name: one.done and one.done / (end - one.tenant.arrival) for one, end in ends.items()}
    return Outcome(speeds, plans)


def _fit(gpu: Gpu, together: list[RunningWorkload]) -> bool:
    floors = sum(one.tenant.floor for one in together)
    return floors <= gpu.sms and sum(one.tenant.workload.memory for one in together) <= gpu.memory


def _run(chip: Dispatcher, now: float, until: float, watch: Watcher | None) -> tuple[float, RunningWorkload | None]:
    """Go from the end of one kernel to the next, until then or until a tenant ends."""
    while True:
        chip.dispatch()
        step, first = until - now, None
        for one in chip.running:
            if one.rate and (needs := (one.left + one.stall) / one.rate) < step:
                step, first = max(needs, 0.0), one
        if watch:
            watch(now, step, chip.running)
        for one in chip.running:
            one.advance(step)
        if first is None:
            return until, None
        now += step
        first.finish_kernel()
        if first.banked >= first.tenant.work:
            return now, first
