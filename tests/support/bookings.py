"""What any scheduler in this process books, whether a replay or a service drives it."""

from contextlib import contextmanager
from unittest.mock import patch

from gpufleet.scheduler.scheduler import Scheduler


@contextmanager
def bookings():
    """By job id: its task groups, and the group, GPUs, CPUs and memory of each task that the ledger last had."""
    found, step = {}, Scheduler.step

    def recording(scheduler, now, events):
        decisions, held = step(scheduler, now, events), {}
        for task in (task for node in scheduler.state.ledger.nodes for task in node.tasks):
            held.setdefault(task.job, []).append((task.group, len(task.devices) * task.share, task.cpus, task.memory))
        for job, tasks in held.items():
            found[job] = scheduler.state.entries[job].job.request.on_any_node().groups, sorted(tasks)
        return decisions

    with patch.object(Scheduler, "step", recording):
        yield found
