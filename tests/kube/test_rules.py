"""Affinity, spread and preferences against the API server. `test_differential.py` has the rules for single pods."""

from collections import Counter

import pytest

from support.kubernetes import container, gang, job, node, own_path, pod
from support.random_pods import PREFERRED, REQUIRED, ZONE
from support.serving import saved, until
from support.watching import held, placed, pods_of, reaches, told

pytestmark = pytest.mark.live

HOST, WEB = "kubernetes.io/hostname", {"app": "web"}


def term(labels, key=HOST, **more):
    return {"topologyKey": key, "labelSelector": {"matchLabels": labels}, **more}


def apart(labels, key=HOST, **more):
    return {"podAntiAffinity": {REQUIRED: [term(labels, key, **more)]}}


def spread(labels):
    return [term(labels, ZONE, maxSkew=1, whenUnsatisfiable="DoNotSchedule")]


def zones(*names, **options):
    """A node's zone is the first letter of its name."""
    return [node(name, labels={ZONE: name[0]}, **options) for name in names]


def counted(kube, count):
    """How many pods each node has, once there are so many."""
    return Counter(until(lambda: len(found := kube.placed()) >= count and found).values())


def test_the_case_affinity(kube, serve):
    serve()
    kube.apply_case("affinity")
    assert counted(kube, 3) == {"gpu-2": 3}


def test_the_case_anti(kube, serve):
    serve()
    kube.apply_case("anti")
    assert counted(kube, 2) == {"gpu-1": 1, "gpu-2": 1}
    (third,) = until(lambda: kube.pods().keys() - kube.placed().keys())
    assert told(kube, third, "pod anti-affinity")["reason"] == "Unschedulable"


def test_the_case_soft_anti(kube, serve):
    serve()
    kube.apply_case("soft-anti")
    assert counted(kube, 3) == {"gpu-1": 1, "gpu-2": 1, "gpu-3": 1}


@pytest.mark.parametrize("case", ["spread", "soft-spread"])
def test_the_cases_of_spread(kube, serve, case):
    serve()
    kube.apply_case(case)
    assert counted(kube, 4)["gpu-3"] == 2


def test_preferred_nodes_are_taken_first_and_tainted_ones_last(kube, serve):
    liked = {
        "nodeAffinity": {
            PREFERRED: [{"weight": 1, "preference": {"matchExpressions": [{"key": "ssd", "operator": "Exists"}]}}]
        }
    }
    kube.create(node("a", 2, taints=[{"key": "old", "effect": "PreferNoSchedule"}]), node("b", 4))
    kube.create(node("c", labels={"ssd": ""}), pod("fast", affinity=liked), pod("plain", 2))
    serve()
    assert placed(kube, "fast", "plain")["fast"] == "c"
    assert kube.placed()["plain"] != "a"
    kube.create(*(pod(f"p{number}") for number in range(11)))
    assert counted(kube, 13)["a"] == 2


def test_a_pod_waits_until_other_pods_labels_and_namespaces_allow_it(kube, serve):
    guard = pod("guard", 0, labels=WEB, nodeName="a", schedulerName="other")
    guard["metadata"]["namespace"] = "vision"
    kube.call("PATCH", "/api/v1/namespaces/vision", {"metadata": {"labels": {"noisy": "yes"}}})
    kube.create(node("a"), guard, pod("shy", affinity=apart(WEB, namespaceSelector={"matchLabels": {"noisy": "yes"}})))
    kube.create(pod("running"), pod("near", affinity={"podAffinity": {REQUIRED: [term({"app": "cache"})]}}))
    serve()
    told(kube, "shy", "pod anti-affinity")
    told(kube, "near", "pod affinity")
    kube.call("PATCH", own_path("running"), {"metadata": {"labels": {"app": "cache"}}})
    placed(kube, "near")
    kube.call("PATCH", "/api/v1/namespaces/vision", {"metadata": {"labels": {"noisy": None}}})
    placed(kube, "shy")


def test_a_later_rule_about_one_pod_of_a_running_gang_is_kept(kube, serve):
    members = gang("train", 2, 7)
    members[1]["metadata"]["labels"] = {"role": "last"}
    kube.create(node("a"), node("b"), *members)
    serve()
    last = placed(kube, "train-0", "train-1")["train-1"]
    kube.create(pod("near", affinity={"podAffinity": {REQUIRED: [term({"role": "last"})]}}))
    assert placed(kube, "near")["near"] == last


def test_a_gang_and_its_replacement_pod_keep_their_rules(kube, serve):
    kube.create(*zones("a1", "a2", "b1", "c1"), *gang("web", 2, labels=WEB, affinity=apart(WEB, ZONE)))
    serve()
    found = placed(kube, "web-0", "web-1")
    assert found["web-0"][0] != found["web-1"][0]
    kube.kubectl("cordon", found["web-1"])
    kube.remove("web-1")
    kube.create(gang("web", 2, labels=WEB, affinity=apart(WEB, ZONE))[1])
    assert placed(kube, "web-1")["web-1"][0] != found["web-0"][0]


def test_a_submitted_job_is_spread(kube, serve):
    kube.create(*zones("a1", "b1"))
    client = serve()
    view = client.submit(saved(job("web", pods=4, labels=WEB, topologySpreadConstraints=spread(WEB)), "job.yaml"))[
        "job"
    ]
    reaches(client, view["id"], "running")
    assert Counter(each["spec"]["nodeName"] for each in pods_of(kube, view["local_name"])) == {"a1": 2, "b1": 2}


def test_rented_nodes_keep_the_rules_with_owned_ones(kube, serve):
    cloud = {"name": "sky", "price_per_gpu_hour": 2.0, "backend": {"cluster": "k", "selector": {"pool": "rented"}}}
    rented = [node(name, labels={ZONE: name[0], "pool": "rented"}) for name in ("a2", "b1", "b2", "c1")]
    kube.create(*zones("a1"), *rented, pod("owned", 8, labels=WEB, nodeName="a1"))
    kube.create(*(pod(name, labels=WEB, affinity=apart(WEB, ZONE)) for name in "xy"))
    serve("no-wait", fleet={"clouds": [cloud]})
    assert sorted(name[0] for name in placed(kube, "x", "y").values()) == ["a", "b", "c"]


def test_a_node_that_another_scheduler_has_nominated_is_left_to_its_pod(kube, serve):
    def nominate(name):
        kube.call("PATCH", f"{own_path('theirs')}/status", {"status": {"nominatedNodeName": name}})

    kube.create(node("a"), node("b"), pod("theirs", 8, schedulerName="other"))
    nominate("a")
    client = serve()
    kube.create(pod("first", 8), pod("second", 8))
    assert placed(kube, "first") == {"first": "b"}
    told(kube, "second", "too few GPUs")
    nominate(None)
    assert placed(kube, "second")["second"] == "a"
    until(lambda: held(client) == {"a": 8, "b": 8})


def test_cpus_that_a_resize_gives_back_are_used_once_the_kubelet_has_taken_them(kube, serve):
    def report(cpus):
        status = {"name": "main", "image": "none", "imageID": "", "ready": True, "restartCount": 0}
        statuses = [status | {"resources": {"requests": {"cpu": str(cpus)}}}]
        kube.call("PATCH", f"{own_path('large')}/status", {"status": {"containerStatuses": statuses}})

    kube.create(node("a", cpus=16), pod("large", 1, 12))
    serve()
    placed(kube, "large")
    report(12)
    kube.call(
        "PATCH",
        f"{own_path('large')}/resize",
        {
            "spec": {
                "containers": [{"name": "main", "resources": {key: {"cpu": "4"} for key in ("requests", "limits")}}]
            }
        },
    )
    kube.create(pod("next", containers=[container(cpu=8, **{"nvidia.com/gpu": 1})]))
    told(kube, "next", "lack the CPUs")
    report(4)
    placed(kube, "next")


def test_a_cordoned_node_takes_only_a_pod_that_tolerates_that_and_has_no_other_node(kube, serve):
    cordon = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
    there = {"nodeSelector": {HOST: "off"}}
    kube.create(node("on", 1), node("off", 3, unschedulable=True, taints=[cordon]))
    kube.create(pod("old", nodeName="off"), pod("bold", tolerations=[{"operator": "Exists"}]))
    client = serve()
    assert placed(kube, "bold")["bold"] == "on"
    kube.create(pod("plain"), pod("pinned", **there), pod("check", tolerations=[cordon], **there))
    placed(kube, "check")
    until(lambda: [each["closed"] for each in client.fleet()["clusters"][0]["nodes"]] == ["cordoned", ""])
    told(kube, "plain", "too few GPUs")
    assert kube.placed() == {"old": "off", "bold": "on", "check": "off"}
    assert held(client) == {"off": 2, "on": 1}
