from collections import Counter
from pathlib import Path

import pytest

import gpufleet
from gpufleet import InputError
from gpufleet.model.cloud import Cloud
from gpufleet.report.plan import tables
from gpufleet.study.plan.resize import kind_of, resized, with_nodes

from support.build import command, fleet_of, trace_of, write

# Every hour, six jobs of a whole node come together and last ten minutes.
WAVES = [(f"{hour}-{number}", 3600 * hour, 600, 8) for hour in range(11) for number in range(6)]


def plan(goal, jobs=WAVES, fleet="1x8", policies=("fifo",), **options):
    return gpufleet.plan(trace_of(jobs), fleet, goal, policies, **{"repeats": None} | options)


@pytest.mark.parametrize("fleet", ["1x8", "40x8"])
@pytest.mark.parametrize(
    ("goal", "nodes"),
    [
        ({"mean_delay": 0}, 6),
        ({"mean_delay": "5m"}, 3),
        ({"max_delay": 1200}, 2),
        ({"delay_share": "20%", "p99_delay": "1h"}, 5),
    ],
)
def test_finds_the_fewest_nodes_from_above_and_below(fleet, goal, nodes):
    assert plan(goal, fleet=fleet)["sizes"][0]["nodes"] == nodes


def test_a_fleet_too_small_for_a_job_meets_no_goal_and_a_goal_can_be_out_of_reach():
    assert plan({"mean_delay": "1h"}, [*WAVES, ("large", 99_999, 5, 72)])["sizes"][0]["nodes"] == 9
    assert plan({"mean_delay": 0}, node_mtbf=3000, repair_time=10)["sizes"][0]["nodes"] is None


@pytest.mark.parametrize(("gap", "after"), [(0, []), (1, []), (1, [("late", 1e9, 1, 1)])])
def test_a_burst_is_planned_for_whatever_its_mean_load(gap, after):
    burst = [(str(n), n * gap, 36_000, 8) for n in range(40)]
    (found,) = plan({"mean_delay": 0}, burst + after)["sizes"]
    assert found["nodes"] == 40
    assert max(each["nodes"] for each in found["tried"]) < 60


@pytest.mark.parametrize(("price", "nodes"), [(0.1, 6), (1.0, 1)])
def test_renting_pays_only_where_an_owned_gpu_costs_more_than_its_use(price, nodes):
    """A node is in use for a sixth of the time, which in the cloud costs 0.37 for each GPU and hour."""
    fleet = fleet_of([8], clouds=[Cloud("sky", 2.0)])
    (mix,) = plan({"mean_delay": 0}, fleet=fleet, policies=["no-wait"], gpu_price=price)["mixes"]
    rented = (6 - nodes) * 8 * 2.0 * 11 / 6 / 10
    assert (mix["nodes"], mix["monthly_cost"]) == (nodes, pytest.approx(720 * (8 * nodes * price + rented)))


@pytest.mark.parametrize(("goal", "budget", "rents"), [("4h", 0.05, False), (12_002, 0, True)])
def test_a_mix_waits_instead_of_renting_if_gains_on_faster_gpus_pay_for_it(goal, budget, rents):
    """Each job lasts 12,000 s on an H100. Both goals are shorter than the trace's jobs, and leave no delay budget."""
    jobs = trace_of([("a", 0, 36_000, 8), ("b", 11_990, 36_000, 8)])
    fleet = fleet_of([8], gpu_type="H100", clouds=[Cloud("sky", 2.0, gpu_types=("H100",))])
    speeds = write("speeds.csv", "profile,gpu_type,throughput\n*,A100,1\n*,H100,3\n")
    given = {"speeds": speeds, "ran_on": "A100", "clairvoyant": True, "repeats": None, "gpu_price": 3}
    (mix,) = gpufleet.plan(jobs, fleet, {"mean_jct": goal}, ["auto"], **given)["mixes"]
    assert (mix["nodes"], mix["delay_budget"], mix["monthly_cloud_cost"] > 0) == (1, budget, rents)


@pytest.mark.parametrize(("repeats", "more"), [(None, []), (2, ["GPUs' interval", "Interval"])])
def test_only_repeats_give_intervals_and_none_has_equal_ends(repeats, more):
    fleet = fleet_of([8], clouds=[Cloud("sky", 2.0)])
    found = tables(plan({"mean_delay": 0}, WAVES[:12], fleet, ["no-wait"], gpu_price=0.1, repeats=repeats))
    assert [cell for table in found for cell in table[0] if "nterval" in cell] == more
    assert len(found) == 2
    assert not [cell for table in found for row in table for cell in row if " to " in cell]


def test_a_direct_replay_confirms_the_plan(capsys):
    gpufleet.generate("jobs.csv", jobs=300, gpus=64, load=0.8)
    line = "plan jobs.csv --fleet 8x8 --goal mean_delay=10m --policy fifo --policy greedy --growth 2 --repeats 3"
    sizes = command(capsys, f"{line} --json").json["sizes"]
    assert [(each["policy"], each["growth"]) for each in sizes] == [
        ("fifo", 1),
        ("greedy", 1),
        ("fifo", 2),
        ("greedy", 2),
    ]
    for each in sizes:
        delays = [
            gpufleet.compare("jobs.csv", f"{nodes}x8", [each["policy"]], repeats=3, compress=each["growth"]).summary[
                "policies"
            ][each["policy"]]["mean_delay"]
            for nodes in (each["nodes"], each["nodes"] - 1)
        ]
        assert delays[0] <= 600 < delays[1]
        assert each["gpus_interval"][0] <= each["gpus"] <= each["gpus_interval"][1]
    assert gpufleet.read_fleet("gpufleet-out/fleet-for-fifo.yaml").gpus == sizes[0]["gpus"]


def test_a_resized_fleet_keeps_its_proportions_its_leaves_and_every_smaller_fleets_nodes():
    fleet = fleet_of({"a": [8] * 6 + [0], "b": [4, 4, 2]}, fabric={"nodes_per_leaf": 2, "spines": 4})
    assert resized(fleet, 9) == fleet
    assert [cluster.gpus for cluster in resized(fleet, 27).clusters] == [144, 30]
    for size in range(1, 30):
        smaller, larger = resized(fleet, size), resized(fleet, size + 1)
        assert sum(node.gpus > 0 for node in smaller.nodes) == size
        assert set(smaller.node_names) < set(larger.node_names)
        assert all(max(map(c.fabric.leaf_of.count, c.fabric.leaf_of)) <= 2 for c in larger.clusters)


def racks(count=8):
    Path("racks.yaml").write_text(
        f"clusters: [{{name: a, nodes: [{{count: {count}, gpus: 4}}], nodes_per_domain: {{pod: 8, nvlink: 4}}}}]"
    )
    return gpufleet.read_fleet("racks.yaml")


def domain_sizes(fleet, level):
    return list(Counter(name for node in fleet.nodes for its, name in node.domains if its == level).values())


def test_a_resized_fleet_gains_and_loses_whole_domains():
    fleet = racks()
    assert domain_sizes(resized(fleet, 5), "nvlink") == [4, 1]
    assert domain_sizes(resized(fleet, 18), "nvlink") == [4, 4, 4, 4, 2]
    assert domain_sizes(resized(fleet, 18), "pod") == [8, 8, 2]
    assert domain_sizes(resized(resized(fleet, 12), 24), "nvlink") == [4] * 6

    like = kind_of(fleet.clusters[0].nodes[0])
    bought = with_nodes(fleet, [("a", like, 5), ("a", like.with_gpus(8, "H100"), 4)])
    assert (domain_sizes(bought, "nvlink"), domain_sizes(bought, "pod")) == ([4, 4, 4, 1], [8, 8, 1])


@pytest.mark.parametrize("count", [4, 16])
def test_jobs_that_each_need_most_of_a_rack_are_planned_a_rack_each(count):
    jobs = [(f"j{number}", 0, 600, 12, {"required_topology": "nvlink"}) for number in range(3)]
    [found] = plan({"max_delay": 1}, jobs, racks(count))["sizes"]
    assert found["nodes"] == 4 + 4 + 3


@pytest.mark.parametrize(
    ("goal", "options", "message"),
    [
        ({"mean_dlay": 5}, {}, "Did you mean 'mean_delay'"),
        ({"mean_delay": "soon"}, {}, "Write 600, 10m or 2h"),
        ({}, {}, "There is no goal"),
        ("mean_delay=600", {}, "Give a dictionary"),
        ({"mean_delay": 5}, {"growth": [0]}, "--growth cannot be 0"),
        ({"mean_delay": 5}, {"gpu_price": -1}, "--gpu-price cannot be -1"),
    ],
)
def test_a_wrong_plan_is_refused(goal, options, message):
    with pytest.raises(InputError, match=message):
        plan(goal, **options)
