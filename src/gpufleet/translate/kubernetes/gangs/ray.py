"""A RayCluster: its head, and the workers that it has without its autoscaler."""

from gpufleet.translate.kubernetes.gangs.gang import Gang, count, with_same_scheduler
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import Kind, Related, is_true

RAY_CLUSTER = Kind("ray.io", "RayCluster", ("v1", "v1alpha1"))
_HEAD = "/head"  # which no worker group can be named


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    name, node_type = pod.annotations.get("ray.io/cluster"), pod.annotations.get("ray.io/node-type")
    if not name or node_type not in ("head", "worker"):
        return None
    if (cluster := related.named(RAY_CLUSTER, name)) is None:
        return Gang("raycluster", name, None)
    spec, role = cluster["spec"], _HEAD if node_type == "head" else pod.annotations["ray.io/group"]
    groups = {group["groupName"]: group for group in spec.get("workerGroupSpecs") or ()}
    autoscaled = is_true(spec.get("enableInTreeAutoscaling"))
    sizes = {_HEAD: 1} | {each: _workers(group, autoscaled) for each, group in groups.items()}
    templates = {each: group.get("template") or {} for each, group in (groups | {_HEAD: spec["headGroupSpec"]}).items()}
    size = sum(sizes[each] for each in with_same_scheduler(templates, role))
    return Gang("raycluster", name, size, role=role, role_size=sizes[role])


def _workers(group: Object, autoscaled: bool) -> int:
    least = count(group, "minReplicas", 0)
    wanted = least if autoscaled else max(count(group, "replicas", 0), least)
    replicas = 0 if is_true(group.get("suspend")) else min(wanted, count(group, "maxReplicas", wanted))
    return replicas * count(group, "numOfHosts", 1)
