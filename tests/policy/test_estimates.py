from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.estimate.hazard import STRETCHES, Hazards
from gpufleet.estimate.learned import Learned
from gpufleet.model.job import Job, Request
from gpufleet.model.units import DAY, GPU, HOUR


def job(job_id="new", gpus=1, **labels):
    return Job(job_id, 0.0, Request.simple(gpus * GPU), **labels)


def taught(*histories):
    estimator = Learned()
    for number in range(30):
        for duration, labels in histories:
            estimator.learn(job(f"old{number}", **labels), duration)
    return estimator


@pytest.mark.parametrize("trait", ["user", "team", "cluster", "gpus", "name"])
def test_each_trait_tells_short_jobs_from_long_ones(trait):
    short, long = ({trait: value} for value in ((1, 8) if trait == "gpus" else ("a", "b")))
    estimator = taught((100, short), (50_000, long))
    assert 64 < estimator.forecast(job("x", **short)).remaining(0) < 128
    assert 32_768 < estimator.forecast(job("y", **long)).remaining(0) < 65_536


def test_a_newcomer_is_expected_to_be_like_everyone():
    estimator = taught((5000, {"user": "a"}), (7000, {"user": "b"}))
    assert 4096 < estimator.forecast(job(user="newcomer")).remaining(0) < 8192


def test_from_a_cold_start_a_job_that_has_run_longer_is_expected_to_run_longer():
    forecast = Learned().forecast(job())
    assert forecast.remaining(0) < forecast.remaining(600) < forecast.remaining(HOUR) < forecast.remaining(DAY)


def test_a_job_that_outlives_the_crashes_is_expected_to_go_the_distance():
    forecast = taught((20, {}), (25, {}), (50_000, {})).forecast(job())
    assert forecast.remaining(0) < 40
    assert forecast.remaining(100) > 30_000
    assert forecast.time_per_finish(0, overhead=0) < 60  # worth a try, though its mean is over four hours
    assert forecast.mean_remaining(0, DAY) > 3 * HOUR


def test_jobs_that_are_still_running_count():
    estimator = Learned()
    for number in range(10):
        estimator.watch(job(f"running{number}", user="a"), zero=0.0)
    estimator.advance(DAY)
    assert estimator.forecast(job(user="a")).remaining(0) > DAY / 2


def test_the_time_limit_bounds_the_forecast_until_it_is_broken():
    forecast = taught((50_000, {})).forecast(job(time_limit=1000))
    assert forecast.remaining(400, quantile=0.99) == pytest.approx(600)
    assert forecast.remaining(2000) > 10_000


@given(st.randoms(use_true_random=True), st.sampled_from([0, 5, 100, 3000]))
def test_quantiles_and_means_describe_one_distribution(draw, ran):
    forecast = Hazards([draw.uniform(0.05, 0.6) for _ in range(STRETCHES)], draw.choice([1e9, 5000]))
    quantiles = [forecast.remaining(ran, (index + 0.5) / 2000) for index in range(2000)]
    assert quantiles == sorted(quantiles)
    mean = sum(min(value, HOUR) for value in quantiles) / len(quantiles)
    assert forecast.mean_remaining(ran, HOUR) == pytest.approx(mean, rel=0.02)


def test_the_first_jobs_of_a_batch_speak_for_the_rest_of_it_more_than_for_another():
    estimator = taught((50_000, {}))
    earlier, batch = ([replace(job(f"{time}-{n}"), submit_time=time) for n in range(4)] for time in (HOUR, DAY))
    for each in (*earlier, *batch):
        estimator.forecast(each)
    for each in batch[:3]:
        estimator.learn(each, 100)
    for each in (estimator, estimator.copy()):
        assert each.forecast(batch[3]).remaining(0) < 128
        assert each.forecast(earlier[3]).remaining(0) > 30_000
