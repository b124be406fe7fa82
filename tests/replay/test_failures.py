import pytest

from gpufleet import InputError, simulate

from support.build import column, fleet_of, trace_of, write
from support.invariants import check_run


def replay(failures, nodes=(8,), **options):
    trace = trace_of([("job", 1000, 5000, 8), ("last", 99_000, 1, 0)])
    fleet = fleet_of(nodes if isinstance(nodes, dict) else list(nodes))
    run = simulate(trace, fleet, "fifo", failures=write("down.csv", failures), **options)
    check_run(run)
    return run


@pytest.mark.parametrize(("checkpointable", "lost"), [("all", 400), ("none", 4000)])
def test_a_failure_loses_the_work_since_the_last_checkpoint_or_all_of_it(checkpointable, lost):
    run = replay("time,node,duration\n5000,n0,100", checkpointable=checkpointable)
    assert column(run, "lost_seconds")["job"] == lost
    assert column(run, "delay")["job"] == 100 + 60 + lost


def test_a_failed_job_starts_again_on_another_node():
    run = replay("time,node\n2000,n0", nodes=(8, 8))
    assert run.allocations.filter(job_id="job").select("node", "start_time").rows() == [("n0", 0), ("n1", 1000)]


def test_outages_that_overlap_or_began_before_the_trace_are_joined():
    run = replay("time,node,duration\n0,n0,1500\n1200,n0,100\n1400,n0,600")
    assert run.outages.rows() == [("n", "n0", 0, 1000)]
    assert column(run, "start_time")["job"] == 1000


def test_a_job_that_ends_as_its_node_fails_has_finished():
    assert column(replay("time,node\n6000,n0"), "restarts")["job"] == 0


def test_an_unknown_node_is_named():
    with pytest.raises(InputError, match=r"down\.csv, line 3: node is 'n7'\. The fleet has no such node"):
        replay("time,node\n5,n0\n6,n7")


def test_seeded_failures_come_at_the_stated_rate_whatever_the_policy():
    trace = trace_of([("first", 0, 10**7, 8), ("last", 10**6, 1, 1)])
    runs = [
        simulate(trace, fleet_of([8] * 20), policy, node_mtbf=50_000, repair_time=10, seed=seed)
        for policy, seed in (("fifo", 0), ("random", 0), ("fifo", 1))
    ]
    assert len(runs[0].outages) == pytest.approx(400, rel=0.15)
    assert runs[0].outages.equals(runs[1].outages)
    assert not runs[0].outages.equals(runs[2].outages)
