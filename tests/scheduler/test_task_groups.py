"""Jobs whose tasks differ, nodes whose GPUs differ, racks, and a tree of teams."""

import pytest

from gpufleet.model.fleet import Cluster, Device, Node, Queue
from gpufleet.model.job import Job, Request, TaskGroup
from gpufleet.model.reason import Cause
from gpufleet.model.units import CPU, GPU
from gpufleet.policy.presets import PRESETS

from support.world import Move, Reject, Start, Stop, World


def world_of(nodes, policy="auto", **settings):
    world = World(nodes=[], policy=policy, **settings)
    world.edit_fleet(clusters=(Cluster("n", tuple(nodes)),))
    world.step()
    return world


def racks(*places):
    devices = (Device(),) * 8
    return [Node(f"n{n}", devices, domains=(("block", at[0]), ("rack", at))) for n, at in enumerate(places)]


@pytest.mark.parametrize("policy", PRESETS)
def test_an_uneven_gang_books_what_it_asks_for(policy):
    world = World(nodes=[8, 8], policy=policy)
    world.submit("gang", groups=[TaskGroup(4, GPU), TaskGroup(1, 8 * GPU)])
    assert [start.job for start in world.step()] == ["gang"]
    assert sorted(node.idle for node in world.state.ledger.nodes) == [0, 4]


def test_a_head_goes_where_it_leaves_the_workers_their_cpus():
    world = world_of([Node.uniform("gpu", 8, cpus=64 * CPU), Node.uniform("cpu", 0, cpus=32 * CPU)])
    world.submit("ray", groups=[TaskGroup(1, 0, cpus=32 * CPU), TaskGroup(2, 4 * GPU, cpus=32 * CPU)])
    assert world.step() == [Start("ray", on="cpu gpu gpu")]


def test_the_group_with_the_fewest_nodes_gets_its_node_though_its_tasks_are_smaller():
    world = World(nodes=[8, 8], policy="fifo")
    world.submit("gang", groups=[TaskGroup(1, 8 * GPU), TaskGroup(1, GPU, nodes=frozenset({("n", "n0")}))])
    assert world.step() == [Start("gang", on="n1 n0")]


def test_only_the_victims_that_an_uneven_gang_needs_are_stopped():
    world = World(nodes=[8, 8], policy="fifo", settings={"room": "outranked"})
    world.running(a=(8, "n0"), b=(6, "n1"), c=(2, "n1"), checkpointable=True)
    world.submit("gang", groups=[TaskGroup(1, 8 * GPU), TaskGroup(2, GPU)], priority=1)
    stopped = {stop.job for stop in world.step()}
    assert stopped in ({"a", "b"}, {"a", "c"})
    assert Start("gang", on="n0 n1 n1") in world.step()


def test_a_job_gets_the_devices_of_its_type_and_waits_while_only_others_are_idle():
    world = world_of([Node("n0", tuple(map(Device, "ABAB")))], "greedy")
    world.submit("first", gpus=2, gpu_type="B")
    world.submit("second", gpus=1, gpu_type="B")
    assert world.step() == [Start("first", on="n0")]
    assert world.state.entries["first"].allocation.tasks[0].devices == (1, 3)
    assert world.cause("second") is Cause.CAPACITY


def test_a_required_rack_is_waited_for_and_a_preferred_one_gives_way_to_its_block():
    world = world_of(racks("a1", "b1", "a2", "a1"), "greedy")
    world.running(other=(1, "n3"))
    world.submit("strict", groups=[TaskGroup(2, 8 * GPU, topology="rack", topology_required=True)])
    world.submit("soft", groups=[TaskGroup(2, 8 * GPU, topology="rack")])
    assert world.step() == [Start("soft", on="n0 n2")]
    world.finish("other", "soft")
    assert world.step() == [Start("strict", on="n0 n3")]


def test_a_job_larger_than_any_rack_that_it_requires_is_told_so():
    world = world_of(racks("a1", "a2"))
    world.submit("job", groups=[TaskGroup(2, 8 * GPU, topology="rack", topology_required=True)])
    assert world.step() == [Reject("job", "can never fit: its tasks must be in one rack, and none has room for them")]


def test_defrags_leaves_a_spread_job_apart_and_packs_one_that_is_not():
    def moves(spread):
        world = World(nodes=[8, 8], policy="defrags")
        world.running(a=(7, "n0"), b=(7, "n1"))
        world.submit("job", groups=[TaskGroup(2, GPU, spread=spread)], checkpointable=True)
        world.step()
        world.finish("a", "b")
        return world.step(after=10)

    assert moves(spread=True) == []
    assert [type(each) for each in moves(spread=False)] == [Move]


LAB = [Queue("lab", 8 * GPU, 12 * GPU), Queue("red", 4 * GPU, parent="lab"), Queue("blue", 4 * GPU, parent="lab")]


def test_a_parents_limit_holds_for_its_teams_together():
    world = World(nodes=[8, 8], policy="auto", teams=LAB)
    world.running(a=(8, "n0"), team="red")
    world.submit("b", gpus=5, team="blue")
    assert world.step() == []
    assert str(world.scheduler.reason("b")) == "5 more GPUs would take team lab past its limit of 12"


def test_a_team_that_borrows_only_from_its_sibling_gives_way_to_it_and_not_to_outsiders():
    world = World(nodes=[8], policy="auto", teams=[*LAB, Queue("other", 8 * GPU)])
    world.running(a=(8, "n0"), team="red", checkpointable=True)
    world.submit("outsider", gpus=4, team="other")
    assert world.step() == []
    world.submit("sibling", gpus=4, team="blue")
    assert world.step() == [Stop("a")]


def test_a_teams_jobs_stay_on_the_nodes_that_it_or_its_parent_selects():
    teams = [Queue("lab", node_selector=(("pool", "lab"),)), Queue("red", parent="lab")]
    world = world_of([Node.uniform("n0", 8), Node("n1", (Device(),) * 8, labels=(("pool", "lab"),))], teams=teams)
    world.submit("first", gpus=8, team="red")
    world.submit("second", gpus=8, team="red")
    assert world.step() == [Start("first", on="n1")]


@pytest.mark.parametrize(
    ("lab_quota", "holder", "waiter", "reclaims"),
    [
        (16, "lab", "red", True),
        (16, "red", "lab", True),
        (8, "red", "lab", False),
        (0, "other", "red", True),
        (4, "other", "red", False),
    ],
)
def test_a_parent_neither_takes_nor_voids_its_childs_quota(lab_quota, holder, waiter, reclaims):
    teams = [Queue("lab", lab_quota * GPU), Queue("red", 8 * GPU, parent="lab")]
    world = World(nodes=[8, 8], policy="fifo", settings={"room": "outranked"}, teams=teams)
    world.running(a=(8, "n0"), b=(8, "n1"), team=holder, checkpointable=True)
    world.submit("waiter", gpus=8, team=waiter)
    assert [type(each) for each in world.step()] == [Stop] * reclaims


@pytest.mark.parametrize(
    ("groups", "ending"),
    [
        ([TaskGroup(3, GPU, spread=True)], "has its 3 GPUs, but too few nodes that can take its workers"),
        ([TaskGroup(1, 3 * GPU, gpu_types=("B",))], "each worker needs 3 GPUs, and the largest node has 2"),
        ([TaskGroup(3, GPU, gpu_types=("B",))], "(the largest has 2)"),
        ([TaskGroup(1, 8 * GPU), TaskGroup(1, 3 * GPU, gpu_types=("A",))], "needs 3 GPUs, and the largest node has 2"),
        ([TaskGroup(1, GPU, gpu_types=("A",)), TaskGroup(1, GPU, gpu_types=("Z",))], "has GPUs of type 'Z'"),
    ],
)
def test_a_rejection_names_the_demand_that_cannot_be_met(groups, ending):
    world = world_of([Node.uniform("n0", 8, "C"), Node("n1", tuple(map(Device, "ABAB")))])
    assert str(world.scheduler.refusal(Job("job", 0.0, Request(tuple(groups))))).endswith(ending)
