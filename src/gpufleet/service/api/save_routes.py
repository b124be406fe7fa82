"""How a periodic job reports its saves."""

from dataclasses import dataclass

from fastapi import APIRouter

from gpufleet.backends.errors import ForbiddenError
from gpufleet.controller.views import JobView
from gpufleet.model.errors import InputError
from gpufleet.service.access.tokens import Token
from gpufleet.service.api.bodies import SaveBody, SaveTokenBody
from gpufleet.service.api.context import User, UserOrJob

router = APIRouter(prefix="/v1")


@dataclass(frozen=True)
class SaveToken:
    secret: str


@router.post("/saves")
def saved(call: UserOrJob, body: SaveBody) -> JobView:
    """Report that a running job has saved its work. With the job's own token, `job` may be left out."""
    own, job = call.token.job, body.job or call.token.job
    if not job:
        raise InputError("Name the job that has saved, or use its own token.")
    if own and job != own:
        raise ForbiddenError(f"This token can only report the saves of job {own}.")
    call.own(call.controller.job(job))
    view = call.controller.saved(job, body.time)
    call.context.changed()
    return view


@router.post("/saves/tokens")
def save_token(call: User, body: SaveTokenBody) -> SaveToken:
    """A token that can do nothing but report the saves of this job. It replaces any that the job had."""
    job = call.own(call.controller.job(body.job))
    if job.phase.ended:
        raise InputError(f"Job {job.id} has ended, so it will report no more saves.")
    token = Token(job.user, job=job.id)
    secret = call.access.tokens.issue_for_job(token, {each.id for each in call.controller.status().jobs})
    call.record("create-save-token", job=job.id, id=token.id)
    return SaveToken(secret)
