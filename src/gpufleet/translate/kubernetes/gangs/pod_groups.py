"""Groups that a pod names: by the conventions of Kueue, scheduler-plugins and Volcano, or as Kubernetes itself does."""

from gpufleet.translate.kubernetes.gangs.gang import NAMED_GROUP, Gang, count
from gpufleet.translate.kubernetes.objects import Object, whole_number
from gpufleet.translate.kubernetes.pods import KUEUE, PodRequest
from gpufleet.translate.kubernetes.related import Kind, Related

VOLCANO_POD_GROUP = Kind("scheduling.volcano.sh", "PodGroup", ("v1beta1",))
_PLUGINS_POD_GROUP = Kind("scheduling.x-k8s.io", "PodGroup", ("v1alpha1",))
_NATIVE_POD_GROUP = Kind("scheduling.k8s.io", "PodGroup", ("v1beta1", "v1alpha3", "v1alpha2"))  # from Kubernetes 1.36
_WORKLOAD = Kind("scheduling.k8s.io", "Workload", ("v1alpha1",))  # Kubernetes 1.35
KINDS = (VOLCANO_POD_GROUP, _PLUGINS_POD_GROUP, _NATIVE_POD_GROUP, _WORKLOAD)

_KUEUE_NAME, _KUEUE_SIZE = f"{KUEUE}/pod-group-name", f"{KUEUE}/pod-group-total-count"


def names_a_group(pod: PodRequest) -> bool:
    return bool(pod.annotations.get(_KUEUE_NAME) or reference_of(pod))


def reference_of(pod: PodRequest) -> tuple[Kind, str] | None:
    """The object that describes the pod's group."""
    names = {
        _NATIVE_POD_GROUP: (pod.spec.get("schedulingGroup") or {}).get("podGroupName"),
        _WORKLOAD: (pod.spec.get("workloadRef") or {}).get("name"),
        _PLUGINS_POD_GROUP: pod.annotations.get("scheduling.x-k8s.io/pod-group"),
        VOLCANO_POD_GROUP: pod.annotations.get("scheduling.k8s.io/group-name"),
    }
    return next(((kind, name) for kind, name in names.items() if name), None)


def pod_group_of(pod: PodRequest, related: Related) -> Object | None:
    return related.named(*reference) if (reference := reference_of(pod)) else None


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    """None for a group of Kubernetes' own whose policy is `basic`."""
    if pod.annotations.get(_KUEUE_NAME):
        if (size := whole_number(pod.annotations, _KUEUE_SIZE)) is None:
            raise ValueError(f"Add the annotation {_KUEUE_SIZE}, with the number of pods.")
        return kueue_gang(pod, size)
    if not (reference := reference_of(pod)):
        return None
    kind, name = reference
    group = related.named(kind, name)
    spec = (group or {}).get("spec") or {}
    if kind is _WORKLOAD:
        return _in_a_workload(pod.spec["workloadRef"], spec)
    if group is None:
        return Gang(NAMED_GROUP, name, None, f"PodGroup {name} of {kind.group}")
    if kind is _NATIVE_POD_GROUP:
        return _by_policy(name, spec.get("schedulingPolicy"))
    return Gang(NAMED_GROUP, name, max(count(spec, "minMember", 1), 1))


def kueue_gang(pod: PodRequest, size: int | None) -> Gang | None:
    return Gang(NAMED_GROUP, name, size) if (name := pod.annotations.get(_KUEUE_NAME)) else None


def _in_a_workload(reference: Object, spec: Object) -> Gang | None:
    """Each replica of a group is a gang of its own."""
    name = ".".join(filter(None, map(reference.get, ("name", "podGroup", "podGroupReplicaKey"))))
    for group in spec.get("podGroups") or ():
        if group["name"] == reference.get("podGroup"):
            return _by_policy(name, group.get("policy"))
    return Gang(NAMED_GROUP, name, None, f"group {reference.get('podGroup')} in a Workload {reference['name']}")


def _by_policy(name: str, policy: Object | None) -> Gang | None:
    return Gang(NAMED_GROUP, name, int(policy["gang"]["minCount"])) if policy and policy.get("gang") else None
