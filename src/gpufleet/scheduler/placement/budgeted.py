"""What starting on owned GPUs commits of a team's budget."""

from gpufleet.ledger.ledger import Ledger
from gpufleet.model.allocation import Allocation
from gpufleet.model.budget import Charge
from gpufleet.model.job import Job
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.placement.weighted_limits import types_for


def charge_anywhere(job: Job, shape: JobShape, ledger: Ledger, now: float) -> Charge:
    """At the price of the dearest type that the job could be given."""
    prices = ledger.budgets.prices
    price = max([prices.of_type(name) for name in types_for(shape)], default=0.0) if prices else 0.0
    return ledger.budgets.first_charge(job, now, price)


def charge_on(job: Job, allocation: Allocation, ledger: Ledger, now: float) -> Charge:
    return ledger.budgets.first_charge(job, now, ledger.budgets.prices.of(allocation, ledger.nodes))


def within_budgets(plan: PreemptionPlan, ledger: Ledger, now: float) -> bool:
    """Whether all of the plan's jobs can commit together."""
    with ledger.trial():
        return commit_budgets(plan, ledger, now)


def commit_budgets(plan: PreemptionPlan, ledger: Ledger, now: float) -> bool:
    """Each job commits for a start at any time until its victims have left and its links are ready."""
    wait = max([victim.job.grace for victim in plan.leaving], default=0.0)
    wait += max([each.wiring.setup for each in plan.starts.values() if each.wiring], default=0.0)
    for entry, allocation in plan.starts.items():
        charge = charge_on(entry.job, allocation, ledger, now)
        if ledger.budgets.limits_on(charge):
            charge = charge.ending(charge.until + wait)
            if ledger.budgets.shortfall(charge):
                return False
            ledger.budgets.commit((entry.job.id, True), charge)
    return True
