"""Pods that save only at intervals, against the real API server."""

import time
from datetime import UTC, datetime

import pytest

from support.kubernetes import job, node, own_path, pod
from support.serving import saved, until
from support.watching import placed, pods_of, told

pytestmark = pytest.mark.live

PERIODIC = {"gpufleet/checkpointable": "periodic", "gpufleet/checkpoint-interval": "1h", "gpufleet/max-lost-work": "8s"}


def report(kube, each, text):
    kube.call("PATCH", own_path(each), {"metadata": {"annotations": {"gpufleet/saved-at": text}}})


@pytest.mark.parametrize("submitted", [False, True])
def test_an_annotation_reports_a_save(kube, serve, submitted):
    kube.create(node("a"))
    client, name = serve(), "long"
    if submitted:
        name = client.submit(saved(job(name, 8, marks=PERIODIC), "job.yaml"))["job"]["local_name"]
    else:
        kube.create(job(name, 8, marks=PERIODIC))
    (worker,) = until(lambda: pods_of(kube, name))
    kube.make_ready(worker)
    view = until(lambda: next((each for each in client.jobs(everyone=True) if each["phase"] == "running"), None))
    assert (view["checkpointable"], view["periodic"], view["saved_at"]) == (True, True, None)
    report(kube, worker, "yesterday")
    for spell in (str, lambda when: datetime.fromtimestamp(when, UTC).isoformat()):
        report(kube, worker, spell(when := round(time.time(), 3)))
        until(lambda when=when: client.job(view["id"])["saved_at"] == when)


def test_a_pod_is_evicted_for_a_better_rank_only_once_it_has_saved(kube, serve):
    kube.create(node("a"), job("long", 8, marks=PERIODIC | {"gpufleet/max-lost-work": "3s"}))
    client = serve("tiresias", settings={"order.thresholds": "8"}, restart_cost=0)
    (worker,) = until(lambda: pods_of(kube, "long"))
    kube.make_ready(worker)
    view = until(lambda: next((each for each in client.jobs(everyone=True) if each["phase"] == "running"), None))
    until(lambda: time.time() > view["start_time"] + 3.1)
    kube.create(pod("new", 8))
    told(kube, "new", "too few GPUs")

    def evicted():
        if "deletionTimestamp" in kube.pods()[worker["metadata"]["name"]]["metadata"]:
            return True
        report(kube, worker, str(time.time()))
        return False

    assert "deletionTimestamp" not in kube.pods()[worker["metadata"]["name"]]["metadata"]
    until(evicted)
    kube.remove(worker)
    assert placed(kube, "new")["new"] == "a"


def test_a_bad_interval_is_named_on_the_pod(kube, serve):
    kube.create(node("a"), pod("bad", marks=PERIODIC | {"gpufleet/checkpoint-interval": "often"}))
    serve()
    told(kube, "bad", "gpufleet/checkpoint-interval is 'often'")
