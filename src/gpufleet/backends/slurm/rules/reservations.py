"""Slurm starts no job on a node that will be reserved before the job's time limit ends."""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import UTC, datetime

from gpufleet.backends.slurm.client.cluster import Reservation
from gpufleet.backends.slurm.client.squeue import SqueueRow
from gpufleet.backends.slurm.rules.ruling import Ruling
from gpufleet.model.units import DAY
from gpufleet.translate.slurm.values import parse_duration

_NO_LIMIT = 365 * DAY  # as Slurm counts it
_TO_START = 5.0  # seconds from a poll until Slurm starts the job


class ComingReservations:
    def __init__(self, reservations: Sequence[Reservation], now: float) -> None:
        self._ahead = [each.start - now - _TO_START for each in reservations]
        self._rulings: list[Ruling | None] = [None]  # for a job that would meet that many of them
        nodes: frozenset[str] = frozenset()
        for each in reservations:
            nodes |= each.nodes
            reserved = f"reserved for {each.name}, at {datetime.fromtimestamp(each.start, UTC):%Y-%m-%d %H:%M} UTC"
            why = f"it could not end before its nodes are {reserved}"
            self._rulings.append(Ruling(why, nodes, f"it cannot use the nodes that will be {reserved}"))
        self._by_limit: dict[tuple[str, str], Ruling | None] = {}

    def ruling(self, row: SqueueRow) -> Ruling | None:
        if (key := (row.least_time, row.time_limit)) not in self._by_limit:
            limit = parse_duration(row.least_time) or parse_duration(row.time_limit) or _NO_LIMIT
            self._by_limit[key] = self._rulings[bisect_left(self._ahead, limit)]
        return self._by_limit[key]
