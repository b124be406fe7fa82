"""The site's partitions, QOS and associations, as the model that a replay uses too."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.slurm.client.commands import Commands
from gpufleet.model.slurm import Association, LimitKind, Qos, SlurmSite
from gpufleet.translate.slurm.site import records

log = logging.getLogger(__name__)

T = TypeVar("T", Qos, Association)

_ASSOCIATION_FIELDS = (
    "Account,User,Partition,ParentName,Share,Priority,GrpJobs,GrpTRES,GrpTRESRunMins,"
    "MaxJobs,MaxTRES,MaxTRESPerNode,MaxTRESMins,MaxWall,QOS,DefaultQOS"
)
_READ_PER_SECOND = 50  # associations, on average
_RETRY = 300.0  # seconds; a database that does not answer delays the poll

# Slurm counts a node once, however many of the jobs are on it. Such a limit depends on placement, so it is left to
# Slurm's verdict.
_ON_NODES_IN_USE = (LimitKind.GRP_TRES, LimitKind.MAX_TRES_PER_USER, LimitKind.MAX_TRES_PER_ACCOUNT)


class SiteReader:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._qos: tuple[Qos, ...] = ()
        self._associations: tuple[Association, ...] = ()
        self._read_at = 0.0

    def read(self, settings: Mapping[str, str], partitions: Sequence[Mapping[str, str]]) -> SlurmSite:
        if settings.get("AccountingStorageType", "").endswith("slurmdbd") and time.monotonic() >= self._read_at:
            self._read_accounting(settings["ClusterName"])
        return SlurmSite(
            records.settings_from(settings),
            tuple(records.PARTITION.read(each, name=each["PartitionName"]) for each in partitions),
            self._qos,
            self._associations,
        )

    def _read_accounting(self, cluster: str) -> None:
        """The last limits stay if this fails. Slurm goes on with its own last copy, and has the last word anyway."""
        try:
            qos, associations = read_accounting(self._commands, cluster)
            self._qos, self._associations = tuple(map(_countable, qos)), tuple(map(_countable, associations))
            self._read_at = time.monotonic() + len(associations) / _READ_PER_SECOND
        except (RefusedError, UnreachableError, ValueError) as error:
            log.warning("Slurm's QOS and associations cannot be read: %s", error)
            self._read_at = time.monotonic() + _RETRY


def read_accounting(commands: Commands, cluster: str) -> tuple[list[Qos], list[Association]]:
    def show(*what: str) -> list[dict[str, str]]:
        return records.sacctmgr_rows(commands.run("sacctmgr", "--parsable2", "show", *what))

    qos = [records.QOS.read(each, name=each["Name"]) for each in show("qos")]
    associations = show("assoc", f"cluster={cluster}", f"format={_ASSOCIATION_FIELDS}")
    return qos, [records.ASSOCIATION.read(each) for each in associations]


def _countable(owner: T) -> T:
    limits = (each for each in owner.limits if each.counts != "node" or each.kind not in _ON_NODES_IN_USE)
    return replace(owner, limits=tuple(limits))
