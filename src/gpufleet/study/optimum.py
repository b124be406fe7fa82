"""The least that any schedule could pay a cloud within a delay budget, found by integer programming."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import highspy
import numpy as np

from gpufleet.formats.run import VERSION
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job
from gpufleet.model.units import GPU
from gpufleet.replay.options import checked_options
from gpufleet.replay.workload import arrange, jobs_of
from gpufleet.scheduler.features.cloud_offers import CloudOffers
from gpufleet.study.inputs import FleetLike, TraceLike, as_fleet, as_trace

_MOST_STARTS = 50_000  # jobs times nodes times the moments at which each could start

Variable = Any


def optimum(
    trace: TraceLike, fleet: FleetLike, *, delay_budget: float = 0.05, time_limit: float = 60.0
) -> dict[str, Any]:
    """The best schedule in hindsight that stops no job, for a few dozen jobs on one cluster of equal nodes.

    It counts GPUs alone and pays on-demand prices, with no limit on the cloud or on money.
    """
    if not time_limit >= 0:
        raise InputError(f"--time-limit cannot be {time_limit:g}. Give the seconds that the solver may take.")
    options, hardware = checked_options({"delay_budget": delay_budget}), as_fleet(fleet)
    rows = arrange(as_trace(trace), hardware, options).drop_nulls("duration")
    jobs = dict(zip(jobs_of(rows), rows["duration"], strict=True))
    program = _Program(hardware, jobs, options.delay_budget * sum(jobs.values()))
    return {
        "version": VERSION,
        "delay_budget": delay_budget,
        "currency": hardware.currency,
        **program.solve(time_limit),
    }


class _Program:
    """Time-indexed: a variable says that a job starts at a tick, and others on which nodes."""

    def __init__(self, fleet: Fleet, jobs: dict[Job, float], allowed: float) -> None:
        self._size, self._nodes = _equal_nodes(fleet, jobs)
        self._jobs, self._market = jobs, CloudOffers(fleet.clouds, fleet.spending_cap)
        # In some best schedule every job starts when it arrives or when another ends, so this tick loses nothing.
        self._tick = (
            math.gcd(*(round(1000 * time) for job in jobs for time in (job.submit_time, jobs[job]))) / 1000 or 1
        )
        self._longest = int(min(allowed, sum(jobs.values())) / self._tick + 1e-9)
        ticks = max(jobs.values(), default=0) / self._tick
        if max(len(jobs) * self._nodes * (self._longest + 1), ticks) > _MOST_STARTS:
            raise InputError(
                f"This case is too large to solve exactly: {len(jobs):,} jobs on {self._nodes:,} nodes, each with "
                f"{self._longest + 1:,} possible starts. Take a few dozen jobs, and round their times to 10 minutes."
            )
        self._highs = highspy.Highs()  # type: ignore[no-untyped-call]
        self._highs.silent()
        self._held: defaultdict[tuple[int, int], list[Variable]] = defaultdict(list)  # by node and tick
        self._costs: list[Variable] = []
        self._delays: list[Variable] = []
        self._all_rented: list[int] = []
        for job in jobs:
            ways = [*self._at_home(job), *(rents := list(self._in_a_cloud(job)))]
            self._all_rented += [each.index for each in rents[:1]]
            if not ways:
                raise InputError(f"Job {job.id} fits neither the cluster nor a cloud. Leave it out.")
            self._highs.addConstr(self._highs.qsum(ways) == 1)
        for held in self._held.values():
            self._highs.addConstr(self._highs.qsum(held) <= self._size)
        if self._delays:
            self._highs.addConstr(self._highs.qsum(self._delays) <= allowed)

    def solve(self, time_limit: float) -> dict[str, Any]:
        highs = self._highs
        highs.setOptionValue("time_limit", max(float(time_limit), 0.001))
        highs.setOptionValue("mip_rel_gap", 0.0)
        highs.setObjective(highs.qsum(self._costs))
        # A schedule to improve on, so that there is an answer when time runs out.
        start = np.zeros(highs.getNumCol())
        start[self._all_rented] = 1
        highs.setSolution(len(start), np.arange(len(start), dtype=np.int32), start)
        highs.solve()
        status, info = highs.getModelStatus(), highs.getInfo()
        if status == highspy.HighsModelStatus.kInfeasible:
            raise InputError("No schedule keeps within that delay budget. Raise --delay-budget.")
        if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            raise InputError(f"No schedule was found in {time_limit:g} s. Raise --time-limit, or take fewer jobs.")
        return {
            "cloud_cost": round(info.objective_function_value, 6) + 0.0,
            "lower_bound": round(max(info.mip_dual_bound, 0.0), 6),
            "proven": status == highspy.HighsModelStatus.kOptimal,
            "delay_share": round(highs.val(highs.qsum(self._delays)), 6) / (sum(self._jobs.values()) or 1.0),
        }

    def _at_home(self, job: Job) -> Iterator[Variable]:
        highs, (whole, rest) = self._highs, divmod(job.request.gpus // GPU, self._size)
        if whole + bool(rest) > self._nodes:
            return
        first, length = round(job.submit_time / self._tick), round(self._jobs[job] / self._tick)
        for wait in range(self._longest + 1):
            starts = highs.addBinary()
            self._delays.append(wait * self._tick * starts)
            for gpus, count in ((self._size, whole), (rest, 1)):
                if gpus and count:
                    on = [highs.addBinary() for _ in range(self._nodes)]
                    highs.addConstr(highs.qsum(on) == count * starts)
                    for node, chosen in enumerate(on):
                        for tick in range(first + wait, first + wait + length):
                            self._held[node, tick].append(gpus * chosen)
            yield starts

    def _in_a_cloud(self, job: Job) -> Iterator[Variable]:
        for quote in self._market.quotes(job):
            if not quote.spot:
                rents, startup = self._highs.addBinary(), quote.cloud.startup_time
                self._costs.append(quote.cost(startup + self._jobs[job]) * rents)
                self._delays.append(startup * rents)
                yield rents


def _equal_nodes(fleet: Fleet, jobs: dict[Job, float]) -> tuple[int, int]:
    sizes = {node.gpus for node in fleet.nodes}
    if len(fleet.clusters) > 1 or len(sizes) > 1 or not fleet.clouds:
        raise InputError("The optimum needs a fleet of one cluster of equal nodes, and a cloud. Simplify the fleet.")
    if not jobs:
        raise InputError("No job of the trace ran, so there is nothing to schedule. Check its durations.")
    for job in jobs:
        if job.request.workers or job.request.gpus % GPU:
            raise InputError(f"Job {job.id} has workers or a share of a GPU, which the optimum lacks. Leave it out.")
    return sizes.pop(), len(fleet.nodes)
