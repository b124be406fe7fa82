"""A job's states, and the only ways from one to another."""

from enum import IntEnum, auto
from typing import Final


class JobState(IntEnum):
    WAITING = auto()
    NOMINATED = auto()  # nodes are held for it, while its victims leave or its links are set up
    RUNNING = auto()
    STOPPING = auto()  # told to stop, and still on its nodes
    MOVING = auto()  # stopping, with other nodes held for it
    ENDED = auto()


# Looking a member up on the class costs several times a global, and these are on the hot path.
WAITING: Final = JobState.WAITING
NOMINATED: Final = JobState.NOMINATED
RUNNING: Final = JobState.RUNNING
STOPPING: Final = JobState.STOPPING
MOVING: Final = JobState.MOVING
ENDED: Final = JobState.ENDED

Transition = dict[JobState, JobState]
"""The state after it, for each state in which it is allowed."""

START: Final[Transition] = {WAITING: RUNNING, NOMINATED: RUNNING}
NOMINATE: Final[Transition] = {WAITING: NOMINATED, STOPPING: MOVING}
CANCEL_NOMINATION: Final[Transition] = {NOMINATED: WAITING, MOVING: STOPPING}
PREEMPT: Final[Transition] = {RUNNING: STOPPING}
KEEP_RUNNING: Final[Transition] = {STOPPING: RUNNING}
LEAVE_NODES: Final[Transition] = {RUNNING: WAITING, STOPPING: WAITING, MOVING: NOMINATED}
END: Final[Transition] = dict.fromkeys((WAITING, NOMINATED, RUNNING, STOPPING, MOVING), ENDED)
