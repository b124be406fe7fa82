"""Gangs whose pods differ."""

import pytest

from support.kubernetes import gang, node, pod
from support.serving import until
from support.watching import held, placed, reaches

pytestmark = pytest.mark.live

TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
TOLERANT = {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}


def gang_of(*pods):
    for each in pods:
        each["metadata"]["annotations"] |= gang("g", len(pods))[0]["metadata"]["annotations"]
    return pods


def test_an_uneven_gang_is_booked_as_it_is(kube, serve):
    kube.create(node("a"), node("b"), *gang_of(pod("learner", 8), *(pod(f"actor-{n}", 1) for n in range(4))))
    client = serve()
    found = placed(kube, "learner", *(f"actor-{n}" for n in range(4)))
    assert list(found.values()).count(found["learner"]) == 1
    assert reaches(client, "k/default/gang/g", "running")["gpus"] == 12
    assert sorted(held(client).values()) == [4, 8]
    kube.create(pod("beside", 4))
    assert placed(kube, "beside")["beside"] == found["actor-0"]


def test_a_head_without_gpus_goes_to_its_own_nodes_and_so_does_its_replacement(kube, serve):
    kube.create(node("cpu-1", 0), node("gpu-1", taints=[TAINT]), node("gpu-2", taints=[TAINT]))
    head, *workers = gang_of(pod("head", 0, cpus=4), *(pod(f"worker-{n}", 8, **TOLERANT) for n in range(2)))
    kube.create(head, *workers)
    client = serve()
    assert placed(kube, "head", "worker-0", "worker-1") == {"head": "cpu-1", "worker-0": "gpu-1", "worker-1": "gpu-2"}
    reaches(client, "k/default/gang/g", "running")

    kube.create(node("cpu-2", 0))
    kube.kubectl("cordon", "cpu-1")
    until(lambda: any(each["closed"] for each in client.fleet()["clusters"][0]["nodes"]))
    kube.remove("head")
    kube.create(head)
    assert placed(kube, "head") == {"head": "cpu-2", "worker-0": "gpu-1", "worker-1": "gpu-2"}
    assert client.job("k/default/gang/g")["restarts"] == 0


def test_pods_of_equal_size_keep_to_their_own_nodes_also_when_both_are_replaced(kube, serve):
    kube.create(node("a", labels={"role": "y"}), node("b", labels={"role": "x"}), node("c"))
    pods = gang_of(*(pod(name, 2, nodeSelector={"role": name}) for name in "xy"), pod("z", 8))
    kube.create(*pods)
    client = serve()
    assert placed(kube, "x", "y", "z") == {"x": "b", "y": "a", "z": "c"}
    reaches(client, "k/default/gang/g", "running")
    kube.remove("x")
    kube.remove("y")
    kube.create(pods[1], pods[0])
    assert placed(kube, "x", "y") == {"x": "b", "y": "a", "z": "c"}
    assert held(client) == {"a": 2, "b": 2, "c": 8}


def test_a_gang_may_mix_whole_gpus_and_mig_slices(kube, serve):
    small = "nvidia.com/mig-1g.10gb"
    kube.create(node("a"), node("mig", 0, resources={small: "7"}))
    kube.create(*gang_of(pod("judge", 0, resources={small: 1}), pod("trainer", 8)))
    serve()
    assert placed(kube, "judge", "trainer") == {"judge": "mig", "trainer": "a"}
