"""Renting for a job whose deadline cannot be moved once it runs, as on Kubernetes."""

import pytest

from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.job import Job, Request
from gpufleet.model.units import DAY, GPU, HOUR
from gpufleet.policy import registry
from gpufleet.policy.presets import preset
from gpufleet.replay.driver import Replay
from gpufleet.scheduler.scheduler import Scheduler

from support.build import fleet_of


def rented_hours(cap, hours):
    """Of each rental of a job that cannot checkpoint, at 16 an hour, while the owned node is busy for 100 days."""
    fleet = fleet_of([8], clouds=[Cloud("cloud", 2.0)], cap=SpendingCap(cap, 30 * DAY))
    jobs = [Job(name, 0.0, Request.simple(8 * GPU), extendable=False) for name in ("busy", "job")]
    scheduler = Scheduler(fleet, registry.build(preset("no-wait")))
    attempts = Replay(scheduler, {"busy": 100 * DAY, "job": hours * HOUR}).run(jobs).attempts
    return [(each.end - each.start) / HOUR for each in attempts if each.allocation.rental]


@pytest.mark.parametrize(("cap", "hours"), [(160, 6), (50_000, 30)])
def test_a_job_that_the_cap_can_pay_for_finishes_in_its_first_rental(cap, hours):
    assert rented_hours(cap, hours) == [hours]


def test_a_job_that_has_outlasted_all_that_the_cap_pays_for_does_not_rent_again():
    assert rented_hours(160, 12) == [pytest.approx(10, abs=0.01)]
