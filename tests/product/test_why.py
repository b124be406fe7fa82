import polars as pl
import pytest
from hypothesis import given, settings

from gpufleet import InputError, read_run, simulate, why
from gpufleet.model.cloud import Cloud
from gpufleet.replay.rewind import Rewind

from support.build import command, fleet_of, trace_of
from support.invariants import check_state
from support.strategies import fleets, hybrids, job_lists, options


def test_the_story_of_a_job_that_waited_behind_others(capsys):
    jobs = [("a", 0, 1000, 4), ("b", 10, 500, 8), ("c", 20, 100, 1)]
    simulate(trace_of(jobs), fleet_of([8]), "fifo", clairvoyant=True, out="out", report=False)
    assert [line.strip() for line in command(capsys, "why c --run out").out.splitlines() if line] == [
        "Job c asked for 1 GPU. Under fifo (clairvoyant) it ran for 100 s and was delayed by 24.7 min.",
        "20 s  submitted",
        "20 s  waited: it is behind job b, which cannot start",
        "1,000 s  waited: too few GPUs are free: it needs 1, and could have 0",
        "1,500 s  started in n on n0",
        "1,600 s  finished",
        "At 20 s 1 job was ahead of it: b.",
        "It was expected to start in 34 s to 82.5 min, most likely in 24.7 min. It started after 24.7 min.",
    ]


def test_the_story_says_why_a_job_moved():
    jobs = [("a", 0, 9000, 6), ("gone", 0, 100, 2), ("b", 1, 9000, 2), ("big", 200, 9000, 8)]
    run = simulate(trace_of(jobs), fleet_of([8, 8]), checkpointable="all", settings={"place": "tightest"})
    assert [step["text"] for step in why("b", run)["story"]] == [
        "submitted",
        "started in n on n1",
        "moved: job big could then start",
        "resumed in n on n0",
        "finished",
    ]


def test_the_expected_start_does_not_use_durations_that_were_not_yet_known():
    def expected(duration):
        run = simulate(trace_of([("a", 0, duration, 8), ("b", 500, 10, 8)]), fleet_of([8]), "fifo")
        return why("b", run)["outlook"]["expected_start"]

    assert 500 < expected(600) == expected(60_000)


def test_a_job_names_the_node_that_was_down_while_it_waited(capsys):
    jobs = [(f"j{number}", 3000 * number, 100, 8) for number in range(20)]
    run = simulate(trace_of(jobs), fleet_of([8]), "fifo", node_mtbf=10_000, out="out", report=False)
    job = run.waits["job_id"][0]
    assert why(job, run)["outlook"]["nodes_down"] == ["n0"]
    assert "It waited for a node that was down: n0.\nNo start could" in command(capsys, f"why {job} --run out").out


def test_a_rejected_job_has_a_story_but_no_time_to_ask_about():
    run = simulate(trace_of([("a", 0, 5, 9)]), fleet_of([8]))
    assert why("a", run)["story"][-1]["text"].startswith("rejected: can never fit")
    with pytest.raises(InputError, match="job a never ran"):
        why("a", run, at=0)


def test_a_job_that_waits_only_for_a_cloud_has_no_prospects_at_home():
    jobs = [("home", 0, 900, 8), ("rents", 1, 900, 8), ("too-big", 2, 900, 16)]
    run = simulate(
        trace_of(jobs), fleet_of([8], clouds=[Cloud("cloud", 2.5, capacity=16, startup_time=120)]), "no-wait"
    )
    for job, start in ("rents", 121), ("too-big", 1141):
        told = why(job, run)
        assert told["outlook"] is None
        assert [step["time"] for step in told["story"] if step["event"] == "started"] == [start]


@settings(max_examples=10)
@given(hybrids(), job_lists(most=25), options)
def test_any_wait_beside_clouds_and_shared_gpus_can_be_asked_about(fleet, jobs, how):
    run = simulate(trace_of(jobs), fleet, **how)
    for job, time in run.waits.select("job_id", "start_time").tail(4).iter_rows():
        told = why(job, run, at=time)
        assert told["story"][-1]["event"] == "finished"
        assert not told["outlook"] or told["outlook"]["actual_start"] > time


@settings(max_examples=15)
@given(fleets(), job_lists(most=25))
def test_any_saved_run_can_be_rewound_and_explained(fleet, jobs):
    simulate(trace_of(jobs), fleet, node_mtbf=30_000, out="out", report=False)
    run = read_run("out")
    for job, time in run.waits.select("job_id", "start_time").head(3).iter_rows():
        scheduler = Rewind(run, until=time).advance(time)
        check_state(scheduler)
        running = run.allocations.filter(pl.col("start_time") <= time, pl.col("end_time") > time)["job_id"]
        assert all(scheduler.state.entries[name].allocation.tasks for name in running)
        assert any(step["event"] == "waited" for step in why(job, run)["story"])
