"""Seeded cases for comparing schedulers: a few nodes, the pods and volumes on them, and one pod to place.

All of a case's names and label keys begin with its prefix, so that many cases can share a cluster.
"""

import random

from support.devices import claim, device_class, request, resource_slice
from support.kubernetes import NAMESPACES, container, node, pod

REQUIRED, PREFERRED = (f"{word}DuringSchedulingIgnoredDuringExecution" for word in ("required", "preferred"))
ZONE = "topology.kubernetes.io/zone"
_ZONES, _APPS, _TIERS = "abc", ("web", "db"), ("1", "2")


class Case:
    """The same seed gives the same case under any prefix."""

    def __init__(self, seed, prefix, scheduler):
        self.prefix, self._draw, self._scheduler = prefix, random.Random(seed), scheduler
        self.objects, self.leaving, self.resized, self.features = [], [], {}, set()
        self.nodes = [self._node(number) for number in range(self._draw.randint(3, 5))]
        self._free = {
            each["metadata"]["name"]: int(each["status"]["capacity"]["nvidia.com/gpu"]) for each in self.nodes
        }
        self._claims = self._storage() if self._chance(0.3) else []
        self.neighbours = [self._neighbour(number) for number in range(self._draw.randint(0, 5))]
        self.probe = self._probe()
        if self._chance(0.2, "resource claim"):
            self._claim_devices()

    def pin(self, number):
        """Only this node has the resource. A node selector would change which nodes a spread counts."""
        self.probe["spec"]["containers"][0]["resources"]["limits"][f"example.com/node-{number}"] = "1"

    def _chance(self, share, feature=None):
        if (happens := self._draw.random() < share) and feature:
            self.features.add(feature)
        return happens

    def _named(self, name):
        return f"{self.prefix}-{name}"

    def _some(self, values):
        return self._draw.sample(list(values), self._draw.randint(1, 2))

    def _node(self, number):
        draw, name = self._draw, self._named(f"n{number}")
        labels = {"case": self.prefix, self._named("host"): name, "year": str(draw.randint(2023, 2026))}
        if self._chance(0.85):
            labels[ZONE] = labels[self._named("zone")] = draw.choice(_ZONES)
        effect = draw.choice(("NoSchedule", "NoExecute", "PreferNoSchedule"))
        taints = [{"key": "pool", "value": draw.choice("xy"), "effect": effect}] * self._chance(0.25)
        resources = {f"example.com/node-{number}": "1", "example.com/nic": str(draw.randint(0, 2))}
        resources["ephemeral-storage"] = "10Gi"
        return node(
            name, draw.choice((2, 4, 8)), 16, labels, resources, taints=taints, unschedulable=self._chance(0.05)
        )

    def _neighbour(self, number):
        draw, host = self._draw, self._draw.choice(self.nodes)["metadata"]["name"]
        gpus = min(draw.choice((0, 0, 1, 2, 4)), self._free[host])
        self._free[host] -= gpus
        made = self._pod(f"p{number}", gpus, 2, draw.choice((self._scheduler, "other")), nodeName=host)
        spec = made["spec"]
        if self._chance(0.25, "another pod's anti-affinity"):
            spec["affinity"] = {"podAntiAffinity": {REQUIRED: [self._pod_term()]}}
        elif self._chance(0.2):
            spec["affinity"] = {draw.choice(("podAffinity", "podAntiAffinity")): self._preferred_term()}
        mountable = [each for each in self._claims if each["spec"].get("volumeName")]
        if mountable and made["metadata"]["namespace"] == "default" and self._chance(0.7):
            spec["volumes"] = [_mount(draw.choice(mountable))]
        if self._chance(0.15, "a pod that is leaving"):
            self.leaving.append(made)
        elif self._chance(0.1, "in-place resize"):
            held = {"requests": {"cpu": "7"}}
            status = {
                "name": "main",
                "image": "none",
                "imageID": "",
                "ready": True,
                "restartCount": 0,
                "resources": held,
            }
            self.resized[made["metadata"]["namespace"], made["metadata"]["name"]] = {"containerStatuses": [status]}
        return made

    def _pod(self, name, gpus, cpus, scheduler, **spec):
        draw = self._draw
        labels = {self._named("app"): draw.choice(_APPS)}
        labels |= {self._named("tier"): draw.choice(_TIERS)} if self._chance(0.7) else {}
        main = container(cpu=cpus, **{"nvidia.com/gpu": gpus})
        if self._chance(0.3):
            address, protocol = draw.choice(("", "", "127.0.0.2", "127.0.0.3")), draw.choice(("TCP", "TCP", "UDP"))
            main["ports"] = [{"containerPort": 80, "hostPort": 80, "hostIP": address, "protocol": protocol}]
        if self._chance(0.2):
            main["resources"]["limits"]["ephemeral-storage"] = f"{draw.choice((2, 5))}Gi"
        made = pod(self._named(name), labels=labels, containers=[main], schedulerName=scheduler, **spec)
        made["metadata"]["namespace"] = "default" if name == "probe" or self._chance(0.7) else draw.choice(NAMESPACES)
        return made

    def _probe(self):
        draw, selector = self._draw, {"case": self.prefix}
        made = self._pod("probe", draw.choice((0, 1, 1, 2, 4)), draw.choice((1, 1, 1, 4, 12)), self._scheduler)
        spec, main, affinity = made["spec"], made["spec"]["containers"][0], {}
        self.features |= {"host port"} if "ports" in main else set()
        if self._chance(0.1, "another resource"):
            main["resources"]["limits"]["example.com/nic"] = str(draw.randint(1, 2))
        if self._chance(0.1, "node selector"):
            selector[ZONE] = draw.choice(_ZONES)
        if self._chance(0.4, "toleration"):
            value = draw.choice(({"operator": "Exists"}, {"value": "x"}))
            spec["tolerations"] = [{"key": "pool", "effect": draw.choice(("", "NoSchedule")), **value}]
        if self._chance(0.2, "node affinity"):
            affinity["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": [self._node_term() for _ in self._some("xy")]}}
        elif self._chance(0.2, "preferred node affinity"):
            affinity["nodeAffinity"] = {PREFERRED: [{"weight": 10, "preference": self._node_term()}]}
        for kind in ("podAffinity", "podAntiAffinity"):
            if self._chance(0.2, kind):
                affinity[kind] = {REQUIRED: [self._pod_term() for _ in range(draw.choice((1, 1, 1, 2)))]}
            elif self._chance(0.15, f"preferred {kind}"):
                affinity[kind] = self._preferred_term()
        if self._chance(0.4, "spread"):
            spec["topologySpreadConstraints"] = [self._spread(key) for key in self._some(("host", "zone"))]
        if self._claims:
            spec["volumes"] = [_mount(claim) for claim in self._some(self._claims)]
            if self._chance(0.2, "ephemeral volume"):
                template = {"spec": self._claim_spec(draw.choice(("local", "csi")))}
                spec["volumes"].append({"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}})
            self.features |= {each["name"].rstrip("01") + " claim" for each in spec["volumes"][:1]}
        made["metadata"]["labels"]["probe"] = ""
        spec |= {"nodeSelector": selector, "affinity": affinity}
        return made

    def _node_term(self):
        draw = self._draw
        year = {"key": "year", "operator": draw.choice(("Gt", "Lt")), "values": [str(draw.randint(2024, 2025))]}
        zone = {"key": ZONE, "operator": draw.choice(("In", "NotIn")), "values": self._some(_ZONES)}
        return {"matchExpressions": [draw.choice((year, zone))]}

    def _selector(self):
        draw, app, tier = self._draw, self._named("app"), self._named("tier")
        by_label = {"labelSelector": {"matchLabels": {app: draw.choice(_APPS)}}}
        rules = (
            {"key": app, "operator": "In", "values": list(_APPS)},
            {"key": tier, "operator": "NotIn", "values": ["1"]},
            {"key": tier, "operator": draw.choice(("Exists", "DoesNotExist"))},
        )
        by_rule = {"labelSelector": {"matchExpressions": [draw.choice(rules)]}}
        keyed = by_label | {"matchLabelKeys": [tier]}
        return draw.choices((by_label, by_rule, keyed, {"labelSelector": {}}, {}), (8, 6, 3, 2, 1))[0]

    def _pod_term(self):
        draw, term = self._draw, self._selector()
        if "matchLabelKeys" in term and self._chance(0.4):
            term["mismatchLabelKeys"] = term.pop("matchLabelKeys")
        if self._chance(0.2):
            term["namespaces"] = self._some(NAMESPACES)
        if self._chance(0.25):
            # kube-scheduler 1.34 takes NotIn here to select every namespace: kubernetes/kubernetes#141526.
            named = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": self._some(NAMESPACES)}
            term["namespaceSelector"] = draw.choice(({}, {"matchExpressions": [named]}))
        return term | {"topologyKey": self._named(draw.choice(("host", "zone")))}

    def _preferred_term(self):
        return {PREFERRED: [{"weight": self._draw.randint(1, 100), "podAffinityTerm": self._pod_term()}]}

    def _spread(self, key):
        draw, required = self._draw, self._chance(0.85)
        spread = {
            "topologyKey": self._named(key),
            "maxSkew": draw.choice((1, 1, 1, 2)),
            "whenUnsatisfiable": "DoNotSchedule" if required else "ScheduleAnyway",
            "nodeAffinityPolicy": draw.choice(("Honor", "Ignore")),
            "nodeTaintsPolicy": draw.choice(("Honor", "Ignore")),
        }
        return (
            spread | self._selector() | ({"minDomains": draw.randint(2, 4)} if required and self._chance(0.3) else {})
        )

    def _claim_devices(self):
        """Most nodes get devices of a DRA driver, of which the pod claims some."""
        draw, driver = self._draw, f"{self.prefix}-dra.example.com"
        self.objects.append(device_class(driver))
        self.objects += [resource_slice(name, draw.randint(1, 4), driver) for name in self._free if self._chance(0.8)]
        for name in self._some(("first", "second")):
            index = f'device.attributes["{driver}"].index {draw.choice(("<", ">", "=="))} {draw.randint(0, 2)}'
            asked = request(draw.choice((1, 1, 2, "All")), draw.choice(("", index)), driver)
            self.objects.append(claim(self._named(name), asked))
            entry = {"name": name, "resourceClaimName": self._named(name)}
            self.probe["spec"].setdefault("resourceClaims", []).append(entry)

    # Volumes.

    def _add(self, version, kind, name, labels=(), **content):
        metadata = {"name": name, "labels": dict(labels)}
        self.objects.append({"apiVersion": version, "kind": kind, "metadata": metadata, **content})
        return self.objects[-1]

    def _storage(self):
        """A class of local volumes and one of a CSI driver. Returns claims of both, of which some are bound."""
        draw, driver, api = self._draw, f"{self.prefix}.example.com", "storage.k8s.io/v1"
        waits = {"volumeBindingMode": "WaitForFirstConsumer"}
        zones = [{"matchLabelExpressions": [{"key": ZONE, "values": self._some(_ZONES)}]}] * self._chance(0.4)
        self._add(api, "StorageClass", self._named("local"), provisioner="kubernetes.io/no-provisioner", **waits)
        self._add(api, "StorageClass", self._named("csi"), provisioner=driver, allowedTopologies=zones, **waits)
        if self._chance(0.4):
            self._add(api, "CSIDriver", driver, spec={"storageCapacity": True})
            for zone in self._some(_ZONES):
                room = {"capacity": f"{draw.choice((1, 2, 4))}Gi", "nodeTopology": {"matchLabels": {ZONE: zone}}}
                self._add(api, "CSIStorageCapacity", self._named(zone), storageClassName=self._named("csi"), **room)
        for name in self._free if self._chance(0.5) else ():
            limit = {"name": driver, "nodeID": name, "allocatable": {"count": draw.randint(1, 2)}}
            self._add(api, "CSINode", name, spec={"drivers": [limit]})
        for number in range(draw.randint(0, 4)):
            near = _near(self._named("host"), draw.choice(list(self._free)))
            source = {"local": {"path": "/disk"}, "nodeAffinity": near, "accessModes": [draw.choice(_MODES[:3])]}
            self._volume(f"free{number}", "local", draw.choice((1, 2, 4)), source)
        unbound = [self._claim(f"{kind}{number}", self._claim_spec(kind)) for kind, number in _UNBOUND]
        return [*unbound, *(self._bound_claim(number, driver) for number in range(2))]

    def _bound_claim(self, number, driver):
        draw, name = self._draw, f"bound{number}"
        source = {"csi": {"driver": driver, "volumeHandle": name}, "accessModes": [draw.choice(_MODES)]}
        source |= {"nodeAffinity": _near(ZONE, draw.choice(_ZONES))} if self._chance(0.3) else {}
        labels = {ZONE: "__".join(self._some(_ZONES))} if self._chance(0.3) else {}
        source["claimRef"] = {"namespace": "default", "name": self._named(name)}
        self._volume(name, "csi", 4, source, labels)
        spec = self._claim_spec("csi") | {"accessModes": source["accessModes"], "volumeName": self._named(name)}
        return self._claim(name, spec)

    def _volume(self, name, kind, size, source, labels=()):
        spec = {"storageClassName": self._named(kind), "capacity": {"storage": f"{size}Gi"}, **source}
        self._add("v1", "PersistentVolume", self._named(name), labels, spec=spec)

    def _claim_spec(self, kind):
        size = {"requests": {"storage": f"{self._draw.choice((1, 1, 2, 3))}Gi"}}
        return {"storageClassName": self._named(kind), "accessModes": ["ReadWriteOnce"], "resources": size}

    def _claim(self, name, spec):
        return self._add("v1", "PersistentVolumeClaim", self._named(name), spec=spec)


_MODES = ("ReadWriteOnce", "ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod", "ReadWriteOncePod")
_UNBOUND = (("local", 0), ("local", 1), ("csi", 0))


def _near(key, value):
    return {
        "required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]}
    }


def _mount(claim):
    name = claim["metadata"]["name"]
    return {"name": name.rpartition("-")[2], "persistentVolumeClaim": {"claimName": name}}
