"""Checks of a Slurm cluster."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.local.account import own_name
from gpufleet.backends.slurm.backend import node_reports
from gpufleet.backends.slurm.client.cluster import SlurmCluster, cluster_of, read_config, read_nodes, read_settings
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.controller.wording import listed
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.model.errors import suggest
from gpufleet.service.checks.findings import Finding, failure, passed, warning
from gpufleet.service.checks.nodes import check_nodes
from gpufleet.service.checks.site import Site
from gpufleet.service.checks.slurm_accounting import IN_SLURM_CONF, check_accounting

_OLDEST = (22, 5)
_TO_ADD_GPUS = "Give the nodes Gres=gpu:TYPE:COUNT in slurm.conf, with GresTypes=gpu and a gres.conf."
_TO_ADD_TYPES = "Name the type in each node's Gres=gpu:TYPE:COUNT in slurm.conf, and as Type= in gres.conf."
_TO_ADD_LEAVES = "List every node under its leaf switch in topology.conf, and set TopologyPlugin=topology/tree."


def check_cluster(site: Site, name: str) -> Iterator[Finding]:
    settings = site.fleet.backends[name].settings
    assert isinstance(settings, SlurmSection)
    commands = Commands(settings.model_copy(update={"timeout": min(settings.timeout, site.timeout)}))
    try:
        conf = read_settings(commands)
        yield passed("reachability", "slurmctld answers.")
        yield _check_version(conf["SLURM_VERSION"])
        yield from _check_rights(commands, conf, site.shadow)
        yield from _check_partitions(commands, conf, site, name, settings)
        yield from check_accounting(commands, conf, settings)
    except (UnreachableError, RefusedError) as error:
        remedy = "Check the backend's `conf`, that slurmctld and this host's munged run, and `scontrol ping`."
        yield failure("reachability", f"The cluster cannot be used: {error}.", remedy)


def _check_version(version: str) -> Finding:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST:
        return passed("versions", f"Slurm is {version}.")
    remedy = "Upgrade it to {}.{:02} or later, or try a shadow first.".format(*_OLDEST)
    return warning("versions", f"Slurm is {version}, which is older than any that gpufleet is tested with.", remedy)


def _check_rights(commands: Commands, conf: Mapping[str, str], shadow: bool) -> Iterator[Finding]:
    user = own_name()
    if os.geteuid() == 0:
        yield passed("rights", "root may change every job, and submit as any user.")
        return
    level = "Administrator" if conf["SlurmUser"].endswith(f"({os.geteuid()})") else _admin_level(commands, user)
    needed = "Operator" if shadow else "Administrator"
    sees_all = not {"jobs", "nodes", "partitions"} & set(conf.get("PrivateData", "").split(","))
    if level in (needed, "Administrator") or (shadow and sees_all):
        yield passed("rights", f"{user} may {'see' if shadow else 'change'} every job.")
    else:
        effect = "PrivateData hides jobs or nodes from it" if shadow else "it cannot take jobs over"
        command = shlex.join(["sacctmgr", "--immediate", "modify", "user", user, "set", f"AdminLevel={needed}"])
        remedy = "Run the service as root, or as an administrator of Slurm run:"
        yield failure("rights", f"{user} is no {needed.lower()} of Slurm, so {effect}.", remedy, command)
    if not shadow:
        text = f"The service is not root, so only {user} can use `gpufleet submit`."
        yield warning(
            "rights", text, "Run it as root, or have users give jobs with `sbatch --hold --comment=gpufleet`."
        )


def _admin_level(commands: Commands, user: str) -> str:
    with suppress(RefusedError, UnreachableError):  # which the check of accounting reports
        return commands.run("sacctmgr", "--noheader", "--parsable2", "show", "user", user, "format=AdminLevel").strip()
    return ""


def _check_partitions(
    commands: Commands, conf: Mapping[str, str], site: Site, name: str, settings: SlurmSection
) -> Iterator[Finding]:
    backend, config = site.fleet.backends[name], read_config(commands)
    pools = {cloud: pool.partition for cloud, pool in backend.clouds.items()}
    if unknown := [each for each in (*settings.partitions, *pools.values()) if each and each not in config.partitions]:
        for each in unknown:
            remedy = f"Correct the fleet file. {suggest(each, config.partitions)}"
            yield failure("labels", f"Slurm has no partition '{each}'.", remedy)
        return
    cluster = cluster_of(config, read_nodes(commands)[0], None if name in pools else settings.partitions, pools)
    reports = node_reports(cluster)
    site.nodes[name] = [report.node for report in reports]
    if name not in pools:
        yield from check_nodes(reports, backend, _TO_ADD_GPUS, _TO_ADD_TYPES, _TO_ADD_LEAVES)
    for each in (*cluster.owned, *cluster.clouds.values()):
        if not cluster.partition(each).open:
            command = shlex.join(["scontrol", "update", f"PartitionName={each}", "State=UP"])
            yield warning("reachability", f"The partition {each} is not up.", "Unless that is meant, run:", command)
    yield from _check_clouds(cluster, conf, site.fleet.fleet.spending_cap is not None)


def _check_clouds(cluster: SlurmCluster, conf: Mapping[str, str], has_cap: bool) -> Iterator[Finding]:
    for cloud, partition in ((cloud, cluster.partition(name)) for cloud, name in cluster.clouds.items()):
        if hidden := sorted(partition.nodes - cluster.slurm_nodes.keys()):
            text = f"Slurm hides {listed(hidden)} of the cloud {cloud}, so no job is sent there."
            private = {*conf.get("PrivateData", "").split(","), "cloud"} - {"none", ""}
            yield failure("labels", text, IN_SLURM_CONF.format(f"PrivateData={','.join(sorted(private))}"))
        if has_cap and not partition.enforces_limits:
            command = shlex.join(["scontrol", "update", f"PartitionName={partition.name}", "OverTimeLimit=0"])
            text = f"The partition {partition.name} has OverTimeLimit=UNLIMITED, so it cannot keep jobs to the cap."
            yield failure("accounting", text, "Give it OverTimeLimit=0 in slurm.conf, and run:", command)
