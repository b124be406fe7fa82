"""The preset `slurm`: against a recording of a real Slurm, and rule by rule."""

import polars as pl
import pytest

from gpufleet import import_fleet, read_fleet, simulate
from gpufleet.model.events import Submitted
from gpufleet.model.job import Job, Request
from gpufleet.model.slurm import Association
from gpufleet.model.units import CPU, GIB, GPU
from gpufleet.policy import registry
from gpufleet.policy.methods.slurm.fair_tree import FairTree
from gpufleet.policy.methods.slurm.usage import DecayedUsage
from gpufleet.policy.presets import preset
from gpufleet.scheduler.scheduler import Scheduler

from support.build import command, trace_of
from support.slurm_site import NESTED, job, site_of, starts
from support.world import Start, World

EVERY_SECOND = {"bf_interval": 1}


def test_the_replay_of_a_real_slurm_has_its_waits(site, capsys):
    assert command(capsys, "simulate jobs.psv --fleet fleet.yaml --policy slurm --no-report --out run").code == 0
    jobs = pl.read_csv("run/jobs.csv", schema_overrides={"job_id": pl.String})
    log = pl.read_csv("jobs.psv", separator="|", schema_overrides={"JobID": pl.String})
    both = jobs.join(log.select(job_id="JobID", real=pl.col("Start") - pl.col("Eligible")), "job_id").drop_nulls(
        "delay"
    )
    assert len(both) == len(log)
    assert both["delay"].mean() == pytest.approx(both["real"].mean(), rel=0.1)
    assert both.select(pl.corr("delay", "real", method="spearman")).item() >= 0.8


def test_priorities_are_those_that_sprio_showed():
    import_fleet(sorted(NESTED.iterdir()), "fleet.yaml")
    scheduler = Scheduler(read_fleet("fleet.yaml"), registry.build(preset("slurm")))
    for shown, user, team, qos, partition, nodes, cpus, gpus, memory in (
        (10372, "games", "lab", "high", "gpu", 2, 8, 4, 20),
        (8400, "games", "lab", "mid", "two", 1, 16, 4, 100),
        (4989, "daemon", "club", "normal", "two", 1, 2, 1, 1),
    ):
        request = Request.simple(gpus * GPU, cpus * CPU, memory * GIB, nodes, spread=True)
        scheduler.apply(0, [Submitted(Job(qos, 0, request, user=user, team=team, qos=qos, partition=partition))])
        assert scheduler.stages.order.priority(scheduler.state.entries[qos]) == shown


def first_of(a, b, history=(), **rules):
    """Which of two jobs gets the only node, once one that fills it has ended. `a` came first."""
    jobs = [*history, job("busy", 10_000, 4000, 8, user="zed", team="other")]
    found = starts([*jobs, job("a", 10_001, 60, 8, **a), job("b", 12_000, 60, 8, **b)], site_of(1, **rules))
    return min("ab", key=found.get)


def test_each_factor_counts_by_its_weight():
    partitions = {"low": {"Nodes": "ALL", "Default": "YES"}, "p": {"Nodes": "ALL", "PriorityJobFactor": 10}}
    rules = {"partitions": partitions, "qos": {"q": {"Priority": 7}}, "associations": [{"Account": "x", "Priority": 3}]}
    age = {"PriorityWeightAge": 7200, "PriorityMaxAge": "02:00:00"}  # a point a second, so `a` leads by 1,999
    for weight, b, enough in (
        ("QOS", {"qos": "q"}, 2000),
        ("Assoc", {"team": "x"}, 2000),
        ("Partition", {"partition": "p"}, 2223),
        ("JobSize", {"cpus": 33}, 8000),
    ):
        assert first_of({}, b, settings=age | {f"PriorityWeight{weight}": enough - 10}, **rules) == "a"
        assert first_of({}, b, settings=age | {f"PriorityWeight{weight}": enough + 10}, **rules) == "b"
    assert first_of({}, {"cpus": 33}, settings=age | {"PriorityWeightTRES": "CPU=4020"}) == "b"
    assert first_of({"cpus": 33}, {}, settings={"PriorityWeightJobSize": 100, "PriorityFavorSmall": "YES"}) == "b"
    assert (
        first_of({}, {"qos": "q"}, settings={"PriorityType": "priority/basic", "PriorityWeightQOS": 9}, **rules) == "a"
    )


def test_a_higher_tier_goes_before_any_priority():
    partitions = {"low": {"Nodes": "ALL", "Default": "YES"}, "top": {"Nodes": "ALL", "PriorityTier": 2}}
    rules = {"partitions": partitions, "qos": {"q": {"Priority": 1}}, "settings": {"PriorityWeightQOS": 4 * 10**9}}
    assert first_of({"qos": "q"}, {"partition": "top"}, **rules) == "b"


def test_usage_is_billed_by_the_partitions_weights_and_decays():
    history = [job("anns", 0, 3000, 4, cpus=1), job("bobs", 8000, 1000, 1, cpus=4, user="bob")]
    by_gpus = {"p": {"Nodes": "ALL", "Default": "YES", "TRESBillingWeights": "GRES/gpu=1"}}
    share = {"PriorityWeightFairshare": 1000}
    assert first_of({}, {"user": "bob"}, history, settings=share) == "a"
    assert first_of({}, {"user": "bob"}, history, settings=share, partitions=by_gpus) == "b"
    assert (
        first_of({}, {"user": "bob"}, history, settings=share | {"PriorityDecayHalfLife": 10}, partitions=by_gpus)
        == "a"
    )


def test_usage_halves_in_a_half_life():
    usage = DecayedUsage(100.0)
    usage.start("key", 2.0, 0.0)
    usage.stop("key", 2.0, 0.01)
    assert usage.at(100.0)["key"] == pytest.approx(0.01, rel=1e-3)


def test_fair_tree_ranks_all_of_an_account_together_and_ties_equals():
    tree, root = FairTree(), Association("root")
    shares = {"big": 3, "small": 1}
    for account, user in (("big", "a"), ("big", "b"), ("big", "c"), ("small", "d")):
        tree.add([Association(account, user), Association(account, shares=shares[account]), root])

    def ranks(**used):
        usage = {("small" if user == "d" else "big", user, ""): amount for user, amount in used.items()}
        return {key[1]: 4 * factor for key, factor in tree.factors(usage).items()}

    assert ranks() == {"a": 4, "b": 4, "c": 4, "d": 4}
    assert ranks(a=29, d=10) == {"b": 4, "c": 4, "a": 2, "d": 1}
    assert ranks(a=29, b=2, d=10) == {"d": 4, "c": 3, "b": 2, "a": 1}


def test_backfill_starts_on_its_tick_a_job_that_ends_before_the_reservation():
    jobs = [job("running", 0, 3600, 8), job("wide", 1, 600, 16), job("long", 2, 60, 8, time_limit=3600)]
    jobs.append(job("short", 3, 60, 8, time_limit=3000))
    assert starts(jobs, site_of()) == {"running": 0, "wide": 3600, "long": 4200, "short": 30}
    for off in (
        {"SchedulerType": "sched/builtin"},
        {"bf_interval": -1},
        {"bf_max_job_test": 2},
        {"bf_max_job_user": 2},
    ):
        assert starts(jobs, site_of(settings=off))["short"] >= 3600
    for unreserved in ({"bf_window": 30}, {"bf_min_age_reserve": 600}):
        assert starts(jobs, site_of(settings=unreserved))["long"] <= 30


def test_backfill_runs_in_a_live_pass_that_comes_after_its_tick():
    world = World([8, 8], "slurm")
    world.running(a=(8, "n0"), time_limit=7200)
    world.submit("wide", 16, time_limit=600)
    world.submit("short", 8, time_limit=600)
    assert world.step(after=1) == []
    assert world.step(after=29.01) == [Start("short", on="n1")]


def test_every_waiting_job_has_a_reservation_and_not_only_the_first():
    jobs = [job("x", 0, 1200, 16, partition="two"), job("y", 0, 6000, 8), job("first", 1, 600, 16, partition="two")]
    jobs += [job("second", 2, 600, 32), job("late", 3, 9000, 8)]
    fleet = site_of(4, partitions={"all": {"Nodes": "ALL", "Default": "YES"}, "two": {"Nodes": "n[0-1]"}})
    assert starts(jobs, fleet)["second"] == 6000
    assert starts(jobs, fleet, "easy")["second"] > 6000


def test_a_reservation_takes_whole_nodes_from_a_time_that_is_rounded_down():
    def late_start(limit, resolution):
        jobs = [job("x", 0, 1000, 5), job("next", 1, 600, 4), job("late", 2, 60, 1, time_limit=limit)]
        return starts(jobs, site_of(1, settings=EVERY_SECOND | {"bf_resolution": resolution}))["late"]

    assert late_start(5000, 60) == 1000  # although its GPU would never have been needed
    assert (late_start(900, 60), late_start(900, 600)) == (2, 1000)


def test_a_blocked_job_holds_up_its_own_partition_and_those_that_share_its_nodes():
    partitions = {"a": {"Nodes": "n[0-1]"}, "shares": {"Nodes": "n1"}, "apart": {"Nodes": "n2"}}
    jobs = [job("x", 0, 600, 8, partition="a"), job("wide", 1, 600, 16, partition="a")]
    jobs += [job(name, 2, 60, 1, partition=name) for name in ("shares", "apart")]
    found = starts(jobs, site_of(3, partitions=partitions, settings={"SchedulerType": "sched/builtin"}))
    assert (found["apart"], found["shares"]) == (2, 1200)


def test_the_main_scheduler_looks_deep_into_the_queue_only_every_sched_interval():
    settings = {"default_queue_depth": 2, "SchedulerType": "sched/builtin"}
    found = starts([job("0", 0, 600, 1), *(job(f"j{n}", 10, 600, 1) for n in range(5))], site_of(settings=settings))
    assert list(found.values()) == [0, 10, 10, 10, 60, 60]


def test_nodes_are_chosen_by_the_shortest_run_and_then_by_free_cpus():
    partitions = {"all": {"Nodes": "ALL", "Default": "YES"}} | {f"n{n}": {"Nodes": f"n{n}"} for n in range(6)}
    jobs = [job("full", 0, 600, 8, partition="n3"), job("gpus", 0, 600, 4, cpus=1, partition="n4")]
    jobs += [job("cpus", 0, 600, 1, cpus=9, partition="n5"), job("one", 1, 600, 1, cpus=1)]
    jobs += [job("two", 2, 600, 2, cpus=2, workers=2, spread=True), job("three", 3, 600, 3, workers=3, spread=True)]
    run = simulate(trace_of(jobs), site_of(6, partitions=partitions), "slurm")
    nodes = dict(run.allocations.group_by("job_id").agg(pl.col("node").sort().str.join(" ")).rows())
    assert [nodes[name] for name in ("one", "two", "three")] == ["n5", "n4 n5", "n0 n1 n2"]


def test_without_rules_it_says_that_it_has_slurms_defaults():
    run = simulate(trace_of([("a", 0, 60, 1)]), "2x8", "slurm")
    assert [warning[:27] for warning in run.summary["warnings"]] == [
        "The fleet has no Slurm rule",
        "No job has a time limit, wh",
    ]
