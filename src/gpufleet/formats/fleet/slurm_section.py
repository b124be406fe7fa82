"""A cluster's `slurm` key in the fleet file: the site's rules, under Slurm's own names."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import hostlist
from pydantic import Field

from gpufleet.formats.document import Name, Section, Where
from gpufleet.formats.hosts import expand_hosts
from gpufleet.model.errors import suggest
from gpufleet.model.fleet import Cluster, Node
from gpufleet.model.slurm import PARTITION_LABEL, ROOT, Association, SlurmSite
from gpufleet.translate.slurm.nodes import in_partitions
from gpufleet.translate.slurm.site import records, unmodelled
from gpufleet.translate.slurm.site.records import BadValueError, Record, Schema, T, plain

FailAt = Callable[[Where, str], NoReturn]

NODES = "Nodes"
_DEEPEST_ACCOUNT = 32


class SlurmSection(Section):
    settings: dict[Name, str] = Field(default_factory=dict)
    partitions: dict[Name, dict[Name, str]] = Field(default_factory=dict)
    qos: dict[Name, dict[Name, str]] = Field(default_factory=dict)
    associations: list[dict[Name, str]] = Field(default_factory=list)


def with_rules(cluster: Cluster, section: SlurmSection, fail: FailAt) -> Cluster:
    """The nodes of each partition get its label. One that lists no `Nodes` has those with its label already."""
    partitions, members = [], {}
    for name, record in section.partitions.items():
        where = ("partitions", name)
        partitions.append(_read(records.PARTITION, record, where, fail, also=(NODES,), name=name))
        for key, text in record.items():
            if plain(key) == plain(NODES):
                members[name] = _members(text, cluster.nodes, (*where, key), fail)
    associations: dict[tuple[str, str, str], Association] = {}
    for index, record in enumerate(section.associations):
        if not any(plain(key) == "account" and text for key, text in record.items()):
            fail(("associations", index), "an association needs an Account. Add one.")
        each = _read(records.ASSOCIATION, record, ("associations", index), fail)
        if associations.setdefault(each.key, each) is not each:
            fail(("associations", index), "another association has this Account, User and Partition. Remove one.")
    for index, each in enumerate(associations.values()):
        if not reaches_root(each, associations):
            fail(("associations", index), f"its parents form a loop, or are over {_DEEPEST_ACCOUNT} deep. Mend one.")
    site = SlurmSite(
        _read(records.SETTINGS, section.settings, ("settings",), fail),
        tuple(partitions),
        tuple(_read(records.QOS, record, ("qos", name), fail, name=name) for name, record in section.qos.items()),
        tuple(associations.values()),
    )
    return replace(cluster, nodes=in_partitions(cluster.nodes, members), slurm=site)


def reaches_root(association: Association, known: Mapping[tuple[str, str, str], Association]) -> bool:
    account = association.account
    for _ in range(_DEEPEST_ACCOUNT):
        if account == ROOT or (account, "", "") not in known:
            return True
        account = known[account, "", ""].parent
    return False


def section_of(cluster: Cluster, site: SlurmSite) -> SlurmSection:
    partitions = {}
    for each in site.partitions:
        names = [node.name for node in cluster.nodes if each.label in node.labels]
        nodes = "ALL" if len(names) == len(cluster.nodes) else hostlist.collect_hostlist(names)
        partitions[each.name] = {NODES: nodes} | records.PARTITION.write(each)
    return SlurmSection(
        settings=records.SETTINGS.write(site.settings),
        partitions=partitions,
        qos={each.name: records.QOS.write(each) for each in site.qos},
        associations=[records.ASSOCIATION.write(each) for each in site.associations],
    )


def section_as_content(section: SlurmSection) -> dict[str, Any]:
    return {key: _unquoted(value) for key, value in section.model_dump().items() if value}


def without_partitions(node: Node, site: SlurmSite) -> Node:
    """As it is written in its pool, since the partitions list their nodes."""
    listed = {PARTITION_LABEL + each.name for each in site.partitions}
    return replace(node, labels=tuple(label for label in node.labels if label[0] not in listed))


def _unquoted(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _unquoted(value) for key, value in content.items()}
    if isinstance(content, list):
        return [_unquoted(value) for value in content]
    return int(content) if content.isdecimal() and len(content) < 19 and str(int(content)) == content else content


def _read(schema: Schema[T], record: Record, where: Where, fail: FailAt, also: tuple[str, ...] = (), **named: str) -> T:
    given: dict[str, str] = {}
    for name in record:
        if not (key := schema.find(name)) and plain(name) not in map(plain, also):
            fail((*where, name), f"unknown key. {suggest(name, [*schema.names, *also])}")
        if key and given.setdefault(key.name, name) != name:
            fail((*where, name), f"this is the same as {given[key.name]}. Remove one.")
    try:
        item = schema.read(record, **named)
    except BadValueError as error:
        fail((*where, given.get(error.key, error.key)), str(error).removeprefix(f"{error.key} "))
    for name, text in record.items():
        if (key := schema.find(name)) and (dropped := next(unmodelled.in_value(key, text), None)):
            fail((*where, name), f"{dropped} is not modelled. Check its spelling, as in gres/gpu, or remove it.")
    return item


def _members(text: str, nodes: tuple[Node, ...], where: Where, fail: FailAt) -> set[str]:
    known = {node.name for node in nodes}
    if text.casefold() == "all":
        return known
    try:
        names = expand_hosts(text)
    except ValueError as advice:
        fail(where, f"{advice}.")
    if unknown := next((name for name in names if name not in known), None):
        fail(where, f"the cluster has no node named '{unknown:.60}'. Correct the list.")
    return set(names)
