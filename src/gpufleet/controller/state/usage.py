"""What the runs of live jobs have used, for the record and for their teams' budgets."""

import math

from gpufleet.controller.records import JobRecord, Run
from gpufleet.controller.state.controller_state import ControllerState
from gpufleet.controller.storage.recovery import BUDGETS_HELD
from gpufleet.controller.storage.runs import PastRun
from gpufleet.ledger.weights import TypeWeights
from gpufleet.model.budget import Charge
from gpufleet.model.cloud import Bill
from gpufleet.model.events import FleetChanged
from gpufleet.model.units import GPU


def as_past_run(state: ControllerState, record: JobRecord, run: Run, until: float, lost: float = 0.0) -> PastRun:
    """As if it ended then. A job's wait begins when nothing but the queue keeps it, as in Slurm's accounting."""
    job, gpus, rental = record.job, record.job.request.gpus / GPU, run.rental
    eligible = max(job.submit_time, (record.report and record.report.eligible) or 0.0)
    waited = max(0.0, (record.first_start or run.since) - eligible) if run.has_run else None
    start = min(run.since, until) if run.has_run else until
    past = PastRun(
        job.id, job.submit_time, job.user, job.team, record.cluster, "", gpus, start, until, waited, lost, None
    )
    if rental:
        bill = rental.bill(state.now)
        past = past._replace(cluster=bill.cloud, gpu_type=rental.quote.gpu_type)
        return past._replace(
            hourly=bill.hourly, transfer=bill.transfer, billed_from=bill.start, billed_until=bill.until
        )
    types, prices = _gpu_types(state, record, run), state.ledger.budgets.prices
    is_priced = all(map(prices.covers, types))
    hourly = gpus * sum(map(prices.of_type, types)) / len(types) if is_priced else None
    return past._replace(gpu_type=types[0] if len(set(types)) == 1 else "", hourly=hourly)


def running_runs(state: ControllerState) -> list[PastRun]:
    """Up to now."""
    runs = ((record, record.real_run) for record in state.records.values())
    return [as_past_run(state, record, run, state.now) for record, run in runs if run and (run.has_run or run.rental)]


def record_run(state: ControllerState, record: JobRecord, run: Run, until: float, lost: float, goes_on: bool) -> None:
    """The scheduler would charge the budget until it hears of the end, which may be much later.

    If the job `goes_on` in another run from `until`, that one may cover all of this one's time.
    """
    past = None
    if run.rental or (run.has_run and not (goes_on and until <= run.since)):
        state.store.add_run(past := as_past_run(state, record, run, until, lost))
    state.ledger.budgets.close(record.id, past and _charge(past, state.ledger.budgets.prices))


def load_budgets(state: ControllerState) -> None:
    """Work out what the teams have spent in their present periods, also before they had budgets."""
    budgets = state.ledger.budgets
    budgets.restored_at = state.store.get(BUDGETS_HELD, None) or -math.inf
    if budgets:
        since = min(limit.budget.period_at(state.now, budgets.epoch)[0] for limit in budgets.limits)
        budgets.set_past(_charge(run, budgets.prices) for run in state.store.runs_since(since))


def release_budgets(state: ControllerState) -> None:
    """End the hold that a restore has placed."""
    state.store.set(BUDGETS_HELD, None)
    load_budgets(state)
    state.events.add(FleetChanged([]))  # so that the waiting jobs are tried again


def _charge(run: PastRun, prices: TypeWeights) -> Charge:
    hourly = run.gpus * prices.of_type(run.gpu_type) if run.hourly is None else run.hourly
    bill = Bill(run.cluster, run.billed_from or run.start, run.billed_until or run.until, hourly, run.transfer)
    return Charge(run.team, run.gpus, run.start, run.until, bill)


def _gpu_types(state: ControllerState, record: JobRecord, run: Run) -> list[str]:
    """Of each of its GPUs. A node that is gone has no type any more."""
    types: list[str] = []
    for task in run.tasks:
        if node := state.ledger.named.get((record.cluster, task.node)):
            devices = task.devices or range(-(-task.gpus // GPU))
            types += [node.spec.devices[device].type for device in devices if device < node.size]
    return types or [""]
