"""What a namespace's ResourceQuotas let exist at one time, counted as the API server counts it."""

from collections.abc import Iterable, Mapping
from fractions import Fraction

from gpufleet.translate.kubernetes.objects import Object, parse_quantity
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import RESOURCE_QUOTA, Related
from gpufleet.translate.kubernetes.resources import resources_of
from gpufleet.translate.kubernetes.selectors import holds

_STANDARD = ("cpu", "memory", "ephemeral-storage")  # an extended resource counts only as `requests.NAME`


def quotas_admit(pod: PodRequest, count: int, related: Related, others: Iterable[PodRequest] = ()) -> bool:
    """Whether so many such pods can exist together, and beside the `others`."""
    others = list(others)
    for spec in (quota.get("spec") or {} for quota in related.all_of(RESOURCE_QUOTA)):
        if not _is_in_scope(pod, spec):
            continue
        own, held = _usage(pod), [_usage(other) for other in others if _is_in_scope(other, spec)]
        for name, most in (spec.get("hard") or {}).items():
            if name in own and count * own[name] + sum(each.get(name, 0) for each in held) > parse_quantity(most):
                return False
    return True


def _usage(pod: PodRequest) -> dict[str, Fraction]:
    usage = dict.fromkeys(("pods", "count/pods"), Fraction(1))
    for name, amount in pod.resources.items():
        usage[f"requests.{name}"] = amount
        if name in _STANDARD or name.startswith("hugepages-"):
            usage[name] = amount
    return usage | {f"limits.{name}": amount for name, amount in _limits_of(pod).items() if name in _STANDARD}


def _limits_of(pod: PodRequest) -> Mapping[str, Fraction]:
    """They add up over a pod's containers as requests do."""

    def as_requests(holder: Object) -> Object:
        return {**holder, "resources": {"requests": (holder.get("resources") or {}).get("limits")}}

    containers = {key: list(map(as_requests, pod.spec.get(key) or ())) for key in ("initContainers", "containers")}
    return resources_of({"spec": {**as_requests(pod.spec), **containers}})


def _is_in_scope(pod: PodRequest, quota_spec: Object) -> bool:
    terms = [{"scopeName": name, "operator": "Exists"} for name in quota_spec.get("scopes") or ()]
    terms += (quota_spec.get("scopeSelector") or {}).get("matchExpressions") or ()
    return all(_meets(pod, term) for term in terms)


def _meets(pod: PodRequest, term: Object) -> bool:
    if term["scopeName"] == "PriorityClass":
        return holds(term["operator"], pod.spec.get("priorityClassName") or None, tuple(term.get("values") or ()))
    has_deadline = pod.spec.get("activeDeadlineSeconds") is not None
    is_best_effort = not (pod.cpus or pod.memory)
    scopes = "Terminating" if has_deadline else "NotTerminating", "BestEffort" if is_best_effort else "NotBestEffort"
    return term["scopeName"] in scopes
