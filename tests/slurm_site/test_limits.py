"""Every policy keeps a site's partitions and limits, in Slurm's order of precedence."""

from dataclasses import replace
from random import Random

import polars as pl
import pytest

from gpufleet import simulate
from gpufleet.model.reason import Cause
from gpufleet.policy.presets import PRESETS

from support.build import column, trace_of
from support.slurm_site import job, site_of, starts
from support.world import Start, World

ACCOUNTS = [{"Account": "lab", "Parent": "school"}, {"Account": "club", "Parent": "school"}]


@pytest.mark.parametrize("policy", PRESETS)
def test_a_job_at_its_limit_waits_and_blocks_nobody(policy):
    fleet = site_of(4, qos={"capped": {"MaxTRESPerUser": "gres/gpu=8"}})
    jobs = [job("a", 0, 100, 8, qos="capped"), job("b", 1, 100, 1, qos="capped")]
    run = simulate(trace_of([*jobs, job("c", 2, 100, 8, qos="capped", user="bob")]), fleet, policy)
    assert column(run, "start_time") == {"a": 0, "b": 100, "c": 2}
    assert run.reasons.select("cause", "has", "other").rows() == [
        ("qos-limit", 8, "MaxTRESPerUser (gres/gpu) of QOS capped")
    ]


def second_waits(other=None, gpus=2, **rules):
    """Whether a job has to wait for one like it. `other` is how it differs."""
    both = {"qos": "q", "cpus": 4, "memory": 16, "gpu_type": "h100"}
    found = starts(
        [job("a", 0, 600, gpus, **both), job("b", 0, 600, gpus, **both | (other or {}))], site_of(**rules), "fifo"
    )
    assert found["a"] == 0
    return found["b"] > 0


@pytest.mark.parametrize(
    ("limit", "spared"),
    [
        ({"GrpTRES": "gres/gpu=3"}, {"qos": "r"}),
        ({"GrpTRES": "gres/gpu:h100=3"}, {"qos": "r"}),
        ({"GrpTRES": "cpu=7"}, {"cpus": 3}),
        ({"GrpTRES": "mem=31G"}, {"memory": 15}),
        ({"GrpTRES": "node=1"}, {"qos": "r"}),
        ({"GrpJobs": 1}, {"qos": "r"}),
        ({"MaxJobsPerUser": 1}, {"user": "bob"}),
        ({"MaxTRESPU": "billing=7"}, {"user": "bob"}),
        ({"MaxJobsPerAccount": 1}, {"team": "club"}),
        ({"MaxTRESPerAccount": "gres/gpu=3"}, {"team": "club"}),
    ],
    ids=str,
)
def test_each_limit_of_a_qos_counts_its_own_jobs(limit, spared):
    assert second_waits(qos={"q": limit})
    assert not second_waits(spared, qos={"q": limit})


def test_an_accounts_group_limit_covers_all_below_it_and_its_job_limit_each_user():
    group = [
        *ACCOUNTS,
        {"Account": "school", "GrpTRES": "gres/gpu=3"},
        {"Account": "lab", "User": "ann", "GrpTRES": "gres/gpu=9"},
    ]
    assert second_waits({"team": "club", "user": "bob"}, associations=group)
    assert not second_waits({"team": "elsewhere"}, associations=group)
    each = [*ACCOUNTS, {"Account": "school", "MaxJobs": 1}]
    assert second_waits(associations=each)
    assert not second_waits({"user": "bob"}, associations=each)
    assert not second_waits(associations=[*each, {"Account": "lab", "User": "ann", "MaxJobs": 2}])


def test_the_first_to_set_a_limit_decides_even_if_it_is_looser():
    tight, loose = {"GrpTRES": "gres/gpu=3"}, {"GrpTRES": "gres/gpu=4"}
    partitions = {"p": {"Nodes": "ALL", "Default": "YES", "QOS": "of-p"}}
    assert not second_waits(qos={"q": loose}, associations=[{"Account": "lab", **tight}])
    assert second_waits(qos={"q": {"GrpTRES": "cpu=99"}}, associations=[{"Account": "lab", **tight}])
    assert not second_waits(qos={"q": {"MaxJobsPU": 2}}, associations=[{"Account": "lab", "MaxJobs": 1}])
    assert not second_waits(partitions=partitions, qos={"q": tight, "of-p": loose})
    assert second_waits(partitions=partitions, qos={"q": tight | {"Flags": "OverPartQOS"}, "of-p": loose})
    assert second_waits({"qos": "r"}, partitions=partitions, qos={"of-p": tight})


def test_limits_hold_only_if_the_site_enforces_them():
    assert not second_waits(qos={"q": {"GrpJobs": 1}}, settings={"AccountingStorageEnforce": "associations"})
    assert second_waits(qos={"q": {"GrpJobs": 1}}, settings={"AccountingStorageEnforce": "safe"})


def test_a_limit_on_the_minutes_that_are_left_lifts_as_jobs_run():
    fleet = site_of(qos={"normal": {"GrpTRESRunMins": "gres/gpu=100"}})
    assert starts([job("a", 0, 3600, 1), job("b", 0, 3600, 1)], fleet, "fifo") == {"a": 0, "b": 1200}


@pytest.mark.parametrize(
    ("partition", "qos", "reason"),
    [
        ({"MaxTime": 59}, {}, "MaxTime (minutes) of partition p is 59, and it asks for 60"),
        ({"MaxTime": 59}, {"MaxWall": 90}, "MaxTime (minutes) of partition p is 59, and it asks for 60"),
        ({"MaxTime": 59}, {"Flags": "PartitionTimeLimit"}, None),
        ({"MaxNodes": 1}, {}, "MaxNodes of partition p is 1, and it asks for 2"),
        ({"MinNodes": 3}, {}, "MinNodes of partition p is 3, and it asks for 2"),
        ({"AllowAccounts": "club"}, {}, "partition p does not admit account lab"),
        ({"AllowAccounts": "school"}, {}, None),
        ({"DenyQos": "normal"}, {}, "partition p does not admit QOS normal"),
        ({}, {"MaxWall": "00:30:00"}, "MaxWall (minutes) of QOS normal is 30, and it asks for 60"),
        ({}, {"MaxTRES": "gres/gpu=8"}, "MaxTRES (gres/gpu) of QOS normal is 8, and it asks for 16"),
        ({}, {"MaxTRESPerNode": "gres/gpu=4"}, "MaxTRESPerNode (gres/gpu) of QOS normal is 4, and it asks for 8"),
        ({}, {"MaxTRESMins": "node=100"}, "MaxTRESMins (node) of QOS normal is 100, and it asks for 120"),
        ({}, {"MinTRES": "gres/gpu=32"}, "MinTRES (gres/gpu) of QOS normal is 32, and it asks for 16"),
        ({}, {"GrpTRES": "gres/gpu=15"}, "GrpTRES (gres/gpu) of QOS normal is 15, and it asks for 16"),
    ],
    ids=str,
)
def test_a_job_that_could_never_start_is_rejected_with_the_rule(partition, qos, reason):
    partitions = {"p": {"Nodes": "ALL", "Default": "YES"} | partition}
    fleet = site_of(partitions=partitions, qos={"normal": qos}, associations=ACCOUNTS)
    run = simulate(trace_of([job("a", 0, 3600, 16)]), fleet, "auto")
    assert column(run, "reason")["a"] == (f"can never start: {reason}" if reason else "")


def test_a_user_has_a_default_qos_and_may_use_only_those_listed():
    ann = {"Account": "lab", "User": "ann", "QOS": "low,normal", "DefaultQOS": "low"}
    fleet = site_of(qos={"low": {"MaxJobsPU": 1}, "high": {}}, associations=[ann])
    run = simulate(trace_of([job("a", 0, 60, 1), job("b", 0, 60, 1), job("c", 0, 60, 1, qos="high")]), fleet, "fifo")
    assert column(run, "start_time") == {"a": 0, "b": 60, "c": None}
    assert "user ann may not use QOS high" in column(run, "reason")["c"]


def test_jobs_keep_to_their_partition_or_the_default_one():
    fleet = site_of(3, partitions={"a": {"Nodes": "n0"}, "b": {"Nodes": "n1"}, "c": {"Nodes": "n2", "Default": "YES"}})
    jobs = [job(name or "none", 0, 60, 1, partition=name) for name in ("b", "", "gone", "gone,a")]
    run = simulate(trace_of(jobs), fleet, "auto")
    assert dict(run.allocations.select("job_id", "node").rows()) == {
        "b": "n1",
        "none": "n2",
        "gone": "n2",
        "gone,a": "n0",
    }
    assert any("The site has no partition gone" in warning for warning in run.summary["warnings"])


def test_rules_reach_a_running_scheduler_and_its_forecasts():
    world = World([8, 8], "greedy")
    world.running(a=(4, "n0"), user="ann")

    def set_limit(gpus):
        rules = site_of(qos={"normal": {"MaxTRESPerUser": f"gres/gpu={gpus}"}}).clusters[0].slurm
        world.edit_fleet(clusters=(replace(world.fleet.clusters[0], slurm=rules),))

    set_limit(4)
    world.submit("b", 4, user="ann")
    assert world.step() == []
    assert world.cause("b") is Cause.QOS_LIMIT
    assert world.expected("b").likeliest > 0
    set_limit(8)
    assert world.step() == [Start("b", on="n0")]


def array_of(eligible, delays):
    """Four tasks of a minute each, as a log has them."""
    times = zip(eligible, delays, strict=True)
    return [job(f"7_{n}", time, 60, 1, recorded_delay=delay) for n, (time, delay) in enumerate(times)]


@pytest.mark.parametrize("policy", ["slurm", "auto"])
def test_an_arrays_throttle_is_found_and_follows_the_replay(policy):
    busy = job("6", 0, 600, 16, recorded_delay=0)  # which the array did not wait for in reality
    run = simulate(trace_of([busy, *array_of([1, 1, 61, 62], [0, 0, 0, 0])]), site_of(), policy)
    tasks = run.jobs[1:].select("submit_time", "start_time", "delay").rows()
    assert tasks == [(1, 600, 599), (1, 600, 599), (660, 660, 0), (660, 660, 0)]
    assert run.summary["mean_wait"] == run.summary["mean_delay"]


@pytest.mark.parametrize(
    ("eligible", "delays"), [([0, 0, 0, 0], [0, 0, 60, 60]), ([0, 0, 0, 900], [0, 0, 60, 0])], ids=["busy", "held"]
)
def test_tasks_that_waited_for_another_reason_have_no_throttle(eligible, delays):
    assert list(starts(array_of(eligible, delays), site_of()).values()) == eligible


@pytest.mark.parametrize("policy", ["slurm", "auto", "tiresias", "defrags"])
def test_no_limit_is_passed_while_jobs_are_stopped_moved_and_lose_their_nodes(policy):
    draw, users = Random(policy), {"ann": "lab", "bob": "lab", "cy": "club"}
    fleet = site_of(
        5,
        partitions={"a": {"Nodes": "n[0-3]"}, "b": {"Nodes": "n[3-4]"}},
        qos={"normal": {"MaxTRESPerUser": "gres/gpu=12"}},
        associations=[{"Account": "lab", "GrpTRES": "gres/gpu=18"}],
    )
    jobs = []
    for number in range(120):
        user, gpus, duration = draw.choice(list(users)), draw.choice([1, 2, 4, 8, 12]), draw.choice([100, 900, 9000])
        who = {"user": user, "team": users[user], "partition": draw.choice("ab"), "priority": draw.choice([0, 0, 1])}
        jobs.append(job(f"j{number}", number * 400, duration, gpus, **who))
    run = simulate(trace_of(jobs), fleet, policy, checkpointable="all", node_mtbf=50_000)
    assert run.summary["jobs"]["finished"] == len(jobs)
    assert run.summary["restarts"] > 0
    held = run.allocations.join(run.jobs.select("job_id", "user", "team", "partition"), "job_id")
    assert dict(held.group_by("partition").agg(pl.col("node").unique().sort().str.join()).rows()) == {
        "a": "n0n1n2n3",
        "b": "n3n4",
    }

    def peak(**who):
        rows = held.filter(**who).select("start_time", "end_time", "gpus").rows()
        return max(sum(gpus for start, end, gpus in rows if start <= time < end) for time, _, _ in rows)

    assert [peak(user=user) for user in users] == [12, 12, 12]
    assert 12 < peak(team="lab") <= 18
