"""A group of pods as the driver is told of it."""

from collections.abc import Mapping
from dataclasses import replace

from gpufleet.backends.base import JobReport, JobSpec, Phase
from gpufleet.backends.kubernetes.asking import Asker, bare_ask, resource_of
from gpufleet.backends.kubernetes.group import Group
from gpufleet.backends.kubernetes.inventory import Inventory
from gpufleet.backends.kubernetes.manifest import template_of
from gpufleet.backends.kubernetes.pod import Pod
from gpufleet.backends.kubernetes.restarts import can_restart, job_survives
from gpufleet.formats.kubernetes import Object, parse_timestamp

STOPPED = "it was stopped, and its controller has yet to make its pods again"


def report_of(group: Group, inventory: Inventory, asker: Asker, owners: Mapping[str, Object]) -> JobReport | None:
    """It also sets the group's `hold`. `owners` are the cluster's Jobs, by uid."""
    if group.phase is None:
        return None
    holders = [*group.seated, *group.leaving]
    present = [*group.seated, *group.unbound] or group.leaving or group.finished or group.disrupted
    pods = template_of(group.job) if group.job else present
    seats = tuple(seat for pod in holders for seat in inventory.seats_of(pod, resource_of(pods)))
    if not group.managed:
        ask = bare_ask(group.name, pods, sum(seat.gpus for seat in seats))
        return JobReport(ask, group.phase, seats, managed=False, started=group.started)
    group.hold = group.hold or obstacle_of(group.unbound)
    try:
        ask = asker.ask(group.name, pods)
    except ValueError as error:
        ask, group.hold = bare_ask(group.name, pods), group.hold or str(error)
    if group.job:
        ask = of_job(ask, group.job)
    else:
        ask = ask._replace(job=replace(ask.job, restartable=can_restart(pods, owners, ask.job.checkpointable)))
    phase = group.phase
    if phase.ended:
        why, ended = group.ending
        return JobReport(ask, phase, note=why, ended=ended)
    if phase in (Phase.HELD, Phase.WAITING):
        why = "" if phase is Phase.WAITING else "it has met the deadline of its rental" if group.job else STOPPED
        return JobReport(ask, phase, note=group.hold or why, ended=group.left_at)
    starting = phase is Phase.STARTING
    note = group.hold or ("its Job has yet to make all its pods" if starting and group.missing else "")
    ready = starting and bool(group.unbound) and not group.leaving and not (group.job and group.missing)
    return JobReport(ask, phase, seats, note=note, started=group.started, unfinished=ready)


def obstacle_of(pods: list[Pod]) -> str:
    return next((pod.obstacle for pod in pods if pod.obstacle), "")


def of_job(ask: JobSpec, job: Object) -> JobSpec:
    """A submitted job's priority is its submission's, which the user's token limits."""
    metadata = job["metadata"]
    limit = job["spec"].get("activeDeadlineSeconds") or ask.job.time_limit
    labelled = replace(
        ask.job,
        name=(metadata.get("annotations") or {}).get("gpufleet/name", ""),
        submit_time=parse_timestamp(created) if (created := metadata.get("creationTimestamp")) else 0.0,
        time_limit=limit and float(limit),
        priority=0,
        restartable=job_survives(job, template_of(job)[:1], evicted=False, free_retries=1),
    )
    return ask._replace(job=labelled)
