"""Nodes, quotas and clouds change under a running scheduler, and what it has learned stays."""

import json
from dataclasses import replace

import pytest

from gpufleet.model.allocation import Allocation
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.events import Adopted, Cancelled, Submitted
from gpufleet.model.fleet import Node, Queue
from gpufleet.model.reason import Cause
from gpufleet.model.units import DAY, GPU, HOUR
from gpufleet.policy.methods.fair_share import RecentUse
from gpufleet.policy.methods.lhrs.rule import Lhrs

from support.world import Reject, Start, World

CLOUD = Cloud("cloud", 2.0)


def test_a_waiting_job_starts_on_a_node_that_joins_and_keeps_its_turn():
    world = World(nodes=[8], policy="fifo")
    world.running(a=(8, "n0"))
    world.submit("first", gpus=8)
    world.submit("second", gpus=8)
    assert world.step() == []
    world.add_node(Node.uniform("new", 8))
    assert world.step() == [Start("first", on="new")]


def test_a_job_that_needed_a_node_that_has_left_is_rejected_and_holds_up_nobody():
    world = World(nodes=[8, 4], policy="fifo")
    world.set_node("n0", up=False)
    world.submit("large", gpus=8)
    world.submit("small", gpus=4)
    assert world.step() == []
    world.remove_node("n0")
    rejected, started = world.step()
    assert (type(rejected), rejected.job, started) == (Reject, "large", Start("small", on="n1"))


def test_nodes_that_come_and_go_do_not_grow_the_ledger():
    world = World(nodes=[8], policy="auto")
    for number in range(20):
        world.add_node(Node.uniform(f"spot{number}", 8))
        world.step()
        world.remove_node(f"spot{number}")
        world.step()
    assert len(world.state.ledger.nodes) == 2


def test_a_new_limit_counts_the_jobs_that_already_run():
    world = World(nodes=[8, 8], policy="greedy")
    world.running(a=(8, "n0"), team="red")
    world.edit_fleet(queues=(Queue("red", limit=8 * GPU),))
    world.submit("b", gpus=1, team="red")
    assert (world.step(), world.cause("b")) == ([], Cause.TEAM_LIMIT)
    world.edit_fleet(queues=(Queue("red", limit=9 * GPU),))
    assert world.step() == [Start("b", on="n1")]


def test_a_cloud_that_is_added_takes_the_jobs_that_already_wait_and_a_new_cap_counts_them():
    world = World(nodes=[8], policy="no-wait")
    world.running(a=(8, "n0"))
    world.submit("b", gpus=8)
    world.step()
    world.edit_fleet(clouds=(CLOUD,))
    world.step()
    assert world.state.entries["b"].allocation.rental
    world.edit_fleet(spending_cap=SpendingCap(100, DAY))
    world.step(after=HOUR)
    assert world.state.ledger.accounts.charged_at(world.now) == pytest.approx(16 + 16)  # the past hour and a lease


def _after_a_day():
    world = World(nodes=[8], policy="auto", settings={"share": "recent-use"}, clouds=[CLOUD])
    for hour in range(24):
        world.submit(f"j{hour}", gpus=4, team="red" if hour % 3 else "blue", may_burst=False)
        world.step()
        if hour > 2:
            world.finish(next(iter(world.state.entries)))
        world.step(after=HOUR)
    return world


def _learned(world):
    share, rent = world.state.find(RecentUse), world.state.find(Lhrs)
    standings = {entry.job.team: share.standing(entry) for entry in world.state.entries.values()}
    return standings, share.save(), rent.budget.balance(), rent.tuner.save()["drift"]


def test_fair_share_and_the_delay_budget_are_the_same_after_a_node_joins():
    world = _after_a_day()
    before = _learned(world)
    assert all(gpu_hours > 10 for gpu_hours, _, _ in (before[1]["red"], before[1]["blue"]))
    assert before[3] != 0
    world.add_node(Node.uniform("new", 0))
    world.step()
    assert _learned(world) == before


def test_fair_share_and_the_delay_budget_are_the_same_after_a_restart():
    old = _after_a_day()
    new = World(nodes=[8], policy="auto", settings={"share": "recent-use"}, clouds=[CLOUD])
    new.scheduler.apply(old.now, [])
    new.scheduler.restore(json.loads(json.dumps(old.scheduler.save())))
    jobs = [Adopted(e.job, Allocation(e.allocation.tasks), e.since) for e in old.state.entries.values()]
    new.scheduler.apply(old.now, jobs)
    assert _learned(new) == _learned(old)


def test_a_job_that_is_held_and_released_counts_once_in_the_delay_budget():
    world = _after_a_day()
    waiting = next(entry for entry in world.state.entries.values() if not entry.attempt)
    before = world.state.find(Lhrs).budget.balance()
    world.scheduler.apply(world.now, [Cancelled(waiting.job.id), Submitted(waiting.job)])
    assert world.state.find(Lhrs).budget.balance() == pytest.approx(before, abs=100)  # its estimate is newer


def test_what_one_policy_learned_is_kept_while_another_runs():
    saved = _after_a_day().scheduler.save()
    other = World(nodes=[8], policy="fifo")
    other.scheduler.restore(saved)
    assert other.scheduler.save() == saved


def test_a_gang_keeps_its_own_links_when_a_leaf_is_added():
    world = World([8] * 2, "vclos", fabric={"nodes_per_leaf": 1, "spines": 8})
    world.submit("gang", gpus=16)
    world.step()
    (cluster,) = world.fleet.clusters
    fabric = replace(cluster.fabric, leaves=("first", *cluster.fabric.leaves), leaf_of=(1, 2, 0))
    world.edit_fleet(clusters=(replace(cluster, nodes=(*cluster.nodes, Node.uniform("new", 8)), fabric=fabric),))
    world.step()
    assert world.state.ledger.clusters["n"].links.owners.sum(axis=1).tolist() == [0, 8, 8]
