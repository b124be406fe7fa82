"""The quick ways to list and count a queue agree with the order in which the pass walks it."""

import random

import pytest

from gpufleet.model.fleet import Queue
from gpufleet.model.units import GPU

from support.world import World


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
