"""Who gains and who loses by a change of a site's rules."""

import pytest

from gpufleet import InputError, what_if
from gpufleet.formats.fleet.slurm_changes import with_change
from gpufleet.report import what_if as what_if_report

from support.build import command, trace_of
from support.slurm_site import job, site_of

RULES = {
    "qos": {"normal": {"MaxTRESPerUser": "cpu=100,gres/gpu=8"}},
    "partitions": {"main": {"Nodes": "n[0-1]", "Default": "YES"}, "own": {"Nodes": "n2"}},
    "associations": [{"Account": "lab", "User": "ann"}, {"Account": "club", "User": "bob"}, {"Account": "club"}],
}
JOBS = [job("a1", 0, 3600, 8), job("a2", 60, 3600, 8), job("b", 600, 600, 8, user="bob", team="club")]
JOBS.append(job("c", 0, 600, 8, user="cy.x", team="club", partition="own"))


def test_a_looser_limit_helps_one_user_at_the_cost_of_another():
    found = what_if(trace_of(JOBS), site_of(3, **RULES), {"qos.normal.MaxTRESPU": "gres/gpu=16"})
    rows = {row["name"]: row for row in found["by_user"]}
    assert {name: row["verdict"] for name, row in rows.items()} == {"ann": "gains", "cy.x": "same", "bob": "loses"}
    assert list(rows) == ["ann", "cy.x", "bob"]
    assert (rows["ann"]["change"], rows["bob"]["change"]) == pytest.approx((-1770, 3000), abs=30)
    assert [row["name"] for row in found["by_account"]] == ["lab", "club"]
    assert found["total"]["jobs"] == 4


def test_a_gain_that_is_smaller_than_the_gap_to_reality_is_unproven():
    def verdict(recorded):
        jobs = [job("a1", 0, 3600, 8, recorded_delay=0), job("a2", 60, 3600, 8, recorded_delay=recorded)]
        return what_if(trace_of(jobs), site_of(3, **RULES), {"qos.normal.MaxTRESPU": ""})["total"]["verdict"]

    assert (verdict(3540), verdict(9000)) == ("gains", "unproven")


def test_rejecting_jobs_is_a_loss_and_no_gain(capsys):
    trace_of(JOBS), site_of(3, **RULES)
    line = "what-if trace.csv --fleet site.yaml --change partition.main.MaxTime=30"
    (ann,) = (row for row in command(capsys, f"{line} --json").json["by_user"] if row["name"] == "ann")
    assert (ann["verdict"], ann["newly_rejected"], ann["change"]) == ("loses", 2, None)
    printed = command(capsys, line).out
    assert "with jitter, the mean delay of the jobs that run on both sides goes from" in printed
    assert "Jobs that could no longer start: 2." in printed
    assert [title for title in ("Account", "User", "QOS", "Partition") if title in printed] == [
        "Account",
        "User",
        "Partition",
    ]


def test_a_change_within_the_spread_is_called_so_even_if_jobs_are_rejected():
    total = {"verdict": "loses", "newly_rejected": 3, "newly_admitted": 0, "change": -3.0, "interval": [-14.0, 6.0]}
    total |= {"mean_delay_before": 76.0, "mean_delay_after": 73.0}
    found = {"policy": "slurm", "clairvoyant": False, "jitter": 30.0, "total": total}
    assert "76 s to 73 s, a saving of 3 s (4%), which is within the spread" in what_if_report.verdict(found)


def test_a_new_fleet_file_can_stand_for_the_change():
    more = RULES | {"qos": {}, "partitions": {"main": {"Nodes": "ALL", "Default": "YES"}, "own": {"Nodes": "n2"}}}
    found = what_if(trace_of(JOBS), site_of(3, **RULES), new_fleet=site_of(4, **more), repeats=2)
    assert (found["total"]["verdict"], found["total"]["mean_delay_after"]) == ("gains", 0)


def test_a_change_is_made_as_sacctmgr_would_make_it():
    (cluster,) = site_of(3, **RULES).clusters

    def limits(value):
        changed = with_change(cluster, "qos.normal.maxtresperuser", value)
        return {limit.counts: limit.amount for limit in changed.slurm.qos[0].limits}

    assert limits("gres/gpu=4") == {"cpu": 100, "gres/gpu": 4}
    assert limits("gres/gpu=-1") == {"cpu": 100}
    assert limits("") == limits("-1") == {}
    assert with_change(cluster, "partition.own.Default", "yes").slurm.default_partition.name == "own"
    assert with_change(cluster, "user.bob.Fairshare", "9").slurm.associations[1].shares == 9
    assert with_change(cluster, "account.club.Fairshare", "9").slurm.associations[2].shares == 9
    moved = with_change(cluster, "partition.own.nodes", "n0")
    assert [node.name for node in moved.nodes if moved.slurm.partitions[1].label in node.labels] == ["n0"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "Nothing would change"),
        ({"PriorityWeightAg": 1}, "unknown key. Did you mean 'PriorityWeightAge'"),
        ({"PriorityWeightAge": "-5"}, "--change PriorityWeightAge: cannot be '-5'"),
        ({"qos.norml.Priority": 1}, "the site has no qos named 'norml'. Did you mean 'normal'"),
        ({"qos.normal.GrpTRES": "gpu=4"}, "GrpTRES on gpu is not modelled"),
        ({"normal.Priority": 1}, "KIND.NAME.KEY"),
    ],
)
def test_a_wrong_change_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        what_if(trace_of(JOBS), site_of(3, **RULES), changes)


def test_a_fleet_needs_rules_to_change():
    with pytest.raises(InputError, match="no Slurm rules to change"):
        what_if(trace_of(JOBS), "2x8", {"PriorityWeightAge": 1})
