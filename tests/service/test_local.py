"""The local backend, given the driver's orders by hand."""

import os
import pwd
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from gpufleet import InputError
from gpufleet.backends.base import Launch, Phase, PlacedTask, Setup, Submission
from gpufleet.backends.errors import ForbiddenError, RefusedError
from gpufleet.backends.local import LocalBackend
from gpufleet.backends.local.account import own_name
from gpufleet.backends.local.logs import read_log
from gpufleet.backends.local.machine import LocalGpu, find_machine
from gpufleet.backends.local.shares import amd_setup
from gpufleet.formats.backends.local import LocalSection
from gpufleet.model.fleet import Node
from gpufleet.model.units import GIB

from support.serving import WAIT, until

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")


def backend_of(gpu_type="H100", **settings):
    return LocalBackend(Setup("local", LocalSection(**settings), Path("local"), (Node.uniform("n", 2, gpu_type),)))


def start(backend, name, script, gpus=1000, devices=(1,), **fields):
    body = {"command": ["sh", "-c", script], "cwd": str(Path.cwd()), "gpus": gpus / 1000}
    backend.create_held(name, Submission(own_name(), "local", body, **fields))
    backend.start(Launch(name, (PlacedTask("n", gpus, devices=devices),)))


def once(backend, name, phase):
    return until(lambda: (report := backend.poll().jobs[name]).phase is phase and report)


def log_of(backend, name):
    return read_log(backend.setup.folder / name, 0, 2**20)[0].decode()


def variables_of(backend, name):
    until(lambda: "up\n" in log_of(backend, name))
    return dict(line.split("=", 1) for line in log_of(backend, name).splitlines() if "=" in line)


def test_a_new_backend_finds_a_running_job_and_does_not_start_it_again():
    start(backend_of(), "a", f"echo began >> runs; {WAIT}")
    start(second := backend_of(), "a", "echo began >> runs")
    assert once(second, "a", Phase.RUNNING).tasks == (PlacedTask("n", 1000, devices=(1,)),)
    Path("go").touch()
    assert once(backend_of(), "a", Phase.SUCCEEDED).note == "exit code 0"
    start(backend_of(), "a", "echo began >> runs")
    assert Path("runs").read_text() == "began\n"


def test_a_stopped_job_waits_and_is_told_when_it_runs_again():
    backend = backend_of(signal="usr1")
    start(backend, "a", f"trap 'echo saved; exit 0' USR1; echo run $GPUFLEET_RESTARTS; {WAIT}")
    until(lambda: "up" in log_of(backend, "a"))
    backend.stop("a", "")
    assert once(backend, "a", Phase.WAITING).tasks == ()
    Path("go").touch()
    start(backend, "a", "")
    once(backend, "a", Phase.SUCCEEDED)
    assert [line for line in log_of(backend, "a").splitlines() if line[:3] in ("run", "sav")] == [
        "run 0",
        "saved",
        "run 1",
    ]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize(("checkpointable", "phase"), [(False, Phase.FAILED), (True, Phase.WAITING)])
def test_after_a_crash_only_a_checkpointable_job_runs_again(number, checkpointable, phase):
    start(backend := backend_of(), "a", f"echo supervisor=$PPID; {WAIT}", checkpointable=checkpointable)
    os.kill(int(variables_of(backend, "a")["supervisor"]), number)
    once(backend, "a", phase)


def test_a_stored_folder_opens_and_its_dead_run_is_lost():
    shutil.copytree(Path(__file__).parent / "stored" / "v1" / "local", "local")
    jobs = backend_of().poll().jobs
    assert {name: (job.phase, job.note) for name, job in jobs.items()} == {
        "ended": (Phase.FAILED, "exit code 3"),
        "running": (Phase.FAILED, "the machine restarted, or the job's supervisor was killed"),
    }


def test_a_cancelled_job_stays_cancelled_and_its_log_is_kept_for_a_time():
    start(backend := backend_of(), job := "gpufleet-1-0123abcd", WAIT, checkpointable=True)
    until(lambda: "up" in log_of(backend, job))
    backend.cancel(job)
    once(backend := backend_of(), job, Phase.CANCELLED)
    backend.forget(job)
    assert backend_of().poll().jobs == {}
    assert log_of(backend, job).startswith("up")
    Path("local/thesis").mkdir()
    backend_of(keep_logs=0).poll()
    assert list(Path("local").iterdir()) == [Path("local/thesis")]


def test_a_job_sees_its_share_and_none_of_the_services_variables(monkeypatch):
    monkeypatch.setenv("SERVICE_SECRET", "1")
    start(backend := backend_of(devices=["5", "7"]), "a", "env; echo up", gpus=250)
    variables = variables_of(backend, "a")
    assert "SERVICE_SECRET" not in variables
    assert {name: value for name, value in variables.items() if name.startswith("CUDA")} == {
        "CUDA_VISIBLE_DEVICES": "7",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "25",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=20480M",
    }


def test_jobs_on_one_amd_gpu_get_masks_that_do_not_overlap_even_across_a_restart():
    for name, gpus, device in (("a", 250, 1), ("b", 500, 1), ("c", 500, 0)):
        start(backend := backend_of("MI300X"), name, f"env; {WAIT}", gpus, (device,))
    masks = [variables_of(backend, name)["HSA_CU_MASK"] for name in "abc"]
    assert masks == ["0:0-71", "0:72-223", "0:0-151"]
    assert amd_setup([LocalGpu("1", "MI300X")], 500, range(9, 28)).variables == {
        "ROCR_VISIBLE_DEVICES": "1",
        "HSA_CU_MASK": "0:0-71,224-303",
    }


def test_a_job_cannot_choose_its_own_gpus():
    with pytest.raises(InputError, match="sets CUDA_VISIBLE_DEVICES itself"):
        backend_of().read(Submission(own_name(), "local", {"command": ["true"], "env": {"CUDA_VISIBLE_DEVICES": "0"}}))


def test_a_service_that_cannot_switch_accounts_serves_only_its_owner(monkeypatch):
    backend = backend_of()
    monkeypatch.setattr(os, "geteuid", lambda: pwd.getpwnam("nobody").pw_uid)
    assert backend.read(Submission("nobody", "local", {"command": ["true"]})).job.name == "true"
    with pytest.raises(ForbiddenError, match="cannot switch accounts"):
        backend.read(Submission("root", "local", {"command": ["true"]}))


def test_nvml_leaves_out_split_broken_and_unwanted_gpus(monkeypatch):
    """NVML's own errors and constants, with its calls stood in for, since there may be no GPU here."""

    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    def mig_mode(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE if index == 2 else pynvml.NVML_DEVICE_MIG_DISABLE, 0]

    calls = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 5,
        "DeviceGetHandleByIndex": handle,
        "DeviceGetMigMode": mig_mode,
        "DeviceGetCudaComputeCapability": lambda _: (9, 0),
        "DeviceGetUUID": "GPU-{}f".format,
        "DeviceGetName": lambda _: "NVIDIA H100 80GB HBM3",
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(total=80 * GIB),
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    node, local_gpus = find_machine((), ["0", "1", "2", "GPU-4"])
    assert (node.gpus, node.gpu_type) == (2, "NVIDIA-H100-80GB-HBM3")
    assert [(gpu.id, gpu.memory) for gpu in local_gpus] == [("GPU-0f", 80 * GIB), ("GPU-4f", 80 * GIB)]
    assert find_machine((), ())[0].gpus == 3
    for visible, ids in {"": [], " ": [], "-1": [], "NoDevFiles": [], "3,-1,4": ["GPU-3f"], "0,": ["GPU-0f"]}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert [gpu.id for gpu in find_machine((), ())[1]] == ids


@pytest.mark.parametrize("visible", ["", "-1"])
def test_declared_gpus_that_the_environment_hides_are_refused(visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(InputError, match="allows none"):
        find_machine([Node.uniform("n", 1)], ())


def test_amd_gpus_are_hidden_by_their_own_variable(monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "3")
    assert [gpu.id for gpu in find_machine([Node.uniform("n", 1, "MI300X")], ())[1]] == ["3"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="allows none"):
        find_machine([Node.uniform("n", 1, "MI300X")], ())


def test_a_job_states_its_grace_time():
    start(backend := backend_of(grace=7), "a", "true")
    assert once(backend, "a", Phase.SUCCEEDED).spec.job.grace == 7


def test_a_gpu_in_use_is_not_given_again_when_the_devices_are_reordered():
    start(backend_of(devices=["0", "1"]), "a", WAIT, devices=(1,))
    with pytest.raises(RefusedError, match="GPU 1 is in use"):
        start(backend_of(devices=["1", "0"]), "b", WAIT, devices=(0,))


def test_a_job_is_stopped_by_its_deadline_with_no_service_and_that_can_be_extended():
    backend = backend_of(grace=600)
    for name, device in (("kept", 0), ("stopped", 1)):
        body = {"command": ["sh", "-c", WAIT], "cwd": str(Path.cwd())}
        backend.create_held(name, Submission(own_name(), "local", body, checkpointable=True))
        backend.start(Launch(name, (PlacedTask("n", 1000, devices=(device,)),), deadline=time.time() + 600 + 4))
        if name == "kept":
            backend.extend(name, time.time() + 3600)
    once(backend, "stopped", Phase.WAITING)
    assert backend.poll().jobs["kept"].phase is Phase.RUNNING
