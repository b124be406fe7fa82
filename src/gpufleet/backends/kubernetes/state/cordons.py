"""Opens a cordoned node while a pod waits that tolerates the cordon and has no other node, such as a health check.

The scheduler's nodes are open or closed to all jobs alike. So an opened node has the cordon as a taint instead.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.nodes import CORDONED, NodeInfo
from gpufleet.translate.kubernetes.selectors import tolerates

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


class Cordons:
    def __init__(self) -> None:
        self._tolerant: dict[str, Pod] = {}  # those that wait, by uid
        self._opened: set[str] = set()

    def update_pods(self, pods: Iterable[tuple[Pod, bool]]) -> bool:
        """With this scheduler's pods that have changed or gone. Returns whether any matters."""
        changed = False
        for pod, gone in pods:
            changed |= self._tolerant.pop(pod.uid, None) is not None
            if not (gone or pod.node or pod.finished) and tolerates(pod.spec.get("tolerations") or (), _CORDON):
                self._tolerant[pod.uid], changed = pod, True
        return changed

    def review(self, hosts: Collection[NodeInfo]) -> set[str]:
        """Returns the nodes that are now to be opened, or closed again."""
        before, self._opened = self._opened, set()
        if self._tolerant and (cordoned := {h.name: h for h in hosts if h.closed == CORDONED or _CORDON in h.taints}):
            others = [host for host in hosts if not host.closed and host.name not in cordoned]
            for pod in {pod.constraints: pod for pod in self._tolerant.values()}.values():
                if not any(_suits(host, pod) for host in others):
                    self._opened.update(name for name, host in cordoned.items() if _suits(host, pod))
        return before ^ self._opened

    def apply(self, host: NodeInfo) -> NodeInfo:
        is_opened = host.closed == CORDONED and host.name in self._opened
        return replace(host, closed="", taints=(*host.taints, _CORDON)) if is_opened else host


def _suits(host: NodeInfo, pod: Pod) -> bool:
    return host.allows(pod) and all(count <= host.pool_of(name).devices for name, count in pod.accelerators.items())
