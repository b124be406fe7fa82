"""How fast running jobs go, given who shares their links. Only jobs whose links have changed are looked at."""

from collections.abc import Sequence

from gpufleet.fabric.contention import crowding, speed
from gpufleet.fabric.links import Links
from gpufleet.ledger.nodes import NodeState
from gpufleet.model.wiring import Flows
from gpufleet.scheduler.features.base import Feature
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.view import SchedulerView


class LinkSpeeds(Feature):
    def attach(self, state: SchedulerView) -> None:
        super().attach(state)
        self._senders: dict[Links, dict[Entry, Flows]] = {
            cluster.links: {} for cluster in state.ledger.clusters.values() if cluster.links
        }

    def senders_on(self, links: Links, mask: int) -> list[Entry]:
        return [entry for entry, flows in self._senders.get(links, {}).items() if flows.mask & mask]

    def on_start(self, entry: Entry) -> None:
        if sending := self._sending(entry):
            links, flows = sending
            self._senders[links][entry] = flows
            links.touched |= flows.mask  # it may have been booked passes ago, as a nomination

    def on_leave(self, entry: Entry) -> None:
        if sending := self._sending(entry):
            del self._senders[sending[0]][entry]

    def on_fleet_changed(self, nodes: Sequence[NodeState]) -> None:
        senders = [entry for each in self._senders.values() for entry in each]
        self.attach(self.state)
        for entry in senders:
            self.on_start(entry)
            if not entry.allocation.wiring:  # its links are no longer known
                self.jobs.set_speed(entry, 1.0)

    def update_speeds(self) -> None:
        for links, senders in self._senders.items():
            if links.touched:
                for entry in self.senders_on(links, links.touched):
                    self.jobs.set_speed(entry, speed(entry.job.comm_share, crowding(senders[entry], links)))
                links.touched = 0

    def _sending(self, entry: Entry) -> tuple[Links, Flows] | None:
        wiring = entry.allocation.wiring
        if not wiring or not wiring.sends:
            return None
        links = self.state.ledger.cluster_of(entry.allocation).links
        return (links, wiring.flows) if links and wiring.flows else None
