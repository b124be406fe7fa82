import numpy as np
import polars as pl
import pytest

from gpufleet import InputError, generate, inspect, read_trace


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    path = tmp_path_factory.mktemp("generated") / "trace.csv"
    generate(path, jobs=30_000, gpus=1024, load=0.9)
    return read_trace(path).jobs.with_columns(pl.col("gpus") / 1000)


def test_durations_are_heavy_tailed(jobs):
    assert jobs["duration"].mean() > 5 * jobs["duration"].median()
    work = (jobs["duration"] * jobs["gpus"]).sort(descending=True)
    assert work.head(len(work) // 20).sum() > 0.6 * work.sum()


def test_users_repeat_themselves(jobs):
    log = pl.col("duration").log()
    assert jobs.select((log - log.mean().over("user", "name")).var() / log.var()).item() < 0.7


def test_jobs_come_in_bursts_and_by_day(jobs):
    gaps = np.diff(jobs["submit_time"])
    assert gaps.std() > 1.3 * gaps.mean()  # they would be equal without bursts
    hour = jobs["submit_time"] // 3600 % 24
    assert hour.is_between(12, 17).sum() > 2 * hour.is_between(0, 5).sum()


def test_most_jobs_are_small_and_some_are_large_gangs(jobs):
    assert jobs["gpus"].median() <= 2
    assert (jobs["gpus"] >= 32).mean() > 0.02


@pytest.mark.parametrize(("count", "gpus", "load"), [(2000, 256, 0.9), (50, 8, 0.3), (500, 4096, 2.0), (2, 1, 1.0)])
def test_the_load_is_the_one_asked_for(count, gpus, load):
    generate("t.csv", jobs=count, gpus=gpus, load=load)
    found = inspect("t.csv")
    assert found["jobs"]["read"] == count
    assert found["total"]["mean_gpus"] == pytest.approx(gpus * load, rel=0.01)
    assert read_trace("t.csv").jobs["gpus"].max() <= gpus * 1000


def test_the_seed_decides(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        generate(name, jobs=200, gpus=64, load=0.5, seed=seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


def test_a_load_that_is_no_number_is_refused():
    with pytest.raises(InputError, match="--load cannot be nan"):
        generate("t.csv", jobs=5, gpus=8, load=float("nan"))
