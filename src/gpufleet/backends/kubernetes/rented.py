"""Pools whose nodes an autoscaler adds and removes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.gpus import TYPE_LABELS
from gpufleet.translate.kubernetes.nodes import NodeInfo
from gpufleet.translate.kubernetes.selectors import Labels

_USUAL_LABELS = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", "nvidia.com/gpu.present": "true"}
_MACHINE_LABELS = (
    *(*TYPE_LABELS, "node.kubernetes.io/instance-type", "cloud.google.com/gke-spot", "eks.amazonaws.com/capacityType"),
    *("karpenter.sh/capacity-type", "karpenter.k8s.aws/instance-", "karpenter.azure.com/sku-", "kubernetes.io/arch"),
)
_KEEP_THE_NODE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}


def expected_nodes(pod: Pod, selector: Labels, samples: Sequence[NodeInfo]) -> Iterator[NodeInfo]:
    """The nodes that a pool may add for this pod, judged by `samples`: those that it has, or last had.

    What kind of machine a sample does not show, or Karpenter would choose, is taken to be the kind that the pod asks
    for. The scheduler then matches the pod's type of GPU to the cloud's.
    """
    with_gpus = [host for host in samples if host.pools[0].devices]  # a new node has none until its plugin is up
    hosts = [
        host for host in with_gpus if not pod.gpu_resource or host.pool_of(pod.gpu_resource).offers(pod.gpu_resource)
    ]
    for asked in _machines_asked_for(pod):
        for host in hosts if with_gpus else samples:
            chosen = asked if "karpenter.sh/nodepool" in host.labels else {}
            yield replace(host, labels={**asked, **host.labels, **chosen, **selector})
        if not samples:
            yield NodeInfo("", {**_USUAL_LABELS, **asked, **selector}, allocatable=pod.requests)


def keeping_its_node(pod: Pod) -> dict[str, str]:
    """Annotations for a rented pod, without which an autoscaler may evict it to pack nodes. Its own are kept."""
    return {key: value for key, value in _KEEP_THE_NODE.items() if key not in pod.annotations}


def _machines_asked_for(pod: Pod) -> Iterator[dict[str, str]]:
    """For each term of its node affinity, the labels of a machine that meets it."""
    for term in pod.node_terms or [{}]:
        rules = (rule for rule in term.get("matchExpressions") or () if rule["operator"] in ("In", "Exists"))
        labels = {rule["key"]: next(iter(rule.get("values") or ()), "") for rule in rules}
        labels |= pod.spec.get("nodeSelector") or {}
        yield {key: value for key, value in labels.items() if key.startswith(_MACHINE_LABELS)}
