"""What holds whatever the policy: gangs, reasons, promises and explanations."""

import sys

import pytest

from gpufleet import simulate
from gpufleet.model.fleet import Cluster, Fleet, Node
from gpufleet.model.reason import Cause
from gpufleet.model.units import CPU, GIB

from support.build import column, trace_of
from support.world import Move, Start, Stop, World


@pytest.mark.parametrize(
    ("nodes", "asked", "where"),
    [
        ([8, 8, 8], {"gpus": 20}, "n0 n1 n2"),
        ([4, 8, 4], {"gpus": 8}, "n1"),
        ([4, 8, 4], {"gpus": 12}, "n1 n0"),
        ([4, 4], {"gpus": 6}, "n0 n1"),
        ([6, 8, 6], {"gpus": 19}, "n1 n0 n2"),
        ([8, 8], {"gpus": 9, "workers": 3}, "n0 n0 n1"),
        ([8, 0], {"gpus": 0}, "n1"),
        ([1], {"gpus": 1, "workers": 4}, "n0 n0 n0 n0"),
    ],
)
def test_a_gang_fills_the_largest_nodes_and_puts_the_rest_on_one(nodes, asked, where):
    world = World(nodes=nodes, policy="fifo")
    world.submit("job", **asked)
    assert world.step() == [Start("job", on=where)]


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"gpus": 17}, "it needs 17 GPUs, and no cluster that it may use has room for that (the largest has 16)"),
        ({"gpus": 9, "workers": 1}, "each worker needs 9 GPUs, and the largest node has 8"),
        ({"gpus": 1, "gpu_type": "B200"}, "no cluster that it may use has GPUs of type 'B200'"),
        ({"gpus": 1, "allowed_clusters": "mars"}, "the fleet has no cluster named 'mars'"),
        ({"gpus": 1, "memory": "65Gi"}, "it needs 65 GiB of memory with its GPUs, and nodes have at most 64 each"),
    ],
)
def test_a_job_that_can_never_fit_gets_its_reason_and_blocks_nobody(asked, reason):
    fleet = Fleet((Cluster("c", tuple(Node.uniform(name, 8, "H100", 8 * CPU, 64 * GIB) for name in "ab")),))
    jobs = [{"job_id": "never", "submit_time": 0, "duration": 5, **asked}, ("next", 0, 5, 16, {"gpu_type": "h100"})]
    run = simulate(trace_of(jobs), fleet, "fifo")
    assert column(run, "reason") == {"never": f"can never fit: {reason}", "next": ""}
    assert column(run, "delay")["next"] == 0


def test_each_waiting_job_has_a_typed_reason():
    world = World(nodes=[8, 8], policy="greedy", cpus=10 * CPU)
    world.running(a=(4, "n0"), b=(4, "n1"), cpus=8)
    for name, gpus, cpus in (("many", 16, 0), ("whole", 8, 0), ("hungry", 1, 4)):
        world.submit(name, gpus=gpus, cpus=cpus)
    assert world.step() == []
    causes = [world.cause(name) for name in ("many", "whole", "hungry")]
    assert causes == [Cause.CAPACITY, Cause.FRAGMENTATION, Cause.CPU_OR_MEMORY]


def test_cancelling_the_blocked_head_lets_the_rest_start():
    world = World(nodes=[8], policy="fifo")
    world.running(a=(4, "n0"))
    world.submit("head", gpus=8)
    world.submit("small", gpus=1)
    assert world.step() == []
    assert str(world.scheduler.reason("small")) == "it is behind job head, which cannot start"
    world.cancel("head")
    assert world.step() == [Start("small", on="n0")]


def world_in_mid_move():
    world = World(nodes=[8, 8], policy="auto", slow_exits=True)
    world.running(a=(6, "n0"))
    world.running(b=(2, "n1"), checkpointable=True)
    world.submit("big", gpus=8)
    assert world.step() == [Move("b", to="n0")]
    return world


def test_a_job_that_finishes_while_being_moved_gives_back_its_new_place():
    world = world_in_mid_move()
    world.finish("b")
    world.submit("other", gpus=2)
    assert world.step(after=5) == [Start("big", on="n1"), Start("other", on="n0")]


def test_a_promise_on_a_node_that_goes_down_is_withdrawn():
    world = world_in_mid_move()
    world.set_node("n1", up=False)
    world.exit("b")
    assert world.step(after=5) == [Start("b", on="n0")]
    assert world.cause("big") is Cause.CAPACITY
    world.set_node("n1", up=True)
    assert world.step(after=5) == [Start("big", on="n1")]


def test_a_second_job_uses_what_a_draining_victim_leaves_and_stops_nobody_else():
    world = World(nodes=[8, 8], policy="tiresias", slow_exits=True)
    world.running(a=(8, "n0"), b=(8, "n1"), checkpointable=True)
    world.submit("x", gpus=4)
    world.submit("y", gpus=4)
    assert world.step() == [Stop("a")]
    world.exit("a")
    assert world.step(after=5) == [Start("x", on="n0"), Start("y", on="n0")]


def test_a_job_that_has_ended_is_freed_without_the_garbage_collector():
    world = World(nodes=[8], policy="fifo")
    world.submit("short", 1)
    world.step()
    job = world.state.entries["short"].job
    world.finish("short")
    world.step()
    assert sys.getrefcount(job) == 2  # this name and the call's argument
