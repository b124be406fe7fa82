"""The manifests of cases/ that are about workloads. Each says what its right outcome is."""

import pytest

from support.serving import until
from support.watching import placed, pods_of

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
