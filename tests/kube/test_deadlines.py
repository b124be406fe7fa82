"""Rented pods under a spending cap, against the real API server. The tests end pods as a kubelet would."""

import time
from contextlib import closing
from datetime import UTC, datetime

import pytest

from gpufleet.backends.errors import RefusedError
from gpufleet.backends.kubernetes.client.api import Api
from gpufleet.formats.backends.kubernetes import KubernetesSection

from support.kubernetes import job, node, own_path, pod
from support.serving import saved, until
from support.watching import pods_of, reaches, told

pytestmark = pytest.mark.live

POOL = {"pool": "rented"}
HOUR, HOURLY = 3600, 16.0  # for the 8 GPUs that every job here asks for


@pytest.fixture
def rent(kube, serve):
    """Starts a service whose owned node is full."""
    kube.create(node("a"), pod("first", 8, nodeName="a"), node("sky-1", labels=POOL), node("sky-2", labels=POOL))

    def start(amount=160, **cap):
        cloud = {"name": "sky", "price_per_gpu_hour": 2.0, "backend": {"cluster": "k", "selector": POOL}}
        return serve("no-wait", fleet={"clouds": [cloud], "spending_cap": {"amount": amount, **cap}}, restart_cost=0)

    return start


def submit(client, manifest, **options):
    view = client.submit(saved(manifest, "job.yaml"), **options)["job"]
    return view["id"], view["local_name"]


def without_retries(manifest):
    manifest["spec"]["backoffLimit"] = 0
    return manifest


def the_job(kube):
    (found,) = kube.items("/apis/batch/v1/jobs")
    return found


def meet_deadline(kube, each):
    assert "activeDeadlineSeconds" in each["spec"]
    ended = {"exitCode": 143, "finishedAt": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
    container = {"name": "main", "image": "none", "imageID": "", "ready": False, "restartCount": 0}
    status = {"phase": "Failed", "reason": "DeadlineExceeded"}
    status["containerStatuses"] = [container | {"state": {"terminated": ended}}]
    kube.call("PATCH", f"{own_path(each)}/status", {"status": status})


def test_a_rented_pod_is_bound_with_a_deadline_that_leaves_time_for_its_stop_and_is_paid_for(kube, rent):
    client = rent()
    kube.create(job("long", 8, terminationGracePeriodSeconds=600))
    until(lambda: len(kube.kubelet.bound) == 2)
    (bound,) = [each for each, _ in kube.kubelet.bound.values() if each["spec"]["nodeName"] != "a"]
    paid = client.fleet()["cap"]["charged"] / HOURLY * HOUR
    assert paid == pytest.approx(10 * HOUR, abs=2)  # all of the cap, since a stop would lose the job's work
    assert paid - 660 < bound["spec"].get("activeDeadlineSeconds", 0) <= paid - 600


def test_a_job_that_can_checkpoint_leaves_half_of_the_money_for_the_next(kube, rent):
    client = rent()
    for name in ("first", "next"):
        _, name = submit(client, job(name, 8), checkpointable=True)
        until(lambda name=name: pods_of(kube, name))
    assert client.fleet()["cap"]["charged"] == pytest.approx(80 + 40)


def test_a_healthy_job_is_not_stopped_at_each_lease_or_by_a_restart_of_the_service(kube, serve, rent):
    number, name = submit(rent(lease=60), job("long", 8))
    (before,) = until(lambda: pods_of(kube, name))
    assert before["spec"]["activeDeadlineSeconds"] > 100 * 60
    serve.service.close()
    client = rent(lease=60)
    time.sleep(2)
    assert reaches(client, number, "running")["restarts"] == 0
    assert [each["spec"] for each in pods_of(kube, name)] == [before["spec"]]


def test_a_job_is_stopped_before_its_deadline_and_rents_again(kube, rent):
    client = rent(amount=170 * HOURLY / HOUR, lease=60)  # enough for two of the shortest terms
    number, name = submit(client, without_retries(job("long", 8, terminationGracePeriodSeconds=0)), checkpointable=True)
    (first,) = until(lambda: pods_of(kube, name))
    until(lambda: [each for each in pods_of(kube, name) if each["metadata"]["uid"] != first["metadata"]["uid"]], 85)
    assert client.job(number)["restarts"] >= 1
    assert the_job(kube)["status"].get("failed", 0) == 0


@pytest.mark.parametrize("submitted", [True, False])
def test_a_job_that_meets_its_deadline_while_the_service_is_down_runs_again(kube, serve, rent, submitted):
    client, name = rent(), "long"
    if submitted:
        number, name = submit(client, without_retries(job(name, 8)))
    else:
        kube.create(job(name, 8))
    (first,) = until(lambda: pods_of(kube, name))
    number = number if submitted else f"k/default/{first['metadata']['name']}"
    reaches(client, number, "running")
    began = time.time()
    serve.service.close()
    time.sleep(2)
    meet_deadline(kube, first)
    ran = time.time() - began
    time.sleep(6)
    kube.finish("first")

    client = rent()
    (second,) = until(lambda: pods_of(kube, name))
    assert (second["spec"]["nodeName"], second["spec"].get("activeDeadlineSeconds")) == ("a", None)
    kube.finish(second)
    view = reaches(client, number, "succeeded")
    assert view["restarts"] == 1
    assert view["cost"] < (ran + 4) * HOURLY / HOUR


def test_a_rented_job_that_really_fails_gets_no_extra_retry(kube, rent):
    client = rent()
    number, name = submit(client, without_retries(job("broken", 8)))
    kube.finish(*until(lambda: pods_of(kube, name)), "Failed")
    assert reaches(client, number, "failed")["reason"] == "Job has reached the specified backoff limit"
    assert (the_job(kube)["spec"]["backoffLimit"], len(kube.kubelet.bound)) == (0, 2)


def test_what_cannot_restart_rents_only_if_it_can_be_paid_for_to_its_end(kube, rent):
    operated = pod("operated", 8)
    owner = {"apiVersion": "example.com/v1", "kind": "Training", "name": "t", "uid": "1", "controller": True}
    operated["metadata"]["ownerReferences"] = [owner]
    kube.create(pod("bare", 8), pod("dear", 8, activeDeadlineSeconds=11 * HOUR), operated)
    kube.create(without_retries(job("frail", 8)))
    until(lambda: len(kube.pods()) == 5)
    rent()
    kube.create(pod("paid", 8, activeDeadlineSeconds=HOUR))
    until(lambda: len(kube.placed()) > 1)
    assert kube.placed().keys() == {"first", "paid"}
    assert kube.pods()["paid"]["spec"]["activeDeadlineSeconds"] == HOUR
    told(kube, "bare", "too few GPUs")


def test_the_right_to_set_a_deadline_does_not_let_gpufleet_change_an_image(kube):
    kube.create(pod("p"))
    api = Api(KubernetesSection(kubeconfig=kube.kubeconfig))
    with closing(api), pytest.raises(RefusedError, match="may change only a pod's deadline"):
        api.change("PATCH", own_path("p"), {"spec": {"containers": [{"name": "main", "image": "other"}]}})


def test_a_budget_gives_a_job_on_owned_nodes_a_deadline_at_which_it_waits_again(kube, serve):
    kube.create(node("a"))
    fleet = {
        "teams": [{"name": "red", "budget": {"gpu_hours": 80, "period": time.time() / 100.5}}]
    }  # we are halfway through
    number, name = submit(serve("fifo", fleet=fleet), without_retries(job("long", 8)), checkpointable=True, team="red")
    (first,) = until(lambda: [each for each in pods_of(kube, name) if each["spec"].get("nodeName")])
    assert first["spec"]["activeDeadlineSeconds"] == pytest.approx(3 * HOUR, abs=300)
    serve.service.close()
    meet_deadline(kube, first)
    client = serve("fifo", fleet=fleet)
    until(lambda: client.job(number)["restarts"] == 1)
    reaches(client, number, "running")
