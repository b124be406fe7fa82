"""Which of a gang's pods start together, and which are beyond its size."""

from collections import Counter
from collections.abc import Callable, Container

from gpufleet.backends.kubernetes.state.pod import GANG_SIZE, Pod
from gpufleet.backends.kubernetes.state.workload import Workload
from gpufleet.translate.kubernetes.gangs import Gang
from gpufleet.translate.kubernetes.gangs.gang import NAMED_GROUP


def split_off_extra_pods(
    workload: Workload, gang: Gang, gang_of: Callable[[Pod], Gang | None], jobs: Container[str]
) -> list[Workload]:
    """Leave the gang as many pods as it needs. The rest are jobs of their own, once it runs. `jobs` are uids."""
    if gang.size is None:
        if workload.unbound:
            _hold(workload, 1, f"there is no {gang.awaits}")
        return []
    # A gang that is scaled up while it runs has room only for the pods that it started with.
    began_with = (pod.annotations.get(GANG_SIZE, "") for pod in workload.bound)
    workload.size = size = min([gang.size, *(int(each) for each in began_with if each.isdecimal())])
    ended = _ended(workload, gang, jobs)
    needed = max(size - len(workload.bound) - ended, 0)
    members, extra = _choose(workload, needed, gang_of)
    workload.unbound = sorted(members, key=lambda pod: pod.order)
    workload.shrunk = gang.kind != NAMED_GROUP and ended > 0 and not needed
    if members and (missing := needed - len(members)) > 0:
        _hold(workload, missing, f"its gang needs {size} pods, and only {size - missing} exist")
    singles = [Workload(f"{pod.namespace}/{pod.name}", unbound=[pod]) for pod in extra]
    for single in singles if members or (needed and not workload.bound) else ():
        _hold(single, 0, f"it is beyond the {size} pods of its gang, which start first")
    return singles


def _hold(workload: Workload, missing: int, why: str) -> None:
    workload.missing, workload.hold_reason, workload.waits_for_pods = missing, why, True


def _ended(workload: Workload, gang: Gang, jobs: Container[str]) -> int:
    """Members that need no further pod. Pods of an earlier gang of the same name are not counted."""
    owner = (workload.unbound or workload.bound)[0].controller.get("uid")
    owners = (pod.controller["uid"] for pod in workload.finished if pod.succeeded and pod.controller)
    return max(gang.ended, sum(uid == owner or (gang.kind != NAMED_GROUP and uid in jobs) for uid in owners))


def _choose(workload: Workload, needed: int, gang_of: Callable[[Pod], Gang | None]) -> tuple[list[Pod], list[Pod]]:
    """The oldest unbound pods whose roles have a place left, and the others."""
    members, extra = list[Pod](), list[Pod]()
    taken = Counter(gang.role for gang in map(gang_of, workload.bound if workload.unbound else ()) if gang)
    for pod in sorted(workload.unbound, key=lambda pod: (pod.created, pod.order)):
        gang = gang_of(pod)
        if gang and len(members) < needed and (gang.role_size is None or taken[gang.role] < gang.role_size):
            members.append(pod)
            taken[gang.role] += 1
        else:
            extra.append(pod)
    return members, extra
