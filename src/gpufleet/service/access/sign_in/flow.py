"""What is remembered between the steps of a sign-in.

Until the provider has vouched for a person, that is only an encrypted cookie in their browser. So callers who never
sign in cannot fill the service's memory. A restart loses the key, and those who were halfway begin again.
"""

import json
import secrets
import time
from dataclasses import astuple, dataclass
from urllib.parse import urlsplit

from cryptography.fernet import Fernet, InvalidToken

from gpufleet.service.access.sessions import Session
from gpufleet.service.access.sign_in.provider import Attempt
from gpufleet.service.client.login import challenge_of
from gpufleet.service.errors import ServiceError

SECONDS_TO_SIGN_IN = 600
_SECONDS_TO_PASTE = 300
_LONGEST_PAGE = 1500  # a browser keeps no cookie of over 4 kB


@dataclass(frozen=True)
class Pending:
    """A sign-in that has gone to the provider. It is for `gpufleet login` if it has that command's `challenge`."""

    attempt: Attempt
    page: str
    challenge: str

    @classmethod
    def begin(cls, asked_for: str, challenge: str) -> "Pending":
        return cls(Attempt(*(secrets.token_urlsafe(32) for _ in range(3))), _page_of(asked_for), challenge)


def _page_of(url: str) -> str:
    """Its path, query and fragment alone, so that a link cannot use the sign-in to lead to another site."""
    try:
        page = urlsplit(url)._replace(scheme="", netloc="").geturl()
    except ValueError:
        return ""
    return "/" + page.lstrip("/\\") if page and len(json.dumps(page)) <= _LONGEST_PAGE else ""


class PendingCookies:
    def __init__(self) -> None:
        self._cipher = Fernet(Fernet.generate_key())

    def seal(self, pending: Pending) -> str:
        return self._cipher.encrypt(json.dumps(astuple(pending)).encode()).decode()

    def open(self, cookie: str, state: str) -> Pending:
        try:
            attempt, page, challenge = json.loads(self._cipher.decrypt(cookie.encode(), SECONDS_TO_SIGN_IN))
            if (pending := Pending(Attempt(*attempt), page, challenge)).attempt.state == state:
                return pending
        except InvalidToken:
            pass
        raise ServiceError("This sign-in has expired, is over, or began in another browser. Begin it again.", 400)


class LoginCodes:
    """The codes that people carry from a browser to `gpufleet login`. One works once, and only for its command."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, str], tuple[Session, float]] = {}

    def issue(self, session: Session, challenge: str) -> str:
        now, code = time.monotonic(), secrets.token_hex(16)
        self._waiting = {key: each for key, each in self._waiting.items() if each[1] > now}
        self._waiting[code, challenge] = session, now + _SECONDS_TO_PASTE
        return code

    def redeem(self, code: str, verifier: str) -> Session:
        session, ends = self._waiting.pop((code, challenge_of(verifier)), (None, 0.0))
        if session is None or ends <= time.monotonic():
            raise ServiceError("That code is wrong, used or expired. Run `gpufleet login` again.", 401)
        return session
