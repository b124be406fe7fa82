import pytest

from gpufleet.backends.local.run import Run

from support.serving import until


@pytest.fixture(autouse=True)
def _no_gpus_from_outside(monkeypatch):
    for vendor in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def no_job_outlives_the_test(tmp_path):
    yield
    runs = [Run(pipe.parent) for pipe in tmp_path.rglob("control")]
    for run in runs:
        run.stop()
    until(lambda: not any(run.alive() for run in runs))
