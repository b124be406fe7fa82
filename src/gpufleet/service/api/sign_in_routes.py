"""Signing in through an OpenID Connect provider, and signing out.

A browser goes from /sign-in/start to the provider, and comes back to /sign-in/callback. That page hands the dashboard
a session, or shows a code for `gpufleet login`. The API takes no cookie, so no other site can make a browser call it.
"""

import re
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from gpufleet.backends.errors import ForbiddenError, UnavailableError
from gpufleet.model.errors import InputError
from gpufleet.service.access import Access
from gpufleet.service.access.sessions import Session
from gpufleet.service.access.sign_in.flow import SECONDS_TO_SIGN_IN, LoginCodes, Pending, PendingCookies
from gpufleet.service.access.sign_in.provider import Provider, error_in
from gpufleet.service.access.sign_in.settings import CALLBACK_PATH, SignInSettings
from gpufleet.service.access.sign_in.users import session_for
from gpufleet.service.api import sign_in_pages
from gpufleet.service.api.context import ApiContext
from gpufleet.service.api.middleware import address_of
from gpufleet.service.errors import ServiceError

RATE_LIMITED = ("/sign-in/start", CALLBACK_PATH, "/v1/sign-in/session")
PUBLIC = ("/v1/sign-in", *RATE_LIMITED, *sign_in_pages.FILES)


@dataclass(frozen=True)
class SignInOffer:
    offered: bool
    name: str = ""
    start: str = ""  # where a browser begins; add ?next= and the page to come back to


@dataclass(frozen=True)
class NewSession:
    token: Session
    secret: str


@dataclass(frozen=True)
class SignedOut:
    ended: bool  # false for a token that an administrator made, which stays as it is


def router(context: ApiContext, settings: SignInSettings | None) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/sign-in")
    async def offer() -> SignInOffer:
        """Whether people can sign in through a provider. It needs no token."""
        return SignInOffer(True, settings.name, f"{settings.url}/sign-in/start") if settings else SignInOffer(False)

    @routes.post("/v1/sign-out")
    def sign_out(request: Request) -> SignedOut:
        """End the caller's session, even a read-only one."""
        token = request.state.token
        if is_session := isinstance(token, Session):
            access = _access(context)
            access.sessions.revoke(token.id)
            access.audit.record("sign-out", token, address_of(request.scope))
        return SignedOut(is_session)

    if settings:
        steps = _Steps(context, settings)
        routes.add_api_route("/sign-in/start", steps.start, include_in_schema=False)
        routes.add_api_route(CALLBACK_PATH, steps.callback, include_in_schema=False)
        routes.add_api_route("/v1/sign-in/session", steps.redeem, methods=["POST"])
        for path, endpoint in sign_in_pages.FILES.items():
            routes.add_api_route(path, endpoint, include_in_schema=False)
    return routes


def _access(context: ApiContext) -> Access:
    if (access := context.access()) is None:
        raise UnavailableError("The service is starting, or is a standby. Try again in a moment.")
    return access


class _Steps:
    def __init__(self, context: ApiContext, settings: SignInSettings) -> None:
        self._context, self._settings, self._provider = context, settings, Provider(settings)
        self._cookies, self._codes = PendingCookies(), LoginCodes()
        self._secure = settings.url.startswith("https:")

    async def start(self, request: Request, next: str = "", challenge: str = "") -> Response:
        try:
            if challenge and not re.fullmatch(r"[\w-]{43}", challenge, re.ASCII):
                raise InputError("This address is cut short. Copy all of the one that `gpufleet login` printed.")
            pending = Pending.begin(next, challenge)
            response = RedirectResponse(await self._provider.authorization_url(pending.attempt), 303)
        except InputError as error:
            return await self._refuse(request, error)
        name, content = self._cookie_name(pending.attempt.state), self._cookies.seal(pending)
        response.set_cookie(name, content, SECONDS_TO_SIGN_IN, secure=self._secure, httponly=True, samesite="lax")
        return response

    async def callback(self, request: Request, state: str = "", code: str = "") -> Response:
        cookie, subject = self._cookie_name(state), ""
        try:
            pending = self._cookies.open(request.cookies.get(cookie, ""), state)
        except ServiceError as refusal:
            return await self._refuse(request, refusal)
        try:
            if (error := error_in(request.query_params)) or not code:
                raise ForbiddenError(f"The provider did not sign you in ({error or 'it gave no code'}).")
            claims = await self._provider.claims_for(code, pending.attempt)
            subject = claims["sub"]
            session = await run_in_threadpool(session_for, claims, self._settings)  # it may ask a directory
            response = await self._hand_over(request, session, pending)
        except (InputError, UnavailableError) as refusal:
            response = await self._refuse(request, refusal, subject)
        response.delete_cookie(cookie, secure=self._secure, httponly=True)
        return response

    async def redeem(self, request: Request, authorization: Annotated[str, Header()] = "") -> NewSession:
        """For `gpufleet login`. In place of a token, send the code that the browser showed, a dot and the verifier."""
        code, _, verifier = authorization.removeprefix("Bearer ").partition(".")
        session = self._codes.redeem(code, verifier)
        try:
            return NewSession(session, await run_in_threadpool(self._begin, request, session))
        except ForbiddenError as error:
            await self._record_refusal(request, error, session.subject)
            raise ServiceError(str(error), 403) from None

    async def _hand_over(self, request: Request, session: Session, pending: Pending) -> Response:
        if pending.challenge:
            return sign_in_pages.code_page(session.user, self._codes.issue(session, pending.challenge))
        page = self._settings.origin + pending.page if pending.page else f"{self._settings.url}/"
        return sign_in_pages.session_page(await run_in_threadpool(self._begin, request, session), page)

    def _begin(self, request: Request, session: Session) -> str:
        access = _access(self._context)
        secret = access.sessions.begin(session)
        recorded = ("subject", "admin", "read_only", "teams", "max_priority", "expires")
        details = {name: getattr(session, name) for name in recorded}
        access.audit.record("sign-in", session, address_of(request.scope), **details)
        return secret

    async def _refuse(self, request: Request, error: Exception, subject: str = "") -> Response:
        await self._record_refusal(request, error, subject)
        status = error.status if isinstance(error, ServiceError) else 403 if isinstance(error, ForbiddenError) else 400
        return sign_in_pages.refusal_page(str(error), status, f"{self._settings.url}/")

    async def _record_refusal(self, request: Request, error: Exception, subject: str) -> None:
        if access := self._context.access():
            address, why = address_of(request.scope), str(error)[:500]
            await access.audit.record_refusal("sign-in-refused", address, subject=subject, why=why)

    def _cookie_name(self, state: str) -> str:
        """One for each attempt, since tabs may sign in at once. With the prefix, no sibling domain can plant one."""
        return f"{'__Host-' if self._secure else ''}gpufleet-sign-in-{state[:12]}"
