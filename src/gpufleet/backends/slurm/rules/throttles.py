"""`--array=1-200%2`: only as many tasks wait for the scheduler as Slurm would let run."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.job_details import JobDetail
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob
from gpufleet.backends.slurm.rules.ruling import Ruling

_FEW_ARRAYS = 100  # of more, each one's throttle is read only when its first tasks are started
_THROTTLE = re.compile(r"(?m)^JobId=\d+ ArrayJobId=\d+ ArrayTaskId=\S+ ArrayTaskThrottle=(\d+)")


class ArrayThrottles:
    def __init__(self, commands: Commands) -> None:
        self._limit = JobDetail(commands, "scontrol show job {}", _throttle_of)
        self._to_read_again: deque[str] = deque()  # one in each poll, since a throttle can be raised

    def rulings(self, waiting: Sequence[QueuedJob], active: Iterable[QueuedJob]) -> Iterator[tuple[str, Ruling]]:
        """`active` are the jobs that are starting or on nodes."""
        arrays = defaultdict(list)
        for job in waiting:
            if "_" in job.row.id:
                arrays[job.row.family].append(job)
        again = [self._to_read_again.popleft()] if self._to_read_again else []
        used = Counter(job.row.family for job in active)
        wanted = (each for each in arrays if len(arrays) <= _FEW_ARRAYS or each in used or each in self._limit)
        self._limit.refresh((arrays[each][0].row for each in wanted), again)
        limits = {array: limit for array, tasks in arrays.items() if (limit := self._limit.of(tasks[0].row))}
        self._to_read_again = self._to_read_again or deque(limits)
        for array, limit in limits.items():
            ruling = Ruling(f"its array may run only {limit} at a time (JobArrayTaskLimit)")
            tasks = sorted(arrays[array], key=lambda task: (len(task.row.id), task.row.id))
            yield from ((task.name, ruling) for task in tasks[max(limit - used[array], 0) :])


def _throttle_of(text: str) -> int:
    return int(match[1]) if (match := _THROTTLE.search(text)) else 0
