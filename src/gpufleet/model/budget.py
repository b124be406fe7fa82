"""What a team may use in a period, and what one run of a job counts against that."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from gpufleet.model.cloud import Bill
from gpufleet.model.dates import calendar_period
from gpufleet.model.units import DAY, HOUR

MONTHS_IN = {"month": 1, "quarter": 3, "year": 12}
LONGEST_PERIOD = 366 * DAY
_LONGEST = {"month": 31 * DAY, "quarter": 92 * DAY, "year": LONGEST_PERIOD}

Period = tuple[float, float]
"""Its start and its end."""


class Unit(StrEnum):
    GPU_HOURS = "gpu_hours"
    MONEY = "money"


@dataclass(frozen=True, slots=True)
class Budget:
    """`period` is a key of `MONTHS_IN`, for the calendar in UTC, or else seconds that count from time 0.

    A job that may be stopped commits `lease` seconds at a time. With `stop_any_job`, so does a job that has no time
    limit and loses its work when it is stopped.
    """

    gpu_hours: float | None = None
    money: float | None = None
    period: str | float = "month"
    lease: float = HOUR
    stop_any_job: bool = False
    currency: str = "USD"

    @property
    def amounts(self) -> list[tuple[Unit, float]]:
        given = (Unit.GPU_HOURS, self.gpu_hours), (Unit.MONEY, self.money)
        return [(unit, amount) for unit, amount in given if amount is not None]

    @property
    def longest_period(self) -> float:
        return _LONGEST[self.period] if isinstance(self.period, str) else self.period

    def period_at(self, time: float, epoch: float) -> Period:
        """`epoch` is the Unix time of time 0."""
        if not isinstance(self.period, str):
            number = time // self.period
            number += (number + 1) * self.period <= time  # the division may round down
            return number * self.period, (number + 1) * self.period
        start, end = calendar_period(int((epoch + time) // DAY), MONTHS_IN[self.period])
        if end - epoch <= time:  # and so may the sum
            start, end = calendar_period(int(end // DAY), MONTHS_IN[self.period])
        return start - epoch, end - epoch

    def periods(self, start: float, until: float, epoch: float) -> Iterator[Period]:
        """Those that this time touches: one at least."""
        yield (period := self.period_at(start, epoch))
        while period[1] < until:
            yield (period := self.period_at(period[1], epoch))


@dataclass(frozen=True, slots=True)
class Charge:
    """A team holds so many whole `gpus` from `start` until `until`, and pays `bill` for them."""

    team: str
    gpus: float
    start: float
    until: float
    bill: Bill  # a rental's begins before the machines are up
    billing_minimum: float = 0.0

    def ending(self, time: float) -> "Charge":
        bill = self.bill._replace(until=max(time, self.bill.start + self.billing_minimum))
        return Charge(self.team, self.gpus, self.start, time, bill, self.billing_minimum)

    def counts_in(self, unit: Unit) -> bool:
        return bool(self.gpus if unit is Unit.GPU_HOURS else self.bill.hourly or self.bill.transfer)

    def within(self, unit: Unit, start: float, end: float) -> float:
        """What falls in this time. A transfer counts when the machines are ordered."""
        if unit is Unit.GPU_HOURS:
            return self.gpus * max(0.0, min(self.until, end) - max(self.start, start)) / HOUR
        bill = self.bill
        since = max(bill.start, start)
        transfer = bill.transfer if start <= bill.start < end else 0.0
        return Bill(bill.cloud, since, max(since, min(bill.until, end)), bill.hourly, transfer).cost
