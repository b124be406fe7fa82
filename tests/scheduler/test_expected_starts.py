import json
import random

import pytest

from gpufleet.model.budget import Budget
from gpufleet.model.fleet import Queue
from gpufleet.model.units import DAY, GPU, HOUR
from gpufleet.scheduler.starts.calibration import EXAMPLES_KEPT, Calibration, Situation
from gpufleet.scheduler.starts.closed_nodes import closed_nodes_awaited
from gpufleet.scheduler.starts.rough import RoughWait

from support.world import World

ROUGH = RoughWait((HOUR,) * 7, HOUR, 0, False)
SITUATION = Situation(8.205, 8.205, 4.0, 0.0, 0.0, 0.0, 0.0)


def test_a_new_service_expects_a_job_after_those_ahead_of_it():
    world = World(nodes=[8], policy="sjf")
    world.running(a=(8, "n0"), duration=600 + HOUR)
    world.submit("long", gpus=8, duration=5 * HOUR)
    world.submit("short", gpus=8, duration=HOUR)
    world.step()
    for job, start in ("short", HOUR), ("long", 2 * HOUR):
        earliest, likeliest, latest = world.expected(job)
        assert start / 10 < earliest < likeliest == start < latest < 4 * start
    assert world.expected("a") is None


def test_a_job_at_its_teams_limit_waits_for_its_own_team():
    world = World(nodes=[8, 8], policy="sjf", teams=[Queue("vision", limit=4 * GPU)])
    world.running(own=(4, "n0"), team="vision", duration=600 + 3 * HOUR)
    world.running(other=(4, "n1"), duration=660)
    world.submit("job", gpus=4, team="vision", duration=HOUR)
    world.step()
    assert world.expected("job").likeliest == 3 * HOUR


def waiting_for_a_budget(policy, hours):
    """Each job commits 32 of the team's 50 GPU-hours, so one runs at a time although nodes are idle."""
    world = World(nodes=[8, 8], policy=policy, teams=[Queue("vision", budget=Budget(gpu_hours=50, period=DAY))])
    for job in ("first", "second", "third", "fourth"):
        world.submit(job, gpus=8, team="vision", time_limit=4 * HOUR, duration=hours * HOUR)
    world.step()
    return world


def test_a_job_over_its_teams_budget_is_expected_when_the_period_ends():
    earliest, likeliest, latest = waiting_for_a_budget("sjf", hours=3).expected("second")
    assert earliest < 4 * HOUR < likeliest == DAY < latest


def test_a_job_is_expected_when_another_gives_back_enough_of_the_budget():
    world = waiting_for_a_budget("sjf", hours=1)
    assert [world.expected(job).likeliest for job in ("second", "third", "fourth")] == [HOUR, 2 * HOUR, DAY]
    assert world.expected("second").latest < DAY


def test_where_run_times_are_unknown_the_range_reaches_from_a_running_jobs_end_to_the_periods():
    earliest, likeliest, latest = waiting_for_a_budget("fifo", hours=1).expected("second")
    assert earliest < likeliest < 4 * HOUR < DAY < latest


def test_a_sample_of_a_large_fleet_and_a_long_queue_stands_for_the_whole():
    world = World(nodes=[8] * 100, policy="fifo", clairvoyant=True)
    for number in range(2200):
        world.submit(f"j{number}", gpus=8, duration=HOUR)
    world.step()
    for number in (100, 450, 2099):
        assert world.expected(f"j{number}").likeliest == pytest.approx(number // 100 * HOUR, rel=0.3, abs=HOUR)


def awaited(world, job):
    return [node.spec.name for node in closed_nodes_awaited(world.state.entries[job], world.state.ledger)]


def test_only_the_closed_nodes_that_keep_a_job_waiting_are_named():
    world = World(nodes=[8, 8, 8], policy="greedy")
    world.running(a=(8, "n0"), b=(6, "n1"))
    world.set_node("n1", up=False)
    world.set_node("n2", up=False)
    for job, gpus in ("fits-one", 4), ("needs-them", 16):
        world.submit(job, gpus=gpus)
    assert world.step() == []
    assert (awaited(world, "fits-one"), awaited(world, "needs-them")) == (["n2"], ["n1", "n2"])
    assert world.expected("fits-one")
    assert world.expected("needs-them") is None
    world.assert_settled()


def test_a_closed_node_that_is_full_anyway_is_not_named():
    world = World(nodes=[8, 8], policy="auto")
    world.running(a=(8, "n0"), b=(8, "n1"))
    world.set_node("n1", up=False)
    world.submit("job", gpus=1)
    world.step()
    assert awaited(world, "job") == []


def test_ranges_come_to_hold_most_waits_however_wrong_the_rough_wait_is():
    draw, calibration, inside = random.Random(0), Calibration(), []
    for number in range(EXAMPLES_KEPT + 100):
        now, wait = number * DAY, draw.lognormvariate(6, 0.5)  # about a ninth of the rough wait
        if number % 2:
            shortest, _, longest = calibration.waits(SITUATION, ROUGH, now)
            inside.append(shortest <= wait <= longest)
        calibration.add(f"j{number}", SITUATION._replace(gpus=draw.random()), now)
        calibration.end(f"j{number}", now + wait, started=True)
    assert 0.8 < sum(inside) / len(inside) < 0.92
    assert longest < HOUR / 3
    restored = Calibration()
    restored.restore(json.loads(json.dumps(calibration.save())))
    assert restored.waits(SITUATION, ROUGH, now + DAY) == calibration.waits(SITUATION, ROUGH, now + DAY)


@pytest.mark.parametrize("cancelled", [False, True])
def test_waits_that_have_led_to_no_start_count_as_at_least_that_long(cancelled):
    calibration = Calibration()
    for number in range(40):
        calibration.add(f"j{number}", SITUATION, 0.0)
        if number < 10:
            calibration.end(f"j{number}", 100.0, started=True)
        elif cancelled:
            calibration.end(f"j{number}", DAY, started=False)
    shortest, likeliest, _ = calibration.waits(SITUATION, ROUGH, DAY)
    assert shortest == pytest.approx(100)
    assert likeliest >= DAY


@pytest.mark.parametrize(("allowed", "longest"), [(4 * HOUR, 2 * HOUR), (2 * HOUR, 3 * HOUR)])
def test_a_range_passes_the_time_limits_only_where_earlier_waits_have(allowed, longest):
    calibration, restored = Calibration(), Calibration()
    for number in range(60):
        calibration.add(f"j{number}", SITUATION, 0.0, at_limits=allowed)
        calibration.end(f"j{number}", 3 * HOUR, started=True)
    restored.restore(json.loads(json.dumps(calibration.save())))
    assert restored.waits(SITUATION, ROUGH._replace(at_limits=2 * HOUR), DAY)[2] == pytest.approx(longest)
