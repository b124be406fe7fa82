"""`backend: {kind: kubernetes}`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from gpufleet.formats.backends.base import BackendSection, Grants, Words
from gpufleet.formats.clouds.section import Seconds
from gpufleet.formats.document import Name


class KubernetesSection(BackendSection):
    """With no `kubeconfig`, a pod's own service account is used, and outside a pod what kubectl would use."""

    kind: str = "kubernetes"
    kubeconfig: Path | None = None
    context: Name | None = None
    scheduler_name: Name = "gpufleet"
    namespaces: Grants = Field(default_factory=dict)
    levels: Words = Field(default_factory=list)  # the node labels of the topology, from the top down to the leaf
    resync: Annotated[Seconds, Field(ge=1)] = 600.0  # between full lists, which find what a watch has missed
    lease: str = Field("", pattern=r"^([a-z0-9-]+/[a-z0-9.-]+)?$")  # NAMESPACE/NAME, to elect a leader by
