"""What a token allows a submitted job to claim, in its fields or in its manifest or script."""

from collections.abc import Collection

from gpufleet.backends.errors import ForbiddenError
from gpufleet.model.job import Job
from gpufleet.service.access.tokens import Token


def team_for(token: Token, asked: str) -> str:
    """A token's first team is its default."""
    if asked and not token.admin and asked not in token.teams:
        mend = f"Choose from: {', '.join(token.teams)}" if token.teams else "Ask an administrator for one with --team"
        raise ForbiddenError(f"This token is not for the team '{asked}'. {mend}.")
    return asked or next(iter(token.teams), "")


def check_job(token: Token, job: Job, restricted_teams: Collection[str]) -> None:
    """A queue label or an account names a team too."""
    if job.team in restricted_teams:
        team_for(token, job.team)


def check_priority(token: Token, priority: int) -> None:
    if not token.admin and priority > token.max_priority:
        raise ForbiddenError(f"This token allows a priority of at most {token.max_priority}.")
