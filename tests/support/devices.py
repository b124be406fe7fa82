"""DRA objects for tests, and a stand-in for HAMi's device plugin."""

import json
import threading
from contextlib import suppress

from support.kubernetes import ApiError, node, own_path

GPUS = "gpu.nvidia.com"
CLAIMS = "/apis/resource.k8s.io/v1/resourceclaims"
HAMI_LOCK = "hami.io/mutex.lock"


def _object(kind, name, spec):
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def _selectors(*expressions):
    return [{"cel": {"expression": each}} for each in expressions]


def device_class(driver=GPUS, **spec):
    """It has the name of the driver whose devices it selects."""
    return _object("DeviceClass", driver, {"selectors": _selectors(f'device.driver == "{driver}"'), **spec})


def device(name, capacity=(), fields=(), **attributes):
    """An attribute is a string, an int, a bool, or as the API has it."""
    kinds = {str: "string", int: "int", bool: "bool"}
    typed = {key: each if isinstance(each, dict) else {kinds[type(each)]: each} for key, each in attributes.items()}
    amounts = {key: each if isinstance(each, dict) else {"value": each} for key, each in dict(capacity).items()}
    return {"name": name, "attributes": typed, "capacity": amounts, **dict(fields)}


def resource_slice(node_name, devices, driver=GPUS, generation=1, slices=1, suffix="", **spec):
    """`devices` may be a number. With no `node_name`, say `allNodes=True` or give a `nodeSelector`."""
    if isinstance(devices, int):
        devices = [device(f"dev-{index}", index=index) for index in range(devices)]
    pool = {"name": node_name or "network", "generation": generation, "resourceSliceCount": slices}
    spec = {"driver": driver, "pool": pool, "devices": devices, **spec} | ({"nodeName": node_name} if node_name else {})
    return _object("ResourceSlice", f"{pool['name']}-{driver}-{generation}{suffix}", spec)


def request(count=1, selector="", driver=GPUS, name="main", **fields):
    """`count` may be "All"."""
    amount = {"allocationMode": "All"} if count == "All" else {"count": count}
    selectors = _selectors(*filter(None, [selector]))
    return {"name": name, "exactly": {"deviceClassName": driver, "selectors": selectors, **amount, **fields}}


def first_available(*requests, name="main"):
    return {"name": name, "firstAvailable": [{"name": each["name"], **each["exactly"]} for each in requests]}


def claim(name, *requests, **devices):
    """With no requests, of one GPU."""
    return _object("ResourceClaim", name, {"devices": {"requests": list(requests) or [request()], **devices}})


def claim_template(name, *requests, **devices):
    return _object("ResourceClaimTemplate", name, {"spec": claim(name, *requests, **devices)["spec"]})


def claiming(*templates, claims=()):
    """Options for `pod`, `gang` or `job`, such as `pod("p", 0, **claiming("one-gpu"))`."""
    entries = [{"name": name, "resourceClaimTemplateName": name} for name in templates]
    return {"resourceClaims": entries + [{"name": name, "resourceClaimName": name} for name in claims]}


def devices_of(claim):
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    return [f"{each['pool']}/{each['device']}" for each in results]


def given(kube):
    """The devices of the claims that are reserved for each pod, as `POOL/DEVICE`."""
    found = {}
    for each in kube.items(CLAIMS):
        for consumer in each.get("status", {}).get("reservedFor", ()):
            found[consumer["name"]] = sorted(found.get(consumer["name"], []) + devices_of(each))
    return found


def hami_node(name, cards=2, memory=40_000, product="NVIDIA A100"):
    listed = [
        {"id": f"GPU-{name}-{i}", "count": 10, "devmem": memory, "devcore": 100, "type": product, "health": True}
        for i in range(cards)
    ]
    raw = node(name, cards * 10)
    raw["metadata"]["annotations"] = {"hami.io/node-nvidia-register": json.dumps(listed)}
    return raw


class HamiPlugin(threading.Thread):
    """Serves the pod that a node's lock names, and then lifts the lock. `served` has each pod's devices."""

    def __init__(self, kube):
        super().__init__(daemon=True)
        self.kube, self.served, self._closing = kube, {}, threading.Event()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self.join()

    def run(self):
        while not self._closing.wait(0.05):
            for metadata in (each["metadata"] for each in self.kube.items("/api/v1/nodes")):
                if lock := metadata.get("annotations", {}).get(HAMI_LOCK):
                    with suppress(ApiError):
                        self._serve(metadata["name"], lock.split(",")[2])

    def _serve(self, node_name, name):
        pod = self.kube.call("GET", own_path(name))
        marks = pod["metadata"].get("annotations", {})
        if pod["spec"].get("nodeName") == marks.get("hami.io/vgpu-node") == node_name:
            if marks["hami.io/bind-phase"] == "allocating":
                self.served[name] = marks["hami.io/vgpu-devices-to-allocate"]
            done = {"hami.io/bind-phase": "success", "hami.io/vgpu-devices-to-allocate": ";"}
            self.kube.call("PATCH", own_path(name), {"metadata": {"annotations": done}})
            self.kube.call("PATCH", f"/api/v1/nodes/{node_name}", {"metadata": {"annotations": {HAMI_LOCK: None}}})
