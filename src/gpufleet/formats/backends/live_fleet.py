"""The `backend` keys of a fleet file, which say how `gpufleet serve` reaches each cluster and cloud."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpufleet.formats.backends.base import BackendSection, PoolSection
from gpufleet.formats.backends.fabric import FabricBuilder, default_fabric
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.formats.backends.local import LocalSection
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.formats.backends.webhooks import Webhook
from gpufleet.formats.document import Document, Where
from gpufleet.model.errors import suggest
from gpufleet.model.fleet import Cluster, Fleet

_SECTIONS: dict[str, type[BackendSection]] = {
    "kubernetes": KubernetesSection,
    "slurm": SlurmSection,
    "local": LocalSection,
}


@dataclass
class BackendConfig:
    """One backend: an owned cluster, perhaps with clouds among its nodes; or a cluster that is all a cloud."""

    settings: BackendSection
    clouds: dict[str, PoolSection] = field(default_factory=dict)
    fabric_for: FabricBuilder = default_fabric


@dataclass(frozen=True)
class LiveFleet:
    """The clusters of `fleet` have only the nodes that were declared. A backend has its cluster's or cloud's name."""

    fleet: Fleet
    backends: Mapping[str, BackendConfig]
    webhooks: tuple[Webhook, ...] = ()


def local_fleet() -> LiveFleet:
    """This machine."""
    return LiveFleet(Fleet((Cluster("local", ()),)), {"local": BackendConfig(LocalSection())})


def settings_from(content: Mapping[str, Any], document: Document, where: Where) -> BackendSection:
    kind = str(content.get("kind", ""))
    if kind not in _SECTIONS:
        document.fail((*where, "kind"), f"there is no backend of the kind '{kind}'. {suggest(kind, _SECTIONS)}")
    settings = document.section(_SECTIONS[kind], content, where)
    folder = document.path.absolute().parent
    paths = {key: folder / value.expanduser() for key, value in settings if isinstance(value, Path)}
    return settings.model_copy(update=paths)


def add_cloud(
    name: str, content: Mapping[str, Any], backends: dict[str, BackendConfig], document: Document, where: Where
) -> None:
    """Add the cloud to the backend of the `cluster` that it names, or else give it a backend of its own."""
    of_pool = {key: value for key, value in content.items() if key in PoolSection.model_fields}
    pool = document.section(PoolSection, of_pool, where)
    rest = {key: value for key, value in content.items() if key not in of_pool}
    if "cluster" not in rest:
        config = backends[name] = BackendConfig(settings_from(rest, document, where))
    elif (cluster := str(rest.pop("cluster"))) not in backends:
        document.fail((*where, "cluster"), f"no cluster named '{cluster}' has a backend. {suggest(cluster, backends)}")
    else:
        config = backends[cluster]
        for key, value in rest.items():
            if (key, value) != ("kind", config.settings.kind):
                document.fail((*where, key), f"this comes from the backend of {cluster}. Remove it.")
        if not pool.selector and not pool.partition:
            document.fail(where, f"say which nodes of {cluster} are rented, by a selector or a partition.")
    kind = config.settings.kind
    if kind == "local":
        document.fail(where, "a cloud is a Kubernetes or Slurm cluster, or part of one.")
    if wrong := (pool.partition and kind != "slurm" and "partition") or (
        pool.selector and kind == "slurm" and "selector"
    ):
        document.fail((*where, wrong), "Kubernetes nodes are chosen by a selector, and Slurm's by a partition.")
    config.clouds[name] = pool
