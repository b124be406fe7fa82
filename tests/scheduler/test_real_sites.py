"""Every preset on generated jobs with task groups, on fleets with mixed GPUs and racks that change as they run."""

import json
import math
from dataclasses import replace
from random import Random

import pytest

from gpufleet.estimate.clairvoyant import Clairvoyant
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.decisions import Move, Preempt, Reject, WakeAt
from gpufleet.model.events import FabricChanged, Finished, FleetChanged, Stopped, Submitted, fleet_changes
from gpufleet.model.fleet import Cluster, Device, Fabric, Fleet, Node, Queue
from gpufleet.model.job import Job, Request, TaskGroup
from gpufleet.model.units import CPU, DAY, GPU, UNLIMITED
from gpufleet.policy import registry
from gpufleet.policy.presets import PRESETS
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.snapshot import Snapshot
from gpufleet.scheduler.starts.closed_nodes import closed_nodes_awaited
from gpufleet.scheduler.starts.expected import ExpectedStarts

from support.constraints import check_constraints
from support.invariants import check_state

NAMES = [(cluster, f"n{index}") for cluster in ("c0", "c1") for index in range(8)]
TREE = (
    Queue("lab", 16 * GPU),
    Queue("red", 8 * GPU, parent="lab"),
    Queue("blue", 8 * GPU, parent="lab", weight=2),
    Queue("green", 8 * GPU, node_selector=(("pool", "x"),)),
)
CLOUDS = (Cloud("cloud", 2.0, capacity=16, startup_time=30),)


def random_node(random, name):
    types = random.choice(["AAAAAAAA", "AAAAAAAA", "AAAAAAAA", "BBBB", "AAAABBBB", "ABAB", ""])
    rack = random.randrange(3)
    return Node(
        name,
        tuple(map(Device, types)),
        random.choice([UNLIMITED, 32 * CPU]),
        labels=(("pool", random.choice("xxy")),),
        domains=(("block", f"b{rack // 2}"), ("rack", f"r{rack}")),
    )


def cluster_of(name, nodes, spines):
    """Each rack is a leaf."""
    racks = [node.domains[-1][1] for node in nodes]
    leaves = tuple(dict.fromkeys(racks))
    return Cluster(
        name, tuple(nodes), Fabric(leaves, tuple(map(leaves.index, racks)), spines) if spines and nodes else None
    )


def random_fleet(random):
    clusters = [
        cluster_of(name, [random_node(random, f"n{index}") for index in range(count)], random.choice([0, 0, 8]))
        for name, count in (("c0", 6), ("c1", 3))[: random.randint(1, 2)]
    ]
    return Fleet(tuple(clusters), random.choice([(), TREE]), random.choice([(), CLOUDS]))


def edited(random, fleet):
    if random.random() < 0.25:
        return replace(
            fleet,
            queues=random.choice([(), TREE]),
            clouds=random.choice([(), CLOUDS]),
            spending_cap=random.choice([None, SpendingCap(1e6, DAY)]),
        )
    clusters, (name, node) = {cluster.name: cluster for cluster in fleet.clusters}, random.choice(NAMES)
    old = clusters.get(name, Cluster(name, ()))
    nodes = [each for each in old.nodes if each.name != node] + [random_node(random, node)] * (random.random() < 0.7)
    spines = random.choice([0, 8, 16]) if random.random() < 0.2 else old.fabric and old.fabric.spines
    return replace(fleet, clusters=tuple((clusters | {name: cluster_of(name, nodes, spines)}).values()))


def random_group(random):
    splits = random.random() < 0.3
    topology = random.choice(["", "", "", "", "rack", "block"])
    return TaskGroup(
        count=1 if splits else random.choice([1, 1, 2, 2, 3]),
        gpus=random.choice([1, 2, 3, 5, 8, 12]) * GPU
        if splits
        else random.choice([0, 500, GPU, GPU, 2 * GPU, 4 * GPU]),
        cpus=random.choice([0, 0, 4 * CPU]),
        gpu_types=random.choice([(), (), (), ("A",), ("B",)]),
        nodes=random.choice([None, None, None, frozenset(random.sample(NAMES, 10))]),
        spread=not splits and random.random() < 0.5,
        splits=splits,
        topology=topology,
        topology_required=bool(topology) and random.random() < 0.5,
    )


def random_job(random, number, time):
    groups = tuple(random_group(random) for _ in range(random.choice([1, 1, 1, 2, 2, 4])))
    return Job(
        f"j{number}",
        time,
        Request(groups, network=random.choice(["", "", "", "", "leaf", "isolated"])),
        team=random.choice(["red", "blue", "green", "lab", ""]),
        priority=random.choice([0, 0, 0, 1]),
        checkpointable=random.random() < 0.8,
        comm_share=random.choice([0.0, 0.3]),
    )


class Site:
    """Drives a scheduler, and checks it after every pass. Jobs take ten seconds to stop."""

    def __init__(self, policy, seed, changes):
        self.random = random = Random(seed)
        self.fleet, self.durations = random_fleet(random), {}
        recipe = registry.amend(PRESETS[policy], random.choice([{}, {"share": "recent-use"}]))
        stages = registry.build(recipe, Clairvoyant(self.durations) if recipe.clairvoyant else None)
        self.scheduler = Scheduler(self.fleet, stages)
        self.arrivals = sorted(float(random.randrange(6000)) for _ in range(40))
        self.edits = sorted(float(random.randrange(9000)) for _ in range(changes))
        self.now, self.wake_at, self.exits, self.outcomes = 0.0, math.inf, {}, {}

    def run(self):
        entries = self.scheduler.state.entries
        while self.arrivals or self.edits or entries:
            ends = {job: each.attempt.time_of(self.durations[job]) for job, each in entries.items() if each.attempt}
            now = min([*self.arrivals[:1], *self.edits[:1], *ends.values(), *self.exits.values(), self.wake_at])
            assert now < math.inf, f"{list(entries)} wait on an idle fleet"
            self.now = now = max(now, self.now)
            self.wake_at = math.inf if self.wake_at <= now else self.wake_at
            finished = [job for job, end in ends.items() if end <= now]
            stopped = [job for job, time in self.exits.items() if time <= now and job not in finished]
            self.outcomes |= dict.fromkeys(finished, "finished")
            self.step([*map(Finished, finished), *self.next_changes(finished, stopped), *self.next_jobs()])
        return self.outcomes

    def next_changes(self, finished, stopped):
        changes = []
        if self.edits and self.edits[0] <= self.now:
            old, self.fleet = self.fleet, edited(self.random, self.fleet)
            changes, state = list(fleet_changes(old, self.fleet)), self.scheduler.state
            kept = {(cluster.name, node) for cluster in self.fleet.clusters for node in cluster.nodes}
            for job, entry in state.entries.items():
                nodes = [state.ledger.nodes[task.node] for task in entry.allocation.tasks]
                lost_node = any((node.cluster.name, node.spec) not in kept for node in nodes)
                # The checks below expect every job to fit the present cables and limits.
                rewired = len(nodes) > 1 and any(isinstance(each, FabricChanged) for each in changes)
                if (lost_node or (rewired and self.cables_differ(old, nodes[0].cluster.name))) and job not in finished:
                    stopped.append(job)
            del self.edits[0]
        self.exits = {job: time for job, time in self.exits.items() if job not in (*finished, *stopped)}
        return [FleetChanged(changes)] * bool(changes) + [Stopped(job) for job in dict.fromkeys(stopped)]

    def cables_differ(self, old, name):
        before, after = (
            next(each.fabric for each in fleet.clusters if each.name == name) for fleet in (old, self.fleet)
        )
        return not (before and after and after.spines >= before.spines)

    def next_jobs(self):
        while self.arrivals and self.arrivals[0] <= self.now:
            job = random_job(self.random, len(self.durations), self.arrivals.pop(0))
            self.durations[job.id] = self.random.choice([50, 700, 3000])
            yield Submitted(job)

    def step(self, events):
        for decision in self.scheduler.step(self.now, events):
            match decision:
                case Preempt(job) | Move(job):
                    self.exits[job] = self.now + 10
                case Reject(job):
                    self.outcomes[job] = "rejected"
                case WakeAt(time):
                    self.wake_at = time
        check_constraints(self.scheduler)
        check_state(self.scheduler)


@pytest.mark.parametrize("policy", PRESETS)
def test_every_preset_keeps_every_hard_constraint(policy):
    for seed in range(30 if policy in ("auto", "defrags") else 3):
        outcomes = Site(policy, seed, changes=0).run()
        assert len(outcomes) == 40
        assert "finished" in outcomes.values()


@pytest.mark.parametrize("policy", PRESETS)
def test_no_job_is_lost_or_misplaced_while_the_fleet_changes(policy):
    for seed in range(30 if policy == "auto" else 3):
        site = Site(policy, seed, changes=25)
        assert len(site.run()) == 40
        by_name = {cluster.name: set(cluster.nodes) for cluster in site.scheduler.state.ledger.fleet().clusters}
        assert all(by_name.get(cluster.name, set()) == set(cluster.nodes) for cluster in site.fleet.clusters)


@pytest.mark.parametrize("policy", ["auto", "fifo", "defrags", "lhrs", "ocs-vclos", "star-wait"])
def test_a_forecast_can_be_made_at_any_time_and_changes_no_decision(policy):
    class Asked(Site):
        def step(self, events):
            super().step(events)
            json.dumps(self.scheduler.save(), allow_nan=False)
            if len(self.arrivals) % 5 == 0 and self.edits:
                state = self.scheduler.state
                Snapshot(self.scheduler, self.now).scheduler().step(self.now)
                for earliest, likeliest, latest in ExpectedStarts(state).ranges(state.entries, self.now).values():
                    assert self.now <= earliest <= likeliest <= latest < math.inf
                for entry in self.scheduler.queues.waiting_jobs():
                    assert not any(node.up for node in closed_nodes_awaited(entry, state.ledger))

    for seed in range(2):
        asked, plain = Asked(policy, seed, changes=10), Site(policy, seed, changes=10)
        assert (asked.run(), asked.now) == (plain.run(), plain.now)
