"""What matters about one pod. Each thing is worked out once, and only if it is asked for."""

import json
import math
import re
from functools import cached_property
from typing import Any

from gpufleet.formats.kubernetes import (
    OWN_DEADLINE,
    Object,
    is_accelerator,
    is_finished,
    marks_of,
    other_gpu_requests,
    parse_timestamp,
    pod_resources,
)

JOB_NAME = "gpufleet/job"
"""An annotation that binding leaves on a pod, so that it stays in its job whatever else changes."""

DEADLINE = "gpufleet/deadline"
"""An annotation of a rented pod, and of its submitted Job: the Unix time until which it is paid for."""

ONE = 1000
"""Amounts of resources are counted in thousandths."""

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PORT = "host port "
_KUBELET_DELAY = 5  # seconds: to notice a bind and a deadline, and the 2 that it adds after a slow preStop hook


class Pod:
    """`thing` may be a Job's template."""

    def __init__(self, thing: Object) -> None:
        self.thing, self.spec = thing, thing.get("spec") or {}
        self.metadata = metadata = thing.get("metadata") or {}
        self.uid: str = metadata.get("uid", "")
        self.namespace: str = metadata.get("namespace", "")
        self.name: str = metadata.get("name", "")
        self.node: str = self.spec.get("nodeName", "")
        self.finished = is_finished(thing)
        self.leaving = "deletionTimestamp" in metadata
        self.controller: Object = next((o for o in metadata.get("ownerReferences") or () if o.get("controller")), {})

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"

    @property
    def labels(self) -> Object:
        return self.metadata.get("labels") or {}

    @property
    def succeeded(self) -> bool:
        return self.finished and self.thing["status"]["phase"] == "Succeeded"

    @property
    def is_ready(self) -> bool:
        return self.condition("Ready").get("status") == "True"

    @property
    def grace(self) -> float:
        """The most seconds from being stopped until it has left."""
        seconds = self.spec.get("terminationGracePeriodSeconds")
        return float(30 if seconds is None else seconds) + _KUBELET_DELAY

    @property
    def started(self) -> float | None:
        """When the kubelet took it on, from which its `activeDeadlineSeconds` count."""
        text = (self.thing.get("status") or {}).get("startTime")
        return parse_timestamp(text) if text else None

    @property
    def met_deadline(self) -> bool:
        """It was ended by the deadline that we gave it, and not by its user's."""
        own = self.marks.get(OWN_DEADLINE) if self.finished else None
        ours = own is not None and own != str(self.spec.get("activeDeadlineSeconds"))
        return ours and self.thing["status"].get("reason") == "DeadlineExceeded"

    @cached_property
    def marks(self) -> dict[str, str]:
        return marks_of(self.thing)

    @cached_property
    def created(self) -> float:
        return parse_timestamp(self.metadata["creationTimestamp"]) if self.uid else 0.0

    @cached_property
    def order(self) -> list[tuple[str, int]]:
        """Sorts worker-2 before worker-10."""
        return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", self.name)]

    @cached_property
    def needs(self) -> dict[str, int]:
        """All that it takes from its node, with its place among the node's pods and its ports."""
        needs = {name: math.ceil(amount * ONE) for name, amount in pod_resources(self.thing).items()}
        for container in (*(self.spec.get("containers") or ()), *(self.spec.get("initContainers") or ())):
            for port in container.get("ports") or ():
                if number := port.get("hostPort") or (self.spec.get("hostNetwork") and port.get("containerPort")):
                    needs[f"{PORT}{number}/{port.get('protocol', 'TCP')}"] = ONE
        return needs | {"pods": ONE}

    @cached_property
    def accelerators(self) -> dict[str, int]:
        """How many of each kind of GPU, replica or slice."""
        return {name: -(-amount // ONE) for name, amount in self.needs.items() if is_accelerator(name)}

    @property
    def cpus(self) -> int:
        return self.needs.get("cpu", 0)

    @property
    def memory(self) -> int:
        return -(-self.needs.get("memory", 0) // ONE)

    @cached_property
    def claims(self) -> list[str]:
        """The names of its volume claims."""
        return [
            volume["persistentVolumeClaim"]["claimName"]
            if "ephemeral" not in volume
            else f"{self.name}-{volume['name']}"
            for volume in self.spec.get("volumes") or ()
            if "persistentVolumeClaim" in volume or "ephemeral" in volume
        ]

    @property
    def node_terms(self) -> list[Object] | None:
        required = self._affinity("nodeAffinity")
        return required["nodeSelectorTerms"] if required else None

    @property
    def repels(self) -> list[Object]:
        """Its required anti-affinity, which binds the pods that come after it too."""
        return list(self._affinity("podAntiAffinity") or ())

    @cached_property
    def constraints(self) -> str:
        """The same for two pods that may use the same nodes, volumes aside."""
        others = {name: n for name, n in self.needs.items() if name not in ("cpu", "memory", *self.accelerators)}
        return json.dumps([self.spec.get("nodeSelector"), self.node_terms, self.spec.get("tolerations"), others])

    @cached_property
    def obstacle(self) -> str:
        """Why it is not to be bound anywhere for now."""
        spec = self.spec
        if gates := spec.get("schedulingGates"):
            return f"it has the scheduling gates {', '.join(gate['name'] for gate in gates)}"
        spreads = (each.get("whenUnsatisfiable") for each in spec.get("topologySpreadConstraints") or ())
        others = other_gpu_requests(self.thing)
        asked = {
            "required pod affinity": self._affinity("podAffinity"),
            "required pod anti-affinity": self.repels,
            "topology spread with DoNotSchedule": "DoNotSchedule" in spreads,
            "resource claims (DRA)": spec.get("resourceClaims"),
            f"GPUs that are asked for by {', '.join(others)}, as with KAI, Volcano or HAMi": others,
            "several kinds of GPU in one pod": len(self.accelerators) > 1,
        }
        return next((f"gpufleet does not implement {what}" for what, has in asked.items() if has), "")

    def condition(self, kind: str) -> Object:
        conditions = (self.thing.get("status") or {}).get("conditions") or ()
        return next((each for each in conditions if each["type"] == kind), {})

    def _affinity(self, kind: str) -> Any:
        return ((self.spec.get("affinity") or {}).get(kind) or {}).get(REQUIRED)
