"""What must hold for every preset, on random fleets and traces."""

from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet import simulate
from gpufleet.formats.chip.profiles import read_profiles
from gpufleet.model.decisions import Burst
from gpufleet.policy.auto.reserve.weighed import WeighedReservations
from gpufleet.policy.presets import PRESETS
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.placement.gang import fit_gang
from gpufleet.scheduler.placement.stages import TightestFit
from gpufleet.scheduler.scheduler import Scheduler

from support.build import trace_of
from support.constraints import check_constraints
from support.invariants import check_run, check_state
from support.strategies import fleets, hybrids, job_lists, options

POLICIES = [*PRESETS, "auto-clairvoyant"]
RENTING = ["no-wait", "constant-wait", "compute-wait", "star-wait", "lhrs"]
failures = st.sampled_from([None, None, 20_000])
fewer = settings(max_examples=settings().max_examples // 3)
step, reserved_against = Scheduler.step, WeighedReservations.reserved_against
RESERVED_FOR = {}
read_once = cache(read_profiles)


class FarEnoughError(Exception):
    """Ends a replay whose rest no check would look at."""


@pytest.fixture(autouse=True)
def _profiles_are_read_once(monkeypatch):
    monkeypatch.setattr("gpufleet.replay.replay.read_profiles", lambda paths: read_once(tuple(paths)))


def replay(trace, fleet, policy, watch=None, **chosen):
    def watched(scheduler, now, events):
        return watch(scheduler, now, events) if watch else step(scheduler, now, events)

    name, _, variant = policy.partition("-") if policy.startswith("auto") else (policy, "", "")
    if name == "slurm":  # whose walk has no settings
        chosen["settings"] = {key: value for key, value in chosen.get("settings", {}).items() if key != "walk.skip"}
    if name == "gavel":  # fewer rounds, since each is checked
        chosen["settings"] = chosen.get("settings", {}) | {"types.length": 5000}
    with patch.object(Scheduler, "step", watched):
        return simulate(trace, fleet, name, clairvoyant=variant == "clairvoyant", **chosen)


def is_reserved_for_a_waiting_job(scheduler, entry):
    """The only excuse for renting while owned GPUs are free."""
    holder = scheduler.state.entries.get(RESERVED_FOR.get(entry))
    return holder is not None and holder is not entry and holder.state is WAITING


def noting_reservations(stage, entry):
    reserved = reserved_against(stage, entry)
    RESERVED_FOR[entry] = reserved and reserved.reason.other
    return reserved


def replay_with_checks(jobs, fleet, policy, **chosen):
    def checked(scheduler, now, events):
        decisions, state = step(scheduler, now, events), scheduler.state
        check_state(scheduler)
        check_constraints(scheduler)
        for entry in (state.entries[each.job] for each in decisions if isinstance(each, Burst)):
            if not state.ledger.quotas.over_limit(entry.job) and state.placer.offer(entry):
                assert is_reserved_for_a_waiting_job(scheduler, entry)
        return decisions

    RESERVED_FOR.clear()
    with patch.object(WeighedReservations, "reserved_against", noting_reservations):
        run = replay(trace_of(jobs), fleet, policy, checked, **chosen)
    assert sorted(run.jobs["job_id"]) == sorted(job["job_id"] for job in jobs)
    check_run(run)


@pytest.mark.parametrize("policy", [name for name in POLICIES if name not in RENTING])
@fewer
@given(fleets(), job_lists(), options, failures)
def test_nothing_is_overbooked_and_no_job_is_lost(policy, fleet, jobs, chosen, mtbf):
    replay_with_checks(jobs, fleet, policy, node_mtbf=mtbf, **chosen)


@pytest.mark.parametrize("policy", [*RENTING, "auto"])
@fewer
@given(hybrids(), job_lists(), options, failures)
def test_the_cap_holds_and_owned_gpus_come_first(policy, fleet, jobs, chosen, mtbf):
    replay_with_checks(jobs, fleet, policy, node_mtbf=mtbf, **chosen)


@given(hybrids(), job_lists(), options, failures, st.booleans(), st.sampled_from([256, 0]))
def test_auto_with_any_mix_of_features(fleet, jobs, chosen, mtbf, mostly_small, vast_above):
    small = {"gpus": 1.0, "workers": 0, "cpus": 1, "memory": 0}
    jobs = [job | small if mostly_small and number % 4 else job for number, job in enumerate(jobs)]
    with patch("gpufleet.scheduler.preemption.shortlist._ALL_UP_TO", vast_above):
        replay_with_checks(jobs, fleet, "auto", node_mtbf=mtbf, **chosen)


@pytest.mark.parametrize("policy", [name for name, recipe in PRESETS.items() if not recipe.clairvoyant])
@fewer
@given(fleets() | hybrids(), job_lists(), job_lists(), options, st.floats(0.2, 1))
def test_changing_anything_after_a_time_changes_no_decision_before_it(policy, fleet, jobs, others, chosen, share):
    time = int(share * jobs[-1]["submit_time"]) + 0.25
    before, after = [], []

    def logged(log, scheduler, now, events):
        if now >= time and log is after:
            raise FarEnoughError
        decisions = step(scheduler, now, events)
        if now < time:
            log.append((now, repr(decisions)))  # an allocation changes with its share
        return decisions

    future = [job | {"job_id": f"x{job['job_id']}", "submit_time": job["submit_time"] + time} for job in others]
    both = trace_of(jobs + future)
    first, duration = both.jobs.head(len(jobs)), pl.col("duration")
    run = replay(replace(both, jobs=first), fleet, policy, partial(logged, before), **chosen)
    unfinished = pl.col("job_id").is_in(run.jobs.filter(pl.col("end_time") > time)["job_id"].implode())
    past = first.filter(pl.col("submit_time") < time)
    past = past.with_columns(pl.when(unfinished).then(duration * 3 + 7).otherwise(duration))
    changed = replace(both, jobs=past.vstack(both.jobs.tail(len(future))))
    with pytest.raises(FarEnoughError):
        replay(changed, fleet, policy, partial(logged, after), **chosen)
    assert after == before


@pytest.mark.parametrize("policy", ["auto", "easy", "mcg", "random", "defrags", "tiresias", "ocs-vclos", "max-sm"])
@settings(max_examples=4)
@given(hybrids(), job_lists(most=20), options)
def test_a_second_scheduler_that_hears_the_same_decides_the_same(policy, fleet, jobs, chosen):
    """It would not if schedulers shared any state, or if a decision depended on where objects are in memory."""
    twins = {}

    def with_twin(scheduler, now, events):
        if scheduler not in twins:
            stages = scheduler.stages.fresh(scheduler.stages.estimate.copy())
            twins[scheduler] = Scheduler(scheduler.state.ledger.fleet(), stages, scheduler.options, scheduler.profiles)
        decisions = step(scheduler, now, events)
        assert step(twins[scheduler], now, events) == decisions
        return decisions

    replay(trace_of(jobs), fleet, policy, with_twin, **chosen)


@fewer
@given(
    fleets(teams=False, wired=False), job_lists(), st.sampled_from(["fgd", "best-fit", "random", "mcg", "stbf", "auto"])
)
def test_no_placement_stage_refuses_a_job_that_fits(fleet, jobs, policy):
    def compared(scheduler, now, events):
        decisions = step(scheduler, now, events)
        state, plain = scheduler.state, TightestFit()
        for entry in state.entries.values():
            for cluster, nodes in entry.shape.options.items():
                fits = fit_gang(entry, cluster, nodes, plain, state.ledger)
                assert bool(state.placer.fit(entry, cluster, nodes)) == bool(fits)
        return decisions

    replay(trace_of(jobs[:20]), fleet, policy, compared)
