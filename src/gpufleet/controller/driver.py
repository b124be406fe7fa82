"""The live driver: reports become events for the pass, and its decisions become orders.

It has no thread, clock or I/O with clusters of its own: `turn` is given the time, and talks to `Site`s.
"""

import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

from gpufleet.backends.base import NAME_PREFIX, JobSpec, Phase, Submission
from gpufleet.backends.errors import DiskFullError, UnreachableError
from gpufleet.controller.admission import job_from
from gpufleet.controller.atlas import Atlas
from gpufleet.controller.describe import listed, reason_of
from gpufleet.controller.desk import Desk, Settings
from gpufleet.controller.follow import Follower
from gpufleet.controller.hearing import Hearing
from gpufleet.controller.journal import Journal
from gpufleet.controller.record import Record
from gpufleet.controller.recovery import RENTING_HELD
from gpufleet.controller.runs import Runs
from gpufleet.controller.shadow import Shadow
from gpufleet.controller.site import Site
from gpufleet.controller.stops import Stops
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.model.decisions import Blocked, Burst, Decision, Move, Preempt, Queued, Reject, Renew, Start, WakeAt
from gpufleet.model.events import Adopted, Cancelled, CloudChanged, Finished, Stopped
from gpufleet.model.units import DAY
from gpufleet.policy import registry
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.view import SchedulerOptions

log = logging.getLogger("gpufleet.live")

_JOBS_LEARNED_FROM, _JOBS_IN_THE_MIX = 50_000, 2_000
_BETWEEN_REBUILDS = 1.0
_PLANS_GET = 60.0  # seconds to finish, before a rebuild drops them
_OLDEST_PASS = 7 * DAY  # a pass keeps every request that it has ever seen


class Driver:
    def __init__(self, settings: Settings, journal: Journal, sites: Mapping[str, Site]) -> None:
        self.desk = desk = Desk(settings, journal, sites)
        self.ready = False  # every site has answered or failed once, and there is a pass
        self.pass_seconds = 0.0
        self.shadow = Shadow(desk)
        self._runs, self._stops = Runs(desk), Stops(desk)
        self._follower = Follower(desk, self._runs, self._stops, self.shadow)
        self._built_at = self._stale_since = self._wake_at = math.inf
        self._lines: defaultdict[int, set[Record]] = defaultdict(set)
        self._to_tell: dict[Record, None] = {}
        self._hearing = Hearing(desk)

    def turn(self, now: float) -> float:
        """Returns when the next turn is needed, if no site answers before."""
        desk = self.desk
        desk.now = max(desk.now, now)  # the clock of the wall can step back, and the pass's must not

        # 1. Hear from the sites.
        for site in desk.sites.values():
            if self._hearing.hear(site) and self.ready:
                self._review_nodes(site)
        if not all(site.heard for site in desk.sites.values()):
            return math.inf
        # 2. Build the pass anew if the fleet is no longer the one that it knows.
        if not self.ready or desk.now >= self._rebuild_at():
            self._rebuild()
        # 3. Follow each job that has news, step the pass, and take its decisions; until all agree.
        desk.ring()
        self._stops.review()
        while desk.due or desk.events or self._wake_at <= desk.now:
            due, desk.due = desk.due, {}
            for record in due:
                if desk.records.get(record.id) is record:
                    self._follower.follow(record)
                    self._to_tell[record] = None
            if desk.events or desk.found or self._wake_at <= desk.now:
                self._step()
            self._stops.review()
        self._tell_reasons()
        # 4. Write it down. Only then act on it.
        self._commit()
        self._send_orders()
        return min(self._wake_at, desk.next_alarm(), self._rebuild_at())

    def _commit(self) -> None:
        desk, was_full = self.desk, self.desk.disk_full
        try:
            desk.journal.commit()
            desk.disk_full = False
        except DiskFullError as error:
            desk.disk_full = True
            if not was_full:
                log.error("%s Until then no job is accepted or started.", error)
        if desk.disk_full != was_full:
            desk.due |= dict.fromkeys(desk.records.values())
            if was_full:
                log.info("the disk has room again")

    def _send_orders(self) -> None:
        """On a full disk jobs can still be stopped. Clusters are not told to forget endings that are not recorded."""
        desk = self.desk
        for name, site in desk.sites.items():
            if not desk.disk_full and (notices := desk.notices.pop(name, None)):
                site.post(notices)
            orders = []
            for order in desk.orders.pop(name, ()):
                if desk.disk_full and order.needs_commit:
                    order.then(UnreachableError("the service's disk is full"))
                else:
                    orders.append(order)
            if orders:
                site.give(orders)

    def draft(self, submission: Submission, asks: dict[str, JobSpec], id: str = "") -> Record:
        """The record that this job would have. Its name is unlike any that a restored backup has forgotten."""
        desk = self.desk
        id = id or str(desk.journal.get("last_job", 0) + 1)
        job = job_from(next(iter(asks.values())), id, desk.now, submission)
        name = f"{NAME_PREFIX}{id}-{secrets.token_hex(4)}"
        return Record(job, name, submission=submission, delivered=False, asks=asks, read_at=desk.now)

    def accept(self, draft: Record) -> str:
        """It is on disk when this returns."""
        desk = self.desk
        desk.journal.add_job(draft, desk.now)
        desk.records[draft.id] = draft
        self._hearing.expect(draft)
        desk.due[draft] = None
        return draft.id

    def release(self, records: Sequence[Record], renting: bool) -> None:
        """End the holds that a restore has placed."""
        desk = self.desk
        for record in records:
            record.held = False
            desk.journal.save(record)
            desk.journal.note(desk.now, record, "released", "released by an administrator")
        if renting:
            desk.journal.set(RENTING_HELD, False)
        desk.due |= dict.fromkeys(desk.records.values())

    def drain(self, cluster: str, node: str, drained: bool) -> None:
        desk = self.desk
        (desk.drained.add if drained else desk.drained.discard)((cluster, node))
        desk.journal.set("drained", sorted(desk.drained))
        desk.due |= dict.fromkeys(record for record in desk.records.values() if record.site == cluster and record.run)
        self._review_nodes(desk.sites[cluster])

    def _review_nodes(self, site: Site) -> None:
        desk = self.desk
        desk.events += desk.atlas.changes(site.name, site.nodes, site.trouble, desk.drained)
        if desk.atlas.stale:
            self._stale_since = min(self._stale_since, desk.now)

    # The pass.

    def _rebuild_at(self) -> float:
        wanted = min(max(self._stale_since, self._built_at + _BETWEEN_REBUILDS), self._built_at + _OLDEST_PASS)
        return wanted + _PLANS_GET if self.desk.scheduler.state.plans else wanted

    def _rebuild(self) -> None:
        """What was learned and spent carries over. Every job is then found again, in order of arrival."""
        desk, settings = self.desk, self.desk.settings
        if self.ready and desk.events:
            self._step()  # or the estimator would never hear of these ends
        atlas = Atlas(settings.fleet, {name: site.nodes for name, site in desk.sites.items()})
        stages = registry.build(settings.recipe, desk.scheduler.state.estimator if self.ready else None)
        # Expected starts need estimates under any policy.
        options = SchedulerOptions("any", settings.restart_cost, settings.seed, settings.delay_budget, learns=True)
        scheduler = Scheduler(atlas.fleet, stages, options)
        scheduler.apply(desk.now, ())
        desk.begin_with(scheduler, atlas)
        past = [] if self.ready else desk.journal.finished(_JOBS_LEARNED_FROM)
        for index, (job, duration) in enumerate(past):
            scheduler.learn_from(job, duration, counts_as_demand=len(past) - index <= _JOBS_IN_THE_MIX)
        for record in desk.records.values():
            record.known_as, record.rejected, record.read_at = None, None, 0.0
            if (run := record.run) and run.imagined:
                record.run = None
            elif run and not run.told_to_stop and not run.failed:
                run.leaving = ""
            elif run is None:
                record.avoids.clear()
            if run and run.deadline == math.inf and record.site in desk.sites:
                self._runs.set_deadline(record, run)
        self.ready, self._built_at, self._stale_since, self._wake_at = True, desk.now, math.inf, math.inf
        self._lines.clear()
        for site in desk.sites.values():
            self._review_nodes(site)
            desk.events += [CloudChanged(cloud, False) for cloud in site.backend.setup.clouds if site.trouble]
        # Rented jobs that have left are billed first, so that only the others are charged until now.
        desk.due = {}
        for record in [record for record in desk.records.values() if record.run and record.run.rental]:
            self._follower.follow(record)
        desk.found.clear()
        desk.money.restore(scheduler.state.ledger.accounts, desk.now)
        desk.due = dict.fromkeys(desk.records.values())
        if atlas.fleet.gpus:
            desk.journal.set("fleet", fleet_as_yaml(atlas.fleet))

    def _step(self) -> None:
        desk, began = self.desk, time.perf_counter()
        events, desk.events = desk.events + self._found(), []
        if self._wake_at <= desk.now:
            self._wake_at = math.inf
        for decision in desk.scheduler.step(desk.now, events):
            self._take(decision)
        desk.journal.counts["passes"] += 1
        self.pass_seconds += time.perf_counter() - began

    def _found(self) -> list[Adopted]:
        """Devices are chosen on the ledger as it will be once the leaving jobs have left. Named ones go first."""
        desk, events = self.desk, []
        records, desk.found = desk.found, []
        if not records:
            return []
        state = desk.scheduler.state
        with state.ledger.trial():
            for gone in {event.job for event in desk.events if isinstance(event, Finished | Cancelled | Stopped)}:
                if entry := state.entries.get(gone):
                    state.ledger.release(entry.allocation)
            for record in sorted(records, key=lambda each: not (each.run and any(s.devices for s in each.run.seats))):
                run, job = record.run, desk.as_the_pass_sees(record)
                assert run
                allocation = desk.atlas.seat(job, record.site, run, state.ledger)
                if allocation.tasks or allocation.rental:
                    record.known_as, record.rejected = job, None
                    events.append(Adopted(job, allocation, run.since, record.runs - 1, record.progress))
        return events

    def _take(self, decision: Decision) -> None:
        desk = self.desk
        match decision:
            case Start() | Burst():
                record = desk.records[decision.job]
                self._runs.begin(record, desk.scheduler.state.entries[record.id].allocation)
                if desk.settings.shadow:
                    self.shadow.would_start(record)
            case Renew():
                desk.journal.save(desk.records[decision.job])
                desk.due[desk.records[decision.job]] = None
            case Preempt() | Move():
                self._stop(desk.records[decision.job], decision)
            case Reject():
                record = desk.records[decision.job]
                assert record.known_as
                record.rejected = record.known_as, decision.reason
                record.known_as = None
                self._to_tell[record] = None
            case Queued():
                record = desk.records[decision.job]
                self._lines[decision.request_class].add(record)
                self._to_tell[record] = None
            case Blocked():
                waiting = self._lines[decision.request_class]
                waiting -= {record for record in waiting if record.run or not record.known_as}
                self._to_tell |= dict.fromkeys(waiting)
            case WakeAt():
                self._wake_at = decision.time

    def _stop(self, record: Record, decision: Preempt | Move) -> None:
        desk, run = self.desk, record.run
        assert run
        state, kind, what = desk.scheduler.state, "preempt", f"stop: {decision.reason}"
        if isinstance(decision, Move):
            kind, what = (
                "move",
                f"move to {listed([seat.node for seat in desk.atlas.seats_of(decision.to.tasks)])}: {decision.reason}",
            )
        plan = next(plan for plan in state.plans if state.entries[record.id] in plan.leaving)
        run.leaving, run.fellows = str(decision.reason), [desk.records[entry.job.id] for entry in plan.leaving]
        desk.due[record] = None
        if desk.settings.shadow:
            self.shadow.would_stop(record, what)
            self._stops.give_up(record, "")
        else:
            desk.journal.note(desk.now, record, kind, f"is to {what}")

    def _tell_reasons(self) -> None:
        desk = self.desk
        records, self._to_tell = self._to_tell, {}
        for record in () if desk.settings.shadow else records:
            if record.report and record.managed and record.phase in (Phase.WAITING, Phase.HELD) and not record.orders:
                cause, sentence = reason_of(desk, record)
                # The pass's numbers change with every start, so of its reasons only a new cause is news.
                if (news := cause if record.known_as else sentence) != record.told and record.id in desk.records:
                    record.told = news
                    desk.notices[record.site][record.name] = partial(
                        desk.sites[record.site].backend.set_pending_reason, record.name, sentence
                    )
