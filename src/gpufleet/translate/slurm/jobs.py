"""The task groups of a Slurm job."""

from gpufleet.model.job import TaskGroup
from gpufleet.model.units import CPU, GPU
from gpufleet.translate.slurm.values import Tres


def task_groups(tres: Tres, gpus_per_task: int = 1) -> tuple[TaskGroup, ...]:
    """One task on each of the job's nodes.

    A TRES list has only totals, so they are divided as evenly as possible: 10 GPUs on 3 nodes are 4 + 3 + 3.
    Where Slurm's `gpus_per_task` is known, they are divided in multiples of it. With no node count the
    job fills whole nodes.
    """
    nodes, types = tres.nodes, tuple(sorted(tres.gpu_types))
    if not nodes:
        return (TaskGroup(1, tres.gpus * GPU, tres.cpus * CPU, tres.memory, types, splits=True),)
    unit = 1 if tres.gpus % gpus_per_task else gpus_per_task
    units, with_one_more = divmod(tres.gpus // unit, nodes)
    task = TaskGroup(1, 0, -(-tres.cpus * CPU // nodes), -(-tres.memory // nodes), types, spread=nodes > 1)
    sizes = (with_one_more, units + 1), (nodes - with_one_more, units)
    return tuple(task._replace(count=count, gpus=each * unit * GPU) for count, each in sizes if count)
