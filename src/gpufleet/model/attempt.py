"""One run of a job. Progress, slowdown and lost work are computed here, for a replay and live alike."""

import math

from gpufleet.model.allocation import Allocation


class Attempt:
    """Progress is in seconds of work at full speed, and includes what earlier attempts kept."""

    __slots__ = (
        "allocation",
        "end",
        "job",
        "number",
        "progress",
        "resumed_from",
        "slowdown",
        "speed",
        "start",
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
        self.speed = 1.0
        self.slowdown = 0.0  # seconds lost to speeds below 1, up to `working_from`

    def progress_at(self, now: float) -> float:
        if now > self.working_from:
            return self.progress + (now - self.working_from) * self.speed
        return self.progress

    def time_of(self, progress: float) -> float:
        """When it gets that far, at its present speed."""
        return self.working_from + (progress - self.progress) / self.speed

    def unsaved_work(self, now: float, checkpoint_interval: float = math.inf) -> float:
        """What is lost if it ends now without saving."""
        return (self.progress_at(now) - self.resumed_from) % checkpoint_interval

    def slowdown_at(self, now: float) -> float:
        return self.slowdown + max(0.0, now - self.working_from) * (1.0 - self.speed)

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
        return kept if kept > 0.0 else 0.0
