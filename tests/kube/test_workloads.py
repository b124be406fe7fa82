"""Gangs and queues as users apply them, against the real API server. The tests act as the operators."""

import time

import pytest

from gpufleet import read_trace
from gpufleet.model.units import GPU

from support import operators as make
from support.kubernetes import job, node, path_of, pod
from support.serving import until
from support.watching import condition_of, placed, pods_of, reaches, told

pytestmark = pytest.mark.live

VOLCANO = "scheduling.volcano.sh/v1beta1"


@pytest.fixture(scope="module", autouse=True)
def _operators(_control_plane):
    kinds = {"jobset.x-k8s.io/v1alpha2": "JobSet", "ray.io/v1": "RayCluster", "kubeflow.org/v1": "PyTorchJob"}
    with _control_plane.defining(kinds):
        yield


def count_placed(kube, count):
    return until(lambda: len(found := kube.placed()) == count and found)


@pytest.mark.parametrize(("nodes", "teams"), [("ab", []), ("abc", [{"name": "default", "limit": 16}])])
def test_an_indexed_job_that_could_never_fit_whole_runs_pod_by_pod(kube, serve, nodes, teams):
    kube.create(*map(node, nodes), job("sweep", 8, pods=3))
    client = serve(fleet={"teams": teams})
    first = next(iter(count_placed(kube, 2)))
    kube.finish(first)
    until(lambda: len(found := kube.placed()) == 2 and first not in found)
    assert not [each for each in client.jobs(everyone=True, ended=99) if each["gpus"] != 8]


APART = [{"labelSelector": {"matchLabels": {"job-name": "j"}}, "topologyKey": "kubernetes.io/hostname"}]


@pytest.mark.parametrize(
    "rule",
    [
        {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": APART}}},
        {"resources": {"rdma/hca": 2}},
    ],
)
def test_a_job_that_its_own_rules_never_let_fit_whole_is_a_sweep(kube, serve, rule):
    kube.create(*(node(name, resources={"rdma/hca": "3"}) for name in "ab"))
    kube.create(job("j", 1, pods=3, **rule))
    client = serve()
    count_placed(kube, 2)
    kube.create(job("pair", 1, pods=2, nodeSelector={"kubernetes.io/hostname": "a"}))
    reaches(client, "k/default/job/pair", "running")


@pytest.mark.parametrize("pods", [4, 7])
def test_small_pods_keep_to_the_nodes_limit_of_pods_as_a_gang_or_a_sweep(kube, serve, pods):
    kube.create(*(node(name, resources={"pods": "3"}) for name in "ab"))
    kube.create(pod("daemon", 0, nodeName="a", schedulerName="other"), pod("busy", 1, nodeName="b"))
    serve()
    kube.create(job("j", 0, pods=pods, cpus=1))
    assert sorted(count_placed(kube, 6).values()) == list("aaabbb")


def test_a_job_with_more_claims_than_there_are_devices_is_a_sweep(kube, serve):
    kube.apply_case("dra")
    spec = kube.call("GET", "/apis/batch/v1/namespaces/default/jobs/infer")["spec"]["template"]["spec"]
    kube.kubectl("delete", "job", "infer")
    until(lambda: not kube.pods())
    serve()
    kube.create(job("j", pods=3, **spec))
    count_placed(kube, 2)


def test_jobs_that_each_hold_a_part_of_a_resource_quota_do_not_wait_for_each_other(kube, serve):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"pods": "3"}}}
    kube.create(node("a"), quota)
    serve()

    def create_with_only(name, pods):
        """No controller acts on the Job, so it has just the pods that a race for the quota has left it."""
        manifest = job(name, pods=3)
        manifest["spec"]["managedBy"] = "example.com/nobody"
        manifest["metadata"] = kube.call("POST", path_of(manifest), manifest)["metadata"]
        kube.create(*(made := [make.pod_of(manifest, index, gpus=1) for index in range(pods)]))
        return made[0]["metadata"]["name"]

    told(kube, create_with_only("first", 2), "only 2 exist")
    create_with_only("second", 1)
    count_placed(kube, 3)


def test_a_job_whose_name_is_used_again_is_listed_as_it_is_now(kube, serve):
    kube.create(node("a"), pod("again"))
    client = serve()
    first = reaches(client, "k/default/again", "running")
    kube.remove("again")
    reaches(client, "k/default/again", "cancelled")
    until(lambda: time.time() > first["submit_time"] + 1)  # creation times are whole seconds
    kube.create(pod("again"))
    reaches(client, "k/default/again", "running")
    until(lambda: [each["phase"] for each in client.jobs(everyone=True)] == ["running"])


def test_a_job_becomes_a_gang_once_the_nodes_for_it_exist(kube, serve):
    kube.create(node("a"), pod("busy", 8, nodeName="a"), job("late", 8, pods=2))
    client = serve()
    until(lambda: len(client.jobs(everyone=True)) == 3)
    kube.create(*(node(name, taints=[{"key": "k", "effect": "NoSchedule"}]) for name in "bc"))
    busy = pod("busy-too", 8, nodeName="b")
    kube.create(busy)
    kube.kubectl("taint", "node", "b", "k-")
    reaches(client, "k/default/job/late", "waiting")
    kube.finish("busy")
    told(kube, next(name for name in kube.pods() if name.startswith("late")), "it needs 16")
    kube.finish("busy-too")
    reaches(client, "k/default/job/late", "running")


def test_an_index_that_has_succeeded_frees_its_gpus(kube, serve):
    kube.create(node("a"), node("b"), job("uneven", 8, pods=2))
    client = serve()
    count_placed(kube, 2)
    reaches(client, "k/default/job/uneven", "running")
    early, late = pods_of(kube, "uneven")
    kube.create(pod("next", 8))
    kube.finish(early)
    assert placed(kube, "next")["next"] == early["spec"]["nodeName"]
    kube.finish(late)
    assert reaches(client, "k/default/job/uneven", "succeeded")["restarts"] == 0


def test_a_jobset_whose_driver_starts_first_does_not_wait_for_its_workers(kube, serve):
    ready = [{"name": "driver", "status": "Ready"}]
    spec = make.jobset("ordered", make.part("driver"), make.part("workers", 2, dependsOn=ready))
    spec["metadata"]["labels"] = {make.QUEUE: "speech"}
    *_, owner = kube.create(node("a"), node("b"), spec)
    client = serve()
    kube.create(*make.jobs_of(owner, "driver", gpus=0))
    count_placed(kube, 1)
    kube.create(*make.jobs_of(owner, "workers"))
    assert reaches(client, "k/default/jobset/ordered.workers", "running")["team"] == "speech"


def test_ray_workers_that_are_added_later_are_placed_one_by_one(kube, serve):
    (ray,) = kube.create(make.ray_cluster("grows", gpu={"replicas": 1}))
    kube.create(node("a"), node("b"), make.ray_pod(ray, "gpu"))
    client = serve()
    assert told(kube, "grows-gpu-0", "its gang needs 2 pods")["reason"] == "Queued"
    kube.create(make.ray_pod(ray))
    reaches(client, "k/default/raycluster/grows", "running")
    ray["spec"]["workerGroupSpecs"][0]["replicas"] = 3
    kube.call("PUT", f"{path_of(ray)}/grows", ray)
    kube.create(*(make.ray_pod(ray, "gpu", index) for index in (1, 2)))
    told(kube, "grows-gpu-2", "too few GPUs")
    assert placed(kube, "grows-gpu-1").keys() == {"grows-headgroup-0", "grows-gpu-0", "grows-gpu-1"}


def test_workers_do_not_wait_for_a_head_that_already_runs_by_itself(kube, serve):
    (ray,) = kube.create(make.ray_cluster("empty", gpu={"replicas": 0}))
    kube.create(node("a"), node("b"), make.ray_pod(ray))
    serve()
    placed(kube, "empty-headgroup-0")
    ray["spec"]["workerGroupSpecs"][0]["replicas"] = 2
    kube.call("PUT", f"{path_of(ray)}/empty", ray)
    kube.create(*(make.ray_pod(ray, "gpu", index) for index in range(2)))
    count_placed(kube, 3)


def test_a_volcano_pod_group_of_ours_is_admitted_and_follows_its_pods(kube, serve):
    (owner,) = kube.create(make.pytorch_job("torch", 1))
    group = make.owned(make.resource(VOLCANO, "PodGroup", "ours", {"minMember": 2, "queue": "speech"}), owner)
    kube.create(node("a"), group, make.resource(VOLCANO, "PodGroup", "theirs", {"minMember": 2}))

    def status(name):
        return kube.call("GET", f"{path_of(group)}/{name}").get("status", {})

    client = serve()
    until(lambda: status("ours") == {"phase": "Inqueue"})
    kube.create(*(pod(name, marks={"scheduling.k8s.io/group-name": "ours"}) for name in "pq"))
    until(lambda: status("ours") == {"phase": "Running", "running": 2, "succeeded": 0, "failed": 0})
    assert reaches(client, "k/default/gang/ours", "running")["team"] == "speech"
    kube.finish("p")
    kube.finish("q")
    until(lambda: status("ours") == {"phase": "Completed", "running": 0, "succeeded": 2, "failed": 0})
    assert status("theirs") == {}


def test_an_autoscaler_is_shown_only_as_many_pods_as_their_teams_limit_allows(kube, serve):
    kube.create(
        node("a"), pod("other", 8, nodeName="a", labels={make.QUEUE: "speech"}), *(pod(name, 8) for name in "pqr")
    )
    serve(fleet={"teams": [{"name": "default", "limit": 16}, {"name": "speech"}]})
    assert [told(kube, name, "too few GPUs")["reason"] for name in "pqr"] == ["Unschedulable"] * 2 + ["Queued"]
    kube.remove("p")
    until(lambda: condition_of(kube, "r")["reason"] == "Unschedulable")


def bind(kube, each, name):
    """As the present scheduler would."""
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": each}, "target": {"name": name}}
    kube.call("POST", f"/api/v1/namespaces/default/pods/{each}/binding", binding)


@pytest.mark.parametrize(("mode", "ids"), [("Indexed", ["job/held"]), ("NonIndexed", ["held-0", "held-1"])])
def test_a_shadow_sees_a_job_while_kueue_holds_it_and_exports_it_once(kube, serve, mode, ids):
    manifest, ids = job("held", 8, pods=2, schedulerName="default-scheduler"), [f"k/default/{each}" for each in ids]
    manifest["metadata"]["labels"] = {make.QUEUE: "vision"}
    manifest["spec"] |= {"suspend": True, "completionMode": mode}
    kube.create(node("a"), node("b"), manifest)
    client = serve(shadow=True)
    waiting = [reaches(client, each, "waiting") for each in ids]
    assert sum(each["gpus"] for each in waiting) == 16
    kube.resume("held")
    for each, name in zip(until(lambda: len(found := kube.pods()) == 2 and found), "ab", strict=True):
        bind(kube, each, name)
    for each in ids:
        reaches(client, each, "running")
    for each in kube.pods():
        kube.finish(each)
    for each in ids:
        reaches(client, each, "succeeded")
    jobs = read_trace(client.export("history")[0]).jobs
    assert sorted(jobs["job_id", "team"].rows()) == [(each, "vision") for each in ids]
    assert jobs["submit_time"].min() == waiting[0]["submit_time"]


@pytest.mark.parametrize("in_kueue", [False, True])
def test_a_shadow_exports_a_gang_whole_although_its_pods_come_one_by_one(kube, serve, in_kueue):
    manifest, name = job("j", 8, pods=2, schedulerName="default-scheduler"), "k/default/job/j"
    manifest["metadata"]["labels"] = {make.QUEUE: "vision"}
    manifest["spec"] |= {"suspend": in_kueue, "managedBy": "example.com/nobody"}
    kube.create(node("a"), node("b"))
    manifest["metadata"] = kube.call("POST", path_of(manifest), manifest)["metadata"]
    first, second = (make.pod_of(manifest, index) for index in range(2))
    client = serve(shadow=True)
    if in_kueue:
        until(lambda: "would start" in reaches(client, name, "waiting")["reason"])
        kube.resume("j")
    for each, host in ((first, "a"), (second, "b")):
        each["spec"]["schedulerName"] = "default-scheduler"
        kube.create(each)
        if each is first:
            until(lambda: client.jobs(everyone=True))
        bind(kube, each["metadata"]["name"], host)
        until(lambda host=host: reaches(client, name, "running")["seats"][-1]["node"] == host)
    for each in (first, second):
        kube.finish(each["metadata"]["name"])
    reaches(client, name, "succeeded")
    assert read_trace(client.export("history")[0]).jobs["gpus", "workers"].rows() == [(16 * GPU, 2)]


def test_a_shadow_keeps_a_head_without_gpus_in_its_gang(kube, serve):
    (ray,) = kube.create(make.ray_cluster("watched", gpu={"replicas": 1}))
    pods = make.ray_pod(ray), make.ray_pod(ray, "gpu")
    for each in pods:
        each["spec"]["schedulerName"] = "default-scheduler"
    kube.create(node("a"), *pods)
    client = serve(shadow=True)
    until(lambda: [each["reason"][:23] for each in client.jobs(everyone=True)] == ["gpufleet would start it"])
