"""A feature is a plugin that, unlike a stage, may start and stop jobs."""

from typing import NamedTuple

from gpufleet.model.decisions import Decision
from gpufleet.scheduler.lifecycle import JobLifecycle
from gpufleet.scheduler.nominations import Nominations
from gpufleet.scheduler.placement.placer import PolicyPlacer
from gpufleet.scheduler.plugin import Plugin
from gpufleet.scheduler.queue_scheduler import QueueScheduler
from gpufleet.scheduler.wait_queues import WaitQueues


class SchedulerParts(NamedTuple):
    """What a feature acts through."""

    jobs: JobLifecycle
    queues: WaitQueues
    placer: PolicyPlacer
    nominations: Nominations
    queue_scheduler: QueueScheduler
    decisions: list[Decision]


class Feature(Plugin):
    def __init__(self, parts: SchedulerParts) -> None:
        self.jobs, self.queues, self.placer, self.nominations, self.queue_scheduler, self.decisions = parts
