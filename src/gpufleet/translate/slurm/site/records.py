"""Settings, partitions, QOS and associations, from and to records of Slurm's keys.

A record may come from slurm.conf, `scontrol show`, `sacctmgr -P show` or a fleet file. Keys are matched in any
case, and those that the model does not hold are passed over.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from gpufleet.model.slurm import JOBS, MINUTES, Association, Limit, LimitKind, Partition, Qos, SlurmSettings
from gpufleet.model.units import MINUTE
from gpufleet.translate.slurm.site import keys as k
from gpufleet.translate.slurm.site.keys import Key

Record = Mapping[str, str]
T = TypeVar("T", SlurmSettings, Partition, Qos, Association)


class BadValueError(ValueError):
    def __init__(self, key: str, value: str, advice: str) -> None:
        super().__init__(f"{key} cannot be '{value:.60}'. {advice}")
        self.key = key


@dataclass(frozen=True)
class Schema(Generic[T]):
    """The keys of one kind of record. `limits` are Slurm's keys for the kinds of limit that it may have."""

    model: type[T]
    keys: tuple[Key, ...]
    limits: tuple[Key, ...] = ()

    @property
    def names(self) -> list[str]:
        return [key.name for key in (*self.keys, *self.limits)]

    @cached_property
    def _by_name(self) -> dict[str, Key]:
        return _by_every_name([*self.keys, *self.limits])

    def find(self, name: str) -> Key | None:
        return self._by_name.get(plain(name))

    def read(self, record: Record, **named: Any) -> T:
        """`named` are the fields that no key holds, such as a partition's name."""
        texts = {plain(name): text.strip() for name, text in record.items()}
        fields = {key.field: value for key, value in _values(self.keys, texts)}
        if self.limits:
            fields["limits"] = tuple(
                limit for key, value in _values(self.limits, texts) for limit in _limits(key, value)
            )
        return self.model(**fields, **named)

    def write(self, item: T) -> dict[str, str]:
        """All that differs from the defaults."""
        defaults = self.model.__dataclass_fields__
        values = ((key, getattr(item, key.field)) for key in self.keys)
        record = {key.name: key.kind.show(value) for key, value in values if value != defaults[key.field].default}
        for key in self.limits:
            amounts = [(each.counts, each.amount) for each in getattr(item, "limits", ()) if each.kind == key.name]
            if amounts:
                one = amounts[0][1] * MINUTE if key.field == MINUTES else round(amounts[0][1])
                record[key.name] = key.kind.show(one if key.field else amounts)
        return record


def plain(name: str) -> str:
    """`sacctmgr` heads the column of DefaultQOS with `Def QOS`."""
    return name.replace(" ", "").replace("_", "").casefold()


def _by_every_name(keys: list[Key]) -> dict[str, Key]:
    return {plain(name): key for key in keys for name in (key.name, *key.aliases)}


def _values(keys: tuple[Key, ...], texts: Record) -> Iterator[tuple[Key, Any]]:
    for key in keys:
        if text := next(filter(None, (texts.get(plain(name)) for name in (key.name, *key.aliases))), ""):
            try:
                yield key, key.kind.parse(text)
            except ValueError as advice:
                raise BadValueError(key.name, text, str(advice)) from None


def _limits(key: Key, value: Any) -> list[Limit]:
    if not key.field:
        return [Limit(LimitKind(key.name), tres, amount) for tres, amount in value]
    if value is None:
        return []
    return [Limit(LimitKind(key.name), key.field, value / MINUTE if key.field == MINUTES else value)]


def _on_tres(kind: LimitKind, *aliases: str) -> Key:
    return Key(kind.value, "", k.AMOUNTS, aliases)


def _on_jobs(kind: LimitKind, *aliases: str) -> Key:
    return Key(kind.value, JOBS, k.WHOLE_OR_NONE, aliases)


def _enforced(text: str) -> tuple[str, ...]:
    words = {word.strip() for word in text.casefold().split(",")}
    implied = {"limits": {"limits", "safe", "all", "2"}, "qos": {"qos", "all"}}
    return tuple(name for name, by in implied.items() if words & by)


_SHARED_LIMITS = (
    _on_tres(LimitKind.GRP_TRES),
    _on_jobs(LimitKind.GRP_JOBS),
    _on_tres(LimitKind.GRP_TRES_RUN_MINS),
    _on_tres(LimitKind.MAX_TRES, "MaxTRESPerJob", "MaxTRESPJ"),
    _on_tres(LimitKind.MAX_TRES_PER_NODE, "MaxTRESPN"),
    _on_tres(LimitKind.MAX_TRES_MINS, "MaxTRESMinsPerJob", "MaxTRESMinsPJ"),
    Key(LimitKind.MAX_WALL.value, MINUTES, k.TIME_OR_NONE, ("MaxWallDurationPerJob",)),
)
_COUNTS = "default_queue_depth partition_job_depth bf_max_job_start bf_max_job_part bf_max_job_user"
_COUNTS += " bf_max_job_user_part bf_max_job_assoc bf_job_part_count_reserve bf_min_age_reserve bf_min_prio_reserve"
_PRIORITY_FLAGS = "MAX_TRES SMALL_RELATIVE_TO_TIME"
_PRIORITY_FLAGS += " NO_NORMAL_ALL NO_NORMAL_ASSOC NO_NORMAL_PART NO_NORMAL_QOS NO_NORMAL_TRES"
_QOS_FLAGS = "NoReserve OverPartQOS PartitionMaxNodes PartitionMinNodes PartitionTimeLimit"

SETTINGS = Schema(
    SlurmSettings,
    (
        Key("AccountingStorageEnforce", "enforce", k.Kind(_enforced, lambda names: ",".join(names) or "none")),
        Key("PriorityType", "multifactor", k.choice("priority/multifactor", "priority/basic")),
        Key("PriorityFlags", "priority_flags", k.flags(*_PRIORITY_FLAGS.split())),
        Key("PriorityWeightAge", "weight_age", k.WHOLE),
        Key("PriorityWeightAssoc", "weight_assoc", k.WHOLE),
        Key("PriorityWeightFairshare", "weight_fairshare", k.WHOLE),
        Key("PriorityWeightJobSize", "weight_job_size", k.WHOLE),
        Key("PriorityWeightPartition", "weight_partition", k.WHOLE),
        Key("PriorityWeightQOS", "weight_qos", k.WHOLE),
        Key("PriorityWeightTRES", "weight_tres", k.PRIORITY_WEIGHTS),
        Key("PriorityFavorSmall", "favor_small", k.YES_OR_NO),
        Key("PriorityMaxAge", "max_age", k.LENGTH),
        Key("PriorityDecayHalfLife", "half_life", k.LENGTH),
        Key("PriorityCalcPeriod", "calc_period", k.PERIOD),
        Key("SchedulerType", "backfill", k.choice("sched/backfill", "sched/builtin")),
        Key("sched_interval", "sched_interval", k.INTERVAL),
        Key("bf_interval", "bf_interval", k.INTERVAL),
        Key("bf_resolution", "bf_resolution", k.POSITIVE),
        Key("bf_window", "bf_window", k.WHOLE_MINUTES),
        Key("bf_max_job_test", "bf_max_job_test", k.POSITIVE),
        Key("bf_max_job_array_resv", "bf_max_job_array_resv", k.WHOLE),
        *(Key(name, name, k.WHOLE) for name in _COUNTS.split()),
    ),
)

PARTITION = Schema(
    Partition,
    (
        Key("Default", "default", k.YES_OR_NO),
        Key("PriorityTier", "tier", k.WHOLE, ("Priority",)),
        Key("PriorityJobFactor", "job_factor", k.WHOLE, ("Priority",)),
        Key("MaxTime", "max_time", k.TIME_OR_NONE),
        Key("DefaultTime", "default_time", k.TIME_OR_NONE),
        Key("MinNodes", "min_nodes", k.WHOLE),
        Key("MaxNodes", "max_nodes", k.WHOLE_OR_NONE),
        Key("QOS", "qos", k.NAME),
        Key("AllowAccounts", "allow_accounts", k.NAMES),
        Key("DenyAccounts", "deny_accounts", k.NAMES),
        Key("AllowQos", "allow_qos", k.NAMES),
        Key("DenyQos", "deny_qos", k.NAMES),
        Key("TRESBillingWeights", "billing_weights", k.BILLING_WEIGHTS),
    ),
)

QOS = Schema(
    Qos,
    (
        Key("Priority", "priority", k.WHOLE),
        Key("UsageFactor", "usage_factor", k.NUMBER),
        Key("Flags", "flags", k.flags(*_QOS_FLAGS.split())),
    ),
    (
        *_SHARED_LIMITS,
        _on_tres(LimitKind.MAX_TRES_PER_USER, "MaxTRESPU"),
        _on_jobs(LimitKind.MAX_JOBS_PER_USER, "MaxJobsPU", "MaxJobs"),
        _on_tres(LimitKind.MAX_TRES_PER_ACCOUNT, "MaxTRESPA"),
        _on_jobs(LimitKind.MAX_JOBS_PER_ACCOUNT, "MaxJobsPA"),
        _on_tres(LimitKind.MIN_TRES, "MinTRESPerJob"),
    ),
)

ASSOCIATION = Schema(
    Association,
    (
        Key("Account", "account", k.Kind(str)),
        Key("User", "user", k.Kind(str)),
        Key("Partition", "partition", k.Kind(str)),
        Key("Parent", "parent", k.Kind(str), ("ParentName", "ParName")),
        Key("Fairshare", "shares", k.SHARES, ("Share", "Shares")),
        Key("Priority", "priority", k.WHOLE_OR_NONE),
        Key("QOS", "qos", k.NAMES),
        Key("DefaultQOS", "default_qos", k.NAME, ("DefQOS",)),
    ),
    (*_SHARED_LIMITS, _on_jobs(LimitKind.MAX_JOBS)),
)


def settings_from(conf: Record) -> SlurmSettings:
    """From the keys of slurm.conf or `scontrol show config`, where Slurm's own defaults hold."""
    texts = {plain(name): text for name, text in conf.items()}
    return SETTINGS.read(
        texts
        | scheduler_parameters(texts.get("schedulerparameters", ""))
        | {"accountingstorageenforce": texts.get("accountingstorageenforce") or "none"}
    )


def scheduler_parameters(text: str) -> dict[str, str]:
    """An option that takes no value has a blank one."""
    items = [] if k.is_unset(text) else [item.partition("=") for item in text.split(",") if item.strip()]
    return {name.strip().casefold(): value.strip() for name, _, value in items}


def sacctmgr_rows(text: str) -> list[dict[str, str]]:
    """The output of `sacctmgr -P show`, with its header."""
    header, *rows = [line.split("|") for line in text.splitlines() if line.strip()] or [[]]
    return [dict(zip(header, row, strict=False)) for row in rows]
