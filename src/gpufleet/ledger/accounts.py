"""The GPUs that are rented, and the money that is spent or committed."""

import math
from collections import Counter
from collections.abc import Iterable

from gpufleet.ledger.transaction import Transaction
from gpufleet.model.cloud import Bill, Cloud, Quote, Rental, SpendingCap
from gpufleet.model.units import GPU


class CloudAccounts:
    """Money counts in the period in which the machines run. Without a cap nothing needs to be committed."""

    def __init__(self, clouds: tuple[Cloud, ...], cap: SpendingCap | None, transaction: Transaction) -> None:
        self.clouds = clouds
        self.cap = cap
        self.rented: Counter[str] = Counter()  # GPUs, by cloud
        self.down: set[str] = set()  # the clouds that take nothing new
        self.charged: dict[int, float] = {}  # by period, spent and committed
        self.bills: list[Bill] = []  # of the rentals that have ended
        self._transaction = transaction

    def has_room(self, quote: Quote) -> bool:
        if quote.cloud.name in self.down:
            return False
        capacity = quote.cloud.capacity
        return capacity is None or self.rented[quote.cloud.name] + quote.gpus <= capacity * GPU

    def charged_at(self, now: float) -> float:
        """Spent and committed in the present period."""
        return self.charged.get(int(now // self.cap.period), 0.0) if self.cap else 0.0

    def next_period(self, now: float) -> float:
        return (now // self.cap.period + 1) * self.cap.period if self.cap else math.inf

    def open(self, quote: Quote, now: float, seconds: float) -> Rental | None:
        """Rent for that long to begin with, unless that would pass the cap."""
        bill = quote.bill(now, now + seconds)
        if not self._commit(bill):
            return None
        self._count(quote.cloud.name, quote.gpus)
        return Rental(quote, now, bill.until if self.cap else math.inf)

    def renew(self, rental: Rental, seconds: float) -> bool:
        quote, until = rental.quote, rental.paid_until + seconds
        if not self._commit(Bill(quote.cloud.name, rental.paid_until, until, quote.hourly)):
            return False
        self._transaction.remember(rental, "paid_until")
        rental.paid_until = until
        return True

    def close(self, rental: Rental, now: float) -> None:
        """What was committed and not used comes back. Time past the commitment is charged, whatever the cap."""
        bill, paid_until = rental.bill(now), rental.paid_until
        self._count(bill.cloud, -rental.quote.gpus)
        difference = Bill(bill.cloud, min(bill.until, paid_until), max(bill.until, paid_until), bill.hourly)
        self._set_charged(self._charged_with(difference, math.copysign(1, bill.until - paid_until)))
        self.bills.append(bill)
        if self._transaction.undo is not None:
            self._transaction.undo.append((list.__delitem__, self.bills, -1))

    def adopt(self, rental: Rental, now: float) -> None:
        """Machines that were rented before are paid for up to now at least, whatever the cap."""
        self._count(rental.quote.cloud.name, rental.quote.gpus)
        self._charge_until_now(rental, now)

    def reset(self, cap: SpendingCap | None, bills: Iterable[Bill], rentals: Iterable[Rental], now: float) -> None:
        """Work out the charges anew for this cap, from the `bills` of the past and the `rentals` that are open."""
        self.cap, self.bills, self.charged = cap, list(bills), {}
        for bill in self.bills:
            if cap and bill.until >= now - cap.period:  # earlier periods no longer limit anything
                self.charged = self._charged_with(bill)
        for rental in rentals:
            self._charge_until_now(rental, now)

    def _charge_until_now(self, rental: Rental, now: float) -> None:
        bill = rental.bill(rental.paid_until if now < rental.paid_until < math.inf else now)
        rental.paid_until = bill.until if self.cap else math.inf
        self._set_charged(self._charged_with(bill))

    def _commit(self, bill: Bill) -> bool:
        charged, cap = self._charged_with(bill), self.cap
        if cap and any(charged[period] > cap.amount for period, _ in bill.by_period(cap.period)):
            return False
        self._set_charged(charged)
        return True

    def _charged_with(self, bill: Bill, sign: float = 1) -> dict[int, float]:
        charged = self.charged.copy()
        for period, cost in bill.by_period(self.cap.period) if self.cap else ():
            charged[period] = charged.get(period, 0.0) + sign * cost
        return charged

    def _set_charged(self, charged: dict[int, float]) -> None:
        self._transaction.remember(self, "charged")
        self.charged = charged

    def _count(self, cloud: str, gpus: int) -> None:
        self.rented[cloud] += gpus
        if self._transaction.undo is not None:
            self._transaction.undo.append((self._count, cloud, -gpus))
