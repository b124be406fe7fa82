"""A PriorityClass preempts with no opt-in from its victims. Nothing else does."""

import pytest

from support.kubernetes import job, node, pod
from support.serving import saved, until
from support.watching import placed, pods_of, reaches, told

pytestmark = pytest.mark.live

JOBS = "/apis/batch/v1/namespaces/default/jobs"


def priority_class(name, value):
    return {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}, "value": value}


def test_the_lowest_class_goes_even_if_nothing_will_make_it_again(kube, serve):
    frail = job("frail", 8, priorityClassName="middle")
    frail["spec"]["backoffLimit"] = 0
    kube.create(priority_class("low", -1), priority_class("middle", 1), priority_class("high", 2))
    kube.create(node("a"), node("b"), pod("bare", 8, priorityClassName="low"), frail)
    client = serve()
    before = until(lambda: len(found := kube.placed()) == 2 and found)
    kube.create(pod("first", 8, priorityClassName="high"))
    assert placed(kube, "first")["first"] == before["bare"]
    kube.create(pod("equal", 8, priorityClassName="middle"))
    told(kube, "equal", "too few GPUs")
    kube.create(pod("second", 8, priorityClassName="high"))
    assert placed(kube, "second").keys() == {"first", "second"}
    # The Job has failed, so no pod of it is waited for.
    until(lambda: {each["name"] for each in client.jobs(everyone=True, ended=0)} == {"first", "equal", "second"})


def test_a_submitted_priority_and_a_quota_stop_only_jobs_that_have_opted_in(kube, serve):
    owed = pod("owed", 8, labels={"kueue.x-k8s.io/queue-name": "vision"})
    kube.create(node("a"), job("plain", 8))
    client = serve(fleet={"teams": [{"name": "vision", "quota": 8}]})
    (plain,) = until(lambda: pods_of(kube, "plain"))
    submitted = client.submit(saved(job("mine", 8), "job.yaml"), priority=9)["job"]["id"]
    until(lambda: "too few GPUs" in client.job(submitted)["reason"])
    kube.create(owed)
    told(kube, "owed", "too few GPUs")
    assert pods_of(kube, "plain") == [plain]


def test_a_submitted_job_that_waited_past_its_time_limit_runs_again_within_that_limit(kube, serve):
    kube.create(node("a"), priority_class("high", 1))
    client = serve()
    submitted = client.submit(saved(job("mine", 8), "job.yaml"), time_limit=3600)["job"]
    path = f"{JOBS}/{submitted['local_name']}"
    reaches(client, submitted["id"], "running")
    kube.create(pod("urgent", 8, priorityClassName="high"))
    placed(kube, "urgent")
    kube.call("PATCH", f"{path}/status", {"status": {"startTime": "2020-01-01T00:00:00Z"}})
    kube.finish("urgent")
    assert reaches(client, submitted["id"], "running")["restarts"] == 1
    until(lambda: kube.call("GET", path)["spec"]["activeDeadlineSeconds"] == 3600)
    assert client.job(submitted["id"])["phase"] == "running"
