import pytest

from gpufleet import InputError, read_trace, simulate

from support.build import column, fleet_of, trace_of, write
from support.invariants import check_run

HEADER = "job_id,submit_time,duration,gpus,priority,checkpointable,checkpoint_interval\n"


def replay(rows, policy="srtf", **options):
    run = simulate(write("jobs.csv", HEADER + rows), fleet_of([8]), policy, **options)
    check_run(run)
    return run


@pytest.mark.parametrize(
    ("kind", "interval", "options", "lost"),
    [
        ("periodic", "", {}, 700),
        ("Periodic", "", {"checkpoint_interval": 1000}, 500),
        ("periodic", "10m", {"checkpoint_interval": 1000}, 100),
        ("periodic", "500", {}, 0),
        ("periodic", "1h", {}, 2500),
        ("true", "600", {}, 0),
        ("false", "600", {"checkpointable": "periodic"}, 100),
        ("periodic", "600", {"checkpointable": "all"}, 0),
    ],
)
def test_a_stop_loses_the_work_since_the_last_save(kind, interval, options, lost):
    run = replay(f"long,0,90000,8,0,{kind},{interval}\nshort,2500,100,8,0,,", **options)
    assert column(run, "lost_seconds") == {"long": lost, "short": 0}
    assert column(run, "delay")["long"] == 100 + 60 + lost


def test_saves_follow_progress_and_not_the_clock():
    run = replay("long,0,90000,8,0,periodic,1000\na,2500,100,8,0,,\nb,3860,100,8,0,,")
    assert run.stops["lost_seconds"].to_list() == [500, 200]


@pytest.mark.parametrize("kind", ["periodic", "true"])
def test_a_failure_loses_the_work_since_the_last_save_at_the_jobs_own_interval(kind):
    run = replay(f"job,0,9000,8,0,{kind},700", failures=write("down.csv", "time,node\n1500,n0"))
    assert column(run, "lost_seconds")["job"] == 100


def test_the_jobs_of_a_run_replay_as_they_did(tmp_path):
    first = replay("long,0,90000,8,0,periodic,\nshort,2500,100,8,0,,", checkpoint_interval=1000)
    first.jobs.write_csv(tmp_path / "again.csv")
    assert column(simulate(tmp_path / "again.csv", fleet_of([8]), "srtf"), "lost_seconds")["long"] == 500


@pytest.mark.parametrize(
    ("cells", "advice"),
    [("sometimes,", "may also be periodic"), ("periodic,0", "above 0"), ("periodic,-5", "negative")],
)
def test_a_bad_cell_is_named(cells, advice):
    with pytest.raises(InputError, match=f"line 2.*{advice}"):
        read_trace(write("jobs.csv", f"{HEADER}job,0,10,1,0,{cells}"))


@pytest.mark.parametrize("policy", ["auto", "srtf", "tiresias", "defrags"])
def test_every_job_finishes_though_stops_lose_work(policy):
    jobs = [(f"j{n}", n * 130, 200 + n * 977 % 9000, 1 << n % 4) for n in range(60)]
    run = simulate(trace_of(jobs), fleet_of([8, 8]), policy, checkpointable="periodic")
    check_run(run)
    assert run.summary["jobs"]["finished"] == 60
    assert (run.stops["lost_seconds"] < 1800).all()
