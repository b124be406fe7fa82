"""The local backend on what it takes for a real GPU: a share holds, or the job does not start."""

import os
import shutil
import signal
from itertools import count
from pathlib import Path

import psutil
import pytest

from gpufleet import InputError
from gpufleet.backends.base import Launch, Phase, PlacedTask, Setup, Submission
from gpufleet.backends.errors import RefusedError
from gpufleet.backends.local import LocalBackend, machine
from gpufleet.backends.local.account import own_name
from gpufleet.backends.local.nvidia import daemons, mig, mps
from gpufleet.formats.backends.local import LocalSection
from gpufleet.model.fleet import Node
from gpufleet.model.sharing import GpuShare, MigInstance, Sharing
from gpufleet.model.units import GIB

from support.needs import missing
from support.nvidia import UUID, Killed, Nvml, stand_in_for_mps
from support.serving import until

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")

HALVES = MigInstance("4g.20gb", 0, 4), MigInstance("3g.20gb", 4, 4)
SMALL = MigInstance("2g.10gb", 0, 2), MigInstance("1g.10gb", 2, 2), HALVES[1]


@pytest.fixture
def nvml(monkeypatch):
    stand_in_for_mps(monkeypatch)
    monkeypatch.setattr(daemons, "_CHECK_EVERY", 0)
    return Nvml(monkeypatch)


def backend_of(*nodes, **settings):
    return LocalBackend(Setup("local", LocalSection(**settings), Path("local"), nodes))


def start(backend, name, share, first="", **fields):
    """The job's variables. It runs until there is a file of its name."""
    script = f"{first}\nPID=$$ env >{name}.tmp; mv {name}.tmp {name}.env; until [ -e {name} ]; do sleep 0.05; done"
    backend.create_held(
        name, Submission(own_name(), "local", {"command": ["sh", "-c", script], "cwd": str(Path.cwd())})
    )
    granted = GpuShare(share, 0, **{"memory": 8 * GIB} | fields) if share < 1000 else None
    backend.start(Launch(name, (PlacedTask(backend.node.name, share, devices=(0,)),), share=granted))
    lines = until(lambda: (path := Path(f"{name}.env")).exists() and path.read_text()).splitlines()
    return dict(line.partition("=")[::2] for line in lines)


def finish(backend, *names):
    for name in names:
        Path(name).touch()
        until(lambda name=name: backend.poll().jobs[name].phase.ended)
    backend.poll()


def test_one_daemon_serves_a_cards_jobs_outlives_the_service_and_ends_with_the_last(nvml):
    first = start(backend_of(Node.uniform("n", 1, "A100")), "a", 388)
    second = start(backend := backend_of(), "b", 612)
    folder = Path(first[mps.PIPES])
    assert {name: value for name, value in first.items() if name.startswith("CUDA")} == {
        "CUDA_VISIBLE_DEVICES": UUID,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_MPS_PIPE_DIRECTORY": second[mps.PIPES],
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "38.89",  # 42 of 108 SMs
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=8192M",
    }
    assert ((folder / "daemon").read_text(), folder.stat().st_mode & 0o777) == (f"{UUID}\n", 0o700)
    finish(backend, "a")
    assert (folder / "daemon").exists()
    finish(backend, "b")
    assert not folder.exists()
    assert mps.PIPES not in start(backend, "whole", 1000)


def test_a_daemon_that_dies_is_started_again_or_its_jobs_say_so(nvml):
    folder = Path(start(backend := backend_of(), "a", 500)[mps.PIPES])
    shutil.rmtree(folder)
    Path("broken").touch()
    assert "may no longer be enforced" in backend.poll().jobs["a"].note
    Path("broken").unlink()
    assert backend.poll().jobs["a"].note == ""
    assert (folder / "server").exists()
    finish(backend, "a")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no program", "nvidia-cuda-mps-control is not on the service's PATH"),
        ("no daemon", "nvidia-cuda-mps-control failed"),
        ("no connection", "ran without connecting"),
        ("old card", "older than Volta"),
        ("no NVML", "NVML does not find GPU 0"),
    ],
)
def test_a_share_that_would_not_hold_is_refused(nvml, monkeypatch, fault, reason):
    match fault:
        case "no program":
            monkeypatch.setenv("PATH", "nowhere")
        case "no daemon":
            Path("broken").touch()
        case "no connection":
            monkeypatch.setattr(mps, "_CLIENT", ("true",))
        case "old card":
            nvml.capability = 6
        case "no NVML":
            monkeypatch.setattr(machine, "_discovered_gpus", lambda warn: [])
            monkeypatch.setattr(machine, "_DRIVER", Path.cwd())
    backend = backend_of(Node.uniform("n", 1))
    with pytest.raises(RefusedError, match=reason):
        start(backend, "a", 500)
    assert backend.poll().jobs["a"].phase is Phase.WAITING
    assert (backend.node.devices[0].sharing is Sharing.NONE) == (fault in ("no program", "old card"))


def test_part_of_an_amd_gpu_whose_compute_units_are_unknown_is_refused():
    with pytest.raises(RefusedError, match="has no mask"):
        start(backend_of(Node.uniform("n", 1, "Radeon-X")), "a", 500)


@pytest.mark.parametrize("handles_it", [False, True])
def test_a_signal_kills_no_client_that_still_has_work_on_the_gpu(nvml, handles_it):
    variables = start(backend := backend_of(), "a", 500, first="trap 'exit 0' TERM" * handles_it)
    Path(variables[mps.PIPES], "clients").write_text(f"{variables['PID']}\n{os.getpid()}\n")
    backend.stop("a", "")
    until(lambda: backend.poll().jobs["a"].phase is Phase.WAITING)
    backend.poll()
    assert [path.read_text() for path in Path().glob("terminated")] == [f"77 {variables['PID']}\n"] * (not handles_it)


def test_the_most_memory_of_a_jobs_own_processes_is_reported(nvml):
    nvml.processes = {int(start(backend := backend_of(), "a", 1000)["PID"]): 3 * GIB, os.getpid(): GIB}
    assert backend.poll().jobs["a"].gpu_memory == 3 * GIB


def test_only_a_card_that_is_handed_over_is_laid_out_and_only_while_it_is_empty(nvml):
    with pytest.raises(RefusedError, match="no longer handed over"):
        start(backend_of(), "a", 571, instance=HALVES[0], layout=HALVES)
    with pytest.raises(InputError, match="`mig` names the GPU 3"):
        backend_of(mig=["3"])
    assert nvml.changes == []
    variables = start(backend := backend_of(mig=["0"]), "a", 571, instance=HALVES[0], layout=HALVES)
    assert nvml.instance_of(variables["CUDA_VISIBLE_DEVICES"]) == ("4g.20gb", 0)
    assert "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" not in variables
    assert backend_of().local_gpus == []

    nvml.changes.clear()
    with pytest.raises(RefusedError, match="is in use"):
        start(backend, "b", 285, instance=SMALL[0], layout=SMALL)
    variables = start(backend, "c", 428, instance=HALVES[1], layout=HALVES)
    assert nvml.instance_of(variables["CUDA_VISIBLE_DEVICES"]) == ("3g.20gb", 4)
    finish(backend, "a", "c")
    nvml.processes = {os.getpid(): GIB}
    with pytest.raises(RefusedError, match="is in use"):
        start(backend, "whole", 1000)
    assert nvml.changes == []
    nvml.processes = {}
    assert nvml.instance_of(start(backend, "whole", 1000)["CUDA_VISIBLE_DEVICES"]) == ("7g.40gb", 0)


def test_a_change_of_layout_is_finished_after_a_crash_at_any_step(monkeypatch):
    for step in count():
        nvml = Nvml(monkeypatch)
        mig.instance_for(UUID, HALVES, HALVES[0], empty=True)
        nvml.changes, nvml.dies_at = [], step
        try:
            mig.instance_for(UUID, SMALL, SMALL[1], empty=True)
            break
        except Killed:
            nvml.dies_at = None
        assert nvml.instance_of(mig.instance_for(UUID, SMALL, SMALL[1], empty=True)) == ("1g.10gb", 2)
        assert nvml.layout() == [("2g.10gb", 0, [2]), ("1g.10gb", 2, [1]), ("3g.20gb", 4, [3])]
    assert step == 6


def test_a_job_of_several_cards_gets_them_without_mig(nvml):
    mig.instance_for(UUID, HALVES, HALVES[0], empty=True)
    assert (mig.whole_card(UUID, one_of_several=True, empty=True), nvml.mig_mode) == (UUID, False)


def test_a_layout_that_cannot_be_made_leaves_the_card_as_it_was(nvml):
    nvml.resets = False
    with pytest.raises(mig.MigError, match="without a reset"):
        mig.instance_for(UUID, HALVES, HALVES[0], empty=True)
    assert not nvml.pending
    nvml.resets = True
    mig.instance_for(UUID, HALVES, HALVES[0], empty=True)
    for instance, reason in {("3g.40gb", 0, 4): "no MIG profile 3g.40gb", ("4g.20gb", 4, 4): "slice 4"}.items():
        with pytest.raises(mig.MigError, match=reason):
            mig.instance_for(UUID, [MigInstance(*instance)], MigInstance(*instance), empty=True)
    nvml.privileged = False
    with pytest.raises(mig.MigError, match="is root"):
        mig.instance_for(UUID, SMALL, SMALL[0], empty=True)
    assert nvml.layout() == [("4g.20gb", 0, [4]), ("3g.20gb", 4, [3])]


@pytest.mark.live
@pytest.mark.parametrize("account", [None, "daemon"])
def test_nvidias_own_daemon_starts_is_seen_to_die_and_quits(account, monkeypatch):
    """It runs without a GPU, but can then start no server. So no client connects, and that must be noticed."""
    if not (program := shutil.which(mps.CONTROL)) or (account and os.geteuid()):
        missing(f"no {mps.CONTROL} on PATH, or not root; `make test-live` installs it")
    daemon, programs = mps.MpsDaemon(mps.new_folder(), account), mps.new_folder()
    programs.mkdir(mode=0o755)  # which another account can reach
    shutil.copy(program, programs)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setattr(mps, "_CLIENT", ("true",))

    def processes():
        found = (each for each in psutil.process_iter(["exe"]) if each.info["exe"] == str(programs / mps.CONTROL))
        return [each for each in found if each.status() != psutil.STATUS_ZOMBIE]

    try:
        for dies in (True, False):
            assert not daemon.answers()
            with pytest.raises(mps.MpsError, match="without connecting"):
                daemon.ensure(UUID)
            assert daemon.answers()
            daemon.end_clients([os.getpid()])
            (process,) = processes()
            assert process.username() == (account or own_name())
            if dies:
                process.send_signal(signal.SIGKILL)
                until(lambda: not processes())
    finally:
        daemon.quit()
        until(lambda: not processes())
        shutil.rmtree(programs)
    assert not daemon.folder.exists()
