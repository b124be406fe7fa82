"""The nodes that a pod prefers, by its preferred node affinity and the taints with the effect PreferNoSchedule."""

from collections.abc import Mapping, Sequence

from gpufleet.translate.kubernetes.affinity import PREFERRED
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.selectors import Labels, meets_a_term, tolerates

PREFER_NO_SCHEDULE = "PreferNoSchedule"

_AFFINITY_WEIGHT, _TAINT_WEIGHT = 2, 3  # kube-scheduler's


def preferred_terms(pod: PodRequest) -> Sequence[Object]:
    return ((pod.spec.get("affinity") or {}).get("nodeAffinity") or {}).get(PREFERRED) or ()


def node_scores(pod: PodRequest, nodes: Mapping[str, tuple[Labels, Sequence[Object]]]) -> dict[str, float]:
    """For nodes with these labels and taints. The highest is the best."""
    terms, tolerations = preferred_terms(pod), pod.spec.get("tolerations") or ()
    liked, tainted = {}, {}
    for name, (labels, taints) in nodes.items():
        liked[name] = sum(term["weight"] for term in terms if meets_a_term([term["preference"]], name, labels))
        tainted[name] = sum(
            each["effect"] == PREFER_NO_SCHEDULE and not tolerates(tolerations, each) for each in taints
        )
    most_liked, most_tainted = (max([1, *each.values()]) for each in (liked, tainted))
    return {
        name: _AFFINITY_WEIGHT * liked[name] / most_liked - _TAINT_WEIGHT * tainted[name] / most_tainted
        for name in nodes
    }
