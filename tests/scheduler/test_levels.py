"""Jobs that require or prefer a level of the topology, segments, and moves that free a domain."""

from collections import Counter
from dataclasses import replace
from itertools import combinations
from random import Random

import pytest

from gpufleet.model.cloud import Cloud, Instance
from gpufleet.model.events import Submitted
from gpufleet.model.fleet import Cluster, Node
from gpufleet.model.job import DomainLimit, Job, Request, TaskGroup
from gpufleet.model.units import GPU, HOUR
from gpufleet.policy.presets import PRESETS
from gpufleet.scheduler.jobs.states import WAITING
from gpufleet.scheduler.placement.diagnose import fitting_clusters, probe_for
from gpufleet.scheduler.placement.fewest import fewest_domains
from gpufleet.scheduler.preemption.reservation import earliest_fit

from support.build import fabric_of
from support.constraints import check_constraints
from support.world import Move, Reject, Start, Stop, World


def racks(*sizes, policy="auto", fabric=None, clouds=(), **more):
    """NVLink domains a, b, c... of so many nodes of 4 GPUs, named a0, a1 and so on. Every two are in one pod."""
    nodes = [
        replace(Node.uniform(f"{rack}{index}", 4), domains=(("pod", f"p{number // 2}"), ("nvlink", rack)))
        for number, (rack, size) in enumerate(zip("abcdef", sizes, strict=False))
        for index in range(size)
    ]
    world = World(nodes=[], policy=policy, **more)
    world.edit_fleet(clusters=(Cluster("n", tuple(nodes), fabric and fabric_of(len(nodes), **fabric)),), clouds=clouds)
    world.step()
    return world


def nodes(count, require="", prefer="", **more):
    return [TaskGroup(count, 4 * GPU, topology=require or prefer, topology_required=bool(require), **more)]


def submit(world, name, groups, *limits, **labels):
    request = Request(tuple(groups), max_domains=tuple(DomainLimit(*limit) for limit in limits))
    world._durations[name] = HOUR
    world._events.append(Submitted(Job(name, world.now, request, **labels)))


def by_rack(start):
    return dict(Counter(node[0] for node in start.on.split()))


@pytest.mark.parametrize("policy", PRESETS)
def test_a_job_waits_for_the_domain_that_it_requires_and_is_told_so(policy):
    world = racks(2, 2, policy=policy)
    world.running(x=(4, "a0"), y=(4, "b0"))
    world.submit("job", groups=nodes(2, require="nvlink"))
    assert world.step() == []
    assert str(world.scheduler.reason("job")) == (
        "topology: it needs 8 GPUs and 8 are free, but not in one NVLink domain"
    )
    world.finish("y")
    assert [by_rack(start) for start in world.step(after=100)] == [{"b": 2}]


def test_each_segment_is_in_one_domain_and_its_tasks_are_consecutive():
    world = racks(3, 3, 1, policy="greedy")
    world.submit("job", groups=nodes(4, segment=2))
    world.submit("more", groups=nodes(2, segment=2))
    assert world.step() == [Start("job", on="a0 a1 b0 b1")]
    assert str(world.scheduler.reason("more")).endswith("but not with each 2 of its tasks in one NVLink domain")


def test_segments_stay_in_the_level_that_the_whole_job_requires():
    world = racks(2, 1, 2, 3, policy="fifo")
    world.submit("job", groups=nodes(5, require="pod", segment=2))
    assert world.step() == [Start("job", on="c0 c1 d0 d1 d2")]


def test_a_preferred_level_gives_way_to_the_fewest_domains_under_one_above():
    world = racks(3, 1, 2, 3, 1, 1, policy="fifo")
    world.submit("job", groups=nodes(5, prefer="nvlink"))
    assert [by_rack(start) for start in world.step()] == [{"c": 2, "d": 3}]


def test_groups_that_differ_keep_to_one_limit_together():
    world = racks(1, 2, 1, 2, policy="fifo")
    submit(world, "job", [TaskGroup(1, 4 * GPU, spread=True), TaskGroup(3, 3 * GPU, spread=True)], ("nvlink", 2))
    assert [by_rack(start) for start in world.step()] == [{"b": 2, "d": 2}]


@pytest.mark.parametrize(
    ("groups", "limits", "why"),
    [
        (nodes(4, require="nvlink"), [], "its tasks must be in one NVLink domain, and none has room for them"),
        (nodes(2, require="rack"), [], "no node that it may use has the topology level 'rack'"),
        (nodes(2, require="node"), [], "its tasks must be in one node, and none has room for them"),
        (nodes(4, require="pod", segment=4), [], "room for it with each 4 of its tasks in one NVLink domain"),
        (nodes(7), [("nvlink", 2)], "room for it in 2 nvlink domains"),
    ],
)
def test_a_job_that_can_never_fit_is_rejected_with_the_level(groups, limits, why):
    world = racks(3, 3, 3)
    submit(world, "job", groups, *limits)
    (told,) = world.step()
    assert isinstance(told, Reject)
    assert told.why.endswith(why)


def test_a_node_that_names_no_nvlink_domain_is_one_by_itself():
    world = World(nodes=[4, 8], policy="fifo")
    world.submit("job", groups=nodes(2, require="nvlink"))
    assert world.step() == [Start("job", on="n1 n1")]


def test_auto_leaves_empty_domains_whole_and_takes_few():
    world = racks(4, 4, 4, 4)
    world.running(x=(4, "c0"), y=(4, "d0"), z=(4, "d1"))
    world.submit("one", gpus=4)
    assert world.step() == [Start("one", on="d2")]
    world.submit("three", gpus=12)
    assert world.step() == [Start("three", on="c1 c2 c3")]
    world.finish("three")
    world.submit("seven", gpus=28)
    assert [sorted(by_rack(start).values()) for start in world.step()] == [[3, 4]]


def test_auto_puts_an_nvlink_domain_before_a_leaf():
    world = racks(3, 3, fabric={"nodes_per_leaf": 2, "spines": 8})
    world.running(x=(4, "a0"), y=(4, "b2"), z=(4, "b1"))
    world.submit("job", gpus=8)
    assert world.step() == [Start("job", on="a1 a2")]


def test_moves_free_the_domain_that_takes_fewest():
    world = racks(3, 3, 3)
    world.running(v=(4, "a0"), w=(4, "a1"), x=(4, "b1"), y=(4, "c0"), z=(4, "c1"), checkpointable=True)
    world.submit("job", groups=nodes(3, require="nvlink"))
    assert world.step() == [Move("x", to="a2")]
    assert set(world.step()) == {Start("job", on="b0 b1 b2"), Start("x", on="a2")}
    world.assert_settled()


def test_a_domain_with_a_job_that_cannot_move_is_passed_over():
    world = racks(3, 3)
    world.running(fixed=(1, "a0"))
    world.running(x=(4, "b0"), y=(2, "b1"), checkpointable=True)
    world.submit("job", groups=nodes(3, require="nvlink"))
    assert set(world.step()) == {Move("x", to="a1"), Move("y", to="a0")}
    assert Start("job", on="b0 b1 b2") in world.step()
    world.assert_settled()


def test_nobody_moves_unless_a_whole_domain_comes_free():
    world = racks(2, 2)
    world.running(x=(1, "a0"), y=(1, "b0"))
    world.running(z=(2, "a1"), checkpointable=True)
    world.submit("job", groups=nodes(2, require="nvlink"))
    assert world.step() == []
    world.assert_settled()


def test_moves_make_room_for_segments():
    world = racks(2, 2, 2)
    world.running(x=(4, "a0"), y=(4, "b0"), checkpointable=True)
    world.submit("job", groups=nodes(4, segment=2))
    assert world.step() == [Move("x", to="b1")]
    assert {"a": 2, "c": 2} in [by_rack(start) for start in world.step()]


def test_a_job_that_is_moved_keeps_its_own_level():
    world = racks(4, 2, 1)
    world.running(fill=(4, "b0"))
    world.submit("pair", groups=nodes(2, require="nvlink"), checkpointable=True)
    assert world.step() == [Start("pair", on="a0 a1")]
    world.submit("job", groups=nodes(4, require="nvlink"))
    assert not any(isinstance(each, Move) for each in world.step(after=1))
    world.finish("fill")
    assert Move("pair", to="b0 b1") in world.step(after=600)


def test_a_priority_stops_jobs_in_as_few_domains_as_the_job_may_use():
    world = racks(2, 2, 2)
    world.running({name: (4, name) for name in ("a0", "a1", "b0", "c0")}, checkpointable=True)
    submit(world, "job", nodes(4), ("nvlink", 2), priority=1)
    assert set(world.step()) == {Stop("b0"), Stop("c0")}


@pytest.mark.parametrize("policy", ["easy", "slurm"])
def test_a_reservation_is_of_one_domain(policy):
    world = racks(2, 2, policy=policy, clairvoyant=True)
    world.running(x=(4, "a0"), for_seconds=0, duration=HOUR, time_limit=HOUR)
    world.running(y=(4, "b0"), for_seconds=0, duration=2 * HOUR, time_limit=2 * HOUR)
    world.submit("job", groups=nodes(2, require="nvlink"), time_limit=HOUR)
    world.submit("long", gpus=4, duration=9 * HOUR, time_limit=9 * HOUR)
    assert world.step() + world.step(after=61) == [Start("long", on="b1")]


def test_the_expected_start_is_when_a_domain_comes_free():
    world = racks(2, 2, policy="fifo", clairvoyant=True)
    for name, hours in (("a0", 1), ("b0", 2), ("a1", 5), ("b1", 3)):
        world.running({name: (4, name)}, for_seconds=0, duration=hours * HOUR)
    world.submit("job", groups=nodes(2, require="nvlink"))
    world.step()
    assert world.expected("job").likeliest == 3 * HOUR


@pytest.mark.parametrize(
    ("instance_gpus", "groups", "rents"),
    [
        (4, nodes(2, require="nvlink"), False),
        (4, nodes(2, segment=2), False),
        (8, nodes(2, require="nvlink"), True),
        (4, nodes(2, prefer="nvlink"), True),
    ],
)
def test_a_job_that_requires_a_level_rents_only_a_single_machine(instance_gpus, groups, rents):
    world = racks(2, policy="no-wait", clouds=(Cloud("cloud", instances=(Instance("big", instance_gpus, 1.0),)),))
    world.running(x=(4, "a0"))
    world.submit("job", groups=groups)
    world.step()
    assert (world.state.entries["job"].state is not WAITING) == rents


def test_the_fewest_domains_are_as_few_as_any_choice():
    random = Random(0)
    for _ in range(300):
        rooms, need = {1 << bit: random.randrange(7) for bit in range(6)}, random.randrange(1, 25)
        enough = [some for n in range(7) for some in combinations(rooms, n) if sum(map(rooms.get, some)) >= need]
        chosen = fewest_domains(rooms, need)
        assert tuple(sorted(chosen)) in enough if enough else chosen == []
        assert len(chosen) == min(map(len, enough), default=0)


def random_request(random):
    count, segment = random.randint(1, 7), random.choice([0, 0, 2, 3])
    level, required = random.choice(["", "nvlink", "pod"]), random.random() < 0.7
    group = TaskGroup(count, random.choice([2, 4]) * GPU, spread=random.random() < 0.3, segment=segment)
    limits = [DomainLimit("nvlink", random.randint(1, 3))] * (not segment and random.random() < 0.4)
    return Request(
        (group._replace(topology=level, topology_required=bool(level) and required),), max_domains=tuple(limits)
    )


def fits_by_brute_force(request, free):
    """`free` has each node's idle GPUs. This tries every set of racks, and shares no code with the scheduler."""
    (group,) = request.groups
    rooms = Counter()
    for node, gpus in free.items():
        rooms[node[0]] += min(gpus * GPU // group.gpus, 1 if group.spread else 9)
    for size in range(1, min([len(rooms), *(limit.most for limit in request.max_domains)]) + 1):
        for some in combinations(rooms, size):
            spans = {"nvlink": size, "pod": len({"abcdef".index(rack) // 2 for rack in some})}
            segment, tasks = group.segment or 1, [rooms[rack] for rack in some]
            whole, rest = divmod(group.count, segment)
            spare = sum(each // segment for each in tasks) - whole
            has_room = spare > 0 or (spare == 0 and max(each % segment for each in tasks) >= rest)
            if has_room and not (group.topology_required and spans[group.topology] > 1):
                return True
    return False


def test_a_fit_and_the_earliest_reservation_are_found_whenever_there_is_one():
    random, outcomes = Random(1), Counter()
    for _ in range(60):
        world = racks(*(random.randint(1, 4) for _ in range(5)), policy="fifo")
        ledger, names = world.state.ledger, [node.name for node in world.fleet.nodes]
        held = {name: random.choice([2, 4]) for name in names if random.random() < 0.5}
        ends = {name: float(random.randint(1, 9)) for name in held}
        world.running({name: (gpus, name) for name, gpus in held.items()})
        for _ in range(8):
            request = random_request(random)
            free_at = [
                {name: 4 - held.get(name, 0) * (ends.get(name, 0) > time) for name in names} for time in range(10)
            ]
            first = next((time for time, free in enumerate(free_at) if fits_by_brute_force(request, free)), None)
            assert bool(list(fitting_clusters(request, ledger))) == (first == 0), request
            probe = probe_for(request, ledger)
            reserved = earliest_fit(probe, lambda task, ends=ends: ends[task.job], probe.shape.options)
            assert (reserved and reserved.wait) == first, request
            outcomes[min(first, 1) if first is not None else None] += 1
    assert min(outcomes[each] for each in (0, 1, None)) > 40


@pytest.mark.parametrize("policy", PRESETS)
def test_levels_hold_and_every_job_runs_on_a_random_workload(policy):
    random = Random(policy)
    fabric = (
        {"nodes_per_leaf": 2, "spines": 8}
        if PRESETS[policy].steps["network"] != PRESETS["fifo"].steps["network"]
        else None
    )
    world, running, unended = racks(3, 3, 2, 4, policy=policy, fabric=fabric), [], set()
    for turn in range(400):
        if turn < 40:
            request = random_request(random) if random.random() < 0.6 else Request.simple(random.randint(1, 9) * GPU)
            labels = {"checkpointable": random.random() < 0.7, "priority": random.choice([0, 0, 1]), "comm_share": 0.2}
            submit(world, f"j{turn}", request.groups, *request.max_domains, **labels)
            world._durations[f"j{turn}"] = random.choice([600, HOUR, 9 * HOUR])
            unended.add(f"j{turn}")
        elif not unended:
            break
        if running and random.random() < 0.7:
            world.finish(ended := running.pop(random.randrange(len(running))))
            unended.remove(ended)
        for told in world.step(after=300):
            if isinstance(told, Reject):
                empty = {node.name: 4 for node in world.fleet.nodes}
                assert not fits_by_brute_force(request, empty)
                unended.remove(told.job)
            elif isinstance(told, Start):
                running.append(told.job)
            else:
                running.remove(told.job)
        check_constraints(world.scheduler)
    assert unended == set()
