from fractions import Fraction

import pytest

from gpufleet.formats import kubernetes
from gpufleet.formats.kubernetes import Gang
from gpufleet.model.fleet import Node
from gpufleet.model.job import Request
from gpufleet.model.units import GIB


def container(cpu, **more):
    return {"resources": {"requests": {"cpu": str(cpu)}}, **more}


@pytest.mark.parametrize(
    ("text", "value"),
    {"500m": 0.5, "1G": 10**9, "1.5Gi": 1.5 * GIB, "1e3": 1000, "1E": 10**18, "2k": 2000, "8": 8, 4: 4}.items(),
)
def test_quantities(text, value):
    assert kubernetes.parse_quantity(text) == value


@pytest.mark.parametrize("text", ["", "1GB", "1K", "1e999", "lots"])
def test_other_text_is_no_quantity(text):
    with pytest.raises(ValueError, match="not a quantity"):
        kubernetes.parse_quantity(text)


def test_an_init_container_counts_with_the_sidecars_before_it():
    spec = {
        "initContainers": [container(4), container(1, restartPolicy="Always"), container(4)],
        "containers": [container(2)],
        "overhead": {"cpu": "250m"},
    }
    assert kubernetes.pod_resources({"spec": spec}) == {"cpu": Fraction("5.25")}
    assert kubernetes.pod_request({"spec": spec | {"containers": [container(3), container(4)]}}).cpus == 8250
    assert kubernetes.pod_request({"spec": spec | {"resources": {"requests": {"cpu": "16"}}}}).cpus == 16250


def test_a_limit_stands_in_for_a_missing_request():
    resources = {"limits": {"nvidia.com/gpu": "2", "memory": "8Gi"}, "requests": {"memory": "1Gi"}}
    spec = {"containers": [{"resources": resources}], "nodeSelector": {"nvidia.com/gpu.product": "H100"}}
    assert kubernetes.pod_request({"spec": spec}) == Request.simple(2000, 0, GIB, workers=1, gpu_types=("H100",))


def test_affinity_names_types_only_if_every_term_does():
    def pod(*terms):
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        return {"spec": {"affinity": {"nodeAffinity": required}}}

    typed = {"matchExpressions": [{"key": "nvidia.com/gpu.product", "operator": "In", "values": ["A", "B"]}]}
    assert kubernetes.gpu_types_of(pod(typed)) == ("A", "B")
    assert kubernetes.gpu_types_of(pod(typed, {"matchExpressions": []})) == ()


@pytest.mark.parametrize(
    ("metadata", "gang"),
    [
        ({"labels": {"scheduling.x-k8s.io/pod-group": "g"}}, Gang(kubernetes.SCHEDULER_PLUGINS, "g")),
        ({"annotations": {"scheduling.k8s.io/group-name": "g"}}, Gang(kubernetes.VOLCANO, "g")),
        (
            {
                "labels": {"kueue.x-k8s.io/pod-group-name": "g"},
                "annotations": {"kueue.x-k8s.io/pod-group-total-count": "4"},
            },
            Gang(kubernetes.KUEUE, "g", 4),
        ),
        ({"labels": {"job-name": "g"}}, None),
    ],
)
def test_gang_conventions(metadata, gang):
    assert kubernetes.gang_of({"metadata": metadata}) == gang


def test_time_sliced_replicas_are_not_cards():
    node = {
        "metadata": {"name": "n", "labels": {"nvidia.com/gpu.product": "T4", "nvidia.com/gpu.replicas": "4"}},
        "status": {"allocatable": {"nvidia.com/gpu": "8", "cpu": "7500m", "memory": "1Gi"}},
    }
    assert kubernetes.node_from_object(node) == Node.uniform("n", 8, "T4", 7500, GIB)
    assert kubernetes.cards_of(node) == 2
