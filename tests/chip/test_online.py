"""The online partitioner and its baselines, in the simulator."""

import math
import random
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import chip as benchmark
from gpufleet import InputError
from gpufleet.chip.model.bandwidth import load
from gpufleet.chip.model.goal import Goal
from gpufleet.chip.model.gpu import PRESETS
from gpufleet.chip.model.placement import packed, striped
from gpufleet.chip.model.timing import timing_of
from gpufleet.chip.model.workload import Kernel, Series
from gpufleet.chip.online.baselines import CdSearch, EvenSplit, Fixed, TimeSlicing, WholeChiplets
from gpufleet.chip.online.control import Limit
from gpufleet.chip.online.partitioner import MaxSm
from gpufleet.chip.online.running import ScheduledWorkload
from gpufleet.chip.online.simulator import simulate
from gpufleet.chip.static.exhaustive import best_static
from gpufleet.formats.chip.profiles import read_profiles
from gpufleet.model.units import GIB

from support.chips import MCM, any_gpu, any_workload, steady

WIDE, NARROW, HUNGRY = steady(MCM, 0.1, 1), steady(MCM, 0.1, 0.25), steady(MCM, 0.85, 0.25)
SLOW_LINKS = replace(MCM, link_bandwidth=MCM.link_bandwidth / 8)


def run(controller, seconds=0.1, gpu=MCM, **tenants):
    stays = [
        each if isinstance(each, ScheduledWorkload) else ScheduledWorkload(name, each, 8)
        for name, each in tenants.items()
    ]
    return simulate(gpu, stays, controller, seconds)


def owned(outcome, at=math.inf):
    plan = next(plan for time, plan in reversed(outcome.plans) if time <= at)
    return {name: sms.sum() for name, sms in plan.sms.items()}


def stp(outcome):
    return sum(outcome.speeds.values())


def test_it_finds_what_limits_each_and_gives_each_what_it_can_use():
    outcome = run(MaxSm(MCM, 8), wide=WIDE, narrow=steady(MCM, 0.02, 0.14), hungry=HUNGRY)
    assert owned(outcome) == {"wide": 152, "narrow": 40, "hungry": 64}
    assert run(MaxSm(MCM, 8), a=WIDE, b=HUNGRY).plans[-1][1].limits == {"a": Limit.COMPUTE, "b": Limit.MEMORY}
    assert run(MaxSm(MCM, 8), a=NARROW).plans[-1][1].limits == {"a": Limit.PARALLELISM}


def test_for_fairness_it_evens_the_speeds():
    speeds = run(MaxSm(MCM, 8, Goal.FAIRNESS), 0.2, wide=WIDE, middling=steady(MCM, 0.1, 0.6)).speeds
    assert speeds == pytest.approx({"wide": 0.625, "middling": 0.625}, abs=0.02)


def test_it_notices_a_new_phase():
    shifting = Series("shifting", NARROW.kernels * 200 + steady(MCM, 0.1, 0.5).kernels * 1000)
    outcome = run(MaxSm(MCM, 8), 0.2, wide=WIDE, shifting=shifting)
    assert (owned(outcome, 0.09)["shifting"], owned(outcome)["shifting"]) == (64, 128)


def test_it_looks_again_at_a_workload_whose_change_its_few_sms_would_hide():
    shifting = Series("shifting", (Kernel(256, 1e-3, 0),) * 20 + (Kernel(32, 1e-3, 0),) * 5000)
    others = {name: steady(MCM, 0.1, 0.6, 1e-3) for name in "ab"}
    outcome = run(MaxSm(MCM, 8), 1.1, shifting=shifting, **others)
    assert (owned(outcome, 0.9)["shifting"], owned(outcome)["shifting"]) == (8, 32)


def test_it_follows_arrivals_and_ends():
    outcome = run(MaxSm(MCM, 8), wide=WIDE, guest=ScheduledWorkload("guest", NARROW, 8, arrival=0.02, work=0.04))
    assert [owned(outcome, at) for at in (0.01, 0.05, 0.09)] == [
        {"wide": 256},
        {"wide": 192, "guest": 64},
        {"wide": 256},
    ]


def test_a_workload_waits_for_memory():
    large = replace(WIDE, memory=40 * GIB)
    outcome = run(MaxSm(MCM, 8), first=ScheduledWorkload("first", large, 8, work=0.05), second=large)
    assert [owned(outcome, at) for at in (0.04, 0.06)] == [{"first": 256}, {"second": 256}]
    assert outcome.speeds == pytest.approx({"first": 1, "second": 0.5}, abs=0.01)


def test_it_lends_the_sms_that_a_kernel_leaves_idle():
    gappy = Series("gappy", (Kernel(128, 2e-3, 0), Kernel(1, 2e-3, 0)))
    tenants = {"gappy": gappy, "wide": steady(MCM, 0.1, 1, 1e-4)}
    assert stp(run(MaxSm(MCM, 8), **tenants)) > stp(run(MaxSm(MCM, 8, lend=False), **tenants)) + 0.05


def test_on_slow_links_it_keeps_a_memory_bound_workload_by_its_pages():
    outcome = run(MaxSm(SLOW_LINKS, 8), gpu=SLOW_LINKS, a=HUNGRY, b=HUNGRY, c=HUNGRY, wide=steady(MCM, 0.001, 1))
    first, last = outcome.plans[0][1].sms, outcome.plans[-1][1].sms
    for name in "abc":
        assert np.flatnonzero(last[name]).tolist() == np.flatnonzero(first[name]).tolist()
        assert last["wide"] @ last[name] > 0


@pytest.mark.parametrize("mix", benchmark.mixes()[::40])
def test_on_steady_workloads_it_settles(mix):
    nine = benchmark.steady_workloads(MCM)
    outcome = run(MaxSm(MCM, 8), 0.2, **{nine[index].name: nine[index] for index in mix})
    assert all(owned(outcome, time) == owned(outcome) for time, _ in outcome.plans if time > 0.06)


def test_time_slicing_gives_each_an_equal_turn():
    assert run(TimeSlicing(MCM), a=WIDE, b=WIDE).speeds == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.03)


def test_whole_chiplets_have_only_their_own_bandwidth():
    assert run(EvenSplit(MCM), a=HUNGRY, b=NARROW).speeds["a"] == pytest.approx(1, abs=0.01)
    assert run(WholeChiplets(MCM), a=HUNGRY, b=NARROW).speeds["a"] == pytest.approx(0.5 / 0.85, abs=0.01)
    with pytest.raises(InputError, match="too few chiplets"):
        run(WholeChiplets(MCM), **dict.fromkeys("abcde", WIDE))


def test_cd_search_takes_from_the_memory_bound_until_it_slows():
    assert owned(run(CdSearch(MCM, 8), hungry=HUNGRY, wide=WIDE)) == {"hungry": 64, "wide": 192}
    assert owned(run(CdSearch(MCM, 8), narrow=NARROW, wide=WIDE)) == {"narrow": 128, "wide": 128}


@pytest.mark.parametrize("gpu", [MCM, SLOW_LINKS], ids=["fast", "slow"])
def test_the_best_static_split_is_the_best_in_the_simulator_too(gpu):
    mix = {"a": HUNGRY, "b": steady(MCM, 0.45, 0.6), "c": WIDE}
    splits = [counts for counts in product(range(32, 256, 32), repeat=3) if sum(counts) == 256]
    every = [
        stp(run(Fixed(layout(gpu, counts)), 0.01, gpu, **mix)) for counts in splits for layout in (striped, packed)
    ]
    assert stp(run(Fixed(best_static(gpu, list(mix.values()), 32, 0.01)), 0.01, gpu, **mix)) >= max(every) - 1e-3


@pytest.mark.parametrize("name", benchmark.GPUS)
@pytest.mark.parametrize(("family", "bound"), [("steady", 0.97), ("Orion", 1.0)])
def test_against_the_best_static_split_and_cd_search(name, family, bound, request):
    """On every 50th of the benchmark's mixes."""
    gpu = PRESETS[name]
    if family == "steady":
        nine = benchmark.steady_workloads(gpu)
    else:
        nine = list(read_profiles(request.getfixturevalue("shared") / "data" / "gpu-curves" / "orion").values())
    total = dict.fromkeys(["max-sm", "best static", "CD-Search"], 0)
    for mix, method in product(benchmark.mixes()[::50], total):
        workloads = [nine[index] for index in mix]
        controller = benchmark.METHODS[method](gpu, workloads)
        total[method] += stp(run(controller, benchmark.SECONDS, gpu, **{each.name: each for each in workloads}))
    assert total["max-sm"] > max(bound * total["best static"], total["CD-Search"])


class Audit:
    """Stands between a controller and the simulator, and checks every plan and every stretch of time."""

    def __init__(self, gpu, controller):
        self.gpu, self.controller, self.floors_hold = gpu, controller, not isinstance(controller, TimeSlicing)
        self.pages, self.work, self.last, self.promised = {}, {}, {}, set()

    def decide(self, counters):
        plan = self.controller.decide(counters)
        assert np.min([*plan.sms.values()]) >= 0
        assert sum(plan.sms.values()).max() <= self.gpu.sms_per_chiplet
        assert not self.floors_hold or all(plan.sms[name].sum() >= each.floor for name, each in counters.items())
        self.pages = {name: sms for name, sms in plan.sms.items() if sms.any()} | self.pages
        self.sms = plan.sms
        return plan

    def watch(self, now, length, running):
        assert sum(one.held for one in running) <= self.gpu.sms
        assert sum(one.tenant.workload.memory for one in running) <= self.gpu.memory
        traffic = np.zeros(2 * self.gpu.chiplets)
        for one in running:
            name = one.tenant.name
            assert one.rate <= one.held <= one.width
            if one.held:
                sms = self.sms[name] if self.sms[name].any() else self.pages[name]
                traffic += one.rate * one.appetite * load(self.gpu, sms, self.pages[name])
            self.check_floor(one)
            self.check_work(one, length)
        assert traffic.max() <= 1 + 1e-6

    def check_floor(self, one):
        """A newcomer waits for kernels to drain. From then on its floor is always there for it."""
        if one.held >= one.tenant.floor and self.floors_hold:
            self.promised.add(one)
        assert one not in self.promised or one.held >= min(one.width, one.tenant.floor)

    def check_work(self, one, length):
        """Kernels run in order, keep their SMs, and end just when their work is done."""
        kernel, held = self.last.get(one, (0, 0))
        if one.finished == kernel:
            assert one.held >= held
        else:
            work = timing_of(one.tenant.workload, self.gpu).work
            assert one.finished == kernel + 1
            assert self.work.pop(one) == pytest.approx(work[kernel % len(work)], rel=1e-6)
        self.last[one] = one.finished, one.held
        self.work[one] = self.work.get(one, 0) + max(0, one.rate * length - one.stall)


@given(st.integers(0, 10**6))
@pytest.mark.parametrize("method", ["max-sm", "baseline"])
def test_no_sm_is_given_twice_floors_hold_bandwidth_suffices_and_no_work_is_lost(method, seed):
    draw = random.Random(seed)
    gpu = any_gpu(draw)
    arrivals = sorted(draw.choice([0, draw.uniform(0, 0.01)]) for _ in range(draw.randint(1, 5)))
    tenants = [
        ScheduledWorkload(
            str(index), any_workload(draw, str(index)), draw.choice([8, 8, 24, 64]), at, draw.choice([0.004, 1])
        )
        for index, at in enumerate(arrivals)
    ]
    baseline = draw.choice([TimeSlicing(gpu), EvenSplit(gpu), CdSearch(gpu, 8, window=1e-3)])
    audit = Audit(gpu, MaxSm(gpu, 8, draw.choice(list(Goal))) if method == "max-sm" else baseline)
    outcome = simulate(gpu, tenants, audit, 0.025, watch=audit.watch)
    assert outcome.speeds["0"] > 0
    assert all(earlier <= later for (earlier, _), (later, _) in pairwise(outcome.plans))
