"""Claims, slices and shares of a GPU, without a cluster."""

import pytest

from gpufleet.translate.kubernetes.devices import hami
from gpufleet.translate.kubernetes.devices.cel import selects
from gpufleet.translate.kubernetes.devices.claims import allocation_of, claim_of, grants_in
from gpufleet.translate.kubernetes.devices.model import Usage, shares_by_card
from gpufleet.translate.kubernetes.devices.search import find_devices
from gpufleet.translate.kubernetes.devices.slices import devices_in
from gpufleet.translate.kubernetes.nodes import NodeInfo
from gpufleet.translate.kubernetes.pods import PodRequest

from support.devices import GPUS, claim, device, device_class, first_available, request, resource_slice
from support.kubernetes import container, node, pod

CLASSES = {GPUS: device_class()["spec"]}
OWN = 'device.attributes["gpu.nvidia.com"]'
MEMORY = 'device.capacity["gpu.nvidia.com"].memory'


def allocate(devices, *claims):
    """The names of the devices that each claim gets, one after another, or None for one that does not fit."""
    usage, found = Usage(), []
    for each in claims:
        (grants,) = find_devices([claim_of(each["spec"], CLASSES)], devices, usage) or [None]
        for grant in grants or ():
            usage.add(grant)
        found.append(grants and [grant.device.id.name for grant in grants])
    return found


@pytest.fixture
def card():
    fields = {"productName": "NVIDIA A100", "index": 3, "ecc": True, "example.com/rack": "r1"}
    raw = device("a", {"memory": "80Gi"}, driverVersion={"version": "550.54.15"}, **fields)
    return devices_in([resource_slice("n", [raw])])[0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (f"{OWN}.index >= 3 && {OWN}.ecc", True),
        (f"{OWN}.productName.lowerAscii().matches('^.*h100.*$')", False),
        (f"{OWN}.index in [1, 3]", True),
        ('device.attributes["example.com"].rack == "r1"', True),
        ('has(device.attributes["other.com"].rack)', False),
        (f"has({OWN}.ecc) && !('numa' in {OWN})", True),
        ('"example.com" in device.attributes', True),
        (f"{OWN}.exists(key, key.startsWith('prod'))", True),
        (f"{MEMORY}.compareTo(quantity('80Gi')) >= 0", True),
        (f"{MEMORY}.isLessThan(quantity('85G'))", False),
        (f"{MEMORY} == quantity('81920Mi') && {MEMORY}.sub(quantity('80Gi')).add(1).asInteger() == 1", True),
        (f"{OWN}.driverVersion.isGreaterThan(semver('550.9.0')) && {OWN}.driverVersion.major() == 550", True),
        ("semver('1.0.0-rc.2').isLessThan(semver('1.0.0-rc.10'))", True),
        ("semver('1.0.0-rc.1').compareTo(semver('1.0.0')) == -1", True),
        (f"{OWN}.?numa.orValue(7) == 7 && {OWN}.?index.orValue(0) == 3 && {OWN}.?ecc.value()", True),
        (f"{OWN}[?'numa'].hasValue() || device.attributes[?'other.com'].?rack.hasValue()", False),
        ("device.attributes[?'example.com'].?rack.orValue('.?x') == 'r1'", True),
        (f"// the card's (own\n{OWN}.productName.substring(7) == 'A100' && 'aba'.indexOf('a', 1) == 2", True),
        (f"{OWN}.driverVersion.isGreaterThan(semver('v550.09', true)) && !isSemver('550.9')", True),
        (f"cel.bind(g, {OWN}, cel.bind(i, g.index, i in [2, 3] && g.productName != 'a, (b'))", True),
    ],
)
def test_selectors(card, expression, expected):
    assert selects(expression, card) is expected


@pytest.mark.parametrize("expression", [f"{OWN}.numa == 0", f"{OWN}.index", f"{OWN}.?numa.value() == 0", "f(1)"])
def test_a_selector_that_cannot_be_evaluated_is_an_error_and_no_mismatch(card, expression):
    with pytest.raises(ValueError, match="selector"):
        selects(expression, card)


def test_only_the_newest_generation_of_a_pool_counts_and_all_needs_the_whole_of_it():
    old, new = resource_slice("n", 4), resource_slice("n", [device("x")], generation=2, slices=2)
    rest = resource_slice("n", [device("y")], generation=2, slices=2, suffix="b")
    assert allocate(devices_in([old, new]), claim("c", request("All")), claim("c"), claim("c")) == [None, ["x"], None]
    assert allocate(devices_in([old, new, rest]), claim("c", request("All"))) == [["x", "y"]]
    assert allocate(devices_in([new, rest]), claim("c"), claim("c", request("All"))) == [["x"], None]


def test_the_search_goes_back_on_a_choice_that_breaks_a_constraint_or_starves_a_later_request():
    devices = devices_in(
        [resource_slice("n", [device(name, numa=n) for name, n in zip("abc", (0, 1, 1), strict=True)])]
    )
    same, distinct = ([{kind: f"{GPUS}/numa"}] for kind in ("matchAttribute", "distinctAttribute"))
    assert allocate(devices, claim("c", request(2), constraints=same)) == [["b", "c"]]
    assert allocate(devices, claim("c", request(3), constraints=distinct)) == [None]
    assert allocate(devices, claim("c", request(), request(1, f"{OWN}.numa == 0", name="picky"))) == [["b", "a"]]
    either = claim("c", first_available(request(2, name="two"), request(1, name="one")))
    assert allocate(devices, either, either, either) == [["a", "b"], ["c"], None]


def test_tainted_devices_need_a_toleration_and_monitoring_takes_none():
    taint = {"taints": [{"key": "hot", "effect": "NoSchedule"}]}
    devices = devices_in([resource_slice("n", [device("a", fields=taint)])])
    tolerant = {"tolerations": [{"key": "hot", "operator": "Exists"}]}
    watcher, user = claim("c", request(adminAccess=True, **tolerant)), claim("c", request(**tolerant))
    assert allocate(devices, claim("c"), watcher, user, watcher, user) == [None, ["a"], ["a"], ["a"], None]


def test_partitions_that_overlap_are_never_both_given():
    def part(name, memory, *slots):
        counters = {"memory": {"value": memory}} | {f"memory-slice-{slot}": {"value": "1"} for slot in slots}
        return device(name, fields={"consumesCounters": [{"counterSet": "gpu-0", "counters": counters}]}, part=name)

    whole = part("whole", "40Gi", 0, 1)
    counters = [{"name": "gpu-0", "counters": whole["consumesCounters"][0]["counters"]}]
    devices = devices_in(
        [resource_slice("n", [whole, part("l", "20Gi", 0), part("r", "20Gi", 1)], sharedCounters=counters)]
    )
    assert ([each.share for each in devices], len({each.card for each in devices})) == ([1000, 500, 500], 1)
    assert allocate(devices, claim("c", request(1, f"{OWN}.part == 'r'")), claim("c"), claim("c")) == [
        ["r"],
        ["l"],
        None,
    ]


def test_consumed_capacity_is_rounded_up_by_its_policy_and_read_back_as_it_was_written():
    policy = {"default": "4Gi", "validRange": {"min": "4Gi", "step": "4Gi", "max": "24Gi"}}
    raw = device("a", {"memory": {"value": "40Gi", "requestPolicy": policy}}, {"allowMultipleAllocations": True})
    devices = devices_in([resource_slice("n", [raw])])
    some, much = (claim("c", request(capacity={"requests": {"memory": amount}})) for amount in ("17Gi", "25Gi"))
    assert allocate(devices, much, some, some, claim("c")) == [None, ["a"], ["a"], None]

    some["metadata"]["uid"] = "u"
    (grants,) = find_devices([claim_of(some["spec"], CLASSES)], devices, Usage())
    allocation = allocation_of(some, grants, CLASSES, "n")
    assert allocation["devices"]["results"][0]["consumedCapacity"] == {"memory": "20480Mi"}
    assert grants_in(allocation, {devices[0].id: devices[0]}) == grants
    assert list(shares_by_card(grants).values()) == [500]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (request(driver="fpga"), "no DeviceClass fpga"),
        (request(allocationMode="Most"), "allocationMode Most"),
        (request(nearTo="x"), "does not implement nearTo"),
        ({"name": "r", "anyOf": []}, "does not implement the kind"),
    ],
)
def test_what_is_not_understood_is_named(wanted, words):
    with pytest.raises(ValueError, match=words):
        claim_of(claim("c", wanted)["spec"], CLASSES)


def test_hami_is_told_each_containers_cards_with_init_containers_first():
    cards = hami.registered_cards(hami.HAMI, "n", "A,10,1000,100,NVIDIA-T4,0,false:B,10,8000,100,NVIDIA-A10,0,true:")
    half = container(**{"nvidia.com/gpu": 1, "nvidia.com/gpumem-percentage": 50, "nvidia.com/gpucores": 30})
    spec = {"initContainers": [container()], "containers": [half, container()]}
    shares = hami.container_shares(hami.HAMI, spec, {})
    (grants,) = find_devices([hami.share_claim(hami.HAMI, shares, {})], cards, Usage())
    written = hami.handshake(hami.HAMI, "n", len(shares), grants, 5.0)["hami.io/vgpu-devices-allocated"]
    assert written == ";B,NVIDIA,4000,30:;;"
    assert hami.granted_shares(written, cards) == grants
    for marks in ({"nvidia.com/use-gputype": "t4, v100"}, {"nvidia.com/nouse-gpuuuid": "B"}):
        assert find_devices([hami.share_claim(hami.HAMI, shares, marks)], cards, Usage()) is None


PRODUCT = "nvidia.com/gpu.product"


@pytest.mark.parametrize(
    ("resources", "labels", "cards", "parts"),
    [
        ({"nvidia.com/gpu": 14}, {PRODUCT: "A100-SXM4-40GB-MIG-1g.5gb"}, 2, 7),
        ({"nvidia.com/gpu": 28}, {PRODUCT: "NVIDIA-H100-80GB-HBM3-MIG-1g.20gb"}, 7, 4),
        ({"nvidia.com/gpu": 8}, {PRODUCT: "NVIDIA-A30-MIG-1g.6gb"}, 2, 4),
        ({"nvidia.com/gpu": 12}, {PRODUCT: "A100-SXM4-40GB-MIG-2g.10gb-SHARED", "nvidia.com/gpu.replicas": "2"}, 2, 6),
        ({"nvidia.com/gpu": 4}, {"cloud.google.com/gke-gpu-partition-size": "3g.20gb"}, 2, 2),
        ({"nvidia.com/gpu": 6}, {"cloud.google.com/gke-max-shared-clients-per-gpu": "3"}, 2, 3),
        ({"amd.com/gpu": 64}, {"amd.com/compute-memory-partition": "cpx_nps4"}, 8, 8),
        ({"amd.com/cpx_nps4": 16}, {}, 2, 8),
        ({"amd.com/spx_nps1": 8}, {}, 8, 1),
        ({"nvidia.com/mig-4g.40gb": 2, "nvidia.com/mig-3g.40gb": 1, "nvidia.com/mig-1g.10gb": 3}, {}, 2, 1),
        ({"nvidia.com/mig-4g.40gb": 3}, {}, 3, 1),
        ({"nvidia.com/gpu": 1, "nvidia.com/mig-1g.20gb": 12}, {"nvidia.com/gpu.count": "4"}, 4, 1),
    ],
)
def test_partitions_and_replicas_are_parts_of_the_same_cards_live_and_in_a_replay(resources, labels, cards, parts):
    info = NodeInfo.of(node("n", 0, labels=labels, resources=resources))
    assert info.as_node().gpus == sum(info.pool_as_node(pool).gpus for pool in info.pools) == cards
    assert info.pools[0].replicas == parts


def test_a_pod_with_amds_partitions_has_that_part_of_a_gpu():
    assert PodRequest(pod("p", 0, resources={"amd.com/cpx_nps4": 2})).gpus == (0.25, True)


def test_more_than_all_of_a_cards_cores_are_all_of_them_as_for_hami():
    spec = {"containers": [container(**{"nvidia.com/gpu": 1, "nvidia.com/gpucores": 150})]}
    assert [share.cores for share in hami.container_shares(hami.HAMI, spec, {})] == [100]
