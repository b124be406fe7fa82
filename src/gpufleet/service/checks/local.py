"""Checks of this machine's GPUs."""

import os
import shutil
from collections.abc import Iterator

from gpufleet.backends.local.account import own_name
from gpufleet.backends.local.machine import find_machine
from gpufleet.backends.local.nvidia.mps import CONTROL
from gpufleet.controller.wording import listed
from gpufleet.formats.backends.local import LocalSection
from gpufleet.service.checks.findings import Finding, passed, warning
from gpufleet.service.checks.site import Site


def check_cluster(site: Site, name: str) -> Iterator[Finding]:
    settings = site.fleet.backends[name].settings
    assert isinstance(settings, LocalSection)
    declared = next(cluster.nodes for cluster in site.fleet.fleet.clusters if cluster.name == name)
    faults: list[str] = []
    node, gpus = find_machine(declared, settings.devices, settings.mig, faults.append)
    site.nodes[name] = [node]
    for fault in faults:
        yield warning("gpus", fault, "Compare `nvidia-smi` with CUDA_VISIBLE_DEVICES and the backend's `devices`.")
    if unknown := [gpu.id for gpu in gpus if not gpu.uuid]:
        remedy = "That is right for a trial, or for AMD's GPUs. Otherwise check that `nvidia-smi` lists them."
        yield warning("gpus", f"NVML does not find the declared GPUs {listed(unknown)}.", remedy)
    elif gpus:
        yield passed("gpus", f"NVML finds the GPUs: {len(gpus)} {node.gpu_type}".rstrip() + ".")
        if not shutil.which(CONTROL):
            yield warning("gpus", "No job can have part of a GPU by MPS.", f"Put {CONTROL} on the service's PATH.")
    if os.geteuid() == 0:
        yield passed("rights", "root may run each job as its user.")
    elif settings.mig:
        yield warning(
            "rights", f"{own_name()} may not be allowed to lay out MIG instances.", "Run the service as root."
        )
    else:
        yield passed("rights", f"Jobs run as {own_name()}. Only a service that is root runs those of other users.")
