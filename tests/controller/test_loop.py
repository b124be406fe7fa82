import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from gpufleet.backends.base import NodeReport, Phase, PlacedTask
from gpufleet.backends.errors import UnavailableError
from gpufleet.controller.storage.job_store import JobStore
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.fleet import Node
from gpufleet.model.job import Request
from gpufleet.model.units import DAY, GPU
from gpufleet.service.access import Access

from support.live import Bench, Crash, Memory


def crash_at(verb):
    def hook(called, job):
        if called == verb:
            raise Crash

    return hook


def test_counts_foreign_jobs_and_starts_the_next_when_one_ends():
    a = Memory("a", [8, 8])
    a.add("theirs", 6, on="n0", managed=False)
    a.add("first", 8)
    a.add("second", 4, time=1)
    bench = Bench(a, policy="fifo").settle()
    assert (a.where("first"), a.where("second")) == ("n1", "")
    assert a.told == {"second": "too few GPUs are free: it needs 4, and could have 2"}
    del a.jobs["theirs"]
    bench.settle()
    assert a.where("second") == "n0"
    assert a.calls == [("start", "first"), ("start", "second")]


def test_room_stays_held_while_victims_leave_at_different_times():
    a = Memory("a", [8])
    a.prompt = False
    for name in "xy":
        a.add(name, 4, on="n0", checkpointable=True)
    a.add("urgent", 8, priority=9)
    bench = Bench(a).settle()
    a.let_go("x")
    bench.settle(5)
    assert (a.where("x"), a.where("urgent")) == ("", "")
    assert bench.view("a/urgent").cause == "draining"
    a.let_go("y")
    bench.settle(5)
    assert a.where("urgent") == "n0"


def test_a_moved_job_starts_where_room_was_held_even_if_it_was_away_for_a_while():
    a = Memory("a", [8, 8])
    a.prompt = False
    a.add("six", 6, on="n0")
    a.add("two", 2, on="n1", checkpointable=True)
    a.add("big", 8)
    bench = Bench(a).settle()
    a.jobs["two"] = replace(a.jobs["two"], phase=Phase.HELD, tasks=())
    a.add("thief", 2)
    bench.settle(1)
    assert (a.where("big"), a.where("thief")) == ("n1", "")
    a.let_go("two")
    bench.settle(1)
    assert a.where("two") == "n0"


def test_nobody_is_stopped_for_a_plan_unless_all_its_victims_can_be():
    a = Memory("a", [8])
    for name in "xy":
        a.add(name, 4, on="n0", checkpointable=True)
    a.add("urgent", 8, priority=9)
    a.refuses["check", "y"] = ""
    bench = Bench(a).settle()
    assert not [call for call in a.calls if call[0] == "stop"]
    assert bench.state.ledger.nodes[0].used == [GPU] * 8
    a.refuses.clear()
    bench.settle(61)
    assert a.where("urgent") == "n0"


def test_only_so_many_jobs_are_stopping_at_one_time():
    a = Memory("a", [8])
    a.prompt = False
    for number in range(8):
        a.add(f"v{number}", 1, on="n0", checkpointable=True)
    a.add("urgent", 8, priority=9)
    bench = Bench(a, max_stops=3)
    for expected in (3, 3, 2):
        bench.settle(1)
        stopping = [name for name, job in a.jobs.items() if job.phase is Phase.STOPPING]
        assert len(stopping) == expected
        for name in stopping:
            a.let_go(name)
    bench.settle()
    assert a.where("urgent") == "n0"


def test_a_victim_that_never_leaves_is_not_waited_for_for_ever():
    a = Memory("a", [8, 8])
    a.prompt = False
    a.add("stuck", 8, on="n0", checkpointable=True)
    a.add("other", 8, on="n1")
    a.add("urgent", 8, priority=9)
    bench = Bench(a).settle()
    a.finish("other")
    bench.settle(901)
    assert a.where("urgent") == "n1"


def test_a_refused_start_backs_off_for_longer_each_time_and_holds_nothing():
    a = Memory("a", [8])
    a.add("cursed", 8)
    a.refuses["start", "cursed"] = ""
    bench, tries = Bench(a).settle(), []
    for second in range(1, 20):
        before = len(a.calls)
        bench.settle(1)
        tries += [second] * (len(a.calls) - before)
        assert bench.state.ledger.nodes[0].idle == 8
    assert tries == [1, 3, 7, 15]
    assert "no start" in a.told["cursed"]
    assert bench.view("a/cursed").restarts == 0


def test_a_start_that_the_cluster_accepts_and_then_drops_is_no_restart():
    a = Memory("a", [8])
    a.add("job", 8)
    a.after = lambda verb, job: a.let_go(job) if a.jobs[job].starts == 1 else None
    bench = Bench(a).settle(0.5)
    view = bench.restart().settle(5).view("a/job")
    assert (a.jobs["job"].starts, view.phase, view.restarts) == (2, "running", 0)


def test_a_node_that_refused_a_job_is_avoided():
    a = Memory("a", [8, 8])
    a.add("job", 1)
    a.refuses["start", "job"] = "n0"
    bench = Bench(a).settle()
    a.refuses.clear()
    bench.settle(1)
    assert a.where("job") == "n1"


def test_a_gang_that_needs_the_node_that_once_refused_it_tries_that_node_again():
    a = Memory("a", [8, 8])
    a.add("gang", 16)
    a.refuses["start", "gang"] = "n0"
    bench = Bench(a).settle()
    a.refuses.clear()
    assert bench.settle(1).view("a/gang").phase == "held"
    assert bench.settle(60).view("a/gang").phase == "running"


def test_a_start_that_never_completes_is_undone():
    a = Memory("a", [8])
    a.add("slow", 8)
    a.after = lambda verb, job: verb == "start" and setattr(a.jobs[job], "phase", Phase.STARTING)
    bench = Bench(a).settle().settle(61)
    assert a.calls == [("start", "slow"), ("stop", "slow")]
    assert bench.view("a/slow").cause == "back-off"


def test_nodes_come_go_and_shrink():
    a = Memory("a", [8])
    a.add("big", 8)
    a.add("wide", 16)
    bench = Bench(a).settle()
    assert "can never fit" in a.told["wide"]
    a.nodes["n0"] = NodeReport(Node.uniform("n0", 6))
    a.add("small", 1)
    bench.settle().settle(2)
    assert a.where("small") == ""
    a.nodes |= {name: NodeReport(Node.uniform(name, 8)) for name in ("n1", "n2", "n3")}
    bench.settle(2)
    assert {*a.where("wide").split(), a.where("small")} == {"n1", "n2", "n3"}
    a.finish("big")
    del a.nodes["n0"]
    a.add("late", 6, nodes=["n0"])
    bench.settle().settle(2)
    assert "no node meets" in a.told["late"]


def test_overhead_keeps_a_job_off_a_node_until_it_is_gone():
    a = Memory("a", [])
    a.nodes["n0"] = NodeReport(Node.uniform("n0", 8, cpus=4000), overhead_cpus=3000)
    a.add("job", 1)
    job = a.jobs["job"].spec.job
    a.jobs["job"].spec = a.jobs["job"].spec._replace(
        job=replace(job, request=Request.simple(job.request.gpus, cpus=2000))
    )
    bench = Bench(a).settle()
    assert bench.view("a/job").cause == "cpu-or-memory"
    a.nodes["n0"] = replace(a.nodes["n0"], overhead_cpus=2000)
    bench.settle()
    assert a.where("job") == "n0"


def test_a_job_that_runs_elsewhere_than_it_was_put_is_booked_where_it_is():
    a = Memory("a", [8, 8])
    a.add("job", 8)
    bench = Bench(a).settle()
    a.jobs["job"].tasks = (PlacedTask("n1", 8 * GPU),)
    bench.settle()
    assert [node.idle for node in bench.state.ledger.nodes] == [8, 0]


def test_a_drained_node_loses_only_its_checkpointable_jobs_and_stays_drained():
    a = Memory("a", [8, 8])
    a.add("mobile", 2, on="n0", checkpointable=True)
    a.add("fixed", 2, on="n0")
    bench = Bench(a).settle()
    bench.loop.drain("a", "n0", True)
    bench.settle()
    assert (a.where("mobile"), a.where("fixed")) == ("n1", "n0")
    bench.restart()
    a.add("new", 6, nodes=["n0"])
    bench.settle()
    assert a.where("new") == ""


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("verb", ["create_held", "start"])
def test_a_submitted_job_runs_once_wherever_the_service_is_killed(when, verb):
    a, b = Memory("a", [8]), Memory("b", [8])
    bench = Bench(a, b).settle()
    setattr(a, when, crash_at(verb))
    job = bench.submit(8)
    with pytest.raises(Crash):
        bench.settle()
    setattr(a, when, lambda *_: None)
    bench.restart()
    bench.settle(2)
    assert [thing.starts for cluster in (a, b) for thing in cluster.jobs.values()] == [1]
    assert bench.view(job).phase is Phase.RUNNING


def test_a_cluster_that_is_cut_off_gets_nothing_new_and_keeps_its_jobs():
    a, b = Memory("a", [8, 8]), Memory("b", [8])
    bench = Bench(a, b, policy="fifo").settle()
    first = bench.submit(8)
    bench.settle()
    a.reachable = False
    bench.settle()
    second, third = bench.submit(8), bench.submit(8)
    bench.settle(3600).restart()
    bench.settle(3600)
    assert (len(a.jobs), len(b.jobs)) == (1, 1)
    assert [bench.view(job).cause for job in (first, second, third)] == ["unreachable", "", "capacity"]
    a.reachable = True
    bench.settle(2)
    assert [bench.view(job).cluster for job in (first, second, third)] == ["a", "b", "a"]
    assert [thing.starts for thing in a.jobs.values()] == [1, 1]


def test_a_stopped_job_waits_for_its_own_cluster():
    a, b = Memory("a", [8]), Memory("b", [8])
    bench = Bench(a, b).settle()
    job = bench.submit(8, checkpointable=True)
    bench.settle()
    a.add("urgent", 8, priority=9)
    bench.settle(100)
    assert (a.where("urgent"), bench.view(job).phase, b.jobs) == ("n0", Phase.WAITING, {})


def test_a_job_that_one_cluster_refuses_goes_to_another_and_a_late_copy_is_cancelled():
    a, b = Memory("a", [8]), Memory("b", [8])
    bench = Bench(a, b).settle()
    job = bench.submit(8)
    name = bench.view(job).local_name
    a.refuses["create_held", name] = ""
    bench.settle().settle(1)
    assert b.where(name) == "n0"
    a.add(name, 8)
    bench.settle()
    assert a.jobs == {}


def test_what_was_learned_survives_a_restart_and_a_new_node():
    a = Memory("a", [8])
    bench = Bench(a, policy="fifo").settle()
    for number in range(12):
        a.add(f"j{number}", 1, user="ada")
        bench.settle()
        a.finish(f"j{number}")
        bench.settle(500)
    probe = replace(a.jobs["j0"].spec.job, id="probe")
    a.nodes["n1"] = NodeReport(Node.uniform("n1", 8))
    learned = bench.settle(2).state.estimator.forecast(probe).remaining(0)
    assert learned == pytest.approx(500, rel=0.3)
    bench.restart()
    assert bench.settle().state.estimator.forecast(probe).remaining(0) == pytest.approx(learned, rel=0.05)


def test_a_job_that_ended_while_no_service_ran_is_recorded_with_its_own_end():
    a = Memory("a", [8])
    a.add("job", 1)
    bench = Bench(a).settle()
    a.finish("job", bench.now + 100)
    bench.restart()
    bench.settle(5000)
    assert [(life.job.id, life.work) for life in bench.controller.store.past_jobs(9)] == [("a/job", 100)]


def test_a_deposed_driver_can_neither_write_nor_order():
    a = Memory("a", [8])
    bench = Bench(a).settle()
    JobStore(bench.database).become_only_writer()
    a.add("job", 1)
    with pytest.raises(UnavailableError):
        bench.settle()
    bench.workers["a"].cycle()
    assert a.calls == []


def test_a_shadow_gives_no_order_and_tells_what_would_have_differed():
    a = Memory("a", [8, 8])
    a.add("old", 4, on="n1", checkpointable=True)
    bench = Bench(a, policy="fifo", shadow=True).settle()
    a.add("packed", 2, on="n1")
    bench.settle()
    a.add("spread", 2, on="n0")
    bench.settle()
    a.add("ignored", 1)
    bench.settle()
    assert [(each.job, each.ours, each.theirs, each.same) for each in bench.workers["a"].backend.decisions] == [
        ("a/ignored", "start on n1 of a", "still waits", False),
        ("a/spread", "start on n1 of a", "started on n0 of a", False),
        ("a/packed", "start on n1 of a", "started on n1 of a", True),
    ]
    assert (a.calls, a.told) == ([], {})


def test_a_shadow_says_whom_it_would_stop():
    a = Memory("a", [8])
    a.add("low", 8, on="n0", checkpointable=True)
    a.add("urgent", 8, priority=9)
    bench = Bench(a, shadow=True).settle().settle(100)
    assert [each.ours for each in bench.workers["a"].backend.decisions] == ["stop: job a/urgent has a higher priority"]
    assert a.calls == []


def test_a_stored_database_opens_whole():
    Path("state").mkdir()
    with closing(sqlite3.connect("state/gpufleet.db")) as database:
        database.executescript((Path(__file__).with_name("stored") / "v1.sql").read_text())
    cluster = Memory("c", [8], clouds=["sky"])
    cluster.reachable = False
    bench = Bench(cluster, policy="no-wait", clouds=(Cloud("sky", 2.0),), cap=SpendingCap(100, DAY), now=1_003_600.0)
    bench.settle()
    assert [bench.view(job).phase for job in "1234"] == [Phase.RUNNING, Phase.SUCCEEDED, Phase.RUNNING, Phase.HELD]
    assert (bench.view("2").cost, bench.view("3").cluster, bench.controller.drained) == (8, "sky", {("c", "n0")})
    assert bench.controller.store.job_with_key("ada", "once") == "1"
    access = Access(bench.database, Path("state"))
    assert access.tokens.all()[0].user == "ben"
    assert [entry.action for entry in access.audit.latest(10, None)].count("drain") == 1


def test_a_shadow_counts_and_bills_no_start_that_it_only_simulates():
    a = Memory("a", [], clouds=["sky"])
    a.add("job", 8)
    bench = Bench(a, policy="no-wait", clouds=(Cloud("sky", 2.0),), shadow=True).settle().settle(DAY)
    assert [each.ours for each in bench.workers["a"].backend.decisions] == ["start in sky"]
    assert (bench.view("a/job").phase, bench.view("a/job").cause) == (Phase.WAITING, "shadow")
    del a.jobs["job"]
    assert (bench.settle().view("a/job").cost, bench.controller.store.bills(), a.calls) == (0, [], [])


def test_a_shadow_says_why_it_would_have_kept_a_job_waiting():
    a = Memory("a", [8])
    a.add("old", 6, on="n0")
    a.add("first", 8)
    bench = Bench(a, policy="fifo", shadow=True).settle()
    a.add("jumper", 2, on="n0", time=1)
    (decision,) = bench.settle().workers["a"].backend.decisions
    assert (decision.ours[:5], decision.theirs, decision.same) == ("wait:", "started on n0 of a", False)
    assert bench.view("a/jumper").phase is Phase.RUNNING


def test_a_shadow_keeps_its_decision_while_a_gang_is_held_for_its_pods():
    a = Memory("a", [8])
    a.add("gang", 8)
    bench = Bench(a, shadow=True).settle()
    a.jobs["gang"] = replace(a.jobs["gang"], phase=Phase.HELD)
    bench.settle(1)
    a.add("gang", 8, on="n0")
    assert bench.settle(1).view("a/gang").phase == "running"
