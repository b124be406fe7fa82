"""Policies that know nothing of Slurm follow a site's priorities, in a replay as in the service."""

import pytest

from gpufleet import simulate
from gpufleet.backends.slurm.client.cluster import ClusterConfig, SlurmCluster
from gpufleet.backends.slurm.rules.standing import JobStanding
from gpufleet.model.job import Job, Request

from support.build import column, trace_of
from support.slurm_site import job, site_of, starts

RULES = {
    "settings": {"PriorityWeightQOS": 1000, "PriorityWeightAge": 100},
    "qos": {"high": {"Priority": 5}},
    "partitions": {"main": {"Nodes": "ALL", "Default": "YES"}, "urgent": {"Nodes": "ALL", "PriorityTier": 2}},
}
JOBS = [job("busy", 0, 100, 8), job("plain", 1, 100, 8), job("high", 2, 100, 8, qos="high")]
JOBS.append(job("urgent", 3, 100, 8, partition="urgent"))


def live(nice=0, in_slurm=0, rules=RULES, **fields):
    (cluster,) = site_of(1, **rules).clusters
    asked = Job("1", 0.0, Request.simple(0), user="ann", team="lab", priority=-nice, **fields)
    return JobStanding(SlurmCluster(ClusterConfig(site=cluster.slurm))).with_priority(asked, in_slurm).priority


@pytest.mark.parametrize("policy", ["auto", "easy", "slurm"])
def test_a_higher_tier_goes_first_and_then_a_higher_qos(policy):
    assert starts(JOBS, site_of(1, **RULES), policy) == {"busy": 0, "urgent": 100, "high": 200, "plain": 300}


def test_a_replay_gives_the_priorities_that_the_service_does_and_never_twice():
    def replayed(jobs):
        return column(simulate(trace_of(jobs), site_of(1, **RULES), "fifo"), "priority")

    expected = {"busy": 0, "plain": 0, "high": live(qos="high"), "urgent": live(partition="urgent")}
    assert replayed(JOBS) == expected
    assert replayed([(*each[:4], each[4] | {"priority": expected[each[0]]}) for each in JOBS]) == expected


def test_nothing_outweighs_a_tier():
    assert live(nice=2**31 - 3, partition="urgent") > live(in_slurm=2**32 - 3)


@pytest.mark.parametrize(
    ("fields", "priority"),
    [
        ({"in_slurm": 100}, 0),  # by its age
        ({"in_slurm": 1, "nice": 5000}, -5000),  # Slurm gives no less than 1
        ({"in_slurm": 0, "qos": "high"}, 1000),  # held
        ({"in_slurm": 1100, "qos": "high"}, 1000),
        ({"in_slurm": 50_000, "nice": 7}, 50_000),
        ({"in_slurm": 5, "qos": "high"}, 5),
        ({"in_slurm": 4294901759, "rules": {"settings": {"PriorityType": "priority/basic"}}}, 0),
    ],
)
def test_only_a_priority_that_the_weights_could_not_give_is_taken_from_slurm(fields, priority):
    assert live(**fields) == priority
