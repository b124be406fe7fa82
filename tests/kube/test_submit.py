"""Jobs that come through `gpufleet submit`, and clouds."""

import pytest

from gpufleet import Client, ServiceError

from support.kubernetes import job, node, pod
from support.serving import saved, until
from support.watching import condition_of, placed, pods_of, reaches, told

pytestmark = pytest.mark.live

POOL = {"pool": "rented"}
CLOUD = {"name": "sky", "price_per_gpu_hour": 2.0, "backend": {"cluster": "k", "selector": POOL}}


def submit(client, manifest, **options):
    view = client.submit(saved(manifest, "job.yaml"), **options)["job"]
    return view["id"], view["local_name"]


def test_a_job_runs_as_a_gang_is_stopped_by_suspension_and_ends(kube, serve):
    kube.create(node("a"), node("b"))
    client = serve()
    number, name = submit(client, job("train", 8, pods=2, schedulerName="other"), checkpointable=True, time_limit="1h")
    assert reaches(client, number, "running")["name"] == "train"
    assert [each["metadata"]["annotations"]["gpufleet/rank"] for each in pods_of(kube, name)] == ["0", "1"]

    urgent, urgent_name = submit(client, job("urgent", 8), priority=1)
    reaches(client, urgent, "running")
    assert reaches(client, number, "waiting")["seats"] == []
    client.cancel(urgent)
    reaches(client, urgent, "cancelled")
    assert reaches(client, number, "running")["restarts"] == 1
    for each in pods_of(kube, name):
        kube.finish(each)
    reaches(client, number, "succeeded")
    (left,) = kube.items("/apis/batch/v1/jobs")
    assert (left["spec"]["activeDeadlineSeconds"], left["status"].get("failed", 0)) == (3600, 0)
    assert pods_of(kube, urgent_name) == []


def test_a_job_with_more_completions_than_pods_keeps_its_node_and_a_failure_is_reported(kube, serve):
    kube.create(node("a", 1))
    client, manifest = serve(), job("sweep")
    manifest["spec"] |= {"completions": 2, "backoffLimit": 0}
    number, name = submit(client, manifest)
    kube.finish(*until(lambda: pods_of(kube, name)))
    kube.finish(*until(lambda: pods_of(kube, f"{name}-1")), "Failed")
    view = reaches(client, number, "failed")
    assert (view["restarts"], view["reason"]) == (0, "Job has reached the specified backoff limit")


def test_a_user_submits_only_valid_jobs_and_only_to_granted_namespaces(kube, serve):
    kube.create(node("a"))
    owner = serve(backend={"namespaces": {"ada": ["vision", "gpufleet"], "ben": "speech"}})
    ada, eve = (Client(token=owner.create_token(user)["secret"]) for user in ("ada", "eve"))
    misspelt = job("x")
    misspelt["spec"]["paralelism"] = 2
    for client, manifest, status, words in [
        (ada, job("x", namespace="speech"), 403, "ada may not use the namespace 'speech'"),
        (eve, job("x"), 403, "eve may use no namespace"),
        (ada, job("x", namespace="gpufleet"), 403, "cannot create resource"),
        (ada, pod("x"), 400, "must be a Job"),
        (ada, job("x", nodeName="a"), 400, "sets nodeName"),
        (ada, job("x", 9), 400, "each worker needs 9 GPUs"),
        (ada, job("x", pods=0), 400, "parallelism"),
        (ada, job("x", resourceClaims=[{"name": "x"}]), 400, "there is no ResourceClaim"),
        (ada, job("x", containers=7), 400, "no valid Job"),
        (ada, misspelt, 400, "paralelism"),
    ]:
        with pytest.raises(ServiceError, match=words) as refusal:
            submit(client, manifest)
        assert refusal.value.status == status
    number, _ = submit(ada, job("x"))
    assert reaches(owner, number, "running")["team"] == "vision"
    assert [each["metadata"]["namespace"] for each in kube.items("/apis/batch/v1/jobs")] == ["vision"]


def test_only_pods_that_have_been_paid_for_are_shown_to_the_autoscaler(kube, serve):
    kube.create(node("a"), pod("first", 8, nodeName="a"))
    # Enough for one bare pod, which commits its hour and the half hour for which it may wait for machines.
    hour, fleet = {"activeDeadlineSeconds": 3600}, {"clouds": [CLOUD], "spending_cap": {"amount": 30}}
    serve("no-wait", fleet=fleet)
    kube.create(pod("second", 8, **hour))
    assert told(kube, "second", "waits for machines in sky")["reason"] == "Unschedulable"
    kube.create(pod("third", 8, **hour), pod("homely", 1, marks={"gpufleet/may-burst": "false"}, **hour))
    kube.create(pod("picky", 1, nodeSelector={"kubernetes.io/hostname": "a"}, **hour))
    assert {told(kube, name, "too few GPUs")["reason"] for name in ("third", "homely", "picky")} == {"Queued"}

    serve.service.close()
    client = serve("no-wait", fleet=fleet)
    kube.create(node("sky-1", labels=POOL), node("sky-2", labels=POOL))
    assert placed(kube, "second") == {"first": "a", "second": "sky-1"}
    assert reaches(client, "k/default/second", "running")["cluster"] == "sky"
    assert client.fleet()["clouds"][0]["gpus"] == 8
    assert condition_of(kube, "third")["reason"] == "Queued"
    kube.finish("second")
    assert placed(kube, "third")["third"] == "sky-1"
    assert 0 < reaches(client, "k/default/second", "succeeded")["cost"] < 1
