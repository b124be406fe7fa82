"""What only an administrator may ask."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from gpufleet.backends.errors import NoSuchError
from gpufleet.controller.pages.nodes import NodeFilter
from gpufleet.controller.pages.views import ListedNode
from gpufleet.controller.storage.export import export_history
from gpufleet.controller.views import JobView
from gpufleet.formats.hosts import expand_hosts
from gpufleet.model.errors import InputError
from gpufleet.service.access.audit import AuditEntry
from gpufleet.service.access.sessions import Session
from gpufleet.service.access.tokens import Token
from gpufleet.service.api.bodies import DrainBody, ReleaseBody, TokenBody
from gpufleet.service.api.context import Administrator

router = APIRouter(prefix="/v1")


@dataclass(frozen=True)
class DrainedNode:
    cluster: str
    node: str
    jobs: list[str]  # that were still on it


@dataclass(frozen=True)
class DrainResponse:
    nodes: list[DrainedNode]


@dataclass(frozen=True)
class ReleaseResponse:
    jobs: list[JobView]
    tokens: list[Token]
    renting: bool
    budgets: bool


@dataclass(frozen=True)
class IssuedToken:
    token: Token
    secret: str


@dataclass(frozen=True)
class TokenList:
    tokens: list[Session | Token]


@dataclass(frozen=True)
class AuditLog:
    entries: list[AuditEntry]


@router.post("/drain")
def drain(call: Administrator, body: DrainBody) -> DrainResponse:
    """The nodes get no new jobs. Checkpointable jobs on them are stopped and placed again, and others finish."""
    present = replace(call.pages, newer_than=time.monotonic()).nodes(NodeFilter(body.cluster))
    nodes = _nodes_named(body, present.nodes)
    for each in nodes:
        call.controller.drain(each.cluster, each.node, not body.undo)
        call.record("undrain" if body.undo else "drain", cluster=each.cluster, node=each.node)
    return DrainResponse(nodes)


def _nodes_named(body: DrainBody, present: list[ListedNode]) -> list[DrainedNode]:
    known: dict[str, list[DrainedNode]] = {}
    for node in present:
        jobs = list(dict.fromkeys(job for on_gpu in node.jobs for job in on_gpu))
        known.setdefault(node.name, []).append(DrainedNode(node.cluster, node.name, jobs))
    try:
        names = [body.node] if body.node in known else expand_hosts(body.node)
    except ValueError as advice:
        raise InputError(f"'{body.node}' is no node. {advice}.") from None
    for name in names:
        if name not in known:
            where = f" in a cluster named '{body.cluster}'" if body.cluster else ""
            raise NoSuchError(f"There is no node named '{name}'{where}. `gpufleet status --nodes` lists them.")
        if len(known[name]) > 1:
            clusters = " and ".join(each.cluster for each in known[name])
            raise InputError(f"{clusters} each have a node named '{name}'. Say which with --cluster.")
    # A node's MIG slices are nodes of their own, named NODE:SLICE.
    chosen = {(known[name][0].cluster, name) for name in names}
    nodes = [each for alike in known.values() for each in alike]
    return [each for each in nodes if chosen & {(each.cluster, each.node), (each.cluster, each.node.partition(":")[0])}]


@router.post("/release")
def release(call: Administrator, body: ReleaseBody) -> ReleaseResponse:
    """End holds that were placed when the state was restored from a backup."""
    if not (body.jobs or body.all_jobs or body.tokens or body.renting or body.budgets):
        raise InputError("Say what to release: jobs by their ids, --all-jobs, --token ID, --renting or --budgets.")
    call.record("release", **body.model_dump())
    jobs = call.controller.release(None if body.all_jobs else body.jobs, body.renting, body.budgets)
    call.context.changed()
    tokens = [call.access.tokens.release(token_id) for token_id in body.tokens]
    return ReleaseResponse(jobs, tokens, body.renting, body.budgets)


@router.post("/tokens")
def create_token(call: Administrator, body: TokenBody) -> IssuedToken:
    """The secret is shown only this once."""
    expires = None if body.expires_in is None else time.time() + body.expires_in
    token = Token(body.user, body.admin, body.read_only, tuple(body.teams), body.max_priority, expires)
    secret = call.access.tokens.issue(token)
    call.record("create-token", **asdict(token))
    return IssuedToken(token, secret)


@router.get("/tokens")
def tokens(call: Administrator) -> TokenList:
    """The tokens, and then the sessions, which have a `subject`."""
    return TokenList([*call.access.tokens.all(), *call.access.sessions.all()])


@router.delete("/tokens/{token_id}")
def revoke_token(call: Administrator, token_id: str) -> Token:
    """Its holder's jobs go on. If it was the owner's, a new one takes its place in the state folder."""
    token = call.access.revoke(token_id)
    call.record("revoke-token", id=token.id, user=token.user)
    call.access.ensure_owner_token()
    return token


@router.delete("/sign-ins/{user}")
def forget_user(call: Administrator, user: str) -> TokenList:
    """End the user's sessions, and free the name for whoever signs in under it next. Their jobs and tokens stay."""
    ended = call.access.sessions.forget(user)
    call.record("forget-user", name=user, sessions=[each.id for each in ended])
    return TokenList(ended)


@router.get("/audit")
def audit(
    call: Administrator,
    limit: Annotated[int, Query(ge=1, le=100_000)] = 100,
    before: Annotated[int | None, Query(ge=0, lt=2**62)] = None,
) -> AuditLog:
    """The last entries, or the last with a number below `before`."""
    return AuditLog(call.access.audit.latest(limit, before))


@router.get("/backup", response_class=FileResponse)
def backup(call: Administrator) -> FileResponse:
    """A consistent copy of the database."""
    call.record("backup")
    return _file("gpufleet.db", call.controller.manager.database.backup)


@router.get("/history/trace", response_class=FileResponse)
def trace(call: Administrator) -> FileResponse:
    """The jobs that have ended, as a trace that `simulate` replays."""
    call.record("export")
    return _file("trace.csv", lambda path: export_history(call.controller.manager.database, path))


@router.get("/history/fleet", response_class=FileResponse)
def fleet(call: Administrator) -> FileResponse:
    """The fleet as it was discovered, to replay the trace on."""
    return _file(
        "fleet.yaml", lambda path: export_history(call.controller.manager.database, path.with_suffix(".csv"), path)
    )


def _file(name: str, write: Callable[[Path], object]) -> FileResponse:
    scratch = TemporaryDirectory(prefix="gpufleet-")
    path = Path(scratch.name, name)
    try:
        write(path)
    except BaseException:
        scratch.cleanup()
        raise
    return FileResponse(path, filename=name, background=BackgroundTask(scratch.cleanup))
