"""What the sites say: it finds or makes the record of each job with news, and marks that to be looked at."""

import logging
from functools import partial

from gpufleet.backends.base import NAME_PREFIX, JobReport, Report
from gpufleet.controller.admission import job_from
from gpufleet.controller.desk import Desk
from gpufleet.controller.record import Record
from gpufleet.controller.site import Order, Site
from gpufleet.model.events import CloudChanged

log = logging.getLogger("gpufleet.live")


class Hearing:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._submitted = {record.name: record for record in desk.records.values() if record.submission}

    def expect(self, record: Record) -> None:
        """A site will know this submitted job by its name."""
        self._submitted[record.name] = record

    def hear(self, site: Site) -> bool:
        """Take in the site's answers, and return whether its nodes need another look."""
        desk, before, trouble = self._desk, site.report, site.trouble
        while site.answers:
            answer = site.answers.popleft()
            site.heard, site.trouble, site.report = True, answer.trouble, answer.report or site.report
            for order, fault in answer.outcomes:
                order.then(fault)
        flipped = bool(trouble) != bool(site.trouble)
        if site.trouble and site.trouble != trouble:
            log.warning("%s does not answer: %s", site.name, site.trouble, extra={"cluster": site.name})
        elif flipped:
            log.info("%s answers", site.name, extra={"cluster": site.name})
        if flipped:
            desk.due |= dict.fromkeys(record for record in desk.records.values() if record.site == site.name)
            desk.events += [CloudChanged(cloud, not site.trouble) for cloud in site.backend.setup.clouds]
        if site.report and site.report is not before:
            self._compare(site, before, site.report)
        return flipped or (before.nodes if before else ()) != site.nodes

    def _compare(self, site: Site, before: Report | None, report: Report) -> None:
        desk, earlier = self._desk, before.jobs if before else {}
        news = [name for name, job in report.jobs.items() if (old := earlier.get(name)) is not job and old != job]
        if len(news) > 1:
            news.sort(key=lambda name: report.jobs[name].spec.job.submit_time)
        for name in [*news, *(earlier.keys() - report.jobs.keys())]:
            record, job = self._record_of(site, name), report.jobs.get(name)
            if record is None and job and (record := self._meet(site, name, job)):
                record.is_news = before is not None
            if record:
                desk.due[record] = None

    def _record_of(self, site: Site, name: str) -> Record | None:
        record = self._submitted.get(name)
        if record and record.id not in self._desk.records:
            del self._submitted[name]
        elif record and record.held and not record.delivered:  # it was sent here after the backup was made
            record.site = site.name
            return record
        elif record and record.site == site.name:
            return record
        return self._desk.records.get(f"{site.name}/{name}")

    def _meet(self, site: Site, name: str, report: JobReport) -> Record | None:
        desk = self._desk
        if report.phase.ended:
            desk.notices[site.name][name] = partial(site.backend.forget, name)
        elif report.managed and self._is_stray(name):
            if not desk.settings.shadow:
                desk.orders[site.name].append(Order(partial(site.backend.cancel, name), lambda fault: None))
            if report.tasks:
                return self._record(site, name, report, cancelled_by="gpufleet, as a stray copy")
        else:
            return self._record(site, name, report)
        return None

    def _record(self, site: Site, name: str, report: JobReport, cancelled_by: str = "") -> Record:
        job = job_from(report.spec, f"{site.name}/{name}", min(report.spec.job.submit_time, self._desk.now), None)
        record = self._desk.records[job.id] = Record(
            job, name, site.name, managed=report.managed, cancelled_by=cancelled_by
        )
        self._desk.journal.save(record)
        return record

    def _is_stray(self, name: str) -> bool:
        """A delivery that landed after its job had been cancelled or sent elsewhere."""
        if not name.startswith(NAME_PREFIX):
            return False
        ended = self._desk.journal.ended_job(name.removeprefix(NAME_PREFIX).partition("-")[0])
        return name in self._submitted or (ended is not None and ended.local_name == name)
