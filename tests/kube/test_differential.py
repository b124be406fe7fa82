"""gpufleet and the real kube-scheduler on the same random pods. `make bench SECTIONS=kubernetes-rules` runs 2,000."""

import pytest

from support.differential import compare

pytestmark = pytest.mark.live


def test_kube_scheduler_places_the_same_pods_and_accepts_our_nodes(kube):
    kube.kubelet.prompt = False
    found = compare(kube, range(36))
    assert [each for each in found if not each.agrees] == []
    assert 9 <= sum(each.ours.node is None for each in found) <= 27
