"""A job's attempts, as its events tell them."""

from collections.abc import Iterable
from dataclasses import replace

from gpufleet.controller.views import AttemptView, JobEvent, JobView
from gpufleet.controller.wording import listed

_BEGINNINGS = ("start", "burst")
_ENDINGS = ("stopped", "failed-start", "succeeded", "failed", "cancelled")


def attempts_of(job: JobView, story: Iterable[JobEvent]) -> tuple[AttemptView, ...]:
    attempts: list[AttemptView] = []
    for event in story:
        if event.kind in _BEGINNINGS:
            attempts.append(AttemptView(event.time, None, event.text.removeprefix("starts "), ""))
        elif event.kind in _ENDINGS and attempts and attempts[-1].end is None:
            attempts[-1] = replace(attempts[-1], end=event.time, outcome=event.text)
    if not attempts and job.start_time is not None and job.seats and not job.restarts:
        # It was found running, or its events are too old to be kept.
        place = f"on {listed(seat.node for seat in job.seats)} of {job.cluster}"
        return (AttemptView(job.start_time, job.end_time, place, job.phase.value if job.phase.ended else ""),)
    return tuple(attempts)
