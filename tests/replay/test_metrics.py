import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import simulate
from gpufleet.replay.timeline import Timeline
from gpufleet.report.digest import digest

from support.build import fleet_of, trace_of, write
from support.strategies import fleets, job_lists


def test_the_summary_worked_by_hand():
    jobs = [("a", 100, 50, 4), ("b", 100, 100, 32), ("c", 125, 10, 32), ("d", 200, 0, 1)]
    summary = simulate(trace_of(jobs), fleet_of({"small": [8], "large": [8] * 4}), "greedy").summary
    assert (summary["mean_delay"], summary["p99_delay"], summary["max_delay"]) == (75 / 4, 75, 75)
    assert summary["large_job_mean_delay"] == 75 / 2
    assert summary["mean_jct"] == (50 + 100 + 85) / 4
    assert summary["utilization"] == pytest.approx((4 * 50 + 32 * 100) / (40 * 100))
    assert summary["fragmentation"] == pytest.approx(4 * 50 / (40 * 100))
    assert summary["imbalance"] == pytest.approx((0.25**2 + 0.5**2) / 2)


@given(fleets(), job_lists(most=20))
def test_quantities_over_time_agree_with_a_count_at_each_instant(fleet, jobs):
    run = simulate(trace_of(jobs), fleet, "tiresias")
    timeline, rows = Timeline(run), run.allocations.to_dicts()
    times = sorted({0.0, 1.0, *run.allocations["start_time"], *run.allocations["end_time"]})
    quantities = [timeline.utilization(), timeline.fragmentation(), timeline.imbalance()]
    idle = timeline.gangs_that_fit(np.array(times[:-1])).get(1, np.zeros(len(times) - 1))
    found = np.array([*(steps.means(np.array(times)) for steps in quantities), idle]).T

    for time, values in zip(times, found, strict=False):
        uses, stranded, idle_cards = [], 0.0, 0
        for cluster in fleet.clusters:
            held = 0
            for node in cluster.nodes:
                here = [r for r in rows if (r["cluster"], r["node"]) == (cluster.name, node.name)]
                here = [r for r in here if r["start_time"] <= time < r["end_time"]]
                gpus = sum(row["gpus"] for row in here)
                held, stranded = held + gpus, stranded + (node.gpus - gpus if gpus else 0)
                idle_cards += node.gpus - len({device for row in here for device in row["devices"].split()})
            uses += [(held, cluster.gpus)] * (cluster.gpus > 0)
        variance = statistics.pvariance([held / size for held, size in uses])
        used = sum(held for held, _ in uses)
        assert values == pytest.approx([used / fleet.gpus, stranded / fleet.gpus, variance, idle_cards], abs=1e-5)


@given(st.lists(st.sampled_from([1, 4, 6, 8]), min_size=1, max_size=8), st.lists(st.integers(1, 8), max_size=8))
def test_as_many_gangs_are_said_to_fit_as_the_scheduler_then_places(sizes, running):
    jobs = [(f"j{n}", 0, 100, gpus) for n, gpus in enumerate([0, *running])]
    counts = Timeline(simulate(trace_of(jobs), fleet_of(sizes), "greedy")).gangs_that_fit(np.array([1.0]))
    assert max(counts) <= sum(sizes) < 2 * max(counts)
    for gpus in {2, 8, 16} & {*counts}:
        gangs = [(f"g{n}", 1, 100, gpus) for n in range(sum(sizes) // gpus)]
        assert counts[gpus] == [
            len(simulate(trace_of(jobs + gangs), fleet_of(sizes), "greedy").jobs.filter(start_time=1))
        ]


def test_a_node_that_is_down_or_has_a_shared_gpu_is_no_room_for_a_gang():
    write("down.csv", "node,time,duration\nn3,10,10\n")
    run = simulate(trace_of([("a", 0, 30, 0.5), ("b", 40, 1, 0)]), fleet_of([8] * 4), "fifo", failures="down.csv")
    counts = Timeline(run).gangs_that_fit(np.array([5.0, 15.0, 35.0]))
    assert {gpus: counts[gpus].tolist() for gpus in (1, 8, 32)} == {1: [31, 23, 32], 8: [3, 2, 4], 32: [0, 0, 1]}


@given(fleets(), job_lists(most=20))
def test_every_hour_of_waiting_has_a_cause(fleet, jobs):
    run = simulate(trace_of(jobs), fleet, "auto")
    waited = (run.waits["end_time"] - run.waits["start_time"]).sum() / 3600
    assert sum(digest(run).hours_by_cause.values()) == pytest.approx(waited, abs=1e-6)


def test_compression_and_jitter_move_only_the_submissions():
    trace = trace_of([(f"j{i}", 1000 + 100 * i, 5, 1) for i in range(50)])
    plain, jittered = (simulate(trace, fleet_of([8]), "fifo", compress=2, jitter=s).jobs for s in (0, 30))
    assert plain["submit_time"].to_list() == [50 * i for i in range(50)]
    shifts = jittered["submit_time"] - plain["submit_time"]
    assert shifts[0] == 0
    assert 20 < shifts.max() - shifts.min() <= 30
    assert (jittered["duration"] == 5).all()


def test_the_accuracy_of_estimates_is_reported():
    trace = trace_of([(f"j{i}", i * 1000, 700, 1, {"user": "u"}) for i in range(400)])
    found = simulate(trace, fleet_of([8]), "auto").summary["estimates"]
    assert found["jobs"] == 50
    assert 1 < found["median_factor"] < 1.2
    assert 0.9 < found["within_factor_2"] <= 1
