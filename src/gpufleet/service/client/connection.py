"""Finding the service, and sending it one request.

No proxy and no redirect is followed, so a token goes only to the address that the user gave.
"""

import json
import os
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from gpufleet.formats.files import PathLike
from gpufleet.model.errors import InputError
from gpufleet.service.address import is_private_url, published_in
from gpufleet.service.client.saved_login import read_login
from gpufleet.service.errors import NotRunningError, ServiceError
from gpufleet.service.private import TOKEN_FILE, read_token, state_folder

_TIMEOUT = 120
_RETRY_SECONDS = 30  # for which a busy or starting service is asked again


@dataclass(frozen=True)
class Endpoint:
    """One service's address, with the token for it and the certificates to trust. Plain HTTP has none."""

    url: str
    token: str = field(repr=False)
    trust: ssl.SSLContext | None

    @classmethod
    def at(cls, address: str, token: str, ca: PathLike | None) -> "Endpoint":
        url = _checked(address)
        return cls(url, token, None if url.startswith("http:") else trusting(ca or os.environ.get("GPUFLEET_CA")))

    def call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        with self.request(method, path, body) as response:
            try:
                return dict(json.loads(response.read()))
            except (ValueError, TypeError):
                raise ServiceError("The server's answer is not gpufleet's. Check its address.", 502) from None

    @contextmanager
    def request(self, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
        headers = {"Authorization": f"Bearer {self.token}".strip(), "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body)
        give_up = time.monotonic() + _RETRY_SECONDS
        try:
            with httpx.Client(headers=headers, verify=self.trust or False, trust_env=False, timeout=_TIMEOUT) as client:
                while True:
                    with client.stream(method, self.url + path, content=data) as response:
                        if response.is_success:
                            yield response
                            return
                        refusal = _refusal(response)
                    if refusal.status not in (429, 503) or time.monotonic() + refusal.retry_after > give_up:
                        raise refusal
                    time.sleep(refusal.retry_after)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                problem = f"its certificate is not trusted ({error}). Give its authority's with --ca"
            else:
                problem = f"no answer ({error}). Check that `gpufleet serve` runs there"
            raise ServiceError(f"{self.url}: {problem}.") from None


def find_endpoint(
    server: str | None, token: str | None, token_file: PathLike | None, state: PathLike | None, ca: PathLike | None
) -> Endpoint:
    """What is given comes first, then the environment, then `gpufleet login`, then the state folder's service."""
    # With a state folder given, the environment's token goes with its server: it is for that one.
    folder, environment = state_folder(state), {} if state and os.environ.get("GPUFLEET_SERVER") else os.environ
    local, named = published_in(folder), server or environment.get("GPUFLEET_SERVER")
    if not token and not token_file:
        token, token_file = environment.get("GPUFLEET_TOKEN"), environment.get("GPUFLEET_TOKEN_FILE")
    # A session goes only to its own service, and no other token goes there unless that service is named.
    may_use_login = not (token or token_file) and (named or not (state or os.environ.get("GPUFLEET_STATE")))
    if may_use_login and (login := read_login()) and _checked(named or login.server) == login.server:
        return Endpoint.at(login.server, login.token, ca or login.ca)
    if not (address := named or (local and local.url)):
        raise NotRunningError(
            f"No service is running with its state in {folder}. Start `gpufleet serve`, or give --state or --server."
        )
    url = _checked(address)
    own = local if local and local.url == url else None
    if not (token or token_file or own):  # the owner's token is for the owner's service only
        raise InputError(f"{address} needs a token. Run `gpufleet login`, give --token-file, or set GPUFLEET_TOKEN.")
    secret = token.strip() if token else read_token(Path(token_file or folder / TOKEN_FILE))
    if not re.fullmatch(r"[\w-]+", secret, re.ASCII):
        raise InputError("That is not a token. Give the one word, beginning gpufleet_, that `token create` printed.")
    if own and url.startswith("https:"):
        return Endpoint(url, secret, _trust_only(own.certificate))
    return Endpoint.at(url, secret, ca)


def _checked(address: str) -> str:
    if is_private_url(address):
        return urlsplit(address.rstrip("/")).geturl()
    raise InputError(
        f"The server cannot be '{address}'. Write https://HOST:PORT, or http://127.0.0.1:PORT: "
        "a token never leaves this machine unencrypted."
    )


def trusting(ca: PathLike | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InputError(f"{ca}: cannot read a certificate from it ({error.strerror}). Give a PEM file.") from None


def _trust_only(certificate: str) -> ssl.SSLContext:
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(cadata=certificate)
    trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    trust.check_hostname = False
    return trust


def _refusal(response: httpx.Response) -> ServiceError:
    try:
        message = str(json.loads(response.read())["error"])
    except (ValueError, KeyError, TypeError):
        status = f"{response.status_code} {response.reason_phrase}"
        message = f"The server answered {status}. Check that its address is gpufleet's."
    wait = response.headers.get("Retry-After", "")
    return ServiceError(message, response.status_code, float(wait) if wait.isdecimal() else 1.0)
