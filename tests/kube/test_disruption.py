"""Drains, disruption budgets and unknown kinds of GPU do no harm, against the real API server."""

import time

import pytest

from support.kubernetes import job, node, own_path, pod
from support.serving import saved, until
from support.watching import held, placed, pods_of, told

pytestmark = pytest.mark.live

CHECKPOINTS = {"gpufleet/checkpointable": "true"}
PRODUCT = "nvidia.com/gpu.product"


@pytest.fixture(autouse=True)
def _priority(kube):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    kube.create(kind | {"metadata": {"name": "high"}, "value": 1000})


def gang_job(name, pods=2, gpus=8, marks=(), **options):
    gang = {"kueue.x-k8s.io/pod-group-name": name, "kueue.x-k8s.io/pod-group-total-count": str(pods)}
    return job(name, gpus, pods, marks=gang | dict(marks), **options)


def running(kube, name, count):
    """A Job's pods, once they are bound and ready."""
    pods = until(lambda: len(found := pods_of(kube, name)) == count and found)
    for each in pods:
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        kube.call("PATCH", f"{own_path(each)}/status", {"status": status})
    return pods


def guard(kube, allowed, pods):
    spec = {"selector": {"matchLabels": {"guard": "yes"}}, "minAvailable": pods - allowed}
    kube.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": spec})
    until(lambda: kube.items("/apis/policy/v1/poddisruptionbudgets")[0]["status"]["currentHealthy"] == pods)


def untouched(kube, *pods):
    present = {each["metadata"]["uid"] for each in kube.pods().values() if "deletionTimestamp" not in each["metadata"]}
    return [each["metadata"]["uid"] in present for each in pods]


def stop_is_refused(kube, client, pods, words):
    def refused():
        assert all(untouched(kube, *pods))
        stories = (client.why(each["id"])["story"] for each in client.jobs(everyone=True))
        return any(words in line["text"] for story in stories for line in story)

    until(refused)
    time.sleep(1)
    assert all(untouched(kube, *pods))


def drain(kube, each):
    kube.kubectl("drain", each["spec"]["nodeName"], "--timeout=30s")


@pytest.mark.parametrize("submitted", [False, True])
def test_a_drain_takes_one_member_and_its_replacement_goes_to_a_free_node_of_the_same_kind(kube, serve, submitted):
    kube.create(*(node(name, labels={PRODUCT: "H100"}) for name in "ab"))
    client, name = serve(), "steady"
    if submitted:
        name = client.submit(saved(job(name, 8, 2), "job.yaml"))["job"]["local_name"]
    else:
        kube.create(gang_job(name))
    stays, goes = running(kube, name, 2)
    kube.create(node("c", labels={PRODUCT: "A100"}), *(node(name, labels={PRODUCT: "H100"}) for name in "de"))
    until(lambda: len(held(client)) == 5)
    client.drain("d")
    drain(kube, goes)
    until(lambda: len(pods_of(kube, name)) == 2 or not all(untouched(kube, stays)))
    assert untouched(kube, stays) == [True]
    new, home = pods_of(kube, name)[1], stays["spec"]["nodeName"]
    marks = new["metadata"]["annotations"]
    assert (new["spec"]["nodeName"], marks["gpufleet/rank"], marks["gpufleet/rank-order"]) == ("e", "1", f"{home},e")
    until(lambda: {name for name, gpus in held(client).items() if gpus} == {home, "e"})


def test_a_replacement_with_no_room_waits_and_gets_the_next_free_node_before_the_queue(kube, serve):
    kube.create(node("a"), node("b"), node("c"), pod("busy", 8, nodeName="c"), gang_job("steady"))
    serve()
    stays, goes = running(kube, "steady", 2)
    kube.create(pod("queued", 8))
    drain(kube, goes)
    (new,) = until(lambda: [name for name in kube.pods() if name.startswith("steady-1")])
    until(lambda: kube.pods()[new]["status"].get("conditions") or not all(untouched(kube, stays)))
    assert untouched(kube, stays) == [True]
    told(kube, new, "no other node has room")
    kube.finish("busy")
    assert placed(kube, new) == {stays["metadata"]["name"]: stays["spec"]["nodeName"], new: "c"}
    assert untouched(kube, stays) == [True]


def test_a_gang_that_can_checkpoint_gives_up_its_nodes_if_a_replacement_has_no_room(kube, serve):
    kube.create(node("a"), node("b"), gang_job("pair", marks=CHECKPOINTS))
    client = serve()
    drain(kube, running(kube, "pair", 2)[1])
    until(lambda: held(client) == {"a": 0, "b": 0})
    assert kube.placed() == {}


def test_a_gang_that_cannot_leave_whole_within_its_budget_loses_no_member(kube, serve):
    kube.create(node("a"), node("b"), gang_job("pair", marks=CHECKPOINTS, labels={"guard": "yes"}))
    client = serve()
    pods = running(kube, "pair", 2)
    guard(kube, 1, 2)
    kube.create(pod("urgent", 8, priorityClassName="high"))
    stop_is_refused(kube, client, pods, "disruption budget")
    client.cancel("k/default/gang/pair")
    time.sleep(2)
    assert untouched(kube, *pods) == [True, True]


@pytest.mark.parametrize("allowed", [1, 2])
def test_victims_under_one_budget_go_only_if_it_covers_them_all(kube, serve, allowed):
    kube.create(node("a"), *(job(name, 4, marks=CHECKPOINTS, labels={"guard": "yes"}) for name in ("one", "two")))
    client = serve()
    pods = running(kube, "one", 1) + running(kube, "two", 1)
    guard(kube, allowed, 2)
    kube.create(pod("urgent", 8, priorityClassName="high"))
    if allowed == 1:
        stop_is_refused(kube, client, pods, "disruption budget")
    else:
        assert placed(kube, "urgent") == {"urgent": "a"}


@pytest.mark.parametrize("ignored", [False, True])
def test_no_eviction_for_a_quota_fails_a_job_by_using_up_its_retries(kube, serve, ignored):
    manifest = job("frail", 4, pods=2, marks=CHECKPOINTS)
    manifest["spec"]["backoffLimit"] = 1
    manifest["metadata"]["labels"] = {"gpufleet/gang": "false"}
    if ignored:
        rule = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
        manifest["spec"]["podFailurePolicy"] = {"rules": [rule]}
    kube.create(node("a"), manifest)
    client = serve(fleet={"teams": [{"name": "vision", "quota": 8}]})
    pods = running(kube, "frail", 2)
    kube.create(pod("urgent", 8, labels={"kueue.x-k8s.io/queue-name": "vision"}))
    if ignored:
        assert placed(kube, "urgent") == {"urgent": "a"}
    else:
        stop_is_refused(kube, client, pods, "would fail the Job frail")


def test_a_pod_that_asks_for_gpus_in_an_unknown_way_waits_with_that_reason(kube, serve):
    marks = {"gpu-fraction": "0.5", "gpu-memory": "2000", "volcano.sh/vgpu-number": "1", "volcano.sh/gpu-memory": "9"}
    resources = ["volcano.sh/gpu-number", "nvidia.com/gpucores", "aliyun.com/gpu-mem", "gpu.intel.com/i915"]
    resources += ["nvidia.com/GH100_H100", "tencent.com/vcuda-core"]
    others = {"nvidia.com/hostdev": "1", "rdma/gpu_rail": "1"}
    kube.create(node("cpu", 0), node("gpu"), node("odd", 0, resources=dict.fromkeys(resources, "9") | others))
    kube.create(*(pod(f"m{n}", 0, cpus=1, marks=[mark]) for n, mark in enumerate(marks.items())))
    kube.create(*(pod(f"r{n}", 0, resources={name: 1}) for n, name in enumerate(resources)))
    kube.create(pod("whole"), pod("with-network", 0, resources=others))
    serve("greedy")
    assert placed(kube, "whole", "with-network") == {"whole": "gpu", "with-network": "odd"}
    for kind, names in (("m", marks), ("r", resources)):
        for n, name in enumerate(names):
            told(kube, f"{kind}{n}", f" by {name}")
