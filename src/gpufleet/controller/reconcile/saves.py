"""Takes in the saves that periodic jobs report, whether through their cluster or the API."""

from gpufleet.controller.records import JobRecord, Run
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.model.events import Saved

CLOCK_SKEW = 60.0
"""Seconds by which a job's clock may be ahead of the service's. A time further ahead is no report."""


def note_reported_save(state: ControllerState, record: JobRecord, run: Run, time: float | None) -> None:
    """A cluster repeats its last report in every poll. Each counts once, or one from the future would never age."""
    if time is not None and time != run.reported_save and record.job.periodic:
        run.reported_save = time
        state.store.save(record)
        if time <= state.now + CLOCK_SKEW:
            note_save(state, record, run, time)


def note_save(state: ControllerState, record: JobRecord, run: Run, time: float) -> None:
    """A save counts from when it was made, however late it is heard of. One of an earlier run does not count."""
    time = min(time, state.now)
    if time > (run.saved_at or run.since):
        run.saved_at = time
        state.store.save(record)
        if record.scheduled_as:
            state.events.add(Saved(record.id, time), about=record)
