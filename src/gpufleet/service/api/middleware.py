"""What is checked of every request before a route sees it: the token, then the rate, then the size.

Nothing is open unless it is listed as public, and no body is read from a caller without a token.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from limits import RateLimitItemPerSecond
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpufleet.service.access import Access
from gpufleet.service.access.sessions import Sessions
from gpufleet.service.access.tokens import Token
from gpufleet.service.errors import ServiceError

_SECONDS_FOR_A_BODY = 30
_SECONDS_OF_BURST = 10
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


@dataclass(frozen=True)
class Limits:
    requests_per_second: float = 50.0
    body_bytes: int = 2**20


def refusal_response(refusal: ServiceError) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else {}
    if refusal.retry_after:
        headers["Retry-After"] = str(math.ceil(refusal.retry_after))
    message = str(refusal).encode(errors="backslashreplace").decode()
    return JSONResponse({"error": message}, refusal.status, headers)


def address_of(scope: Scope) -> str:
    return str((scope["client"] or [""])[0])


class AdmissionMiddleware:
    """`access` returns None while this process does not lead. `answered` is told each answer's status.

    The `public` paths need no token. Those of them that are `rate_limited` count each address as a user.
    """

    def __init__(
        self,
        app: ASGIApp,
        access: Callable[[], Access | None],
        public: Collection[str],
        rate_limited: Collection[str],
        limits: Limits,
        answered: Callable[[int], None],
    ) -> None:
        self.app, self.access, self.public, self.limits, self.answered = app, access, public, limits, answered
        self.rate_limited = rate_limited
        burst = max(1, round(limits.requests_per_second * _SECONDS_OF_BURST))
        self.per_user = RateLimitItemPerSecond(burst, round(burst / limits.requests_per_second))
        self.limiter = MovingWindowRateLimiter(MemoryStorage())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
                self.answered(message["status"])
            await send(message)

        try:
            if scope["path"] not in self.public:
                scope.setdefault("state", {})["token"] = await self._admit(scope)
                receive = await self._read_body(scope, receive)
            elif scope["path"] in self.rate_limited:
                self._check_rate("address", address_of(scope))
        except ServiceError as refusal:
            await refusal_response(refusal)(scope, receive, send_guarded)
        else:
            await self.app(scope, receive, send_guarded)

    async def _admit(self, scope: Scope) -> Token:
        if (access := self.access()) is None:
            raise ServiceError("The service is starting, or is a standby. Try again in a moment.", 503, retry_after=1)
        scheme, _, secret = Headers(scope=scope).get("authorization", "").partition(" ")
        token = access.check(secret.strip()) if scheme.lower() == "bearer" else None
        if token is None:
            request = f"{scope['method']} {scope['path']}"[:200]
            await access.audit.record_refusal("refused", address_of(scope), request=request, status=401)
            if secret.startswith(Sessions.prefix):
                raise ServiceError("Your session has ended. Sign in again, or run `gpufleet login`.", 401)
            if not secret:
                raise ServiceError("This needs a token. Send it as 'Authorization: Bearer TOKEN'.", 401)
            raise ServiceError(
                "The token is unknown, revoked, expired or held after a restore. Ask an administrator.", 401
            )
        self._check_rate("user", token.user)
        return token

    def _check_rate(self, *caller: str) -> None:
        if not self.limiter.hit(self.per_user, *caller):
            wait = max(1.0, self.limiter.get_window_stats(self.per_user, *caller).reset_time - time.time())
            rate = self.limits.requests_per_second
            raise ServiceError(f"A user may make {rate:g} requests a second. Slow down.", 429, retry_after=wait)

    async def _read_body(self, scope: Scope, receive: Receive) -> Receive:
        """Counted as it comes, since a request need not state its length."""
        too_large = ServiceError(f"A request may have at most {self.limits.body_bytes:,} bytes. Send less.", 413)
        if int(Headers(scope=scope).get("content-length", 0)) > self.limits.body_bytes:
            raise too_large
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(_SECONDS_FOR_A_BODY):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ServiceError("The request was cut short.", 400)
                    body += message["body"]
                    more = message.get("more_body", False)
                    if len(body) > self.limits.body_bytes:
                        raise too_large
        except TimeoutError:
            raise ServiceError(
                f"The request took over {_SECONDS_FOR_A_BODY} s to arrive. Send it again.", 408
            ) from None
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return receive_again
