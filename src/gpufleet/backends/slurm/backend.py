"""The Slurm backend. Start here.

A job arrives held: its user submits it so, or `create_held` does. `poll` takes it over, `start` pins it to the chosen
nodes and releases it, and `stop` requeues it, held again. Slurm launches it, accounts for it and enforces its limits.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpufleet.backends.base import Backend, JobReport, JobSpec, Launch, NodeReport, Report, Setup, Submission
from gpufleet.backends.errors import ForbiddenError, RefusedError, UnreachableError
from gpufleet.backends.slurm import deadlines, holds
from gpufleet.backends.slurm.commands import Commands
from gpufleet.backends.slurm.marks import Mark
from gpufleet.backends.slurm.order import Order, order_of
from gpufleet.backends.slurm.queue import Row, read_exclusions, read_queue
from gpufleet.backends.slurm.receipts import Receipt, Receipts
from gpufleet.backends.slurm.reports import ENDINGS, Reporter, report_forgotten
from gpufleet.backends.slurm.seats import Seating
from gpufleet.backends.slurm.site import Site, read_layout, read_machines, site_of
from gpufleet.backends.slurm.standing import Standing
from gpufleet.formats.backends.slurm import SlurmSection
from gpufleet.model.errors import InputError, suggest

log = logging.getLogger(__name__)

_LAYOUT_LOOKS = 10  # partitions and topology are read at every so many
_SCRIPTS_IN_A_LOOK = 32  # each takes a command, and a long queue must not hold up a look
_STRAY_AGE = 600.0  # seconds after which a copy that no service has claimed never will be
_NOT_PERMITTED = ("invalid account", "permission denied", "not permitted", "invalid qos")


class SlurmBackend(Backend):
    parallel = 4

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.settings, SlurmSection)
        self._settings = setup.settings
        self.interval, self.start_timeout = self._settings.interval, self._settings.patience
        self._commands = Commands(self._settings)
        self._receipts = Receipts(setup.folder)
        self._seating = Seating(self._commands)
        self._reporter = Reporter(Site(), self._seating, setup.shadow)
        self._looks = 0
        self._refusals: set[str] = set()  # of the last look, so that each is logged once
        self._jobs: dict[str, Standing] = {}  # those of the last report, by name
        self._forgotten_by_slurm: dict[str, JobReport] = {}
        self._leads: dict[str, int] = {}  # by the id of a job or a whole array
        self._timed_out: dict[str, float] = {}  # when the jobs that this look requeues had left, by id

    @property
    def _site(self) -> Site:
        return self._reporter.site

    def poll(self) -> Report:
        self._look_at_nodes()
        queue = self._read_queue()
        for _ in range(2):  # a job that is requeued in the first round is unpinned in the second
            if self.setup.shadow or not self.setup.leading() or not self._tidy(queue):
                break
            queue = self._read_queue()
        site = self._site
        nodes = (
            NodeReport(machine.node, machine.closed, site.layout.leaves.get(name, ""))
            for name, machine in site.machines.items()
            if name in site.owned_nodes
        )
        return Report(tuple(nodes), self._report_jobs(queue))

    def read(self, submission: Submission) -> JobSpec:
        return self._order_of(submission).spec

    def dry_run(self, submission: Submission) -> None:
        order = self._order_of(submission)
        try:
            self._commands.sbatch(order.batch, order.comment("test"), "--test-only")
        except RefusedError as refusal:
            if any(words in str(refusal).lower() for words in _NOT_PERMITTED):
                raise ForbiddenError(f"Slurm does not let {submission.user} submit this ({refusal}).") from None
            if "not available" not in str(refusal):  # which is also said of nodes that are only down; the pass knows
                raise InputError(f"Slurm refuses this job ({refusal}).") from None

    def create_held(self, name: str, submission: Submission) -> None:
        """An sbatch that timed out can still land later. Only the copy that gets the receipt is ever released."""
        if self._receipts.get(name):
            return
        try:
            order = self._order_of(submission)
        except InputError as error:
            raise RefusedError(str(error)) from None
        if not (copies := self._copies(name, submission.user)):
            self._must_lead()
            self._commands.sbatch(order.batch, order.comment(name))
            if not (copies := self._copies(name, submission.user)):
                raise RefusedError("sbatch succeeded, but squeue shows no job with the comment that it was given")
        self._receipts.add(name, Receipt(copies[0].row.id, copies[0].row.user))

    def start(self, launch: Launch) -> None:
        job, mark = self._managed(launch.job)
        if not job.row.held:
            return
        if not self._receipts.get(job.name):
            self._receipts.add(job.name, Receipt(job.row.id, job.row.user))
        if mark.pin:  # an earlier start that has not been undone yet
            deadlines.lift(self._commands, job.row, mark.pin)
        mark = holds.pinned(job.row, mark, launch)
        self._jobs[job.name] = job._replace(mark=mark)
        partition = self._site.partition(self._site.clouds[launch.cloud]) if launch.cloud else None
        holds.release(self._commands, job.row, mark, partition)

    def extend(self, job: str, deadline: float) -> None:
        standing, mark = self._managed(job)
        row = standing.row
        if mark.pin and row.can_requeue and not row.held and row.state in ("PENDING", "CONFIGURING", "RUNNING"):
            pin = deadlines.with_deadline(mark.pin, row, deadline)
            self._commands.update([row.id], AdminComment=mark._replace(pin=pin))
            deadlines.enforce(self._commands, row, pin, self._site.partition(row.partition))

    def check_stop(self, job: str) -> None:
        row = self._managed(job)[0].row
        if not row.pending and not row.can_requeue:
            raise RefusedError("Slurm cannot requeue it: it is interactive, or has --no-requeue")

    def stop(self, job: str, why: str) -> None:
        self.check_stop(job)
        holds.hold_again(self._commands, self._jobs[job].row.id)

    def cancel(self, job: str) -> None:
        if receipt := self._receipts.get(job):
            ids = [] if job in self._forgotten_by_slurm else [receipt.id]  # which may be another's by now
        elif job in self._jobs:
            ids = [self._managed(job)[0].row.id]
        else:
            ids = [copy.row.id for copy in self._copies(job)]
        if ids:
            self._must_lead()
            self._commands.run("scancel", "--quiet", *ids)

    def set_pending_reason(self, job: str, why: str) -> None:
        standing = self._jobs.get(job)
        if standing and standing.mark and not standing.mark.pin and standing.row.held:
            mark = str(standing.mark._replace(why=why))
            if mark != standing.row.admin_comment:
                self._must_lead()
                self._commands.update([standing.row.id], AdminComment=mark)

    def forget(self, job: str) -> None:
        self._receipts.remove(job)
        self._forgotten_by_slurm.pop(job, None)

    def _look_at_nodes(self) -> None:
        setup, layout = self.setup, self._site.layout
        try:
            if self._looks % _LAYOUT_LOOKS == 0:
                layout = read_layout(self._commands)
            machines = read_machines(self._commands)
        except (RefusedError, ValueError) as error:
            raise UnreachableError(f"cannot read Slurm's nodes: {error}") from None
        pools = {cloud: pool.partition for cloud, pool in setup.clouds.items()}
        for name in filter(None, [*self._settings.partitions, *pools.values()]):
            if name not in layout.partitions and not self._looks:
                raise UnreachableError(f"Slurm has no partition '{name}'. {suggest(name, layout.partitions)}")
        self._looks += 1
        site = site_of(layout, machines, None if setup.name in pools else self._settings.partitions, pools)
        if site != self._site:
            self._reporter = Reporter(site, self._seating, setup.shadow)

    def _read_queue(self, *filters: str) -> list[Standing]:
        try:
            rows = read_queue(self._commands, *filters)
        except RefusedError as refusal:
            raise UnreachableError(str(refusal)) from None
        names = self._receipts.names()
        return [Standing.of(row, names.get(Receipt(row.id, row.user), "")) for row in rows]

    def _tidy(self, queue: list[Standing]) -> bool:
        """Bring every job of ours under our hold, unless it is on its way to start. Says whether any needed that."""
        chores = list(self._chores([job for job in queue if self._site.is_ours(job.partitions)]))
        refusals = set()
        for chore in chores:
            try:
                chore()
            except RefusedError as refusal:
                refusals.add(str(refusal))
        for news in refusals - self._refusals:
            log.warning("%s: %s", self.setup.name, news)
        self._refusals = refusals
        return bool(chores)

    def _chores(self, ours: list[Standing]) -> Iterator[Callable[[], object]]:
        commands = self._commands
        if unheld := [job.row for job in ours if job.is_offered or job.is_loose]:
            yield partial(holds.take_over, commands, unheld)
        for job in ours:
            pin, partition = job.mark.pin if job.mark else None, self._site.partition(job.row.partition)
            if job.mark and job.is_adrift:
                yield partial(holds.unpin, commands, job.row, job.mark)
            elif pin and deadlines.needs_correction(job.row, pin, partition):
                yield partial(deadlines.enforce, commands, job.row, pin, partition)
            elif pin and deadlines.timed_out_early(job.row, pin):
                self._timed_out[job.row.id] = float(job.row.ended)
                yield partial(holds.requeue_timed_out, commands, job.row.id)
            elif job.delivery and job.name == job.delivery.name and job.row.state not in ENDINGS:
                yield partial(holds.claim, commands, job.row, job.delivery.comment)
            elif job.delivery and job.row.held and not job.mark and self._is_stray(job):
                yield partial(commands.run, "scancel", "--quiet", job.row.id)

    def _is_stray(self, copy: Standing) -> bool:
        assert copy.delivery
        return bool(self._receipts.get(copy.delivery.name)) or time.time() > float(copy.row.submitted) + _STRAY_AGE

    def _report_jobs(self, queue: list[Standing]) -> dict[str, JobReport]:
        jobs = {job.name: job for job in queue if _holds_nodes(job) or self._concerns_us(job)}
        excluded = {}
        if any(self._is_managed(job) and job.row.state not in ENDINGS for job in jobs.values()):
            with suppress(RefusedError):
                excluded = read_exclusions(self._commands)
        if self._site.clouds and not self.setup.shadow:
            self._read_leads([job.row for job in jobs.values() if job.mark and job.row.state not in ENDINGS])
        reports = {name: self._report(job, excluded.get(job.row.id, "")) for name, job in jobs.items()}
        self._timed_out.clear()
        self._seating.keep({job.row.id for job in jobs.values()})
        self._jobs = jobs
        for receipt, name in self._receipts.names().items():
            if name not in jobs:
                if name not in self._forgotten_by_slurm:
                    self._forgotten_by_slurm[name] = report_forgotten(self._commands, name, receipt)
                reports[name] = self._forgotten_by_slurm[name]
        owned = self._site.owned_nodes
        for name, job in jobs.items():
            if not self._concerns_us(job) and not any(seat.node in owned for seat in reports[name].tasks):
                del reports[name]
        return reports

    def _report(self, job: Standing, excluded: str) -> JobReport:
        lead = self._leads.get(job.row.id.partition("_")[0], deadlines.TRIGGER_LEAD)
        report = self._reporter.report(job, self._is_managed(job), excluded, lead)
        return replace(report, ended=self._timed_out[job.row.id]) if job.row.id in self._timed_out else report

    def _read_leads(self, rows: list[Row]) -> None:
        """Slurm shows a job's `--signal` nowhere but in its script."""
        jobs = {row.id.partition("_")[0]: row for row in rows if row.can_requeue}
        self._leads = {job: lead for job, lead in self._leads.items() if job in jobs}
        for job in [job for job in jobs if job not in self._leads][:_SCRIPTS_IN_A_LOOK]:
            script = ""
            with suppress(RefusedError):
                script = self._commands.run("scontrol", "write", "batch_script", job, "-")
            self._leads[job] = deadlines.lead_of(script)

    def _concerns_us(self, job: Standing) -> bool:
        """It is ours, or was until it was handed back."""
        if job.wishes and self._site.is_ours(job.partitions):
            return True
        return bool(self._receipts.get(job.name)) or self._is_managed(job)

    def _is_managed(self, job: Standing) -> bool:
        if not self._site.is_ours(job.partitions):
            return False
        claimed = job.delivery and job.name == job.delivery.name
        return bool(self.setup.shadow or job.mark or claimed or (job.wishes and job.row.held))

    def _managed(self, name: str) -> tuple[Standing, Mark]:
        self._must_lead()
        job = self._jobs.get(name)
        if not job or not job.mark or not self._is_managed(job):
            raise RefusedError(f"Slurm has no job {name} that gpufleet has taken over")
        return job, job.mark

    def _must_lead(self) -> None:
        if not self.setup.leading():
            raise UnreachableError("this replica does not lead")

    def _copies(self, name: str, user: str = "") -> list[Standing]:
        """Anyone can write a comment, so a copy counts only if it is that user's."""
        queue = self._read_queue(*[f"--user={user}"] * bool(user))
        return [job for job in queue if job.delivery and job.delivery.name == name and not _was_cancelled(job)]

    def _order_of(self, submission: Submission) -> Order:
        return order_of(submission, self._site, self._settings.accounts)


def _holds_nodes(job: Standing) -> bool:
    return not job.row.pending and job.row.state not in ENDINGS


def _was_cancelled(copy: Standing) -> bool:
    """Before it ever ran, as a stray is."""
    return copy.row.state == "CANCELLED" and not copy.row.nodes
