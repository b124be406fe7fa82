"""What the routes share: the controller, who is calling, and what that caller may see."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Depends, Request

from gpufleet.backends.errors import ForbiddenError, UnavailableError
from gpufleet.controller.controller import Controller
from gpufleet.controller.pages.pages import Pages
from gpufleet.controller.pages.shared import SharedResults
from gpufleet.controller.views import FleetStatus, JobView
from gpufleet.service.access import Access
from gpufleet.service.access.tokens import Token

_CACHED_FOR = 10  # a status is reused for this many times as long as it took to make


class ApiContext:
    def __init__(self, controller: Controller, reload_error: Callable[[], str]) -> None:
        self.controller, self.reload_error = controller, reload_error
        self._access: Access | None = None
        self._lock = threading.Lock()
        self._cached: dict[bool, tuple[FleetStatus, float]] = {}
        self._shared = SharedResults()
        self._changed_at: dict[str | None, float] = {}

    def open(self, access: Access) -> None:
        self._access = access

    def access(self) -> Access | None:
        """None unless this process leads."""
        return self._access if self.controller.manager.health().ready else None

    def status(self, estimates: bool = False) -> FleetStatus:
        """Shared, so that however many people watch a large fleet they take little of the scheduler's time."""
        with self._lock:
            cached, began = self._cached, time.monotonic()
            if estimates not in cached or cached[estimates][1] <= began:
                status = self.controller.status(estimates)
                cached[estimates] = status, began + (1 + _CACHED_FOR) * (time.monotonic() - began)
            return replace(cached[estimates][0], reload_error=self.reload_error())

    def pages(self, user: str | None = None) -> Pages:
        newer_than = max(self._changed_at.get(each, -math.inf) for each in (user, None))
        return Pages(self.controller, self._shared, newer_than)

    def changed(self, user: str | None = None) -> None:
        """Whoever has just acted must see the effect. With no `user`, everyone must."""
        self._cached = {}
        self._changed_at[user] = time.monotonic()


@dataclass(frozen=True)
class ApiRequest:
    """One request that has a valid token."""

    context: ApiContext
    access: Access
    token: Token
    address: str

    @property
    def controller(self) -> Controller:
        return self.context.controller

    @property
    def pages(self) -> Pages:
        return self.context.pages(self.token.user)

    def record(self, action: str, **details: object) -> None:
        if action != "refused":  # which changed nothing, so the shared results stay
            self.context.changed(self.token.user)
        self.access.audit.record(action, self.token, self.address, **details)

    def may_see(self, job: JobView) -> bool:
        return self.token.admin or job.user == self.token.user

    def own(self, job: JobView) -> JobView:
        if not self.may_see(job):
            raise ForbiddenError(f"Job {job.id} is another user's. Only they or an administrator may do that.")
        return job

    def listed(self, job: JobView) -> JobView:
        """Everyone sees who holds and waits for what, but not what others call their jobs."""
        return job if self.may_see(job) else replace(job, name="", local_name="", profile="")


async def request_of(request: Request) -> ApiRequest:
    context: ApiContext = request.app.state.context
    if (access := context.access()) is None:
        raise UnavailableError("The service is stopping.")
    call = ApiRequest(context, access, request.state.token, request.client.host if request.client else "")
    request.state.call = call
    if call.token.read_only and request.method != "GET":
        raise ForbiddenError("This token can only read. Ask an administrator for another.")
    return call


UserOrJob = Annotated[ApiRequest, Depends(request_of)]


async def _user(call: UserOrJob) -> ApiRequest:
    if call.token.job:
        raise ForbiddenError(f"This token can only report the saves of job {call.token.job}.")
    return call


User = Annotated[ApiRequest, Depends(_user)]


async def _administrator(call: User) -> ApiRequest:
    if not call.token.admin:
        raise ForbiddenError("Only an administrator may do that.")
    return call


Administrator = Annotated[ApiRequest, Depends(_administrator)]
