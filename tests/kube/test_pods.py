"""What the backend makes of nodes and pods."""

import pytest

from gpufleet import InputError, serve

from support.kubernetes import DEPLOY, POD_GROUPS, container, gang, node, own_path, pod
from support.serving import saved, until
from support.watching import condition_of, held, placed, reaches, told

pytestmark = pytest.mark.live

PRODUCT, LEAF = "nvidia.com/gpu.product", "network.topology.nvidia.com/leaf"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def node_affinity(key, operator, *values):
    rule = {"key": key, "operator": operator, "values": values}
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}}}


def test_discovers_nodes_and_counts_other_schedulers_pods(kube, serve):
    kube.create(node("a", labels={PRODUCT: "H100", LEAF: "x"}), node("b", 4, cpus=8, labels={LEAF: "y"}))
    theirs = {"schedulerName": "default-scheduler"}
    kube.create(pod("theirs", 6, nodeName="a", **theirs), pod("daemon", 0, cpus=7, nodeName="b", **theirs))
    kube.create(pod("over", 2, nodeName="a", **theirs), pod("not-ours", **theirs))
    kube.finish("over")
    client = serve()
    (cluster,) = client.fleet()["clusters"]
    assert [(n["name"], n["gpu_type"], n["leaf"]) for n in cluster["nodes"]] == [("a", "H100", "x"), ("b", "", "y")]
    assert held(client) == {"a": 6, "b": 0}

    kube.create(pod("small", 2, cpus=2), pod("hungry", 4, cpus=2))
    assert placed(kube, "small")["small"] == "a"
    assert told(kube, "hungry", "lack the CPUs")["reason"] == "Unschedulable"
    kube.remove("daemon")
    assert placed(kube, "hungry")["hungry"] == "b"
    assert condition_of(kube, "not-ours") == {}

    def events():
        return {(e["involvedObject"]["name"], e["reason"]) for e in kube.items("/api/v1/namespaces/default/events")}

    until(lambda: events() == {("small", "Scheduled"), ("hungry", "FailedScheduling"), ("hungry", "Scheduled")})
    kube.finish("small", "Failed")
    reaches(client, "k/default/small", "failed")


def test_honours_selectors_affinity_taints_cordons_and_gates(kube, serve):
    taint = {"key": "team", "value": "vision", "effect": "NoSchedule"}
    kube.create(node("plain"), node("ssd", labels={"disk": "ssd"}), node("new", labels={"year": "2026"}))
    kube.create(
        node("tainted", labels={"own": "yes"}, taints=[taint]), node("off", labels={"x": "y"}, unschedulable=True)
    )
    kube.create(
        pod("selector", nodeSelector={"disk": "ssd"}),
        pod("affinity", affinity=node_affinity("year", "Gt", "2025")),
        pod("tolerant", nodeSelector={"own": "yes"}, tolerations=[taint]),
        pod("intolerant", nodeSelector={"own": "yes"}),
        pod("cordoned", nodeSelector={"x": "y"}),
        pod("gated", nodeSelector={"disk": "ssd"}, schedulingGates=[{"name": "example.com/wait"}]),
    )
    client = serve()
    told(kube, "intolerant", "no node meets its constraints")
    told(kube, "cordoned", "too few GPUs")
    assert kube.placed() == {"selector": "ssd", "affinity": "new", "tolerant": "tainted"}
    assert "example.com/wait" in client.job("k/default/gated")["reason"]
    assert condition_of(kube, "gated")["reason"] == "SchedulingGated"

    kube.kubectl("uncordon", "off")
    kube.kubectl("taint", "node", "tainted", "team-")
    kube.call("PATCH", own_path("gated"), {"spec": {"schedulingGates": None}})
    found = placed(kube, "cordoned", "intolerant", "gated")
    assert (found["cordoned"], found["intolerant"], found["gated"]) == ("off", "tainted", "ssd")


def test_a_constraint_that_is_not_implemented_is_never_ignored(kube, serve):
    kube.create(node("a", resources={"nvidia.com/gpumem": "100"}))
    cases = {
        "ResourceClaim gpu": {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]},
        "HAMi": {"resources": {"nvidia.com/gpumem": 10}},
        "no volume claim data": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]},
        "Write false or true": {"marks": {"gpufleet/checkpointable": "maybe"}},
        "pod-group-total-count": {"marks": {"kueue.x-k8s.io/pod-group-name": "sizeless"}},
    }
    kube.create(*(pod(f"p{index}", **spec) for index, spec in enumerate(cases.values())))
    serve()
    for index, words in enumerate(cases):
        told(kube, f"p{index}", words)
    assert kube.placed() == {}


def test_ports_other_resources_and_a_neighbours_anti_affinity_are_honoured(kube, serve):
    rdma, shy = (
        {"rdma/hca": "1"},
        {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}},
    )
    kube.create(node("a", resources=rdma), node("b", resources=rdma), node("c"))
    listening = container(**{"nvidia.com/gpu": 1}) | {"ports": [{"containerPort": 80, "hostPort": 80}]}
    kube.create(pod("shy", 2, nodeName="a", schedulerName="other", affinity={"podAntiAffinity": {REQUIRED: [shy]}}))
    kube.create(*(pod(f"rdma{n}", resources=rdma) for n in range(2)), pod("loud", labels={"a": "b"}))
    kube.create(*(pod(f"port{n}", containers=[listening]) for n in range(2)))
    serve("greedy")
    found = placed(kube, "rdma0", "rdma1", "port0", "port1", "loud")
    assert {found["rdma0"], found["rdma1"]} == {"a", "b"}
    assert found["port0"] != found["port1"]
    assert found["loud"] != "a"


def test_a_pod_goes_where_its_volume_is(kube, serve):
    kube.create(node("a"), node("b", labels={"zone": "far"}))
    size = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    affinity = {"required": node_affinity("zone", "In", "far")["nodeAffinity"][REQUIRED]}
    volume = size | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}, "nodeAffinity": affinity}
    claim = size | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": "disk"}
    kube.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "disk"}, "spec": claim})
    kube.create(pod("reader", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "disk"}}]))
    serve()
    told(kube, "reader", "the claim disk has no volume yet")
    kube.create({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": volume})
    assert placed(kube, "reader") == {"reader": "b"}


@pytest.mark.parametrize(
    ("group", "marking"),
    [
        ("scheduling.x-k8s.io", {"labels": {"scheduling.x-k8s.io/pod-group": "g"}}),
        ("scheduling.volcano.sh", {"marks": {"scheduling.k8s.io/group-name": "g"}}),
    ],
)
def test_a_gang_waits_for_its_own_kind_of_pod_group_and_its_further_pods_go_alone(kube, serve, group, marking):
    def pod_group(group, size):
        version = f"{group}/{POD_GROUPS[group]}"
        return {"apiVersion": version, "kind": "PodGroup", "metadata": {"name": "g"}, "spec": {"minMember": size}}

    kube.create(node("a"), node("b"), pod("busy", 8, nodeName="b"), *(pod(f"g-{n}", 4, **marking) for n in range(5)))
    kube.create(pod_group(*POD_GROUPS.keys() - {group}, 1))
    client = serve()
    told(kube, "g-0", "there is no PodGroup g")
    kube.create(pod_group(group, 3))
    told(kube, "g-0", "it needs 12")
    told(kube, "g-4", "beyond the 3 pods")
    assert kube.placed() == {"busy": "b"}
    kube.finish("busy")
    placed(kube, "g-0", "g-1", "g-2", "g-3")
    told(kube, "g-4", "it needs 4")
    assert reaches(client, "k/default/gang/g", "running")["gpus"] == 12
    assert reaches(client, "k/default/g-3", "running")["gpus"] == 4


def test_a_gang_gets_ranks_for_its_workers_and_a_replacement_gets_the_same_node(kube, serve):
    kube.create(*(node(name) for name in "abc"))
    launcher, *workers = gang("g", 3, 8, cpus=4)
    launcher["spec"]["containers"] = [container(cpu=2)]
    kube.create(launcher, *workers)
    client = serve()
    found = placed(kube, "g-0", "g-1", "g-2")
    marks = [kube.pods()[name]["metadata"]["annotations"] for name in ("g-1", "g-2")]
    assert [each["gpufleet/rank"] for each in marks] == ["0", "1"]
    assert marks[0]["gpufleet/rank-order"] == f"{found['g-1']},{found['g-2']}"

    reaches(client, "k/default/gang/g", "running")
    kube.remove("g-1")
    kube.create(pod("other", 8), workers[0])
    again = placed(kube, "g-1", "other")
    assert {name: again[name] for name in found} == found
    assert client.job("k/default/gang/g")["restarts"] == 0


def test_mig_slices_and_replicas_are_parts_of_cards(kube, serve):
    small, large = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"
    kube.create(node("mig", 1, cpus=8, resources={small: "1", large: "2"}))
    kube.create(node("sliced", 4, labels={"nvidia.com/gpu.replicas": "4", PRODUCT: "A100-SHARED"}))
    kube.create(*(pod(f"large{n}", 0, cpus=3, resources={large: 1}) for n in range(2)))
    client = serve()
    placed(kube, "large0", "large1")
    kube.create(pod("large2", 0, resources={large: 1}), pod("hungry", 0, cpus=3, resources={small: 1}))
    kube.create(pod("whole0"), pod("whole1"), pod("quarter", nodeSelector={PRODUCT: "A100-SHARED"}))
    told(kube, "large2", f"run out of {large}")
    told(kube, "hungry", "lack the CPUs")
    told(kube, "whole1", "too few GPUs")
    until(lambda: held(client) == {"mig": 1, "mig:mig": 0.856, "sliced": 0.25})
    assert len(client.drain("mig")["nodes"]) == 2


def test_a_shadow_changes_nothing_and_says_what_it_would_have_done(kube, serve):
    theirs = {"schedulerName": "default-scheduler"}
    kube.create(node("a"), node("b"), pod("first", 4, nodeName="a", **theirs))
    client = serve("fifo", shadow=True)
    (before,) = kube.create(pod("second", 4, **theirs))
    (ours,) = kube.create(pod("ours", 5))
    until(lambda: len(client.fleet()["differences"]) == 2)
    assert (kube.pods()["second"]["status"], kube.pods()["ours"]["status"]) == (before["status"], ours["status"])
    kube.call("POST", f"{own_path('second')}/binding", {"metadata": {"name": "second"}, "target": {"name": "b"}})
    (found,) = until(lambda: [d for d in client.fleet()["differences"] if d["theirs"].startswith("started")])
    assert (found["ours"], found["theirs"], found["same"]) == ("start on a of k", "started on b of k", False)
    assert kube.items("/api/v1/namespaces/default/events") == []


def test_the_manifests_are_valid(kube):
    kube.kubectl("label", "namespace", "gpufleet", "pod-security.kubernetes.io/warn=restricted")
    applied = kube.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-f", DEPLOY / "gpufleet.yaml")
    assert len(applied.splitlines()) == 4


def test_a_kubeconfig_that_is_not_there_is_named():
    fleet = saved({"clusters": [{"name": "k", "backend": {"kind": "kubernetes", "kubeconfig": "absent.config"}}]})
    with pytest.raises(InputError, match=r"absent\.config cannot be used: there is no such file"):
        serve(fleet, port=0)
