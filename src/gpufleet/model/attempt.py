"""One run of a job. Progress, slowdown and lost work are computed here, for a replay and live alike."""

import math
from typing import Final

from gpufleet.model.allocation import Allocation
from gpufleet.model.job import Job

_ROUNDING: Final = 1e-6  # seconds: a job that is this close to a save has made it


class Attempt:
    """Progress is in seconds of work, and includes what earlier attempts kept.

    `speed` is the work done each second: `type_speed`, that of its GPUs' type, less what contention takes.
    """

    __slots__ = (
        "allocation",
        "end",
        "job",
        "number",
        "progress",
        "resumed_from",
        "saved_at",
        "slowdown",
        "speed",
        "start",
        "type_speed",
        "working_from",
    )

    def __init__(
        self, job: str, number: int, allocation: Allocation, start: float, progress: float, restart_cost: float
    ) -> None:
        self.job = job
        self.number = number  # from 0
        self.allocation = allocation
        self.start = start
        self.end = math.inf  # until it has ended: nothing here tells the future
        self.resumed_from = progress
        self.progress = progress  # at `working_from`
        self.working_from = start + restart_cost if number else start  # or when it took on its present speed
        self.saved_at = start  # the last save that the job reported, or else its start
        self.speed = self.type_speed = 1.0
        self.slowdown = 0.0  # seconds lost to speeds below 1, less those gained above it, up to `working_from`

    def progress_at(self, now: float) -> float:
        if now > self.working_from:
            return self.progress + (now - self.working_from) * self.speed
        return self.progress

    def time_of(self, progress: float) -> float:
        """When it gets that far, at its present speed."""
        return self.working_from + (progress - self.progress) / self.speed

    def work_done(self, now: float) -> float:
        return self.progress_at(now) - self.resumed_from

    def unsaved_work(self, job: Job, now: float) -> float:
        """What is lost if it ends now without warning, as when its node fails."""
        if not job.checkpointable:
            return self.work_done(now)
        if job.reports_saves:  # by the clock, since the restart cost is only a guess at when it began to work
            return max(0.0, now - self.saved_at) * self.type_speed
        return max(0.0, (self.work_done(now) + _ROUNDING) % job.checkpoint_interval - _ROUNDING)

    def lost_by_stop(self, job: Job, now: float) -> float:
        """What is lost if it is told to stop now."""
        return 0.0 if job.checkpointable and not job.periodic else self.unsaved_work(job, now)

    def next_save(self, job: Job, now: float) -> float:
        """When a periodic job saves next. For one that reports its saves that is a guess, and may have passed."""
        if job.reports_saves:
            return self.saved_at + job.checkpoint_interval
        saves = (self.work_done(now) + _ROUNDING) // job.checkpoint_interval
        return self.time_of(self.resumed_from + (saves + 1) * job.checkpoint_interval)

    def slowdown_at(self, now: float) -> float:
        return self.slowdown + max(0.0, now - self.working_from) * (1.0 - self.speed)

    def lost_to_contention(self, now: float) -> float:
        """How much more work it would have done by now with its links and GPUs to itself."""
        slowdown = self.slowdown_at(now)
        return slowdown - (1.0 - self.type_speed) * (self.work_done(now) + slowdown)

    def set_speed(self, now: float, speed: float) -> None:
        if now > self.working_from:
            self.progress, self.slowdown, self.working_from = self.progress_at(now), self.slowdown_at(now), now
        self.speed = speed

    def close(self, now: float, lost: float = 0.0) -> float:
        """End it, and return the progress that the job keeps."""
        self.end = now
        if self.speed != 1.0:
            self.set_speed(now, 1.0)
        kept = self.progress_at(now) - lost
        return max(max(kept, self.resumed_from), 0.0)
