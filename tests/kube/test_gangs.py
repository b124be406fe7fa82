"""Gangs whose pods differ."""

import random

import pytest

from gpufleet import read_fleet, read_trace, simulate

from support.bookings import bookings
from support.build import write
from support.invariants import check_run
from support.kubernetes import container, gang, node, own_path, pod
from support.serving import until
from support.watching import held, placed, reaches

pytestmark = pytest.mark.live

TAINT = {"key": "nvidia.com/gpu", "effect": "NoSchedule"}
PRODUCT = "nvidia.com/gpu.product"
TOLERANT = {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}


def gang_of(*pods, name="g"):
    for each in pods:
        each["metadata"]["annotations"] |= gang(name, len(pods))[0]["metadata"]["annotations"]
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


def test_the_history_keeps_the_groups(kube, serve):
    kube.create(
        node("a"), *gang_of(pod("head", 0, cpus=4), pod("worker", 8, nodeSelector={"kubernetes.io/hostname": "a"}))
    )
    client = serve()
    reaches(client, "k/default/gang/g", "running")
    kube.finish("head")
    kube.create(pod("later", 0, cpus=1))
    placed(kube, "later")  # so the service has seen the gang without its head
    kube.finish("worker")
    reaches(client, "k/default/gang/g", "succeeded")
    assert read_trace(client.export("history")[0]).jobs["task_groups"].to_list() == ["1x0 cpus=4 + 1x8"]


def test_nodes_carry_only_the_labels_that_a_team_selects_on(kube, serve):
    kube.create(node("a"), node("b", labels={"pool": "own", "other": "x"}), pod("p"))
    client = serve(fleet={"teams": [{"name": "default", "node_selector": {"pool": "own"}}]})
    assert placed(kube, "p") == {"p": "b"}
    kube.finish("p")
    reaches(client, "k/default/p", "succeeded")
    assert [each.labels for each in read_fleet(client.export("history")[1]).nodes] == [(), (("pool", "own"),)]


def random_gang(draw, name):
    pods = []
    for role in draw.sample(["head", "learner", "actor", "judge"], draw.randint(1, 4)):
        gpus, cpus = draw.choice([0, 1, 1, 2, 8]), draw.choice([0, "500m", 3, 8])
        spec = {"resources": {"memory": draw.choice([0, "1500M", "16Gi"])}}
        spec |= draw.choice([{}, TOLERANT, {"nodeSelector": {PRODUCT: draw.choice("AB")}}])
        spec |= draw.choice([{}, {}, {"initContainers": [container("init", cpu=4)]}])
        pods += [pod(f"{name}-{role}-{n}", gpus, cpus, **spec) for n in range(draw.randint(1, 3))]
    return gang_of(*pods, name=name)


@pytest.mark.parametrize("seed", range(2))
def test_the_service_and_a_replay_of_its_pods_book_the_same(kube, serve, seed):
    draw = random.Random(seed)
    pods = [each for number in range(12) for each in random_gang(draw, f"g{number}")]
    kube.create(*(node(f"n{n}", labels={PRODUCT: "AB"[n % 2]}) for n in range(48)), *pods)
    with bookings() as live:
        client = serve("greedy")
        placed(kube, *(each["metadata"]["name"] for each in pods))
        for number in range(12):
            reaches(client, f"k/default/gang/g{number}", "running")
        live = dict(live)
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2100-01-01T00:00:00Z"}
    kube.call("PATCH", f"{own_path(pods[0])}/status", {"status": {"conditions": [ready]}})  # so that all run until then
    write("pods.json", kube.kubectl("get", "pods", "-A", "-o", "json"))
    write("nodes.json", kube.kubectl("get", "nodes", "-o", "json"))
    with bookings() as replayed:
        check_run(simulate("pods.json", "nodes.json", "greedy"))
    assert {f"k/{name.replace('/', '/gang/')}": booked for name, booked in replayed.items()} == live
    assert len(live) == 12
    assert sum(len(groups) > 1 for groups, _ in live.values()) > 6
