"""The quick ways to list and count a queue agree with the order in which the pass walks it."""

import random
from dataclasses import replace

import pytest

from gpufleet.model.events import Updated
from gpufleet.model.fleet import Queue
from gpufleet.model.units import CPU, GPU
from gpufleet.scheduler.features.team_order import TeamOrder

from support.world import Start, Stop, World


@pytest.mark.parametrize(
    ("settings", "teams"), [({}, ()), ({"share": "recent-use"}, (Queue("red", 6 * GPU), Queue("blue", 2 * GPU)))]
)
def test_listing_and_counting_follow_the_walk(settings, teams):
    draw, world = random.Random(0), World(nodes=[8], policy="sjf", settings=settings, teams=teams)
    world.running(held=(8, "n0"), team="green", priority=9)
    for number in range(120):
        team, gpus = draw.choice(["red", "blue", "green", ""]), draw.choice([1, 2, 4, 8])
        world.submit(str(number), gpus, team=team, priority=draw.randrange(3), duration=draw.randrange(1, 9999))
    world.step()
    scheduler = world.scheduler
    queue = scheduler.state.entries["0"].request_class.queue
    walked = [entry.job.id for entry in queue.in_order(queue.classes)]
    assert len(walked) == 120
    assert [entry.job.id for entry in scheduler.queues.waiting_jobs()] == walked
    assert [scheduler.count_ahead(job) for job in walked] == list(range(120))
    assert scheduler.jobs_ahead(walked[50], limit=7) == walked[:7]
    assert scheduler.jobs_ahead(walked[3], limit=7) == walked[:3]


@pytest.mark.parametrize("quotas", [False, True])
def test_the_kept_order_of_teams_is_that_of_their_present_standings(quotas):
    tree = Queue("lab", 8 * GPU), Queue("red", 6 * GPU, parent="lab"), Queue("blue", parent="lab", weight=3)
    settings = {"share": "recent-use", "share.half_life": 3600}
    draw, world = random.Random(1), World(nodes=[8, 8], policy="auto", settings=settings, teams=tree if quotas else ())
    compared = 0
    for number in range(200):
        team, user = draw.choice(["red", "blue", "green", ""]), draw.choice("uv")
        world.submit(str(number), draw.choice([1, 2, 4, 8]), team=team, user=user, checkpointable=draw.random() < 0.5)
        running = [job for job, entry in world.state.entries.items() if entry.attempt]
        world.finish(*draw.sample(running, min(len(running), draw.randrange(2))))
        world.step(after=draw.choice([0, 60, 2000]))
        world.step()
        queue = world.state.entries[str(number)].request_class.queue
        assert world.state.find(TeamOrder).heads_in_order(queue) == sorted(map(queue.sort_key, queue.heads))
        compared += len(queue.heads) > 5
    assert compared > 100


def test_behind_many_blocked_classes_a_job_still_takes_idle_gpus_or_those_it_has_a_right_to():
    teams = (Queue("owed", 4 * GPU), Queue("stuck", 64 * GPU))
    world = World(
        nodes=[8], policy="auto", settings={"order": "arrival", "walk.breadth": 3}, teams=teams, cpus=64 * CPU
    )
    world.running(fixed=(2, "n0"), ends=(2, "n0"), team="stuck")
    world.running(borrower=(4, "n0"), team="other")
    for number in range(10):
        world.submit(f"wide{number}", 8, cpus=number + 1, team="stuck")
    world.submit("small", 2, team="stuck", duration=60, time_limit=60)
    world.submit("owed", 4, team="owed")
    assert world.step() == []

    world.finish("ends")
    assert world.step() == [Start("small", on="n0")]
    world.scheduler.apply(0.0, [Updated(replace(world.state.entries["borrower"].job, checkpointable=True))])
    assert world.step() == [Stop("borrower")]
