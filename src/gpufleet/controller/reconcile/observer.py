"""Applies what the clusters report to job records, and queues the changed jobs for reconciliation."""

import logging

from gpufleet.backends.base import NAME_PREFIX, JobReport, Report
from gpufleet.controller.clusters.admission import job_from
from gpufleet.controller.clusters.worker import BackendWorker, Operation
from gpufleet.controller.records import LOSE_START, JobRecord
from gpufleet.controller.state.controller_state import ControllerState

log = logging.getLogger("gpufleet.live")


class ClusterObserver:
    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self._submitted = {record.name: record for record in state.records.values() if record.submission}

    def expect(self, record: JobRecord) -> None:
        """A cluster will report this submitted job by its name."""
        self._submitted[record.name] = record

    def observe(self, worker: BackendWorker) -> bool:
        """Take in the worker's results, and return whether its nodes may have changed."""
        state, before, error, replaced = self._state, worker.report, worker.error, False
        while worker.results:
            result = worker.results.popleft()
            if result.report and (problem := self._check_identity(worker, result.report.identity)):
                result.report, result.error = None, problem
            worker.polled, worker.error, worker.report = True, result.error, result.report or worker.report
            replaced |= result.backend_replaced
            for operation, failure in result.outcomes:
                operation.on_done(failure)
        flipped = bool(error) != bool(worker.error)
        if worker.error and worker.error != error:
            log.warning("%s does not answer: %s", worker.name, worker.error, extra={"cluster": worker.name})
        elif flipped:
            log.info("%s answers", worker.name, extra={"cluster": worker.name})
        if flipped:
            state.queue.add_all(state.records_in(worker.name))
        if replaced:
            self._resend_to(worker.name)
        if worker.report and worker.report is not before:
            self._compare(worker.name, before, worker.report)
        known = (before.nodes, before.slurm, before.hosts) if before else ((), None, {})
        return flipped or known != (worker.nodes, worker.slurm, worker.hosts)

    def _check_identity(self, worker: BackendWorker, identity: str) -> str:
        """In another cluster, the jobs of the one that had this name would look gone."""
        store, name = self._state.store, worker.name
        identities = store.get("identities", {})
        if identities.get(name, "") == identity:
            return ""
        has_jobs = not worker.simulated and any(record.managed for record in self._state.records_in(name))
        if identities.get(name) and has_jobs:
            return (
                "its kubeconfig leads to another cluster than the one that has its unfinished jobs, or may not read "
                f"kube-system there. Undo that, or remove {name} and start once with --forget-cluster {name}"
            )
        store.set("identities", identities | {name: identity})
        return ""

    def _resend_to(self, cluster: str) -> None:
        """A new backend knows no more than one after a restart, and may read submitted jobs differently."""
        for record in (*self._state.records_in(cluster), *self._state.records_in("")):
            self._state.queue.add(record)
            record.read_at = 0.0
            if record.run:
                record.run.change(LOSE_START)

    def _compare(self, cluster: str, before: Report | None, report: Report) -> None:
        earlier = before.jobs if before else {}
        changed = [name for name, job in report.jobs.items() if (old := earlier.get(name)) is not job and old != job]
        changed.sort(key=lambda name: report.jobs[name].spec.job.submit_time)
        for name in [*changed, *(earlier.keys() - report.jobs.keys())]:
            record, job = self._known_record(cluster, name), report.jobs.get(name)
            if job and not record:
                record = self._discover(cluster, name, job)
            if record:
                self._state.queue.add(record)

    def _known_record(self, cluster: str, name: str) -> JobRecord | None:
        record = self._submitted.get(name)
        if record and record.id not in self._state.records:
            del self._submitted[name]
        elif record and record.held and not record.delivered:  # it was sent here after the backup was made
            record.cluster = cluster
            return record
        elif record and record.cluster == cluster:
            return record
        return self._state.records.get(f"{cluster}/{name}")

    def _discover(self, cluster: str, name: str, report: JobReport) -> JobRecord | None:
        if report.phase.ended:
            self._state.outbox.forget(cluster, name)
        elif report.managed and self._is_stray(name):
            self._state.outbox.add(cluster, Operation(lambda backend: backend.cancel(name)))
            if report.tasks:
                return self._add_record(cluster, name, report, cancelled_by="gpufleet, as a stray copy")
        else:
            return self._add_record(cluster, name, report)
        return None

    def _add_record(self, cluster: str, name: str, report: JobReport, cancelled_by: str = "") -> JobRecord:
        state = self._state
        job = job_from(report.spec, f"{cluster}/{name}", min(report.spec.job.submit_time, state.now), None)
        state.records[job.id] = record = JobRecord(
            job, name, cluster, managed=report.managed, cancelled_by=cancelled_by
        )
        state.store.save(record)
        return record

    def _is_stray(self, name: str) -> bool:
        """Whether it was created after its job had been cancelled or sent elsewhere."""
        if not name.startswith(NAME_PREFIX):
            return False
        ended = self._state.store.ended_job(name.removeprefix(NAME_PREFIX).partition("-")[0])
        return name in self._submitted or (ended is not None and ended.local_name == name)
