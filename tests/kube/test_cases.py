"""The manifests of cases/ that are about workloads. Each says what its right outcome is."""

import pytest

from support.serving import until
from support.watching import placed, pods_of, told

pytestmark = pytest.mark.live


def test_head(kube, serve):
    kube.apply_case("head")
    serve()
    assert placed(kube, "head", "worker-0", "worker-1") == {"head": "cpu-1", "worker-0": "gpu-1", "worker-1": "gpu-2"}


def test_uneven(kube, serve):
    kube.apply_case("uneven")
    serve()
    until(lambda: len(kube.placed()) == 5)


def test_drain(kube, serve):
    kube.apply_case("drain")
    serve()
    drained, other = until(lambda: len(pods := pods_of(kube, "steady")) == 2 and pods)
    kube.kubectl("drain", drained["spec"]["nodeName"])
    until(lambda: len(pods_of(kube, "steady")) == 2)
    assert kube.placed()[other["metadata"]["name"]] == other["spec"]["nodeName"]
    assert set(kube.placed().values()) == {"gpu-1", "gpu-2", "gpu-3"} - {drained["spec"]["nodeName"]}


@pytest.mark.parametrize(
    ("case", "first", "second"),
    [
        ("indexed", "first-", "second-"),
        ("jobset", "north-", "south-"),
        ("pytorch", "tune-", "distil-"),
        ("lws", "chat-0", "chat-1"),
    ],
)
def test_one_gang_is_bound_whole_and_the_other_not_at_all(kube, serve, case, first, second):
    serve()
    kube.apply_case(case)
    until(lambda: len(kube.pods()) == 4 and len(kube.placed()) >= 2)
    for name in kube.pods().keys() - kube.placed().keys():
        told(kube, name, "it needs 16")
    assert [sum(name.startswith(each) for name in kube.placed()) for each in (first, second)] in ([2, 0], [0, 2])


def test_priority(kube, serve):
    kube.apply_case("priority")
    serve()
    until(lambda: pods_of(kube, "filler"))
    kube.resume("urgent")
    until(lambda: pods_of(kube, "urgent"))
    assert pods_of(kube, "filler") == []


def test_budget(kube, serve):
    kube.apply_case("budget")
    client = serve()
    for each in until(lambda: len(pods := pods_of(kube, "pair")) == 2 and pods):
        kube.make_ready(each)
    until(lambda: kube.items("/apis/policy/v1/poddisruptionbudgets")[0]["status"]["currentHealthy"] == 2)
    before = pods_of(kube, "pair")
    kube.resume("urgent")
    until(lambda: any("disruption budget" in line["text"] for line in client.why("k/default/gang/pair")["story"]))
    told(kube, next(name for name in kube.pods() if name.startswith("urgent")), "too few GPUs")
    assert pods_of(kube, "pair") == before


def test_queue(kube, serve):
    kube.apply_case("queue")
    serve(fleet={"teams": [{"name": "vision", "limit": 8}]})
    until(lambda: len(kube.pods()) == 2 and kube.placed())
    (waiting,) = kube.pods().keys() - kube.placed().keys()
    assert told(kube, waiting, "team vision past its limit")["reason"] == "Queued"
