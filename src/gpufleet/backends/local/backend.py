"""Runs jobs as processes on this machine."""

import logging
import secrets
import signal
import time
from dataclasses import replace
from subprocess import CalledProcessError

from gpufleet.backends.base import Backend, JobReport, JobSpec, Launch, NodeReport, Phase, Report, Setup, Submission
from gpufleet.backends.errors import RefusedError
from gpufleet.backends.local.account import account_to_switch_to, login_variables
from gpufleet.backends.local.gpu_memory import PeakMemory
from gpufleet.backends.local.job import LocalJob, job_of
from gpufleet.backends.local.logs import is_nearly_full, prune_logs
from gpufleet.backends.local.machine import LocalGpu, find_machine, is_amd
from gpufleet.backends.local.nvidia.daemons import MpsDaemons
from gpufleet.backends.local.run import RUN_ID, RunSpec
from gpufleet.backends.local.shares import VARIABLES, ShareError, set_up
from gpufleet.backends.progress import progress_files
from gpufleet.backends.saves import save_files
from gpufleet.formats.backends.local import LocalSection
from gpufleet.model.errors import InputError
from gpufleet.model.sharing import GpuShare
from gpufleet.model.units import GPU, HOUR

log = logging.getLogger(__name__)


class LocalBackend(Backend):
    """All its state is in its folder, so after a restart it finds the jobs that it had started."""

    interval = 0.25
    assigns_devices = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.shadow:
            raise InputError("A local machine has no other scheduler to shadow. Leave --shadow out, or give a --fleet.")
        assert isinstance(setup.settings, LocalSection)
        self.settings = setup.settings
        self.node, self.local_gpus = find_machine(setup.nodes, self.settings.devices, self.settings.mig, log.warning)
        self._daemons, self._memory = MpsDaemons(setup.folder / "mps.json"), PeakMemory(self.local_gpus)
        self._found: dict[str, LocalJob] | None = None
        self._save_files, self._progress_files = save_files(), progress_files()
        self._pruned_at = self._pruning_took = 0.0

    @property
    def jobs(self) -> dict[str, LocalJob]:
        """Read on first use, since a standby must leave the state alone."""
        if self._found is None:
            self.setup.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folders = (path.parent for path in self.setup.folder.glob("*/job.json"))
            self._found = {folder.name: LocalJob(folder, self.settings.grace) for folder in folders}
        return self._found

    def poll(self) -> Report:
        running = [job.run.spec for job in self._running()]
        self._daemons.keep({spec.mps for spec in running})
        self._daemons.watch()
        self._memory.update(running)
        reports = {name: self._report(job) for name, job in self.jobs.items()}
        self._save_files.keep(reports)
        self._progress_files.keep(reports)
        self._prune_logs()
        return Report((NodeReport(self.node),), reports)

    def _report(self, job: LocalJob) -> JobReport:
        report, body = job.report(self.node.name, self.local_gpus), job.submission.body
        if report.tasks:
            spec = job.run.spec
            report = replace(report, note=self._daemons.problems.get(spec.mps, ""), gpu_memory=self._memory.of(spec))
            if path := body.get("save_file"):
                report = replace(report, saved=self._save_files.latest(job.job, path))
            if path := body.get("progress_file"):
                report = replace(report, progress=self._progress_files.latest(job.job, path))
        return report

    def read(self, submission: Submission) -> JobSpec:
        if ours := sorted(set(submission.body.get("env", ())) & set(VARIABLES)):
            raise InputError(f"gpufleet sets {ours[0]} itself, to the GPUs that the job is given. Leave it out.")
        account_to_switch_to(submission.user)
        return JobSpec(job_of(submission, self.settings.grace))

    def create_held(self, name: str, submission: Submission) -> None:
        if name not in self.jobs:
            try:
                self.jobs[name] = LocalJob.create(
                    self.setup.folder / name, submission, time.time(), self.settings.grace
                )
            except OSError as error:
                raise RefusedError(f"the job cannot be recorded: {error.strerror}") from None

    def start(self, launch: Launch) -> None:
        if (job := self.jobs.get(launch.job)) and job.phase() is Phase.WAITING:
            try:
                self._check_free(launch)
                job.run.start(self._run_spec(job, launch), launch.deadline)
            except ShareError as error:
                raise RefusedError(f"its part of a GPU cannot be applied: {error}") from None
            except (OSError, CalledProcessError, InputError) as error:
                raise RefusedError(f"the command cannot be started: {error}") from None

    def extend(self, job: str, deadline: float) -> None:
        if (found := self.jobs.get(job)) and found.phase() is Phase.RUNNING:
            try:
                found.run.set_deadline(deadline)
            except OSError as error:
                raise RefusedError(f"its deadline cannot be recorded: {error.strerror}") from None

    def stop(self, job: str, why: str) -> None:
        if (found := self.jobs.get(job)) and found.phase() is Phase.RUNNING:
            found.stopping = True
            found.run.stop()

    def cancel(self, job: str) -> None:
        if job in self.jobs:
            self.jobs[job].cancel(time.time())

    def forget(self, job: str) -> None:
        if job in self.jobs:
            self.jobs.pop(job).forget()

    def _running(self) -> list[LocalJob]:
        return [job for job in self.jobs.values() if job.phase() in (Phase.RUNNING, Phase.STOPPING)]

    def _running_on(self, gpus: list[LocalGpu]) -> list[LocalJob]:
        return [job for job in self._running() if any(any(map(gpu.is_named, job.run.spec.cards)) for gpu in gpus)]

    def _check_free(self, launch: Launch) -> None:
        """A start that was decided before the last restart may name GPUs by positions that have changed since."""
        (task,) = launch.tasks
        if task.node != self.node.name or max(task.devices, default=-1) >= len(self.local_gpus):
            raise RefusedError("the machine's name or GPUs have changed")
        for gpu in (self.local_gpus[device] for device in task.devices):
            if sum(job.share() for job in self._running_on([gpu])) + min(task.gpus, GPU) > GPU:
                raise RefusedError(f"GPU {gpu.id} is in use")

    def _run_spec(self, job: LocalJob, launch: Launch) -> RunSpec:
        (task,), user, body = launch.tasks, job.submission.user, job.submission.body
        local_gpus = [self.local_gpus[device] for device in task.devices]
        login, account = login_variables(user), account_to_switch_to(user)
        share = launch.share or GpuShare(min(task.gpus, GPU), 0, 0)
        self._daemons.keep({other.run.spec.mps for other in self._running()})
        others = [other.run.spec for other in self._running_on(local_gpus)]
        gpus = set_up(local_gpus, share, others, account, self._daemons)
        if 0 < task.gpus < GPU and not local_gpus[0].real and not is_amd(local_gpus[0].type):
            log.info("This machine has no NVIDIA driver, so the share of %s is only in its variables.", launch.job)
        of_job = {
            "GPUFLEET_JOB": launch.job,
            "GPUFLEET_RESTARTS": str(len(job.endings)),
            "GPUFLEET_GPUS": f"{task.gpus / GPU:g}",
            RUN_ID: secrets.token_hex(16),
        }
        if save_file := body.get("save_file"):
            of_job["GPUFLEET_SAVE_FILE"] = save_file
        if progress_file := body.get("progress_file"):
            of_job["GPUFLEET_PROGRESS_FILE"] = progress_file
        return RunSpec(
            argv=body["command"],
            cwd=body.get("cwd") or login["HOME"],
            env={"PYTHONUNBUFFERED": "1"} | login | body.get("env", {}) | gpus.variables | of_job,
            account=account,
            signal=signal.Signals[f"SIG{self.settings.signal}"],
            grace=self.settings.grace,
            time_limit=job.time_left(),
            log_limit=int(self.settings.log_limit),
            cards=[gpu.id for gpu in local_gpus],
            cu_groups=list(gpus.cu_groups),
            share=share.share,
            mps=gpus.mps,
        )

    def _prune_logs(self) -> None:
        """Prune hourly. When space is short, prune as often as a twentieth of the time allows."""
        pause = 20 * self._pruning_took if is_nearly_full(self.setup.folder) else HOUR
        if (began := time.time()) >= self._pruned_at + pause:
            prune_logs(self.setup.folder, self.jobs, self.settings.keep_logs)
            self._pruned_at, self._pruning_took = began, time.time() - began
