"""Slurm's own word on a start, which covers every rule that gpufleet does not know.

A released job that Slurm keeps pending is taken back, and jobs like it are not tried for a time. Then one is tried,
and twice as many after each that starts. The time doubles with each refusal, and ends early once a job has ended
that may have been in the way.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from gpufleet.backends.base import JobReport, Phase
from gpufleet.backends.slurm.client.squeue import SqueueRow
from gpufleet.backends.slurm.jobs.queued_job import QueuedJob
from gpufleet.backends.slurm.rules.ruling import Ruling
from gpufleet.formats.hosts import expand_hosts

_FIRST_WAIT, _LONGEST_WAIT = 10.0, 120.0
_NEXT_PASS = 5.0  # seconds within which Slurm renews the reason of a job that has been changed
_MOST_TRIED = 32

_NO_VERDICT = ("None", "BeginTime", "Resources", "Cleaning", "Prolog", "JobHeld", "job requeued", "Dependency")
_BEHIND_OTHERS = ("Priority", "ReqNodeNotAvail, Unavailable", "Nodes required")  # backfill may yet start it
_ABOUT_NODES = ("ReqNodeNotAvail", "Nodes required", "BadConstraints", "Reservation", "NodeDown")
_ON_NODES_IN_USE = ("QOSMaxNodePerUserLimit", "MaxNodePerAccount", "QOSGrpNodeLimit", "AssocGrpNodeLimit")


def is_refusal(reason: str) -> bool:
    """Whether it names a rule, and not a lack of room."""
    return bool(reason) and not reason.startswith(_NO_VERDICT + _BEHIND_OTHERS)


@dataclass
class _Refusal:
    row: SqueueRow
    ruling: Ruling
    wait: float
    retry_at: float
    tried: int = 0  # how many may be waiting or starting


class Verdicts:
    def __init__(self) -> None:
        self._refusals: dict[Hashable, _Refusal] = {}  # by kind of job
        self._released: dict[str, tuple[str, float]] = {}  # each starting job's reason then, and when that was
        self.declined: set[str] = set()  # the jobs whose last start was refused
        self._on_nodes: dict[str, SqueueRow] = {}

    def note_release(self, job: QueuedJob, now: float) -> None:
        self._released[job.name] = job.row.reason, now
        self.declined.discard(job.name)

    def refuses(self, job: QueuedJob, now: float, backfill_interval: float) -> bool:
        """Whether Slurm has said that it will not start this released job."""
        reason = job.row.reason
        before, since = self._released.setdefault(job.name, ("", now))
        if reason.startswith(_BEHIND_OTHERS):
            return now > since + backfill_interval + 2 * _NEXT_PASS
        return is_refusal(reason) and (reason != before or now > since + _NEXT_PASS)

    def record(self, job: QueuedJob, report: JobReport, now: float) -> None:
        kind, ranks = _kind(job, report), job.admin.pin.ranks if job.admin and job.admin.pin else ""
        nodes = frozenset(ranks.split(",")) if ranks and job.row.reason.startswith(_ABOUT_NODES) else None
        wait = _FIRST_WAIT
        if last := self._refusals.get(kind):
            wait = min(2 * last.wait, _LONGEST_WAIT) if last.tried else last.wait
            nodes = nodes and nodes | (last.ruling.nodes or nodes)
        if job.row.reason in _ON_NODES_IN_USE and report.spec.nodes:
            counted = (row for row in self._on_nodes.values() if _may_be_in_the_way(row, job.row))
            in_use = {node for row in counted for node in expand_hosts(row.nodes)}
            if ranks and not in_use.issuperset(ranks.split(",")):  # it may yet share the nodes that count already
                nodes = (report.spec.nodes[0] or frozenset()) - in_use
        self._refusals[kind] = _Refusal(job.row, Ruling(f"Slurm says: {job.row.reason}", nodes), wait, now + wait)
        self.declined.add(job.name)
        self._released.pop(job.name, None)

    def rulings(
        self, jobs: Mapping[str, QueuedJob], reports: Mapping[str, JobReport], waiting: Iterable[QueuedJob], now: float
    ) -> Iterator[tuple[str, Ruling]]:
        starting = self._follow(jobs, reports, now)
        users, seen = {refusal.row.user for refusal in self._refusals.values()}, set(starting)
        candidates = [job for job in waiting if job.row.user in users] if users else []
        for job in sorted(candidates, key=lambda job: (job.row.submitted, len(job.name), job.name)):
            if refusal := self._refusals.get(kind := _kind(job, reports[job.name])):
                seen.add(kind)
                starting[kind] += 1
                if starting[kind] > refusal.tried:
                    yield job.name, refusal.ruling
        self._refusals = {
            kind: refusal for kind, refusal in self._refusals.items() if kind in seen and refusal.tried <= _MOST_TRIED
        }

    def _follow(self, jobs: Mapping[str, QueuedJob], reports: Mapping[str, JobReport], now: float) -> Counter[Hashable]:
        """Take in what has started and ended. Returns how many of each kind are starting."""
        on_nodes = {name: jobs[name].row for name, report in reports.items() if report.phase is Phase.RUNNING}
        ended = [row for name, row in self._on_nodes.items() if name not in on_nodes]
        self._on_nodes, starting = on_nodes, Counter[Hashable]()
        self.declined &= jobs.keys()
        for name in list(self._released):
            job = jobs.get(name)
            if job and job.is_starting:
                starting[_kind(job, reports[name])] += 1
                continue
            del self._released[name]
            if job and not job.row.pending:
                if name not in on_nodes:  # it has come and gone between two polls
                    ended.append(job.row)
                for refusal in self._refusals.values():
                    if _asker(refusal.row) == _asker(job.row):
                        refusal.tried, refusal.wait = 2 * refusal.tried, _FIRST_WAIT
        for refusal in self._refusals.values():
            freed = sum(_may_be_in_the_way(row, refusal.row) for row in ended)
            refusal.tried = max(refusal.tried, freed, now >= refusal.retry_at)
        return starting


def _asker(row: SqueueRow) -> tuple[str, ...]:
    return row.user, row.account, row.qos, row.licenses, row.family if "_" in row.id else ""


def _kind(job: QueuedJob, report: JobReport) -> Hashable:
    """Slurm's rules treat the jobs of one kind alike."""
    asked = report.spec.job
    return _asker(job.row), job.partitions, asked.request, asked.time_limit, report.spec.nodes


def _may_be_in_the_way(other: SqueueRow, refused: SqueueRow) -> bool:
    reason = refused.reason
    if reason == "JobArrayTaskLimit":
        return other.family == refused.family
    if reason == "Licenses":
        return bool(other.licenses)
    if "PerJob" in reason or "PerNode" in reason:
        return False
    if "PerUser" in reason or reason.startswith("AssocMax"):
        return other.user == refused.user
    if "PerAccount" in reason or reason.startswith("Assoc"):
        return other.account == refused.account
    return reason.startswith("QOS") and (other.qos == refused.qos or other.partition == refused.partition)
