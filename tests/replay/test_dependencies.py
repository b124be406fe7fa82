"""Jobs that wait for others to end."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import InputError, read_trace, simulate, why
from gpufleet.model.reason import Cause
from gpufleet.report.digest import digest

from support.build import fleet_of, trace_of, write
from support.invariants import check_run
from support.strategies import fleets, job_lists
from support.world import Start, World

HEADER = "job_id,submit_time,duration,gpus,depends_on\n"


def starts(run):
    return dict(run.jobs.select("job_id", "start_time").iter_rows())


def test_a_job_waits_for_all_its_parents_and_blocks_nobody():
    world = World(nodes=[8], policy="fifo")
    world.running(a=(2, "n0"), b=(2, "n0"))
    world.submit("child", gpus=8, depends_on=("a", "b", "long gone"))
    world.submit("other", gpus=1)
    assert world.step() == [Start("other", on="n0")]
    assert str(world.scheduler.reason("child")) == "it depends on job a, which has not ended"
    world.finish("a", "other")
    assert world.step() == []
    assert world.scheduler.reason("child").other == "b"
    world.finish("b")
    assert world.step() == [Start("child", on="n0")]


def test_cancelling_a_job_that_waits_for_another_releases_those_that_wait_for_it():
    world = World(nodes=[8], policy="fifo")
    world.running(a=(2, "n0"))
    world.submit("b", gpus=1, depends_on=("a",))
    world.submit("c", gpus=1, depends_on=("b",))
    assert world.step() == []
    world.cancel("b")
    assert world.step() == [Start("c", on="n0")]
    world.finish("a")
    assert world.step() == []


def test_a_chain_runs_in_order_and_each_wait_has_its_reason():
    write("jobs.csv", HEADER + "a,0,100,1,\nb,0,50,8,afterok:a\nc,0,10,1,b\nother,5,200,1,\n")
    run = simulate("jobs.csv", "1x8", "fifo", out="out", report=False)
    assert starts(run) == {"a": 0, "b": 205, "c": 255, "other": 5}
    story = [(each["time"], each.get("cause")) for each in why("b", "out")["story"] if each["event"] == "waited"]
    assert story == [(0, Cause.DEPENDENCY), (100, Cause.CAPACITY)]
    assert why("b", "out", at=150)["outlook"]["jobs_ahead"] == 0
    assert why("c", "out")["outlook"] is None
    assert digest(run).hours_by_cause == pytest.approx({"dependency": 355 / 3600, "capacity": 105 / 3600})
    assert starts(simulate("out/jobs.csv", "1x8", "fifo")) == starts(run)


@pytest.mark.parametrize("clairvoyant", [False, True])
def test_a_job_may_wait_for_its_parent_from_one_chunk_of_a_replay_into_another(clairvoyant, monkeypatch):
    monkeypatch.setattr("gpufleet.replay.workload.JOBS_IN_A_CHUNK", 1)
    write("jobs.csv", HEADER + "a,0,100,1,\nb,1,50,1,a\nhuge,2,5,99,a\nother,3,5,1,\nc,120,10,1,b\nlast,130,5,1,a\n")
    run = simulate("jobs.csv", "1x8", clairvoyant=clairvoyant)
    assert starts(run) == {"a": 0, "b": 100, "huge": None, "other": 3, "c": 150, "last": 130}


def test_a_parent_that_never_ran_counts_as_ended_and_one_that_cannot_fit_keeps_the_order():
    write("jobs.csv", HEADER + "a,0,100,1,\nhuge,0,5,99,a\nb,0,5,1,huge\nnever,0,,1,\nc,0,5,1,never\n")
    assert starts(simulate("jobs.csv", "1x8", "fifo")) == {"a": 0, "huge": None, "b": 100, "never": None, "c": 0}


@pytest.mark.parametrize("cell", ["1|2", "afterok:1:2", '"afterok:1,afterany:2"', "1 2", "1; 2", '"[1, 2]"', "1.0|2"])
def test_the_ways_to_write_parents(cell):
    trace = read_trace(write("jobs.csv", HEADER + f"1,0,5,1,n/a\n2,0,5,1,\n3,0,5,1,{cell}\n"))
    assert trace.jobs["depends_on"].to_list() == ["", "", "1|2"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,0,5,1,\nb,0,5,1,x\n", "line 3: depends_on is 'x'. No job has the id 'x'"),
        ("a,0,5,1,a\n", "line 2: .* Job a would wait for itself"),
        ("a,0,5,1,b\nb,0,5,1,c\nc,0,5,1,a\n", "Job a would wait for itself, through b -> c -> a"),
        ("a,0,5,1,\nb,0,5,1,after:a\n", "no dependency of the kind 'after'"),
    ],
)
def test_a_wrong_dependency_is_refused_at_its_line(rows, message):
    with pytest.raises(InputError, match=message):
        read_trace(write("jobs.csv", HEADER + rows))


def test_a_long_chain_listed_backwards():
    jobs = [(f"j{n}", 0, 1, 1, {"depends_on": f"j{n - 1}" if n else None}) for n in reversed(range(3000))]
    assert starts(simulate(trace_of(jobs), fleet_of([8]), "greedy")) == {f"j{n}": n for n in range(3000)}


@given(fleets(), job_lists(most=15), st.sampled_from(["fifo", "tiresias", "auto"]), st.randoms())
def test_no_job_starts_before_its_parents_end_whatever_the_jitter(fleet, jobs, policy, random):
    ids = [job["job_id"] for job in jobs]
    parents = {job: random.sample(ids[:n], min(n, random.randrange(3))) for n, job in enumerate(ids)}
    trace = trace_of([job | {"depends_on": "|".join(parents[job["job_id"]]) or None} for job in jobs])
    check_run(run := simulate(trace, fleet, policy, jitter=500))
    ends = dict(run.jobs.select("job_id", "end_time").iter_rows())
    for job, start in starts(run).items():
        assert start is None or all((ends[parent] or 0) <= start for parent in parents[job])
