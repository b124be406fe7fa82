"""What the backend watches, and every right that it needs. A test keeps the roles in deploy/ equal to this."""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from gpufleet.backends.kubernetes.rules.volumes import STORAGE_PATHS
from gpufleet.backends.kubernetes.state.devices.claims import DRA_API, DRA_KINDS
from gpufleet.translate.kubernetes.gangs import KINDS
from gpufleet.translate.kubernetes.topology import KUEUE_TOPOLOGY

WATCHED = {
    **{kind: f"/api/v1/{kind}" for kind in ("nodes", "pods", "namespaces", "resourcequotas")},
    **STORAGE_PATHS,
    "jobs": "/apis/batch/v1/jobs",
    **{kind: f"{DRA_API}/{kind}" for kind in DRA_KINDS},
}
CUSTOM_KINDS = (*KINDS, KUEUE_TOPOLOGY)


class Purpose(Enum):
    READ = "read"  # all that a shadow needs
    SCHEDULE = "schedule"
    DEADLINES = "deadlines"  # of rented pods
    HAMI = "hami"  # its lock on nodes
    SUBMIT = "submit"  # in each namespace that the fleet file grants
    LEAD = "lead"  # on the Lease


class Right(NamedTuple):
    """With no `name` it is for all objects, and with no `namespace` for the whole cluster."""

    purpose: Purpose
    verb: str
    group: str
    resource: str
    name: str = ""
    namespace: str = ""


_OTHERS = (
    (Purpose.SCHEDULE, "create", "", "pods/binding pods/eviction"),
    (Purpose.SCHEDULE, "patch", "", "pods/status persistentvolumeclaims persistentvolumes"),
    (Purpose.SCHEDULE, "list", "policy", "poddisruptionbudgets"),
    (Purpose.SCHEDULE, "patch", "scheduling.volcano.sh", "podgroups podgroups/status"),
    (Purpose.SCHEDULE, "update", "resource.k8s.io", "resourceclaims resourceclaims/status resourceclaims/binding"),
    (Purpose.SCHEDULE, "create", "events.k8s.io", "events"),
    (Purpose.DEADLINES, "patch", "", "pods"),
    (Purpose.HAMI, "patch", "", "nodes"),
    (Purpose.SUBMIT, "create patch delete", "batch", "jobs"),
    (Purpose.LEAD, "get update", "coordination.k8s.io", "leases"),
)


def all_rights() -> Iterator[Right]:
    watched = [(path.split("/")[2] if path.startswith("/apis/") else "", kind) for kind, path in WATCHED.items()]
    for group, resource in dict.fromkeys([*watched, *((kind.group, kind.plural) for kind in CUSTOM_KINDS)]):
        yield from (Right(Purpose.READ, verb, group, resource) for verb in ("list", "watch"))
    yield Right(Purpose.READ, "get", "", "namespaces", "kube-system")
    for purpose, verbs, group, resources in _OTHERS:
        yield from (Right(purpose, verb, group, each) for each in resources.split() for verb in verbs.split())
