"""Real commands under their supervisors."""

import os
import pwd
import secrets
import signal
from pathlib import Path

import psutil
import pytest

from gpufleet.backends.local.logs import read_log
from gpufleet.backends.local.run import RUN_ID, Outcome, Run, RunSpec

from support.needs import missing
from support.serving import WAIT, until

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")


def order_of(script, **changes):
    fields = {
        "argv": ["sh", "-c", script],
        "cwd": str(Path.cwd()),
        "env": {"PATH": os.defpath, RUN_ID: secrets.token_hex()},
        "account": None,
        "signal": signal.SIGTERM,
        "grace": 60,
        "time_limit": None,
        "log_limit": 2**20,
        "cards": [],
        "cu_groups": [],
    }
    return RunSpec(**fields | changes)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "runs" / "job" / "0")


def log_of(run):
    return read_log(run.folder.parent, 0, 2**20)[0].decode()


def up(run, script=WAIT, **changes):
    run.start(order_of(script, **changes))
    until(lambda: "up" in log_of(run))


def processes_of(run):
    mark = run.spec.env[RUN_ID]
    return [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(RUN_ID) == mark]


def test_output_and_exit_code_are_kept_and_the_command_runs_once(run):
    spec = order_of("echo out; echo err > /dev/stderr; exit 3")
    run.start(spec)
    Run(run.folder).start(spec)
    ending = until(run.ending)
    Run(run.folder).start(spec)
    assert (ending.outcome, ending.code, log_of(run), run.alive()) == (Outcome.EXITED, 3, "out\nerr\n", False)


def test_a_start_that_was_cut_short_can_be_made_again(run):
    run.folder.mkdir(parents=True)
    os.mkfifo(run.folder / "control")
    assert run.ending() is None
    run.start(order_of("true"))
    assert until(run.ending).code == 0


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"argv": ["no-such-program"]}, 127, "cannot run no-such-program: No such file"),
        ({"cwd": "/no/such"}, 127, "cannot enter /no/such: No such file"),
        ({"argv": ["/"]}, 126, "cannot run /: Permission denied"),
        ({"account": "no-such-account"}, 126, "cannot switch to the account no-such-account"),
    ],
)
def test_a_command_that_cannot_begin_says_why(run, changes, code, message):
    run.start(order_of("true", **changes))
    assert until(run.ending).code == code
    assert message in log_of(run)


def test_a_child_has_its_grace_time_although_its_shell_dies_at_once(run):
    Path("work").write_text(f"trap 'sleep 0.3; echo saved; exit' USR1; {WAIT}")
    up(run, "sh work; echo never", signal=signal.SIGUSR1)
    run.stop()
    assert until(run.ending).outcome is Outcome.STOPPED
    assert log_of(run).endswith("saved\n")


def test_what_ignores_the_signal_is_killed_after_the_grace_time(run):
    up(run, f"trap '' TERM; {WAIT}", grace=0.2)
    run.stop()
    ending = until(run.ending)
    assert (ending.outcome, ending.code) == (Outcome.STOPPED, 128 + signal.SIGKILL)


def test_the_time_limit_stops_it(run):
    run.start(order_of(WAIT, time_limit=0.1))
    assert until(run.ending).outcome is Outcome.TIMED_OUT


def test_nothing_is_left_in_the_background(run):
    run.start(order_of("(setsid sleep 600 &); sleep 600 & echo done"))
    assert until(run.ending).code == 0
    assert processes_of(run) == []


def test_a_killed_supervisor_loses_its_run_and_no_other_process_is_touched(run, tmp_path):
    other = Run(tmp_path / "runs" / "other" / "0")
    up(other)
    up(run, f"echo $PPID > supervisor; setsid sleep 600 & {WAIT}")
    os.kill(int(Path("supervisor").read_text()), signal.SIGKILL)
    assert until(run.ending).outcome is Outcome.LOST
    assert processes_of(run) == []
    assert processes_of(other) != []


def test_the_log_keeps_the_newest_output_within_its_limit_across_runs(run):
    for each in (run, Run(run.folder.with_name("1"))):
        each.start(order_of("seq 10000 19999", log_limit=1200))
        assert until(each.ending).code == 0
    assert sum(path.stat().st_size for path in run.folder.parent.glob("log*")) == 1200
    assert log_of(run).startswith("\n[gpufleet: 118,800 bytes of older output were dropped]\n19800\n")
    assert read_log(run.folder.parent, 119_994, 100) == (b"19999\n", 120_000)


def test_a_command_has_only_the_rights_of_its_account(run, tmp_path):
    if os.geteuid():
        missing("only root can switch accounts")
    nobody = pwd.getpwnam("nobody")
    run.start(order_of("id -u; id -G > /dev/stdout; ls /proc/self/fd | wc -l", account="nobody", cwd="/"))
    until(run.ending)
    assert log_of(run).split() == [str(nobody.pw_uid), str(nobody.pw_gid), "4"]

    (inner := tmp_path / "closed" / "open").mkdir(parents=True)
    inner.parent.chmod(0o700)
    intruder = Run(tmp_path / "runs" / "intruder" / "0")
    intruder.start(order_of("ls", account="nobody", cwd=str(inner)))
    assert until(intruder.ending).code == 126
