"""A job's states, and the only ways from one to another."""

from enum import IntEnum, auto


class JobState(IntEnum):
    WAITING = auto()
    NOMINATED = auto()  # nodes are held for it, while its victims leave or its links are set up
    RUNNING = auto()
    STOPPING = auto()  # told to stop, and still on its nodes
    MOVING = auto()  # stopping, with other nodes held for it
    ENDED = auto()


# Looking a member up on the class costs several times a global, and these are on the hot path.
WAITING, NOMINATED, RUNNING, STOPPING, MOVING, ENDED = JobState

Transition = dict[JobState, JobState]
"""The state after it, for each state in which it is allowed."""

START: Transition = {WAITING: RUNNING, NOMINATED: RUNNING}
NOMINATE: Transition = {WAITING: NOMINATED, STOPPING: MOVING}
CANCEL_NOMINATION: Transition = {NOMINATED: WAITING, MOVING: STOPPING}
PREEMPT: Transition = {RUNNING: STOPPING}
KEEP_RUNNING: Transition = {STOPPING: RUNNING}
LEAVE_NODES: Transition = {RUNNING: WAITING, STOPPING: WAITING, MOVING: NOMINATED}
END: Transition = dict.fromkeys((WAITING, NOMINATED, RUNNING, STOPPING, MOVING), ENDED)
