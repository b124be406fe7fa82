"""Jobs that save only at intervals, against a real Slurm."""

import pytest

from gpufleet.backends.base import Phase
from gpufleet.model.errors import InputError

from support.slurm import ALICE, until
from support.slurm_backend import backend_for, launch, reaches, submission

pytestmark = pytest.mark.live


@pytest.mark.parametrize("submitted", [False, True])
def test_a_job_reports_a_save_by_touching_its_file(slurm, tmp_path, submitted):
    backend, file = backend_for(slurm, tmp_path / "hpc"), slurm.scratch / "last.pt"
    backend.poll()
    if submitted:
        fields = {"checkpointable": True, "periodic": True, "checkpoint_interval": 20.0, "max_lost_work": 300.0}
        script, body = 'touch "$GPUFLEET_SAVE_FILE"; sleep 600', {"save_file": str(file), "cwd": str(slurm.scratch)}
        backend.create_held(job := "gpufleet-1-a", submission("--gpus=1", script=script, body=body, **fields))
    else:
        comment = f"--comment=gpufleet,checkpoint-interval=20s,max-lost-work=5m,save-file={slurm.scratch}/%j.pt"
        script = f"touch {slurm.scratch}/$SLURM_JOB_ID.pt; sleep 600"
        job = slurm.sbatch("--hold", comment, "--gpus=1", script=script, user=ALICE)
        file = slurm.scratch / f"{job}.pt"
    spec = reaches(backend, job, Phase.WAITING).spec.job
    assert (spec.checkpointable, spec.periodic, spec.checkpoint_interval, spec.max_lost_work) == (True, True, 20, 300)
    backend.start(launch(job, gpu1=1))
    assert until(lambda: backend.poll().jobs[job].saved, "a save") == file.stat().st_mtime


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("periodic,checkpoint-interval=often", "checkpoint-interval is 'often'"),
        ("periodic,save-file=last.pt", "absolute path"),
        ("periodic,max-lost=5m", "max-lost-work"),
    ],
)
def test_a_bad_setting_is_named(slurm, tmp_path, words, message):
    backend = backend_for(slurm, tmp_path / "hpc")
    backend.poll()
    with pytest.raises(InputError, match=message):
        backend.read(submission("--gpus=1", f"--comment=gpufleet,{words}"))
