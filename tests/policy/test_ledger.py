import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.ledger.ledger import Ledger
from gpufleet.model.allocation import Allocation, TaskAllocation, TaskRequest
from gpufleet.model.cloud import Cloud, Quote, SpendingCap
from gpufleet.model.fleet import Queue
from gpufleet.model.job import Job, Request
from gpufleet.model.units import CPU, DAY, GPU, HOUR

from support.build import fleet_of
from support.invariants import check_ledger, snapshot
from support.strategies import fleets

TASKS = [
    TaskRequest(1, GPU, 0, 0),
    TaskRequest(4, GPU, CPU, 5),
    TaskRequest(1, 300, CPU, 0),
    TaskRequest(1, 700, 0, 0),
    TaskRequest(0, GPU, CPU, 9),
]


def shuffle_bookings(ledger, held, random, steps):
    for step in range(steps):
        node, task = random.choice(ledger.nodes), random.choice(TASKS)
        if held and random.random() < 0.4:
            ledger.release(held.pop(random.randrange(len(held))))
        elif node.fits(task):
            held.append(Allocation((node.allocate(f"job{step}", task),)))
            ledger.book(held[-1])
        check_ledger(ledger)


@given(fleets(), st.randoms(use_true_random=True))
def test_scenario_8_an_abandoned_trial_leaves_the_ledger_exactly_as_before(fleet, random):
    ledger, held = Ledger(fleet), []
    shuffle_bookings(ledger, held, random, 25)
    ledger.set_up(ledger.nodes[0], up=random.random() < 0.5)
    before = snapshot(ledger)
    with ledger.trial():
        shuffle_bookings(ledger, held, random, 10)
        outer = snapshot(ledger)
        with ledger.trial():
            shuffle_bookings(ledger, held.copy(), random, 10)
        assert snapshot(ledger) == outer
        shuffle_bookings(ledger, held, random, 10)
    assert snapshot(ledger) == before


def test_a_trial_that_raises_is_undone_too():
    ledger = Ledger(fleet_of([8]))
    before = snapshot(ledger)

    def fail_midway():
        with ledger.trial():
            ledger.book(Allocation((ledger.nodes[0].allocate("a", TASKS[0]),)))
            raise KeyError

    with pytest.raises(KeyError):
        fail_midway()
    assert snapshot(ledger) == before


def test_usage_above_capacity_is_held_and_a_gpu_is_idle_only_once_everyone_has_left():
    ledger = Ledger(fleet_of([1], cpus=4 * CPU))
    first, second = (Allocation((TaskAllocation(name, 0, (0,), GPU, 3 * CPU, 0),)) for name in "ab")
    ledger.book(first)
    ledger.book(second)
    assert (ledger.nodes[0].used, ledger.nodes[0].cpus) == ([2 * GPU], -2 * CPU)
    ledger.release(first)
    assert not ledger.nodes[0].fits(TaskRequest(1, 1, 0, 0))
    ledger.release(second)
    assert ledger.nodes[0].fits(TaskRequest(1, GPU, 4 * CPU, 0))


def test_a_trial_rolls_back_quota_and_money_with_the_nodes():
    cloud = Cloud("cloud", 2.0)
    ledger = Ledger(fleet_of([8], [Queue("red")], clouds=[cloud], cap=SpendingCap(100, DAY)))
    accounts, quote = ledger.accounts, Quote(cloud, "", 0, GPU, False, 2.0, 1.0)
    first = accounts.open(quote, 0.0, HOUR)

    def books():
        return +ledger.quotas.held, +accounts.rented, accounts.charged.copy(), accounts.bills.copy(), first.paid_until

    before = books()
    with ledger.trial():
        ledger.quotas.set_charged(Job("a", 0.0, Request.simple(GPU), team="red"), True)
        accounts.renew(first, HOUR)
        accounts.close(accounts.open(quote, 0.0, HOUR), 60.0)
        accounts.open(quote, 0.0, HOUR)
        assert all(now != then for now, then in zip(books(), before, strict=True))
    assert books() == before
