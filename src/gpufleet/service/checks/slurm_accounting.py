"""Checks of what Slurm records and enforces."""

import shlex
from collections.abc import Iterator, Mapping

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.backends.slurm.client.site import read_accounting
from gpufleet.controller.wording import listed
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.service.checks.findings import Finding, failure, passed, warning

IN_SLURM_CONF = "Set {} in slurm.conf, and restart slurmctld."


def check_accounting(commands: Commands, conf: Mapping[str, str], settings: SlurmSection) -> Iterator[Finding]:
    if not conf.get("AccountingStorageType", "").endswith("slurmdbd"):
        text = "Slurm has no accounting, so there is no history to replay, and no accounts or limits."
        lines = "AccountingStorageType=accounting_storage/slurmdbd and AccountingStorageTRES=gres/gpu"
        yield warning("accounting", text, f"Run slurmdbd. {IN_SLURM_CONF.format(lines)}")
        return
    if "gres/gpu" in (tres := conf.get("AccountingStorageTRES", "")).split(","):
        yield passed("accounting", "GPUs are recorded.")
    else:
        text = "gres/gpu is not in AccountingStorageTRES, so `sacct` shows no job's GPUs, and no limit counts them."
        yield failure("accounting", text, IN_SLURM_CONF.format(f"AccountingStorageTRES={tres}{tres and ','}gres/gpu"))
    try:
        qos, associations = read_accounting(commands, conf["ClusterName"])
    except (RefusedError, UnreachableError, ValueError) as error:
        text = f"The QOS and associations cannot be read, so jobs are chosen with no regard to limits: {error}."
        yield failure("accounting", text, "Check that slurmdbd runs, and that `sacctmgr show qos` works on this host.")
        return
    yield passed("accounting", f"slurmdbd answers. QOS: {len(qos):,}. Associations: {len(associations):,}.")
    enforced = set(conf.get("AccountingStorageEnforce", "").split(",")) - {"none", ""}
    limited = [*(each.name for each in qos if each.limits), *(each.account for each in associations if each.limits)]
    if limited and "limits" not in enforced:
        setting = f"AccountingStorageEnforce={','.join(sorted(enforced | {'limits'}))}"
        yield warning("accounting", f"The limits of {listed(limited)} are not enforced.", IN_SLURM_CONF.format(setting))
    if "associations" not in enforced:
        text = "Slurm does not check a job's account, so users can choose any team."
        yield warning("accounting", text, IN_SLURM_CONF.format("AccountingStorageEnforce=associations"))
    granted = {account.lower() for accounts in settings.accounts.values() for account in accounts}
    for account in sorted(granted - {each.account for each in associations}):
        text = f"The account {account}, which the fleet file grants, is not among Slurm's."
        command = shlex.join(["sacctmgr", "--immediate", "add", "account", account])
        yield failure("accounting", text, "Correct the backend's `accounts`, or add it and then its users:", command)
