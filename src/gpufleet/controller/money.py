"""What has been spent, as the database has it."""

from collections import defaultdict
from collections.abc import Iterable

from gpufleet.controller.journal import Journal
from gpufleet.ledger.accounts import Accounts
from gpufleet.model.cloud import Rental


class Money:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._bills = journal.bills()

    def settle(self, job: str, rental: Rental, end: float) -> float:
        """The machines have been given back. Returns what they cost."""
        bill = rental.bill(end)
        self._bills.append(bill)
        self._journal.add_bill(job, bill)
        return bill.cost

    def spent(self, rentals: Iterable[Rental], now: float) -> defaultdict[str, float]:
        """By cloud, with the `rentals` that are still open."""
        spent = defaultdict[str, float](float)
        for bill in [*self._bills, *(rental.bill(now) for rental in rentals)]:
            spent[bill.cloud] += bill.cost
        return spent

    def restore(self, accounts: Accounts, now: float) -> None:
        """Charge fresh accounts. An open rental is charged when its job is adopted."""
        accounts.reset(accounts.cap, self._bills, (), now)
