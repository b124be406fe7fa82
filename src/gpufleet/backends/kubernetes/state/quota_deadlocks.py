"""Finds gangs that wait for each other: each has made some of its pods, and a ResourceQuota admits the rest of none."""

from collections import defaultdict
from collections.abc import Iterator

from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.backends.kubernetes.state.workload import Workload
from gpufleet.translate.kubernetes.quotas import quotas_admit
from gpufleet.translate.kubernetes.related import RESOURCE_QUOTA, ObjectIndex, Related


class QuotaDeadlocks:
    """It goes by the pods that it has seen. A quota's status may be ahead of them while a gang is being created."""

    def __init__(self, objects: ObjectIndex) -> None:
        self._objects = objects
        self._incomplete: defaultdict[str, dict[str, Workload]] = defaultdict(dict)  # by namespace and key
        self._servers: defaultdict[str, dict[str, list[Pod]]] = defaultdict(dict)  # pods that never end, likewise
        self._changed: set[str] = set()  # namespaces

    def update(self, key: str, workload: Workload) -> None:
        namespace = key.partition("/")[0]
        before = self._incomplete[namespace].pop(key, None), self._servers[namespace].pop(key, None)
        if workload.size and workload.missing and workload.unbound and not workload.bound:
            self._incomplete[namespace][key] = workload
        elif servers := [pod for pod in workload.bound if pod.spec.get("restartPolicy") == "Always"]:
            self._servers[namespace][key] = servers
        if any(before) or key in self._incomplete[namespace] or key in self._servers[namespace]:
            self._changed.add(namespace)
        if not self._incomplete[namespace] and not self._servers[namespace]:
            del self._incomplete[namespace], self._servers[namespace]

    def take_deadlocked(self) -> Iterator[Workload]:
        """Those of the namespaces that have changed."""
        namespaces, self._changed = self._changed, set()
        for namespace in namespaces:
            gangs, related = list(self._incomplete.get(namespace, {}).values()), Related(self._objects, namespace)
            if len(gangs) > 1 and related.all_of(RESOURCE_QUOTA):
                held = [pod for pods in self._servers[namespace].values() for pod in pods]
                held += [pod for gang in gangs for pod in gang.unbound]
                if not any(quotas_admit(gang.unbound[0], gang.missing, related, held) for gang in gangs):
                    yield from gangs
