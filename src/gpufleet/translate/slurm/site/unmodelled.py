"""The settings that change how Slurm schedules, and that the model does not hold."""

from collections.abc import Iterator, Mapping

from gpufleet.model.slurm import Association, Qos
from gpufleet.translate.slurm.site import keys, records
from gpufleet.translate.slurm.site.keys import Key
from gpufleet.translate.slurm.site.records import Record, Schema, plain

# Each key, with the values at which it has no effect.
_OF_CONF = {
    "PreemptType": "preempt/none",
    "PreemptMode": "off",
    "PriorityUsageResetPeriod": "",
    "PrioritySiteFactorPlugin": "site_factor/none",
    "FairShareDampeningFactor": "1",
    "TopologyPlugin": "topology/default topology/flat topology/none",
    "SelectType": "select/cons_tres",
    "Licenses": "",
    "JobSubmitPlugins": "",
    "SuspendProgram": "",
    "CompleteWait": "0",
    "OverTimeLimit": "0",
    "MCSPlugin": "mcs/none",
}
_OF_PARTITION = {
    "State": "up",
    "OverSubscribe": "no",
    "Shared": "no",
    "PreemptMode": "off",
    "AllowGroups": "all",
    "ExclusiveUser": "no",
    "ExclusiveTopo": "no",
    "LLN": "no",
    "MaxCPUsPerNode": "",
    "MaxCPUsPerSocket": "",
    "OverTimeLimit": "0",
}
_USAGE = (
    "GrpTRESMins GrpWall GrpSubmit GrpSubmitJobs GrpJobsAccrue MaxSubmit MaxSubmitJobs MaxJobsAccrue MinPrioThreshold"
)
_OF_ASSOCIATION = dict.fromkeys(_USAGE.split(), "")
_OF_QOS = _OF_ASSOCIATION | dict.fromkeys(["Preempt", "UsageThres", "LimitFactor", "MaxSubmitPU", "MaxSubmitPA"], "")
_OF_QOS |= dict.fromkeys(["MaxJobsAccruePU", "MaxJobsAccruePA", "MaxTRESRunMinsPU", "MaxTRESRunMinsPA"], "")

# Flags that the model does not hold and that change no wait, or that say what it does anyway.
_HARMLESS_PRIORITY_FLAGS = {"fair_tree", "calculate_running"}
_HARMLESS_QOS_FLAGS = {"denyonlimit", "nodecay", "enforceusagethreshold", "usagefactorsafe"}
_HARMLESS_PARAMETERS = {"bf_continue", "nohold_on_prolog_fail", "kill_invalid_depend", "enable_user_top"}
_NODE_SELECTION = {"cr_lln", "cr_pack_nodes"}


def in_conf(conf: Record) -> Iterator[str]:
    """Each as it is written in slurm.conf."""
    texts = {plain(name): text for name, text in conf.items()}
    yield from _in_use(texts, _OF_CONF)
    held = records.settings_from(conf).priority_flags
    yield from _other_flags("PriorityFlags", texts, held, _HARMLESS_PRIORITY_FLAGS)
    yield from _other_tres("PriorityWeightTRES", texts.get("priorityweighttres", ""))
    for flag in texts.get("selecttypeparameters", "").split(","):
        if flag.casefold() in _NODE_SELECTION:
            yield f"SelectTypeParameters={flag}"
    for name, value in records.scheduler_parameters(texts.get("schedulerparameters", "")).items():
        is_no_delay = name in ("batch_sched_delay", "sched_min_interval") and value == "0"
        if not (records.SETTINGS.find(name) or name in _HARMLESS_PARAMETERS or is_no_delay):
            yield f"SchedulerParameters={name}" + (f"={value}" if value else "")


def in_partition(record: Record) -> Iterator[str]:
    texts = {plain(name): text for name, text in record.items()}
    yield from _in_use(texts, _OF_PARTITION)
    yield from _other_tres("TRESBillingWeights", texts.get("tresbillingweights", ""))


def in_qos(record: Record, qos: Qos) -> Iterator[str]:
    texts = {plain(name): text for name, text in record.items()}
    yield from _in_limits(texts, _OF_QOS, records.QOS)
    yield from _other_flags("Flags", texts, qos.flags, _HARMLESS_QOS_FLAGS)


def in_association(record: Record) -> Iterator[str]:
    return _in_limits({plain(name): text for name, text in record.items()}, _OF_ASSOCIATION, records.ASSOCIATION)


def in_value(key: Key, text: str) -> Iterator[str]:
    """The TRES and flags that are dropped from a value which the model does hold."""
    if key.kind in (keys.AMOUNTS, keys.PRIORITY_WEIGHTS, keys.BILLING_WEIGHTS):
        yield from _other_tres(key.name, text)
    elif key.name.endswith("Flags"):
        harmless = _HARMLESS_PRIORITY_FLAGS | _HARMLESS_QOS_FLAGS
        yield from _other_flags(key.name, {plain(key.name): text}, key.kind.parse(text), harmless)


def _in_limits(texts: Record, ignored: Mapping[str, str], schema: Schema[Qos] | Schema[Association]) -> Iterator[str]:
    """By name alone, since thousands of associations may each have a value of their own."""
    yield from (setting.partition("=")[0] for setting in _in_use(texts, ignored))
    for name, text in texts.items():
        if "=" in text and (key := schema.find(name)) and key.kind is keys.AMOUNTS:
            yield from _other_tres(key.name, text)


def _in_use(texts: Record, ignored: Mapping[str, str]) -> Iterator[str]:
    for name, neutral in ignored.items():
        text = texts.get(plain(name), "")
        if not keys.is_unset(text) and text.casefold() not in neutral.split():
            yield f"{name}={text}"


def _other_flags(name: str, texts: Record, held: tuple[str, ...], harmless: set[str]) -> Iterator[str]:
    for flag in keys.NAMES.parse(texts.get(plain(name), "")):
        if flag.casefold() not in {*map(str.casefold, held), *harmless}:
            yield f"{name}={flag}"


def _other_tres(name: str, text: str) -> Iterator[str]:
    return (f"{name} on {tres}" for tres, _ in keys.pairs_in(text) if not keys.is_counted(tres))
