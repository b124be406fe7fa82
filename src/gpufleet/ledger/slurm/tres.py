"""How much of each TRES a job asks for or nodes have, and what Slurm bills a job."""

from collections import defaultdict
from collections.abc import Iterable

from gpufleet.model.fleet import Node
from gpufleet.model.job import Request
from gpufleet.model.slurm import JOBS, Weights
from gpufleet.model.units import CPU, GPU, UNLIMITED

Tres = defaultdict[str, float]

_MIB = 2**20


def tres_of(request: Request, node_gpus: int, weights: Weights = (), largest_only: bool = False) -> Tres:
    """A job that gives no node count takes as few nodes of `node_gpus` GPUs as it can, and a CPU on each at least.

    `largest_only` is the flag `MAX_TRES`, which bills the largest weighted amount in place of their sum.
    """
    tres = Tres(float, {JOBS: 1, "mem": request.memory / _MIB})
    for group in request.groups:
        gpus = group.count * group.gpus
        tres["node"] += group.count if group.spread else -(-gpus // (max(node_gpus, 1) * GPU)) or 1
        tres["gres/gpu"] += gpus / GPU
        if len(group.gpu_types) == 1:
            tres[f"gres/gpu:{group.gpu_types[0].casefold()}"] += gpus / GPU
    tres["cpu"] = max(request.cpus / CPU, tres["node"])
    billed = [tres[name] * weight for name, weight in weights] or [tres["cpu"]]
    tres["billing"] = max(billed) if largest_only else sum(billed)
    return tres


def tres_of_nodes(nodes: Iterable[Node]) -> Tres:
    tres = Tres(float)
    for node in nodes:
        tres["node"] += 1
        tres["cpu"] += node.cpus / CPU if node.cpus < UNLIMITED else 0
        tres["mem"] += node.memory / _MIB if node.memory < UNLIMITED else 0
        tres["gres/gpu"] += node.gpus
        for device in node.devices:
            tres[f"gres/gpu:{device.type.casefold()}"] += 1
    return tres
