"""Team quotas: who may start, who goes first, and who may stop whom.

A team is guaranteed its quota and may borrow idle GPUs up to its limit. A team that the fleet does not
list has no guarantee, so it always borrows. A job counts against its team from the moment that room is
held for it until it is told to stop: a waiting job uses no quota.
"""

from collections import Counter
from collections.abc import Iterable

from gpufleet.model.fleet import Team
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GPU
from gpufleet.policy.queue import Entry


class Quotas:
    def __init__(self, teams: Iterable[Team]) -> None:
        self.held: Counter[str] = Counter()
        self._quota = Counter({team.name: team.quota for team in teams})
        self._limit = {team.name: team.limit for team in teams if team.limit is not None}
        self._charged: set[Entry] = set()

    def charge(self, entry: Entry) -> None:
        if entry not in self._charged:
            self._charged.add(entry)
            self.held[entry.job.team] += entry.job.request.gpus

    def discharge(self, entry: Entry) -> None:
        if entry in self._charged:
            self._charged.remove(entry)
            self.held[entry.job.team] -= entry.job.request.gpus

    def would_borrow(self, entry: Entry) -> bool:
        """Whether starting this waiting job takes its team past its quota."""
        return self.held[entry.job.team] + entry.job.request.gpus > self._quota[entry.job.team]

    def over_limit(self, entry: Entry) -> Reason | None:
        team, gpus = entry.job.team, entry.job.request.gpus
        if team in self._limit and self.held[team] + gpus > self._limit[team]:
            return Reason(Cause.TEAM_LIMIT, gpus / GPU, self._limit[team] / GPU, team)
        return None

    def claim(self, entry: Entry, victim: Entry) -> Cause | None:
        """The right of a waiting job to stop a running one. `OUTRANKED` leaves it to their ranks."""
        theirs = victim.job.team
        if self._quota and theirs != entry.job.team:
            if self.held[theirs] <= self._quota[theirs]:
                return None
            if not self.would_borrow(entry):
                return Cause.RECLAIMED
        if victim.job.priority == entry.job.priority:
            return Cause.OUTRANKED
        return Cause.PRIORITY if victim.job.priority < entry.job.priority else None

    def guaranteed_among(self, entry: Entry, victims: list[Entry]) -> list[Entry]:
        """The victims whose team would borrow nothing any more, once the smaller victims had been stopped."""
        held, guaranteed = self.held.copy(), []
        for victim in sorted(victims, key=lambda victim: victim.job.request.gpus) if self._quota else ():
            team = victim.job.team
            if team != entry.job.team and victim in self._charged:
                if held[team] <= self._quota[team]:
                    guaranteed.append(victim)
                held[team] -= victim.job.request.gpus
        return guaranteed
