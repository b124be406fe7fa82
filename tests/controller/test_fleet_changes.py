"""Nodes, fabrics and settings change in a running scheduler, and it keeps what it has learned."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from gpufleet.backends.base import NodeReport, Phase
from gpufleet.controller.status.fleet import FleetSnapshot
from gpufleet.controller.views import TeamView
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.fleet import Node, Queue
from gpufleet.model.job import Job, Request
from gpufleet.model.recipe import Choice
from gpufleet.model.units import DAY, GPU, HOUR
from gpufleet.policy.methods.fair_share import RecentUse
from gpufleet.policy.presets import preset

from support.live import Bench, Memory

SKY = (Cloud("sky", 1.0),)


def node(name, gpus=8, leaf="", **settings):
    return {name: NodeReport(Node.uniform(name, gpus, **settings), leaf=leaf)}


def learned(bench):
    state, scheduler = bench.state, bench.controller.scheduler
    for entry in state.entries.values():
        state.find(RecentUse).standing(entry)  # brings its user's usage up to now
    estimator = state.estimator.copy()  # which has no forecasts cached from before the last few jobs
    saved, mix = scheduler.save(), Counter()
    for shape, count in state.demand.counts.items():
        mix[shape.request.gpus, shape.request.clusters] += count
    return {
        "fair share": {user: gpu_hours for user, (gpu_hours, *_) in saved["fair-share"].items()},
        "delay budget": saved["delay-budget"],
        "estimates": [
            estimator.forecast(Job(f"probe of {user}", 0.0, Request.simple(4 * GPU), user=user)).remaining(0)
            for user in ("ada", "ben")
        ],
        "mix": mix,
    }


@pytest.fixture
def experienced():
    """Two users have waited for and run jobs, one job was cancelled, and each still has one that runs."""
    cluster = Memory("a", [8], clouds=["sky"])
    recipe = replace(preset("auto"), steps=preset("auto").steps | {"share": Choice("recent-use")})
    bench = Bench(cluster, policy=recipe, clouds=SKY).settle()
    for number in range(12):
        user, labels = ("ada", "ben", "ben")[number % 3], {"time": bench.now, "may_burst": False}
        cluster.add(f"j{number}", (4, 8)[number % 2], user=user, **labels)
        bench.settle().now += 300 if user == "ada" else 2000
        if number:
            cluster.finish(f"j{number - 1}")
        bench.settle()
    cluster.add("unwanted", 2, user="ada", time=bench.now, may_burst=False)
    bench.settle().now += 60
    del cluster.jobs["unwanted"]
    cluster.finish("j11")
    for user in ("ada", "ben"):
        cluster.add(user, 2, user=user, time=bench.now, may_burst=False)
    return cluster, bench.settle()


CHANGES = {
    "a node is added": lambda cluster, bench: cluster.nodes.update(node("n1")),
    "a node changes under its jobs": lambda cluster, bench: cluster.nodes.update(node("n0", cpus=64_000)),
    "a fabric appears": lambda cluster, bench: cluster.nodes.update(node("n0", leaf="x") | node("n1", leaf="y")),
    "a cluster is added": lambda cluster, bench: bench.edit(cluster, Memory("b", [8]), clouds=SKY),
    "a team is added": lambda cluster, bench: bench.edit(cluster, clouds=SKY, teams=(Queue("vision", GPU),)),
    "the service restarts": lambda cluster, bench: bench.restart(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_was_learned_stays_the_same(experienced, change):
    cluster, bench = experienced
    before, scheduler = learned(bench), bench.controller.scheduler
    assert before["fair share"]["ben"] != before["fair share"]["ada"] > 0
    assert before["delay budget"]["budget"]["delay"] > 0
    assert before["estimates"][0] != before["estimates"][1]
    assert before["mix"].total() == 15
    CHANGES[change](cluster, bench)
    assert learned(bench.settle()) == before
    assert (bench.controller.scheduler is scheduler) == (change != "the service restarts")
    assert bench.state.ledger.named["a", "n0"].idle == 4


def test_the_scheduler_is_the_same_after_weeks():
    bench = Bench(Memory("a", [8])).settle()
    scheduler = bench.controller.scheduler
    assert bench.settle(30 * DAY).controller.scheduler is scheduler


def test_a_job_is_booked_again_when_its_node_comes_back_and_no_other_job_gets_its_gpus():
    a = Memory("a", [8, 8])
    a.add("gang", 16, workers=2)
    bench = Bench(a).settle()
    del a.nodes["n1"]
    a.add("next", 8)
    bench.settle(1)
    del a.nodes["n0"]
    bench.settle(1)
    a.nodes = node("n1") | node("n2") | node("n0")
    bench.settle(1)
    assert (a.where("gang"), a.where("next"), a.jobs["gang"].starts) == ("n0 n1", "n2", 1)
    a.finish("gang")
    assert [bench.settle(1).state.ledger.named["a", name].idle for name in ("n0", "n1", "n2")] == [8, 8, 0]


def test_a_node_that_changes_during_a_preemption_is_not_given_twice():
    a = Memory("a", [8])
    a.prompt = False
    a.add("low", 8, on="n0", checkpointable=True)
    a.add("urgent", 8, priority=9)
    bench = Bench(a).settle()
    a.nodes |= node("n0", cpus=64_000)
    bench.settle(1)
    assert (a.jobs["low"].phase, a.where("urgent")) == (Phase.STOPPING, "")
    a.let_go("low")
    bench.settle(1)
    assert (a.where("low"), a.where("urgent")) == ("", "n0")


def test_a_job_that_stops_on_a_node_that_has_gone_is_held_until_one_fits():
    a = Memory("a", [8, 4])
    a.add("job", 8, workers=1, checkpointable=True)
    bench = Bench(a).settle()
    del a.nodes["n0"]
    a.let_go("job")
    assert bench.settle(100).view("a/job").phase is Phase.HELD
    a.nodes |= node("n2")
    bench.settle(1)
    assert a.where("job") == "n2"


def test_a_new_limit_holds_a_job_back_until_it_is_raised():
    a = Memory("a", [8])
    bench = Bench(a).settle().edit(a, teams=(Queue("vision", 0, 2 * GPU),))
    a.add("job", 4, team="vision")
    assert bench.settle().view("a/job").phase is Phase.HELD
    bench.edit(a, teams=(Queue("vision", 0, 4 * GPU),))
    assert a.where("job") == "n0"


def test_a_parents_status_includes_its_teams():
    a = Memory("a", [8])
    bench = Bench(a, teams=(Queue("lab", 0, 3 * GPU), Queue("vision", GPU, parent="lab")))
    a.add("runs", 1, team="vision")
    bench.settle()
    a.add("waits", 3, team="vision")
    lab = FleetSnapshot(bench.settle().controller).status([]).teams[0]
    assert lab == TeamView("lab", 1, 3, 1, 3)


def test_a_removed_cluster_takes_its_foreign_jobs_along_and_can_be_added_again():
    a, b = Memory("a", [8]), Memory("b", [8])
    b.add("theirs", 2, on="n0", managed=False)
    bench = Bench(a, b).settle().edit(a)
    first, second = bench.submit(8), bench.submit(6)
    assert [bench.settle().view(job).cluster for job in (first, second)] == ["a", ""]
    assert list(bench.controller.records) == [first, second]
    assert bench.edit(a, b).view(second).cluster == "b"
    assert bench.state.ledger.named["b", "n0"].idle == 0


def test_a_cap_that_is_added_counts_what_was_spent_and_ends_a_running_rental_in_time():
    a = Memory("a", [], clouds=["sky"])
    a.add("job", 8, checkpointable=True)
    bench = Bench(a, policy="no-wait", clouds=SKY, now=10.0 * DAY).settle().settle(HOUR)
    bench.edit(a, clouds=(Cloud("sky", 5.0),), cap=SpendingCap(20, DAY))
    assert bench.now < a.jobs["job"].deadline <= bench.now + 1.5 * HOUR
    while a.where("job"):
        assert bench.settle(60, rounds=4).now < 10 * DAY + 3 * HOUR
    assert 8 < bench.view("a/job").cost <= 20


def change_something(draw, a, bench, name):
    some_node, some_job = f"n{draw.randrange(5)}", draw.choice([*a.jobs, ""])
    action = draw.choice(["add"] * 5 + ["finish", "let go", "let go", "node", "node", "remove", "teams", "other"])
    if action == "add":
        workers, labels = draw.choice([1, 1, 2]), {"priority": draw.randrange(3), "team": draw.choice("xy")}
        gpus = workers * draw.choice([1, 2, 4, 8])
        a.add(name, gpus, workers=workers, time=bench.now, checkpointable=draw.random() < 0.7, **labels)
    elif action == "finish" and some_job:
        a.finish(some_job)
    elif action == "let go":
        for job in [job for job, thing in a.jobs.items() if thing.phase is Phase.STOPPING or job == some_job]:
            a.let_go(job)
    elif action == "node":
        a.nodes |= node(some_node, 8, leaf=draw.choice(["", "p", "q"]), cpus=draw.choice([1000, 2000]))
    elif action == "remove":
        a.nodes.pop(some_node, None)
    elif action == "teams":
        bench.edit(a, teams=draw.choice([(), (Queue("x", 8 * GPU, draw.choice([None, 8 * GPU])), Queue("y"))]))
    elif action == "other":
        a.reachable = draw.random() < 0.8
        draw.choice([bench.restart, lambda: bench.loop.drain("a", some_node, draw.random() < 0.5)])()


@pytest.mark.parametrize("seed", range(40, 52))
def test_under_any_changes_no_gpu_is_given_twice_and_the_ledger_follows_the_cluster(seed):
    draw, a = random.Random(seed), Memory("a", [8, 8, 8])
    a.prompt = False
    bench = Bench(a, policy=("auto", "tiresias", "defrags")[seed % 3]).settle()
    for step in range(120):
        change_something(draw, a, bench, f"j{step}")
        bench.settle(draw.choice([0, 1, 200]), rounds=draw.choice([1, 2, 8]))
        held = Counter(task.node for job in a.jobs.values() for task in job.tasks for _ in range(task.gpus // GPU))
        assert max(held.values(), default=0) <= 8
    a.reachable = a.prompt = True
    for job in [job for job, thing in a.jobs.items() if thing.phase is Phase.STOPPING]:
        a.let_go(job)
    bench.settle(1, rounds=30)
    held = Counter(task.node for job in a.jobs.values() for task in job.tasks for _ in range(task.gpus // GPU))
    booked = {name: 8 - each.idle for (_, name), each in bench.state.ledger.named.items()}
    assert booked == {name: held[name] for name in a.nodes}
