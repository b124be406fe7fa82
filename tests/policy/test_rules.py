"""Affinity, anti-affinity, spread and limits in the pass: between jobs, within a gang, and when jobs stop or move."""

import random
from collections import Counter

import pytest

from gpufleet.ledger.occupancy import Occupancy
from gpufleet.model.allocation import Allocation
from gpufleet.model.events import Adopted, HostsChanged, Updated
from gpufleet.model.fleet import Node
from gpufleet.model.job import TaskGroup
from gpufleet.model.reason import Cause
from gpufleet.model.rules import EACH_HOST, WHOLE_CLUSTER, Host, Rule, RuleKind, Tag, TaskRules
from gpufleet.model.units import GPU
from gpufleet.scheduler.jobs.shape import JobShape

from support.world import Move, Start, Stop, World

NEAR, APART, ONLY, SPREAD, LIMIT, _ = RuleKind


def rules(*each, tags="", **more):
    required, preferred = (tuple(rule for rule in each if bool(rule.weight) == soft) for soft in (False, True))
    return TaskRules(tuple(map(Tag, tags.split())), required, preferred, **more)


def tasks(gpus, its_rules, count=1):
    return TaskGroup(count, gpus * GPU, rules=its_rules)


class Zones(World):
    """One letter for each node of 8 GPUs, which is its zone."""

    def __init__(self, zones, policy="auto", **options):
        super().__init__([8] * len(zones), policy, **options)
        self.hosts = {f"n{number}": Host((f"n{number}",), {"zone": zone}) for number, zone in enumerate(zones)}
        self.change_hosts()

    def change_hosts(self, **hosts):
        self.hosts = self.hosts | hosts
        assert self._tell([HostsChanged(self.fleet.clusters[0].name, self.hosts)]) == []

    def put(self, name, group, node, **labels):
        job = self._job(name, 0, -600.0, groups=[group], **labels)
        task = self._node(node).allocate(name, JobShape(job.request, self.state.ledger).largest.task)
        assert self._tell([Adopted(job, Allocation((task,)), self.now - 600.0)]) == []

    def start(self, name, *groups, **labels):
        self.submit(name, groups=groups, **labels)
        return self.step()


SHY = rules(Rule(APART, "shy"), tags="shy")


@pytest.mark.parametrize("policy", ["auto", "fifo", "easy", "defrags", "mcg"])
def test_replicas_of_one_pass_keep_apart_and_the_one_too_many_holds_up_nobody(policy):
    world = Zones("aa", policy)
    for name in "xyz":
        world.submit(name, groups=[tasks(1, SHY)])
    world.submit("plain", 1)
    started = {each.job: each.on for each in world.step()}
    assert started.keys() == {"x", "y", "plain"}
    assert started["x"] != started["y"]
    assert world.cause("z") is Cause.ANTI_AFFINITY
    world.finish("x")
    assert world.step() == [Start("z", on=started["x"])]


def test_a_job_starts_in_the_pass_that_starts_the_one_it_must_be_near():
    world = Zones("ab")
    world.running(full=(7, "n0"))
    assert world.start("reader", tasks(1, rules(Rule(NEAR, "cache", "zone")))) == []
    assert world.cause("reader") is Cause.AFFINITY
    assert world.start("cache", tasks(4, rules(tags="cache"))) == [Start("cache", "n1"), Start("reader", "n1")]


def test_a_gang_with_an_affinity_to_itself_finds_the_zone_that_holds_all_of_it():
    world = Zones("abb")
    world.running(half=(4, "n0"))
    together = rules(Rule(NEAR, "gang", "zone"), tags="gang")
    assert world.start("gang", tasks(4, together, count=4)) == [Start("gang", "n1 n1 n2 n2")]


def test_a_gangs_workers_follow_its_smaller_head():
    world = Zones("abb")
    workers = [tasks(size, rules(Rule(NEAR, "head", "zone"))) for size in (5, 4, 3)]
    (started,) = world.start("gang", *workers, tasks(1, rules(tags="head")))
    assert set(started.on.split()) == {"n1", "n2"}


def test_a_spread_counts_what_is_no_job_and_domains_that_have_no_node():
    even = rules(Rule(SPREAD, "web", "zone"), tags="web")
    world = Zones("ab")
    world.change_hosts(n0=world.hosts["n0"]._replace(tags=(Tag("web", 2),)), rented=Host((), {"zone": "c"}))
    assert world.start("first", tasks(1, even)) == [Start("first", "n1")]
    assert world.start("second", tasks(1, even)) == []
    assert world.cause("second") is Cause.SPREAD


def test_too_few_domains_count_as_an_empty_one():
    world = Zones("ab")
    even = rules(Rule(SPREAD, "web", "zone", min_domains=3), tags="web")
    assert world.start("three", tasks(1, even, count=3)) == []
    assert world.start("two", tasks(1, even, count=2)) == [Start("two", "n0 n1")]


def test_preferences_come_before_packing_and_give_way_when_there_is_no_room():
    world = Zones("aab")
    world.running(full=(8, "n2"))
    liked = rules(Rule(APART, "web", weight=10), tags="web", preferred_nodes=((5.0, frozenset({"n2"})),))
    (started,) = world.start("web", tasks(1, liked, count=4))
    assert Counter(started.on.split()) == {"n0": 2, "n1": 2}


def test_a_limit_counts_a_shared_volume_once():
    def mounting(volume):
        return tasks(1, TaskRules((Tag("disks", shared=volume),), (Rule(LIMIT, "disks"),)))

    world = Zones("a")
    world.change_hosts(n0=world.hosts["n0"]._replace(limits={"disks": 1}))
    assert world.start("first", mounting("data")) == [Start("first", "n0")]
    assert world.start("other", mounting("logs")) == []
    assert str(world.scheduler.reason("other")) == "the nodes with room have run out of disks"
    assert world.start("same", mounting("data")) == [Start("same", "n0")]


def test_the_victim_is_the_job_that_a_rule_is_about_though_gpus_are_free():
    only = rules(Rule(ONLY, "claim", WHOLE_CLUSTER), tags="claim")
    world = Zones("aa")
    world.running(bystander=(1, "n0"), checkpointable=True)
    world.put("holder", tasks(1, only), "n0", checkpointable=True)
    assert world.start("urgent", tasks(1, only), priority=1) == [Stop("holder")]
    assert world.step() == [Start("urgent", "n0")]
    assert world.cause("holder") is Cause.IN_USE


def test_nobody_is_stopped_on_a_node_that_the_rules_forbid():
    world = Zones("aaa")
    world.change_hosts(n0=world.hosts["n0"]._replace(tags=(Tag("shy"),)))
    world.running(cheapest=(8, "n0"), checkpointable=True, priority=-5)
    world.running(a=(8, "n1"), b=(8, "n2"), checkpointable=True)
    assert set(world.start("urgent", tasks(1, SHY, count=2), priority=1)) == {Stop("a"), Stop("b")}


def test_a_move_keeps_the_rules():
    world = Zones("aaa")
    world.put("fixed", tasks(6, SHY), "n0")
    world.put("mover", tasks(2, SHY), "n1", checkpointable=True)
    world.running(other=(4, "n2"))
    world.submit("big", 8)
    assert world.step() == [Move("mover", to="n2")]


@pytest.mark.parametrize(("its_rules", "moves"), [(SHY, 0), (rules(tags="shy"), 1)])
def test_defragmentation_keeps_the_rules(its_rules, moves):
    world = Zones("aa", "defrags")
    world.put("a", tasks(4, its_rules), "n0", checkpointable=True)
    world.put("b", tasks(2, its_rules), "n1", checkpointable=True)
    world.running(ending=(2, "n1"))
    world.finish("ending")
    assert len(world.step()) == moves


def test_a_job_that_is_only_nominated_meets_no_affinity():
    world = Zones("a", slow_exits=True)
    world.running(victim=(6, "n0"), checkpointable=True)
    assert world.start("cache", tasks(4, rules(tags="cache")), priority=1) == [Stop("victim")]
    assert world.start("reader", tasks(1, rules(Rule(NEAR, "cache")))) == []
    world.exit("victim")
    assert world.step() == [Start("cache", "n0"), Start("reader", "n0")]


def test_a_running_job_gains_a_tag_and_a_new_node_is_used():
    world = Zones("a")
    world.put("old", tasks(1, None), "n0")
    world._events.append(Updated(world._job("old", 0, -600.0, groups=[tasks(1, rules(tags="shy"))])))
    assert world.start("new", tasks(1, SHY)) == []
    assert world.expected("new").likeliest > world.now
    world.change_hosts(n1=Host(("n1",), {}))
    world.add_node(Node.uniform("n1", 8))
    assert world.step() == [Start("new", "n1")]


@pytest.mark.parametrize("seed", range(5))
def test_jobs_that_come_go_stop_and_move_never_meet_and_leave_the_counts_right(seed):
    draw, world = random.Random(seed), Zones("aabbc")
    occupancy = next(iter(world.state.ledger.clusters.values())).occupancy
    keys = {"red": EACH_HOST, "green": EACH_HOST, "blue": "zone"}
    for number in range(80):
        tag = draw.choice(list(keys))
        group = tasks(draw.choice((1, 2, 4, 8)), rules(Rule(APART, tag, keys[tag]), tags=tag), draw.choice((1, 1, 2)))
        world.submit(str(number), groups=[group], priority=draw.randrange(3), checkpointable=True)
        world.step(after=200)
        world.step()
        running = [entry for entry in world.state.entries.values() if entry.attempt]
        fresh = Occupancy({})
        fresh.set_hosts(world.hosts)
        for task in (task for node in world.state.ledger.nodes for task in node.tasks):
            fresh.book(f"n{task.node}", world.state.entries[task.job].job.request.groups[0].rules.tags, 1)
        for rule in (Rule(APART, tag, key) for tag, key in keys.items()):
            assert occupancy.counts(rule).counts == fresh.counts(rule).counts
            assert world.state.plans or set(fresh.counts(rule).counts.values()) <= {1}
        if running and not world.state.plans and draw.random() < 0.8:
            world.finish(draw.choice(running).job.id)
