"""Changes to a site's rules, such as `qos.capped.MaxTRESPerUser=gres/gpu=16`. Each is an edit of its `slurm` key."""

from collections.abc import Mapping
from typing import Any, NoReturn

from gpufleet.formats.document import Where
from gpufleet.formats.fleet.slurm_section import NODES, SlurmSection, section_of, with_rules
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.fleet import Cluster
from gpufleet.translate.slurm.site import records
from gpufleet.translate.slurm.site.keys import AMOUNTS
from gpufleet.translate.slurm.site.records import Schema, plain

_KINDS = "partition", "qos", "account", "user"
_FORM = "Write a setting such as PriorityWeightAge, or KIND.NAME.KEY, where KIND is partition, qos, account or user."


def with_change(cluster: Cluster, key: str, value: str) -> Cluster:
    """A blank value clears the key. As in `sacctmgr`, a limit on TRES keeps those that the value does not name."""

    def fail(_: Where, message: str) -> NoReturn:
        raise InputError(f"--change {key:.100}: {message}")

    assert cluster.slurm
    section = section_of(cluster, cluster.slurm)
    kind, _, rest = key.partition(".")
    name, _, setting = rest.rpartition(".")
    if rest and (kind.casefold() not in _KINDS or not name):
        fail((), _FORM)
    schema, by_name = _records_of(section, kind.casefold()) if rest else (records.SETTINGS, {"": [section.settings]})
    if name not in by_name:
        fail((), f"the site has no {kind} named '{name}'. {suggest(name, by_name)}")
    for record in by_name[name]:
        _set(record, schema, setting if rest else key, value)
    if plain(setting) == "default" and schema is records.PARTITION:
        for other in section.partitions.keys() - {name}:
            section.partitions[other].pop("Default", None)
    return with_rules(cluster, section, fail)


def _records_of(section: SlurmSection, kind: str) -> tuple[Schema[Any], Mapping[str, list[dict[str, str]]]]:
    """A user has a record in each of their accounts."""
    if kind == "partition":
        return records.PARTITION, {name: [record] for name, record in section.partitions.items()}
    if kind == "qos":
        return records.QOS, {name: [record] for name, record in section.qos.items()}
    by_name: dict[str, list[dict[str, str]]] = {}
    for record in section.associations:
        if ("User" in record) == (kind == "user"):
            by_name.setdefault(record.get("User", record["Account"]), []).append(record)
    return records.ASSOCIATION, by_name


def _set(record: dict[str, str], schema: Schema[Any], name: str, value: str) -> None:
    key = schema.find(name)
    name = key.name if key else NODES if plain(name) == plain(NODES) else name
    if key and key.kind is AMOUNTS and "=" in value:
        named = {item.rpartition("=")[0].strip().casefold() for item in value.split(",")}
        kept = [item for item in record.get(name, "").split(",") if item and item.rpartition("=")[0] not in named]
        value = ",".join([*kept, value])
    record[name] = value
