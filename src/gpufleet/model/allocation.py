"""What a task needs on a node, and what a job holds."""

from dataclasses import dataclass, field
from typing import Final, NamedTuple

from gpufleet.model.cloud import Rental
from gpufleet.model.wiring import Wiring


@dataclass(frozen=True, slots=True)
class TaskRequest:
    """What must lie inside one node: `share` of each of `gpus` devices, CPUs and memory."""

    gpus: int
    share: int
    cpus: int
    memory: int
    group: int = 0  # a position in `Request.groups`
    gpu_types: frozenset[str] = frozenset()  # in lower case; none means any


class TaskAllocation(NamedTuple):
    """A task that has been given a node and devices. `node` is the node's number in the ledger."""

    job: str
    node: int
    devices: tuple[int, ...]
    share: int
    cpus: int
    memory: int
    group: int = 0


Tasks = tuple[TaskAllocation, ...]


@dataclass(slots=True, init=False)
class Allocation:
    """All that one attempt holds: tasks in one cluster and the links between them, or else rented machines.

    With `wiring`, the tasks are in order of ranks.
    """

    tasks: Tasks
    wiring: Wiring | None = field(compare=False)
    rental: Rental | None

    def __init__(self, tasks: Tasks, wiring: Wiring | None = None, rental: Rental | None = None) -> None:
        self.tasks, self.wiring, self.rental = tasks, wiring, rental


NOTHING: Final = Allocation(())
