"""Pools whose nodes an autoscaler adds and removes."""

import pytest

from support.kubernetes import job, node, pod
from support.serving import saved, until
from support.watching import placed, pods_of, reaches, told

pytestmark = pytest.mark.live

POOL, ACCELERATOR = {"cloud.google.com/gke-nodepool": "l4"}, "cloud.google.com/gke-accelerator"
L4, ARM = {ACCELERATOR: "nvidia-l4"}, {"kubernetes.io/arch": "arm64"}
CLOUD = {"name": "sky", "gpu_type": "L4", "price_per_gpu_hour": 1.0, "backend": {"cluster": "k", "selector": POOL}}
GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
ADMITTED = {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]}


def rented_node(name):
    return node(name, 2, labels=POOL | L4 | ARM, taints=[GPU_TAINT])


@pytest.mark.parametrize("leaving", ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"])
def test_a_pool_is_rented_from_zero_and_again_after_it_has_gone_back_to_zero(kube, serve, leaving):
    client = serve("no-wait", fleet={"clouds": [CLOUD]})
    kube.create(pod("first", nodeSelector=L4 | ARM, **ADMITTED))
    kube.create(pod("other-type", nodeSelector={ACCELERATOR: "nvidia-h100-80gb"}, **ADMITTED))
    assert told(kube, "first", "waits for machines in sky")["reason"] == "Unschedulable"
    assert told(kube, "other-type", "")["reason"] == "Queued"
    kube.create(rented_node("sky-1"))
    assert placed(kube, "first") == {"first": "sky-1"}
    marks = kube.pods()["first"]["metadata"]["annotations"]
    assert marks["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert marks["karpenter.sh/do-not-disrupt"] == "true"

    kube.call(
        "PATCH", "/api/v1/nodes/sky-1", {"spec": {"taints": [GPU_TAINT, {"key": leaving, "effect": "NoSchedule"}]}}
    )
    kube.finish("first")
    reaches(client, "k/default/first", "succeeded")
    kube.create(pod("bold", tolerations=[{"operator": "Exists"}]))
    told(kube, "bold", "waits for machines in sky")
    kube.call("DELETE", "/api/v1/nodes/sky-1")
    kube.create(pod("amd", 0, resources={"amd.com/gpu": 1}, tolerations=[{"operator": "Exists"}]), pod("intolerant"))
    number = client.submit(saved(job("train", nodeSelector=L4), "job.yaml"))["job"]["id"]
    name = until(lambda: next((name for name in kube.pods() if name.startswith("gpufleet-")), None))
    told(kube, name, "waits for machines in sky")
    assert {told(kube, each, "")["reason"] for each in ("amd", "intolerant")} == {"Queued"}
    kube.create(rented_node("sky-2"))
    assert len(pods_of(kube, reaches(client, number, "running")["local_name"])) == 1
    assert placed(kube, "bold") == {"bold": "sky-2", name: "sky-2"}


def test_a_pod_finds_its_type_by_any_of_a_nodes_labels_and_amds_partitions_are_parts_of_cards(kube, serve):
    labels = {ACCELERATOR: "nvidia-tesla-a100", "nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}
    kube.create(node("a", labels=labels), node("b", labels=L4), node("amd", 0, resources={"amd.com/cpx_nps4": "16"}))
    kube.create(*(pod(f"p{i}", nodeSelector=dict([label])) for i, label in enumerate(labels.items())))
    kube.create(pod("part", 0, resources={"amd.com/cpx_nps4": 2}))
    client = serve()
    assert placed(kube, "p0", "p1", "part") == {"p0": "a", "p1": "a", "part": "amd"}
    until(lambda: [0.25, 0] in [each["used"] for each in client.fleet()["clusters"][0]["nodes"]])
