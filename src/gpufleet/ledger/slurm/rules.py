"""Which of a site's rules apply to a job, in Slurm's order of precedence.

For each kind of limit and each TRES, the first of these to set one decides: the partition's QOS, the job's QOS
(before the partition's if it has `OverPartQOS`), the user's association, and the accounts above that. An account's
`Grp` limits are the exception: they hold at every level, unless a QOS sets the same.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpufleet.model.job import Job
from gpufleet.model.slurm import GROUP_LIMITS, ROOT, Association, Limit, LimitKind, Partition, Qos, SlurmSite
from gpufleet.model.units import DAY, MINUTE

Scope = tuple[str, ...]
"""Names the jobs that are counted together, such as one user's in one QOS."""

_PER_USER = {LimitKind.MAX_TRES_PER_USER, LimitKind.MAX_JOBS_PER_USER}
_PER_ACCOUNT = {LimitKind.MAX_TRES_PER_ACCOUNT, LimitKind.MAX_JOBS_PER_ACCOUNT}
_NO_PARTITION = Partition("")
_YEAR = 365 * DAY  # what Slurm plans with for a job that has no time limit


class AppliedLimit(NamedTuple):
    limit: Limit
    scope: Scope  # empty for a limit on one job
    owner: str  # such as "QOS high" or "account vision"
    of_qos: bool


@dataclass(frozen=True, slots=True, eq=False)
class JobRules:
    """Shared by the jobs of one user, account, partition and QOS."""

    partition: Partition
    qos: Qos
    associations: tuple[Association, ...]  # from the user's up to the root
    limits: tuple[AppliedLimit, ...]
    scopes: tuple[Scope, ...]  # all in which its jobs count, whether or not a limit there applies to them
    forbidden: str  # what the site does not permit about it, if anything
    time_limit: float  # that Slurm gives a job with none


class SiteRules:
    """Logs outlive configurations, so a name that the site lacks is no error.

    An unknown partition is the default one. An unknown QOS, account or user has no limits of its own and one share.
    """

    def __init__(self, site: SlurmSite) -> None:
        self.site = site
        self._partitions = {each.name: each for each in site.partitions}
        self._qos = {each.name.casefold(): each for each in site.qos}
        self._associations = {each.key: each for each in site.associations}
        self._first_accounts = {each.user: each.account for each in reversed(site.associations) if each.user}
        self._known: dict[tuple[str, str, str, str], JobRules] = {}

    def of(self, job: Job) -> JobRules:
        key = job.user, job.team, job.partition, job.qos
        return self._known.get(key) or self._known.setdefault(key, self._resolve(*key))

    def named_partition(self, names: str) -> Partition | None:
        """Of a list such as `a,b`, the first that the site has."""
        return next((self._partitions[name] for name in names.split(",") if name in self._partitions), None)

    def _resolve(self, user: str, account: str, partition_name: str, qos_name: str) -> JobRules:
        partition = self.named_partition(partition_name) or self.site.default_partition or _NO_PARTITION
        account = account or self._first_accounts.get(user, ROOT)
        chain = tuple(self.chain(user, account, partition.name))
        permitted = next((each.qos for each in chain if each.qos), ())
        qos_name = qos_name or next((each.default_qos for each in chain if each.default_qos), "")
        qos_name = qos_name or (permitted[0] if len(permitted) == 1 else "normal")
        qos = self._qos.get(qos_name.casefold()) or Qos(qos_name)

        both = [self._qos.get(partition.qos.casefold(), qos), qos]
        in_order = list(dict.fromkeys(reversed(both) if "OverPartQOS" in qos.flags else both))
        limits = _limits(in_order, chain) if "limits" in self.site.settings.enforce else []
        scopes = [_qos_scope(each, limit.kind, chain[0]) for each in in_order for limit in each.limits]
        scopes += [each.key for each in chain if each.limits or each is chain[0]]

        forbidden = _forbidden(partition, qos, chain)
        is_listed = chain[0].key in self._associations and qos.name.casefold() in self._qos
        if "qos" in self.site.settings.enforce and is_listed and permitted and not _among([qos.name], permitted):
            forbidden = f"user {user} may not use QOS {qos.name} in account {account}"
        walls = [each.limit.amount * MINUTE for each in limits if each.limit.kind is LimitKind.MAX_WALL]
        time_limit = min([partition.default_time or partition.max_time or _YEAR, *walls])
        scopes = list(dict.fromkeys(filter(None, scopes)))
        return JobRules(partition, qos, chain, tuple(limits), tuple(scopes), forbidden, time_limit)

    def chain(self, user: str, account: str, partition: str) -> Iterator[Association]:
        """The user's association, and the accounts above it up to the root."""
        found = self._associations.get((account, user, partition)) or self._associations.get((account, user, ""))
        yield found if found and user else Association(account, user or "(no user)")
        seen = set[str]()
        while account not in seen:  # the root is its own parent
            seen.add(account)
            each = self._associations.get((account, "", "")) or Association(account)
            yield each
            account = each.parent


def _limits(in_order: list[Qos], chain: tuple[Association, ...]) -> list[AppliedLimit]:
    first: dict[tuple[LimitKind, str], AppliedLimit] = {}
    for qos in in_order:
        for limit in qos.limits:
            applied = AppliedLimit(limit, _qos_scope(qos, limit.kind, chain[0]), f"QOS {qos.name}", True)
            first.setdefault((limit.kind, limit.counts), applied)
    jobs_by_qos = any(kind in (LimitKind.MAX_JOBS_PER_USER, LimitKind.MAX_JOBS_PER_ACCOUNT) for kind, _ in first)
    of_groups = []
    for each in chain:
        owner = f"user {each.user} in account {each.account}" if each.user else f"account {each.account}"
        for limit in each.limits:
            if (limit.kind, limit.counts) in first or (limit.kind is LimitKind.MAX_JOBS and jobs_by_qos):
                continue
            if limit.kind in GROUP_LIMITS:
                of_groups.append(AppliedLimit(limit, each.key, owner, False))
            else:
                scope = chain[0].key if limit.kind is LimitKind.MAX_JOBS else ()
                first[limit.kind, limit.counts] = AppliedLimit(limit, scope, owner, False)
    return [*first.values(), *of_groups]


def _qos_scope(qos: Qos, kind: LimitKind, association: Association) -> Scope:
    """Never three names long, as an association's is."""
    if kind in _PER_USER:
        return "qos", qos.name, "user", association.user
    if kind in _PER_ACCOUNT:
        return "qos", qos.name, "account", association.account
    return ("qos", qos.name) if kind in GROUP_LIMITS else ()


def _forbidden(partition: Partition, qos: Qos, chain: tuple[Association, ...]) -> str:
    """A list of accounts covers those below them too, as it does from Slurm 23.02."""
    for what, names, allowed, denied in (
        ("account", [each.account for each in chain], partition.allow_accounts, partition.deny_accounts),
        ("QOS", [qos.name], partition.allow_qos, partition.deny_qos),
    ):
        if not _among(names, allowed) if allowed else _among(names, denied):
            return f"partition {partition.name} does not admit {what} {names[0]}"
    return ""


def _among(names: list[str], listed: tuple[str, ...]) -> bool:
    return not {name.casefold() for name in names}.isdisjoint(name.casefold() for name in listed)
