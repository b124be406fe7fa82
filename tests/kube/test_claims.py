"""DRA: ResourceClaims are allocated from ResourceSlices."""

import pytest

from support.devices import (
    CLAIMS,
    GPUS,
    claim,
    claim_template,
    claiming,
    device,
    device_class,
    devices_of,
    first_available,
    given,
    request,
    resource_slice,
)
from support.kubernetes import ApiError, gang, job, node, pod
from support.serving import saved, until
from support.watching import held, placed, pods_of, reaches, told

pytestmark = pytest.mark.live

OWN, NICS = 'device.attributes["gpu.nvidia.com"]', "nic.example.com"


def gpu_nodes(**cards):
    return [each for name, n in cards.items() for each in (node(name, 0), resource_slice(name, n))] + [device_class()]


def used(client, name):
    return next(each["used"] for each in client.fleet()["clusters"][0]["nodes"] if each["name"] == name)


def test_each_pod_gets_its_nodes_device_and_the_last_waits_for_one_to_be_free(kube, serve):
    kube.apply_case("dra")
    client = serve()
    nodes = until(lambda: len(found := kube.placed()) == 2 and found)
    assert given(kube) == {name: [f"{host}/card-0"] for name, host in nodes.items()}
    assert sorted(nodes.values()) == ["gpu-1", "gpu-2"]
    (last,) = until(lambda: kube.pods().keys() - nodes.keys())
    told(kube, last, "too few GPUs")
    assert held(client) == {"cpu-1": 0, "gpu-1": 1, "gpu-2": 1}
    kube.finish(first := min(nodes))
    assert placed(kube, last)[last] == nodes[first]


def test_selectors_constraints_and_configuration_and_the_ledger_has_the_very_cards(kube, serve):
    cards = [device(f"c{i}", {"memory": "80Gi" if i == 3 else "40Gi"}, numa=min(i, 1)) for i in range(4)]
    settings = [{"opaque": {"driver": GPUS, "parameters": {"from": source}}} for source in ("class", "claim")]
    large = 'device.capacity["gpu.nvidia.com"].memory.isGreaterThan(quantity("50Gi"))'
    kube.create(node("n", 0), resource_slice("n", cards), device_class(config=settings[:1]))
    kube.create(claim("large", request(1, large), config=settings[1:]), pod("a", 0, **claiming(claims=["large"])))
    client = serve()
    until(lambda: used(client, "n") == [0, 0, 0, 1])
    kube.create(claim_template("pair", request(2), constraints=[{"matchAttribute": f"{GPUS}/numa"}]))
    kube.create(pod("b", 0, **claiming("pair")))
    until(lambda: used(client, "n") == [0, 1, 1, 1])
    kube.create(claim_template("large", request(1, large)), pod("c", 0, **claiming("large")))
    told(kube, "c", "the devices that it needs are in use")
    kube.create(claim_template("any", first_available(request(2, name="two"), request(1, name="one"))))
    kube.create(pod("d", 0, **claiming("any")))
    placed(kube, "a", "b", "d")
    assert given(kube) == {"a": ["n/c3"], "b": ["n/c1", "n/c2"], "d": ["n/c0"]}
    first = next(each for each in kube.items(CLAIMS) if each["metadata"]["name"] == "large")
    config = first["status"]["allocation"]["devices"]["config"]
    assert [(each["source"], each["opaque"]["parameters"]["from"]) for each in config] == [
        ("FromClass", "class"),
        ("FromClaim", "claim"),
    ]
    kube.remove("a")
    placed(kube, "c")
    kube.call("DELETE", "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/large")
    until(lambda: "large" not in [each["metadata"]["name"] for each in kube.items(CLAIMS)])


def test_all_is_as_many_gpus_as_the_node_has(kube, serve):
    kube.create(*gpu_nodes(a=2, b=4), claim_template("all", request("All")))
    kube.create(*(pod(name, 0, **claiming("all")) for name in "pq"))
    client = serve()
    placed(kube, "p", "q")
    assert sorted(map(len, given(kube).values())) == [2, 4]
    until(lambda: held(client) == {"a": 2, "b": 4})


def test_a_shared_claim_is_booked_once_and_until_its_last_pod_ends(kube, serve):
    kube.create(*gpu_nodes(a=1, b=1), claim("one"), claim("two"))
    kube.create(*(pod(name, 0, **claiming(claims=["one"])) for name in "pq"))
    kube.create(*gang("g", 2, 0, **claiming(claims=["two"])))
    client = serve()
    nodes = placed(kube, "p", "q", "g-0", "g-1")
    assert nodes["p"] == nodes["q"] != nodes["g-0"] == nodes["g-1"]
    kube.create(claim_template("own"), pod("r", 0, **claiming("own")))
    kube.finish("p")
    until(lambda: "p" not in given(kube))
    told(kube, "r", "too few GPUs")
    until(lambda: held(client) == {"a": 1, "b": 1})
    kube.finish("q")
    assert placed(kube, "r")["r"] == nodes["p"]


def test_devices_that_are_no_gpus_choose_the_nodes_and_take_no_quota(kube, serve):
    rack = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "rack", "operator": "In", "values": ["r1"]}]}]}
    kube.create(node("a"), node("b"), node("c", labels={"rack": "r1"}), device_class(NICS), device_class("disk.io"))
    kube.create(*(resource_slice(name, 1, NICS) for name in "ab"), resource_slice("", 1, "disk.io", nodeSelector=rack))
    kube.create(claim_template("nic", request(driver=NICS)), claim_template("disk", request(driver="disk.io")))
    kube.create(*gang("g", 2, 1, **claiming("nic")), pod("p", 0, **claiming("disk")))
    client = serve()
    nodes = placed(kube, "g-0", "g-1", "p")
    assert ({nodes["g-0"], nodes["g-1"]}, nodes["p"]) == ({"a", "b"}, "c")
    assert held(client) == {"a": 1, "b": 1, "c": 0}
    disk = next(each for each in kube.items(CLAIMS) if devices_of(each) == ["network/dev-0"])
    assert disk["status"]["allocation"]["nodeSelector"] == rack


def test_shares_and_partitions_are_parts_of_one_card(kube, serve):
    def part(name, memory):
        uses = [{"counterSet": "card", "counters": {"memory": {"value": memory}}}]
        return device(name, fields={"consumesCounters": uses}, type="gpu" if name == "whole" else "mig")

    parts = [part("whole", "40Gi"), part("left", "20Gi"), part("right", "20Gi")]
    counters = [{"name": "card", "counters": {"memory": {"value": "40Gi"}}}]
    shareable = device("card", {"memory": "40Gi"}, {"allowMultipleAllocations": True}, type="shared")
    kube.create(node("cut", 0), resource_slice("cut", parts, sharedCounters=counters), device_class())
    kube.create(node("shared", 0), resource_slice("shared", [shareable]))
    kube.create(claim_template("share", request(capacity={"requests": {"memory": "16Gi"}})))
    kube.create(*(claim_template(kind, request(1, f"{OWN}.type == '{kind}'")) for kind in ("gpu", "mig")))
    kube.create(*(pod(f"share-{i}", 0, **claiming("share")) for i in range(2)), pod("half", 0, **claiming("mig")))
    client = serve()
    placed(kube, "share-0", "share-1", "half")
    kube.create(pod("share-2", 0, **claiming("share")), pod("whole", 0, **claiming("gpu")))
    told(kube, "share-2", "too few GPUs")
    told(kube, "whole", "too few GPUs")
    assert held(client) == {"cut": 0.5, "shared": 0.8}
    kube.finish("half")
    placed(kube, "whole")
    assert given(kube)["whole"] == ["cut/whole"]


def test_allocations_from_before_a_crash_or_by_another_scheduler_are_kept_to(kube, serve):
    def allocate(name, host, card, consumer):
        (made,) = kube.create(claim(name))
        results = [{"request": "main", "driver": GPUS, "pool": host, "device": card}]
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [host]}]}
        reserved = {"resource": "pods", **{key: consumer["metadata"][key] for key in ("name", "uid")}}
        allocation = {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [term]}}
        path = f"/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/{made['metadata']['name']}"
        kube.call("PATCH", path, {"metadata": {"finalizers": ["resource.kubernetes.io/delete-protection"]}})
        kube.call("PATCH", f"{path}/status", {"status": {"allocation": allocation, "reservedFor": [reserved]}})

    kube.create(*gpu_nodes(a=2, b=2))
    theirs = pod("theirs", 0, schedulerName="default-scheduler", nodeName="a", **claiming(claims=["theirs"]))
    allocate("theirs", "a", "dev-1", *kube.create(theirs))
    allocate("half", "b", "dev-1", *kube.create(pod("half", 0, **claiming(claims=["half"]))))
    allocate("stuck", "b", "dev-0", *kube.create(pod("stuck", 0, 999, **claiming(claims=["stuck"]))))
    client = serve()
    assert placed(kube, "half")["half"] == "b"
    until(lambda: given(kube) == {"theirs": ["a/dev-1"], "half": ["b/dev-1"]})
    assert sum(map(len, map(devices_of, kube.items(CLAIMS)))) == 2
    until(lambda: (used(client, "a"), used(client, "b")) == ([0, 1], [0, 1]))


def test_a_gang_whose_start_is_refused_is_left_with_no_allocation(kube, serve):
    """A policy lets one of its claims be allocated, and not the other."""
    rule = {"apiGroups": ["resource.k8s.io"], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    spec = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["resourceclaims/status"]}]},
        "validations": [{"expression": "object.metadata.name != 'second'", "message": "not this one"}],
    }
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "not-second"}}
    policy = head | {"kind": "ValidatingAdmissionPolicy", "spec": spec}
    binding = head | {"kind": f"{policy['kind']}Binding", "spec": {"policyName": "not-second"}}
    binding["spec"]["validationActions"] = ["Deny"]
    kube.create(*gpu_nodes(a=2), claim("first"), claim("second"))
    kube.kubectl(
        "apply", "-f", files := saved({"apiVersion": "v1", "kind": "List", "items": [policy, binding]}, "p.yaml")
    )
    try:
        until(lambda: refuses(kube, "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/second/status"))
        members = gang("g", 2, 0)
        for each, name in zip(members, ("first", "second"), strict=True):
            each["spec"] |= claiming(claims=[name])
        kube.create(*members)
        serve()
        told(kube, "g-0", "not this one")
        until(lambda: not any(map(devices_of, kube.items(CLAIMS))))
        assert kube.items(CLAIMS)[0]["metadata"]["finalizers"]  # so it had been allocated
        assert not kube.placed()
    finally:
        kube.kubectl("delete", "-f", files)
    placed(kube, "g-0", "g-1")


def refuses(kube, path):
    try:
        kube.call("PATCH", path, {"status": {}})
    except ApiError:
        return True
    return False


def test_a_submitted_job_with_claims_is_preempted_and_runs_again(kube, serve):
    kube.create(*gpu_nodes(a=2), claim_template("one"))
    client = serve()
    manifest = saved(job("j", 0, 2, **claiming("one")), "job.yaml")
    low = client.submit(manifest, checkpointable=True)["job"]["id"]
    reaches(client, low, "running")
    high = client.submit(manifest, priority=10)["job"]["id"]
    name = reaches(client, high, "running")["local_name"]
    assert sorted(given(kube).values()) == [["a/dev-0"], ["a/dev-1"]]
    for each in pods_of(kube, name):
        kube.finish(each)
    assert reaches(client, low, "running")["restarts"] == 1
    assert reaches(client, high, "succeeded")["restarts"] == 0


def test_a_pod_whose_claims_cannot_be_met_says_why(kube, serve):
    templates = {
        "there is no DeviceClass fpga": request(driver="fpga"),
        "no node that it may use has the devices": request(3),
        "fails on a device of gpu.nvidia.com": request(1, f"{OWN}.numa == 0"),
    }
    kube.create(*gpu_nodes(a=2), pod("lost", 0, **claiming(claims=["late"])))
    for index, wanted in enumerate(templates.values()):
        kube.create(claim_template(f"t{index}", wanted), pod(f"p{index}", 0, **claiming(f"t{index}")))
    serve()
    for index, words in enumerate(templates):
        told(kube, f"p{index}", words)
    told(kube, "lost", "ResourceClaim late")
    kube.create(claim("late"), resource_slice("a", 4, generation=2))
    assert placed(kube, "lost", "p1").keys() == {"lost", "p1"}


def test_a_gang_goes_where_each_pod_has_a_nic_and_priority_takes_one(kube, serve):
    kube.create(node("a"), node("b"), device_class(NICS), *(resource_slice(name, 2, NICS) for name in "ab"))
    kube.create(claim_template("nic", request(driver=NICS)), *gang("g", 3, 1, **claiming("nic")))
    kube.create(pod("low", 1, **claiming("nic")))
    serve()
    assert sorted(placed(kube, "g-0", "g-1", "g-2", "low").values()) == ["a", "a", "b", "b"]
    kube.create(pod("late", 1, **claiming("nic")))
    told(kube, "late", f"run out of devices of the class {NICS}")
    kube.create({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "up"}, "value": 9})
    kube.create(pod("urgent", 1, priorityClassName="up", **claiming("nic")))
    assert placed(kube, "urgent").keys() == {"g-0", "g-1", "g-2", "urgent"}


def test_pods_that_each_need_a_nodes_one_large_card_do_not_back_off_for_one_another(kube, serve):
    names = [f"n{index}" for index in range(8)]
    kube.create(*gpu_nodes(**dict.fromkeys(names, 8)), claim_template("large", request(1, f"{OWN}.index == 7")))
    kube.create(*(pod(name, 0, **claiming("large")) for name in names))
    until(lambda: len(kube.items(CLAIMS)) == len(names))
    serve()
    placed(kube, *names)
    assert sorted(given(kube).values()) == [[f"{name}/dev-7"] for name in names]


def test_a_gang_is_divided_by_the_free_devices_that_its_selectors_accept(kube, serve):
    for name, large in (("a", 2), ("b", 2), ("c", 1)):
        kube.create(node(name, 0), resource_slice(name, [device(f"c{i}", large=i < large) for i in range(8)]))
    kube.create(device_class(), claim_template("any"), claim_template("large", request(1, f"{OWN}.large")))
    kube.create(pod("first", 0, nodeSelector={"kubernetes.io/hostname": "a"}, **claiming("any")))
    serve()
    placed(kube, "first")
    assert given(kube) == {"first": ["a/c0"]}
    kube.create(*gang("five", 5, 0, **claiming("large")))
    told(kube, "five-0", "run out of devices that suit")
    members = gang("four", 4, 0, **claiming("large"))
    members[0]["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "1"  # another role, with the same claim
    kube.create(*members)
    placed(kube, *(f"four-{i}" for i in range(4)))
    assert sorted(each for (each,) in given(kube).values()) == ["a/c0", "a/c1", "b/c0", "b/c1", "c/c0"]
