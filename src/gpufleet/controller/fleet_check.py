"""Whether a fleet file can take over the stored state, with no GPU given twice and no job out of reach."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gpufleet.backends.local.machine import LocalGpu, bare_node, find_machine
from gpufleet.backends.local.run import Run, detached_supervisors
from gpufleet.controller.records import JobRecord
from gpufleet.controller.wording import listed
from gpufleet.formats.backends.live_fleet import BackendConfig, LiveFleet
from gpufleet.formats.backends.local import LocalSection
from gpufleet.model.errors import InputError
from gpufleet.model.job import NodeName

_ADDRESS_KEYS = ("kind", "kubeconfig", "context", "scheduler_name", "conf")  # they say which jobs a backend sees


@dataclass(frozen=True)
class StoredState:
    """`backends` is `describe_backends` of the last fleet that was accepted, or empty if that was not recorded."""

    folder: Path
    jobs: Sequence[JobRecord]
    backends: Mapping[str, Any]
    drained: Collection[NodeName] = ()


def describe_backends(fleet: LiveFleet) -> dict[str, Any]:
    return {
        name: {
            "address": _address(config),
            "clouds": {cloud: pool.model_dump() for cloud, pool in config.clouds.items()},
            "node": _declared_node(fleet, name),
        }
        for name, config in fleet.backends.items()
    }


def check_fleet(state: StoredState, fleet: LiveFleet, forget: Collection[str] = ()) -> None:
    """Raise `InputError` with every problem. The jobs of removed clusters that `forget` names are given up."""
    local_gpus, backends = local_gpus_of(fleet), describe_backends(fleet)
    problems = [
        *(
            f"--forget-cluster names {name}. Remove it from the fleet file."
            for name in forget
            if name in fleet.backends
        ),
        *_overlaps(fleet, local_gpus),
        *_lost_commands(state.folder, local_gpus),
        *_lost_jobs(state, backends, forget),
        *_lost_drains(state, backends, forget),
    ]
    if problems:
        raise InputError(" ".join(problems))


def local_gpus_of(fleet: LiveFleet) -> dict[str, list[LocalGpu]]:
    """Each cluster's backend warns of the GPUs that it leaves out, so this does not."""
    declared = {cluster.name: cluster.nodes for cluster in fleet.fleet.clusters}
    return {
        name: find_machine(declared[name], config.settings.devices, config.settings.mig)[1]
        for name, config in fleet.backends.items()
        if isinstance(config.settings, LocalSection)
    }


def _declared_node(fleet: LiveFleet, cluster: str) -> str:
    """The name of a local cluster's one node, unless it is the host's own."""
    names = (node.name for each in fleet.fleet.clusters if each.name == cluster for node in each.nodes)
    return next((name for name in names if name != bare_node().name), "")


def _address(config: BackendConfig) -> dict[str, str]:
    values = {key: value.resolve() if isinstance(value, Path) else value for key, value in config.settings}
    return {key: str(values[key] or "") for key in _ADDRESS_KEYS if key in values}


def _overlaps(fleet: LiveFleet, local_gpus: Mapping[str, Sequence[LocalGpu]]) -> Iterator[str]:
    for (first, one), (second, other) in combinations(fleet.backends.items(), 2):
        if first in local_gpus and second in local_gpus:
            if shared := [
                gpu.id for gpu in local_gpus[first] if any(each.is_named(gpu.id) for each in local_gpus[second])
            ]:
                yield f"{first} and {second} both have GPU {listed(shared)}. Give each its own `devices`."
        elif _address(one) == _address(other) and _share_partitions(one, other):
            yield f"{first} and {second} would schedule the same nodes and jobs. Keep one of them."


def _share_partitions(one: BackendConfig, other: BackendConfig) -> bool:
    """A backend that names no partitions has all."""
    ours, theirs = (
        {*dict(config.settings).get("partitions", ()), *(pool.partition for pool in config.clouds.values())} - {""}
        for config in (one, other)
    )
    return bool(ours & theirs) or not (ours or theirs)


def _lost_commands(folder: Path, local_gpus: Mapping[str, Sequence[LocalGpu]]) -> Iterator[str]:
    """Running commands are found by their folders, since a restored database may not know them."""
    if supervisors := detached_supervisors(folder):
        yield (
            f"Commands still run whose folders in {folder} were deleted or replaced, so their GPUs are not known. "
            f"Wait for them to end, or stop them with: kill {' '.join(map(str, supervisors))}"
        )
    jobs: defaultdict[str, list[str]] = defaultdict(list)
    for run in (Run(pipe.parent) for pipe in folder.glob("*/*/*/control")):
        if run.alive():
            job, cluster = run.folder.parent.name, unquote(run.folder.parent.parent.name)
            if cluster not in local_gpus:
                jobs[f"The fleet has no local cluster {cluster}, where commands still run"].append(job)
            elif gone := [
                held for held in run.spec.cards if not any(gpu.is_named(held) for gpu in local_gpus[cluster])
            ]:
                jobs[f"{cluster} no longer has GPU {listed(gone)}, where commands still run"].append(job)
    for problem, names in jobs.items():
        yield f"{problem} ({listed(sorted(names))}). Undo that change until they have ended or been cancelled."


def _lost_jobs(state: StoredState, backends: Mapping[str, Any], forget: Collection[str]) -> Iterator[str]:
    jobs: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for job in state.jobs:
        if job.cluster and job.cluster not in forget and (change := _change_for(job, state.backends, backends)):
            gone_for_good = f", or if it is gone for good, give --forget-cluster {job.cluster}"
            jobs[change, gone_for_good if job.cluster not in backends else ""].append(job.id)
    for (change, other_way), ids in jobs.items():
        yield f"{change}, and it has unfinished jobs ({listed(ids)}). Undo that until they have ended{other_way}."


def _lost_drains(state: StoredState, backends: Mapping[str, Any], forget: Collection[str]) -> Iterator[str]:
    """A cluster that goes while another comes may have been renamed. One that only goes needs no drain."""
    for cluster, node in sorted(state.drained):
        if (old := state.backends.get(cluster)) is None or cluster in forget:
            continue
        if new := backends.get(cluster):
            before, after = (each.get("node") or bare_node().name for each in (old, new))
            renamed = new["address"]["kind"] == "local" and node == before != after
        else:
            renamed = bool(backends.keys() - state.backends.keys())
        if renamed:
            yield (
                f"The node {node} of {cluster} is drained, and a new name would end that drain. "
                "Undo the renaming, or end the drain first with `gpufleet drain --undo`."
            )


def _change_for(job: JobRecord, before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """The edit that puts this job out of reach, if any does."""
    old, new = before.get(job.cluster), after.get(job.cluster)
    if new is None:
        return f"The cluster {job.cluster} was removed or renamed"
    address = old["address"] if old else {"kind": job.submission.kind} if job.submission else {}
    for key, value in address.items():
        if new["address"].get(key) != value:
            return f"The {key} of {job.cluster} was changed from '{value}'"
    if job.run and job.run.rental:
        cloud = job.run.rental.quote.cloud.name
        if cloud not in new["clouds"] or (old and old["clouds"].get(cloud) != new["clouds"][cloud]):
            return f"The cloud {cloud} was removed, renamed or given other nodes"
    return ""
