"""Pods that ran on parts of cards, replayed on the nodes that `kubectl` lists."""

import json
from pathlib import Path

import pytest

import gpufleet

from support.devices import resource_slice
from support.kubernetes import gang, node, pod

PRODUCT, GKE = "nvidia.com/gpu.product", "cloud.google.com/gke-accelerator"


def replay(nodes, pods):
    """Each pod ran for an hour on the node n, all at once."""
    for each in pods:
        each["metadata"]["creationTimestamp"] = start = "2026-03-01T10:00:00Z"
        each["spec"]["nodeName"] = "n"
        ended = {"terminated": {"startedAt": start, "finishedAt": "2026-03-01T11:00:00Z"}}
        each["status"] = {"phase": "Succeeded", "startTime": start, "containerStatuses": [{"state": ended}]}
    for name, items in (("nodes.json", nodes), ("pods.json", pods)):
        Path(name).write_text(json.dumps({"kind": "List", "items": items}))
    return gpufleet.simulate("pods.json", "nodes.json", policy="fifo")


@pytest.mark.parametrize(
    ("resource", "count", "labels"),
    [
        ("nvidia.com/gpu", 7, {PRODUCT: "A100-SXM4-40GB-MIG-1g.5gb"}),
        ("nvidia.com/mig-1g.5gb", 7, {PRODUCT: "A100-SXM4-40GB"}),
        ("amd.com/cpx_nps4", 8, {}),
    ],
)
def test_the_slices_of_one_card_run_together_and_one_more_waits(resource, count, labels):
    pods = [pod(f"p{index}", 0, resources={resource: 1}) for index in range(count + 1)]
    jobs = replay([node("n", 0, labels=labels, resources={resource: count})], pods).jobs
    assert sorted(jobs["delay"]) == [0] * count + [3600]
    assert jobs["gpus"][0] == pytest.approx(1 / count, abs=0.001)


@pytest.mark.parametrize(
    ("has", "wants", "runs"),
    [
        ({PRODUCT: "Tesla-T4"}, {GKE: "nvidia-tesla-t4"}, True),
        ({PRODUCT: "NVIDIA-L4"}, {PRODUCT: "L4"}, True),
        ({"karpenter.k8s.aws/instance-gpu-name": "a10g"}, {PRODUCT: "NVIDIA-A10G"}, True),
        ({"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}, {PRODUCT: "MI300X-OAM"}, True),
        ({PRODUCT: "NVIDIA-A100-SXM4-40GB", GKE: "nvidia-tesla-a100"}, {GKE: "nvidia-tesla-a100"}, True),
        ({PRODUCT: "NVIDIA-L40"}, {PRODUCT: "L4"}, False),
    ],
)
def test_a_type_matches_with_or_without_its_vendors_prefix(has, wants, runs):
    jobs = replay([node("n", labels=has)], [pod("p", nodeSelector=wants)]).jobs
    assert (jobs["delay"][0] == 0) == runs


def test_a_gang_with_a_head_has_parts_of_a_time_sliced_card():
    pods = [gang("g", 3, 0, cpus=1)[0], *gang("g", 3, 1)[1:]]
    jobs = replay([node("n", 4, labels={"nvidia.com/gpu.replicas": "4"})], pods).jobs
    assert jobs["gpus", "delay"].rows() == [(0.5, 0)]


def test_a_nodes_gpus_may_be_in_its_resource_slices():
    jobs = replay([resource_slice("n", 2), node("n", 0)], [pod(f"p{index}") for index in range(3)]).jobs
    assert sorted(jobs["delay"]) == [0, 0, 3600]
