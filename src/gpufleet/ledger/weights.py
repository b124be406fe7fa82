"""What a GPU of each type counts as, in quotas and fair share, or what an hour of it costs."""

from collections.abc import Sequence

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.allocation import Allocation
from gpufleet.model.fleet import GpuWeights
from gpufleet.model.gpu_types import gpu_type_key, nearest_type


class TypeWeights:
    """A type that is not listed counts as `unlisted`, or else as `default`. It is false if none is listed."""

    def __init__(self, given: GpuWeights = (), unlisted: float | None = None, default: float = 1.0) -> None:
        self.given = given
        self._covers_all, self._other = unlisted is not None, default if unlisted is None else unlisted
        self._by_key = {gpu_type_key(name): weight for name, weight in given}
        self._known: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self.given)

    def of_type(self, gpu_type: str) -> float:
        if gpu_type not in self._known:
            self._known[gpu_type] = self._by_key.get(self.listed_as(gpu_type) or "", self._other)
        return self._known[gpu_type]

    def listed_as(self, gpu_type: str) -> str | None:
        """A weight for `H100` also stands for `NVIDIA-H100-80GB-HBM3`."""
        return nearest_type(gpu_type, self._by_key)

    def lacks(self, gpu_type: str) -> bool:
        return bool(self.given) and self.listed_as(gpu_type) is None

    def covers(self, gpu_type: str) -> bool:
        return self._covers_all or self.listed_as(gpu_type) is not None

    def of(self, allocation: Allocation, nodes: Sequence[NodeState]) -> float:
        """The mean over its GPUs. `nodes` are the ledger's."""
        if allocation.rental:
            return self.of_type(allocation.rental.quote.gpu_type)
        held = [
            (self.of_type(nodes[task.node].spec.devices[device].type), task.share)
            for task in allocation.tasks
            for device in task.devices
        ]
        if len({weight for weight, _ in held}) > 1:
            return sum(weight * share for weight, share in held) / sum(share for _, share in held)
        return held[0][0] if held else 1.0
