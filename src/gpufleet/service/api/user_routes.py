"""What any holder of a token may ask about jobs."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Response

from gpufleet.backends.local import LocalBackend
from gpufleet.backends.local.logs import log_end, read_log
from gpufleet.controller.clusters.pool import cluster_folder
from gpufleet.controller.controller import Controller
from gpufleet.controller.pages.job_filter import JobFilter
from gpufleet.controller.pages.jobs import JobState
from gpufleet.controller.pages.views import JobPage
from gpufleet.controller.views import JobExplanation, JobView
from gpufleet.model.errors import InputError
from gpufleet.service.access.rights import check_job, check_priority, team_for
from gpufleet.service.access.tokens import Token
from gpufleet.service.api.bodies import JobBody
from gpufleet.service.api.context import User
from gpufleet.service.api.queries import Limit, Name, Offset, Search

_LOG_PIECE = 2**20
_AUDITED_CHARACTERS = 500

router = APIRouter(prefix="/v1")


@router.post("/jobs")
def submit(call: User, body: JobBody) -> JobExplanation:
    """Accept a job, which is on the disk by the time of the answer; or with `dry_run` only say what would happen."""
    token = call.token
    submission = body.submission(token.user, team_for(token, body.team))
    if submission.priority is None and token.max_priority < 0:
        submission = replace(submission, priority=token.max_priority)
    if submission.priority is not None:
        check_priority(token, submission.priority)
    answer = call.controller.submit(submission, body.dry_run, partial(check_job, token))
    if not body.dry_run:
        # The program alone: arguments and variables often hold secrets.
        what = body.command[0] if body.command else body.path
        call.record("submit", job=answer.job.id, name=answer.job.name, form=body.form, path=what[:_AUDITED_CHARACTERS])
    return answer


@router.get("/jobs")
def jobs(
    call: User,
    everyone: bool = False,
    ended: Annotated[int, Query(ge=0, le=10_000)] = 10,
    state: JobState | None = None,
    user: Name = "",
    team: Name = "",
    cluster: Name = "",
    node: Name = "",
    search: Search = "",
    offset: Offset = 0,
    limit: Limit = None,
    seats: Annotated[int | None, Query(ge=0, description="The most of each job's seats to list.")] = None,
) -> JobPage:
    """Your jobs, a `user`'s or `everyone`'s, in one `state`.

    With no `state`: the queue in order, the jobs that hold GPUs, and the last `ended` jobs that have ended. Each word
    of `search` must be a job's whole id, user, team, cluster or node, or part of a name that you may see.
    """
    own = call.token.user
    whose, reader = user or (None if everyone else own), None if call.token.admin else own
    wanted = JobFilter(whose, (team,) if team else (), cluster, node, search, reader)
    page = call.pages.jobs(state or "unfinished", wanted, offset, limit)
    if state is None and ended:
        # The controller also knows the jobs whose end is not yet on a full disk.
        narrowed = team or cluster or node or search
        past = call.pages.jobs("ended", wanted, limit=ended).jobs if narrowed else call.controller.ended(ended, whose)
        page = replace(page, jobs=_joined(page.jobs, past))
    listed = map(call.listed, page.jobs)
    return replace(page, jobs=[job if seats is None else replace(job, seats=job.seats[:seats]) for job in listed])


def _joined(present: list[JobView], past: list[JobView]) -> list[JobView]:
    by_id = {job.id: job for job in present}
    for job in past:  # one may have ended between the two, or its name may have been used again
        if job.submit_time >= by_id.get(job.id, job).submit_time:
            by_id[job.id] = job
    return list(by_id.values())


@router.get("/jobs/{job:path}")
def job(call: User, job: str) -> JobView:
    return call.own(call.controller.job(job))


@router.delete("/jobs/{job:path}")
def cancel(call: User, job: str) -> JobView:
    """A running job has its grace time, so it may not have ended yet."""
    found = call.controller.job(job)
    is_own = found.submitted and found.user == call.token.user
    cancelled = call.controller.cancel(job, None if call.token.admin and not is_own else call.token.user)
    call.record("cancel", job=cancelled.id, owner=cancelled.user)
    return cancelled


@router.get("/why/{job:path}")
def why(call: User, job: str) -> JobExplanation:
    """Why it waits, who is ahead of it, when it should start, and what has happened to it."""
    return call.pages.why(call.own(call.controller.job(job)))


@router.get("/logs/{job:path}", response_class=Response)
def logs(
    call: User, job: str, offset: Offset = 0, tail: Annotated[int | None, Query(ge=1, le=_LOG_PIECE)] = None
) -> Response:
    """Up to a MiB of its output. Gpufleet-Offset is the next offset, and Gpufleet-Ended says if more can come.

    `tail` skips all but so many of the last bytes.
    """
    found = call.own(call.controller.job(job))
    piece = b""
    if found.cluster:
        folder = _log_folder(call.controller, found)
        start = max(offset, log_end(folder) - tail) if tail else offset
        piece, offset = read_log(folder, start, tail or _LOG_PIECE)
    headers = {"Gpufleet-Ended": str(found.phase.ended).lower(), "Gpufleet-Offset": str(offset)}
    return Response(piece, headers=headers, media_type="application/octet-stream")


def _log_folder(controller: Controller, job: JobView) -> Path:
    """A local cluster's logs stay in its folder when it is renamed or removed."""
    folder = cluster_folder(controller.manager.folder, job.cluster) / job.local_name
    worker = controller.manager.pool.workers.get(job.cluster)
    if (worker and isinstance(worker.backend, LocalBackend)) or (job.submitted and folder.is_dir()):
        return folder
    raise InputError(f"{job.cluster} keeps this job's output, under the name {job.local_name}.")


@router.get("/me")
def me(call: User) -> Token:
    return call.token
