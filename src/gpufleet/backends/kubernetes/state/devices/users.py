"""Which jobs must be reported anew when the use of devices changes."""

from collections.abc import Iterable

from gpufleet.backends.kubernetes.state.manifest import template_of
from gpufleet.backends.kubernetes.state.workload import Workload
from gpufleet.translate.kubernetes.jobs import job_ending


class DeviceUsers:
    def __init__(self) -> None:
        self._nodes: dict[str, set[str]] = {}  # by the grouper's key; a blank name for pods that have no node yet

    def update(self, key: str, workloads: Iterable[Workload]) -> None:
        nodes = set[str]()
        for workload in workloads:
            pods = [*workload.unbound, *workload.bound, *workload.terminating]
            if workload.job and workload.suspended and not workload.job_gone and not job_ending(workload.job):
                pods += template_of(workload.job)[:1]
            nodes |= {pod.node for pod in pods if pod.chooses_devices}
        self._nodes.pop(key, None)
        if nodes:
            self._nodes[key] = nodes

    def affected_by(self, nodes: set[str]) -> set[str]:
        if not nodes:
            return set()
        return {key for key, own in self._nodes.items() if "" in own or "" in nodes or not own.isdisjoint(nodes)}
