"""What the routes share: the driver, who is calling, and what that caller may see."""

import threading
import time
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Depends, Request

from gpufleet.backends.errors import ForbiddenError, UnavailableError
from gpufleet.controller.live import Live
from gpufleet.controller.views import JobView, Snapshot
from gpufleet.service.access import Access
from gpufleet.service.access.tokens import Token

_REST = 10  # a snapshot serves for this many times as long as it took to make


class Reception:
    def __init__(self, live: Live) -> None:
        self.live = live
        self._access: Access | None = None
        self._lock = threading.Lock()
        self._snapshots: dict[bool, tuple[Snapshot, float]] = {}

    def open(self, access: Access) -> None:
        self._access = access

    def access(self) -> Access | None:
        """None unless this process leads."""
        return self._access if self.live.health().ready else None

    def snapshot(self, estimates: bool = False) -> Snapshot:
        """Shared, so that however many people watch a large fleet they take little of the scheduler's time."""
        with self._lock:
            snapshots, began = self._snapshots, time.monotonic()
            if estimates not in snapshots or snapshots[estimates][1] <= began:
                snapshot = self.live.snapshot(estimates)
                snapshots[estimates] = snapshot, began + (1 + _REST) * (time.monotonic() - began)
            return snapshots[estimates][0]

    def changed(self) -> None:
        """Whoever has just acted must see the effect."""
        self._snapshots = {}


@dataclass(frozen=True)
class Call:
    """One request that has passed the gate."""

    reception: Reception
    access: Access
    token: Token
    address: str

    @property
    def live(self) -> Live:
        return self.reception.live

    def record(self, action: str, **details: object) -> None:
        self.reception.changed()
        self.access.audit.record(action, self.token, self.address, **details)

    def may_see(self, job: JobView) -> bool:
        return self.token.admin or job.user == self.token.user

    def own(self, job: JobView) -> JobView:
        if not self.may_see(job):
            raise ForbiddenError(f"Job {job.id} is another user's. Only they or an administrator may do that.")
        return job

    def listed(self, job: JobView) -> JobView:
        """Everyone sees who holds and waits for what, but not what others call their jobs."""
        return job if self.may_see(job) else replace(job, name="", local_name="")


async def call_of(request: Request) -> Call:
    reception: Reception = request.app.state.reception
    if (access := reception.access()) is None:
        raise UnavailableError("The service is stopping.")
    call = Call(reception, access, request.state.token, request.client.host if request.client else "")
    request.state.call = call
    if call.token.read_only and request.method != "GET":
        raise ForbiddenError("This token can only read. Ask an administrator for another.")
    return call


User = Annotated[Call, Depends(call_of)]


async def _administrator(call: User) -> Call:
    if not call.token.admin:
        raise ForbiddenError("Only an administrator may do that.")
    return call


Administrator = Annotated[Call, Depends(_administrator)]
