"""Claims that wait for their first pod. The volume controller is real, and the tests stand in for a provisioner."""

import pytest

from support.kubernetes import gang, node, pod
from support.random_pods import ZONE
from support.serving import until
from support.watching import placed, told

pytestmark = pytest.mark.live

SELECTED_NODE, CLAIMS = "volume.kubernetes.io/selected-node", "/api/v1/namespaces/default/persistentvolumeclaims"
DRIVER = "disks.example.com"


def thing(version, kind, name, **content):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **content}


def storage_class(provisioner):
    return thing(
        "storage.k8s.io/v1", "StorageClass", "disks", provisioner=provisioner, volumeBindingMode="WaitForFirstConsumer"
    )


def claim(name, mode="ReadWriteOnce"):
    spec = {"storageClassName": "disks", "accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    return thing("v1", "PersistentVolumeClaim", name, spec=spec)


def volume(name, key, value, **source):
    terms = [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]
    spec = {"storageClassName": "disks", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}}
    spec |= {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}} | (source or {"local": {"path": "/disk"}})
    return thing("v1", "PersistentVolume", name, spec=spec)


def mounting(name):
    return [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]


def selected_node(kube, name):
    return kube.call("GET", f"{CLAIMS}/{name}")["metadata"].get("annotations", {}).get(SELECTED_NODE)


def provision(kube, name, zone):
    reference = {"namespace": "default", "name": name, "uid": kube.call("GET", f"{CLAIMS}/{name}")["metadata"]["uid"]}
    kube.create(volume(name, ZONE, zone, csi={"driver": DRIVER, "volumeHandle": name}, claimRef=reference))


def test_the_case_local_pv(kube, serve):
    serve()
    kube.apply_case("local-pv")
    assert placed(kube, "loader") == {"loader": "gpu-2"}
    assert kube.call("GET", f"{CLAIMS}/data")["spec"]["volumeName"] == "disk"


@pytest.mark.parametrize(("key", "places"), [("kubernetes.io/hostname", ["a1", "a2", "b1"]), (ZONE, ["a", "a", "b"])])
def test_a_gangs_pods_each_get_a_free_volume_and_then_none_is_left(kube, serve, key, places):
    scratch = [{"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": claim("")["spec"]}}}]
    kube.create(*(node(name, labels={ZONE: name[0]}) for name in ("a1", "a2", "b1")))
    kube.create(
        storage_class("kubernetes.io/no-provisioner"), *(volume(f"v{n}", key, at) for n, at in enumerate(places))
    )
    kube.create(*gang("train", 3, volumes=scratch))
    serve()
    found = placed(kube, "train-0", "train-1", "train-2")
    for name, host in found.items():
        assert host.startswith(places[int(kube.call("GET", f"{CLAIMS}/{name}-data")["spec"]["volumeName"][1])])
    kube.create(claim("late"), pod("late", volumes=mounting("late")))
    told(kube, "late", "no node has a free volume for the claim late")


def test_a_pod_is_bound_once_its_volume_is_made_and_tries_another_node_if_that_fails(kube, serve):
    kube.create(node("a", labels={ZONE: "a"}), node("b", labels={ZONE: "b"}), storage_class(DRIVER), claim("data"))
    kube.create(pod("reader", 8, volumes=mounting("data")))
    serve()
    failed = until(lambda: selected_node(kube, "data"))
    kube.call("PATCH", f"{CLAIMS}/data", {"metadata": {"annotations": {SELECTED_NODE: None}}})
    second = until(lambda: selected_node(kube, "data"))
    assert second != failed
    kube.create(pod("other", 8), pod("third", 8))
    told(kube, "third", "too few GPUs")
    assert placed(kube, "other") == {"other": failed}
    provision(kube, "data", second)
    assert placed(kube, "reader")["reader"] == second


def test_a_gang_that_shares_a_new_volume_ends_up_where_the_volume_is(kube, serve):
    kube.create(*(node(name, labels={ZONE: name[1]}) for name in ("1a", "2b", "3a", "4b")))
    kube.create(storage_class(DRIVER), claim("data"), *gang("train", 2, 8, volumes=mounting("data")))
    serve()
    zone = until(lambda: selected_node(kube, "data"))[1]
    provision(kube, "data", zone)
    assert {name[1] for name in placed(kube, "train-0", "train-1").values()} == {zone}


def test_a_volume_that_is_still_attached_counts_against_the_nodes_limit(kube, serve):
    limit = {"drivers": [{"name": DRIVER, "nodeID": "a", "allocatable": {"count": 1}}]}
    attachment = {"attacher": DRIVER, "nodeName": "a", "source": {"persistentVolumeName": "old"}}
    kube.create(node("a", labels={ZONE: "a"}), storage_class(DRIVER), claim("old"), claim("new"))
    kube.create(thing("storage.k8s.io/v1", "CSINode", "a", spec=limit))
    kube.create(thing("storage.k8s.io/v1", "VolumeAttachment", "old", spec=attachment))
    for name in ("old", "new"):
        provision(kube, name, "a")
    kube.create(pod("reader", volumes=mounting("new")))
    serve()
    told(kube, "reader", f"run out of attachments of {DRIVER}")
    kube.call("DELETE", "/apis/storage.k8s.io/v1/volumeattachments/old")
    placed(kube, "reader")


def test_a_gang_is_divided_by_the_free_volumes_that_are_large_enough(kube, serve):
    kube.create(storage_class("kubernetes.io/no-provisioner"))
    for name in "abc":
        small, large = (volume(f"{size}-{name}", "kubernetes.io/hostname", name) for size in ("small", "large"))
        small["spec"]["capacity"]["storage"] = "1Mi"
        kube.create(node(name), small, large)
    scratch = [{"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": claim("")["spec"]}}}]
    kube.create(*gang("train", 3, volumes=scratch))
    serve()
    assert sorted(placed(kube, "train-0", "train-1", "train-2").values()) == ["a", "b", "c"]
