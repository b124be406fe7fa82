"""What `sacctmgr -P show qos` and `sacctmgr -P show assoc` print."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpufleet.formats.errors import Fail, at_line
from gpufleet.formats.fleet.slurm_section import reaches_root
from gpufleet.formats.table.cells import Vocabulary, normalise
from gpufleet.formats.table.reader import Table, is_binary, table_in
from gpufleet.formats.table.text import find_header
from gpufleet.model.errors import InputError
from gpufleet.model.slurm import GROUP_LIMITS, ROOT, Association, Qos
from gpufleet.translate.slurm.site import records, unmodelled
from gpufleet.translate.slurm.site.records import Record, plain

QOS, ASSOCIATIONS = "sacctmgr's QOS", "sacctmgr's associations"

_OWN_COLUMNS = {"name", "cluster", "account", "user", "partition", "share", "fairshare", "priority", "usage_factor"}
_VOCABULARY = Vocabulary({*_OWN_COLUMNS, *map(normalise, [*records.QOS.names, *records.ASSOCIATION.names])})
_ONLY_IN_SACCTMGR = {"share", "fairshare", "usagefactor", "grptres", "maxtres", "maxtrespu", "maxwall", "maxjobspu"}
_MOST_NAMED = 3


class Accounting(NamedTuple):
    qos: tuple[Qos, ...] = ()
    associations: tuple[Association, ...] = ()
    notes: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()


def layout_of(content: bytes) -> str | None:
    """`QOS` or `ASSOCIATIONS`, if it is either."""
    if is_binary(content):
        return None
    names = {plain(name).strip("\"'") for name in find_header(content, _VOCABULARY).names}
    if names.isdisjoint(_ONLY_IN_SACCTMGR) and names != {"name", "priority"}:
        return None
    return ASSOCIATIONS if "account" in names else QOS if "name" in names else None


def read_qos(path: Path, content: bytes) -> Accounting:
    found, left_out = dict[str, Qos](), defaultdict[str, list[str]](list)
    for record, _, fail in _rows(table_in(path, content, _VOCABULARY), "name"):
        try:
            qos = records.QOS.read(record, name=record["name"])
        except ValueError as error:
            fail(str(error))
        if found.setdefault(qos.name, qos) != qos:
            fail(f"another QOS is named '{qos.name:.60}'. Remove one.")
        for setting in unmodelled.in_qos(record, qos):
            left_out[setting].append(qos.name)
    return Accounting(qos=tuple(found.values()), unmodelled=_listed(left_out, "QOS"))


def read_associations(path: Path, content: bytes, cluster: str) -> Accounting:
    """Only those of this cluster. Parents come from the column ParentName, or from the indentation of `tree`."""
    table = table_in(path, content, _VOCABULARY)
    rows, lines = _of_cluster(path, list(_rows(table, "account")), cluster), content.split(b"\n")
    found, left_out = dict[tuple[str, str, str], Association](), defaultdict[str, list[str]](list)
    has_parents = any(plain(name) in ("parentname", "parname", "parent") for name in table.cells.columns)
    above, is_tree = list[tuple[int, str]](), False  # the last account and those above it, with their indentation
    for record, line, fail in rows:
        try:
            each = records.ASSOCIATION.read(record)
        except ValueError as error:
            fail(str(error))
        if each.user:
            each = replace(each, parent=ROOT)
        elif not has_parents:
            depth = _indentation(each.account, lines[line - 1])
            above = [(indent, account) for indent, account in above if indent < depth]
            each = replace(each, parent=above[-1][1] if above and each.account != ROOT else ROOT)
            is_tree = is_tree or bool(above)
            above.append((depth, each.account))
        if found.setdefault(each.key, each) != each:
            fail("another row has this account, user and partition. Remove one.")
        for setting in unmodelled.in_association(record):
            left_out[setting].append(each.user or each.account)
    if looping := next((each for each in found.values() if not reaches_root(each, found)), None):
        raise InputError(f"{path}: the parents of account '{looping.account:.60}' do not lead to root. Mend them.")
    accounts = {each.account for each in found.values()} - {ROOT}
    is_flat = not (has_parents or is_tree) and len(accounts) > 1
    note = "No account's parent is given, so all are under root. If yours nest, export `sacctmgr -P show assoc tree`."
    own = tuple(_own_part(each, found) for each in found.values())
    return Accounting((), own, (note,) * is_flat, _listed(left_out, "association"))


def _indentation(cell: str, line: bytes) -> int:
    """The table's reader trims cells, so this looks at the line."""
    return max(
        map(len, re.findall(rb'(?:^|[|,;\t"])( *)%s *(?=[|,;\t"]|$)' % re.escape(cell.encode()), line)), default=0
    )


def _own_part(association: Association, known: dict[tuple[str, str, str], Association]) -> Association:
    """sacctmgr shows what is inherited as if it were set here, where it would hide a change to the account above."""
    above = known.get((association.account if association.user else association.parent, "", ""))
    if above is None or above is association:
        return association
    return replace(
        association,
        priority=None if association.priority == above.priority else association.priority,
        qos=() if association.qos == above.qos else association.qos,
        default_qos="" if association.default_qos == above.default_qos else association.default_qos,
        limits=tuple(each for each in association.limits if each.kind in GROUP_LIMITS or each not in above.limits),
    )


_Row = tuple[Record, int, Fail]


def _rows(table: Table, required: str) -> Iterator[_Row]:
    for row, line in zip(table.cells.iter_rows(named=True), table.lines, strict=True):
        record, fail = {name: text for name, text in row.items() if text}, at_line(table.path, line)
        if required not in record:
            fail(f"the {required} is blank. Export the file again.")
        if cut := next((text for text in record.values() if text.endswith("+")), None):
            fail(f"sacctmgr cut '{cut:.60}' short. Export with -P.")
        yield record, line, fail


def _of_cluster(path: Path, rows: list[_Row], cluster: str) -> list[_Row]:
    clusters = dict.fromkeys(record.get("cluster", "").casefold() for record, _, _ in rows)
    if len(clusters) < 2:
        return rows
    if cluster.casefold() not in clusters:
        raise InputError(
            f"{path}: it lists the clusters {', '.join(clusters):.200}, and not '{cluster}'. Check ClusterName in "
            "slurm.conf, or export with `sacctmgr -P show assoc tree cluster=NAME`."
        )
    return [row for row in rows if row[0].get("cluster", "").casefold() == cluster.casefold()]


def _listed(left_out: dict[str, list[str]], what: str) -> tuple[str, ...]:
    return tuple(f"{setting}, of {what} {_some(names)}" for setting, names in left_out.items())


def _some(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMED
    return ", ".join(distinct[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
