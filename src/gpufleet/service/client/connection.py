"""Finding the service, and sending it one request.

No proxy and no redirect is followed, so a token goes only to the address that the user gave.
"""

import json
import os
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from gpufleet.formats.files import PathLike
from gpufleet.model.errors import InputError
from gpufleet.service.address import is_loopback, published_in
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

    @contextmanager
    def request(self, method: str, path: str, body: object = None) -> Iterator[httpx.Response]:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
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
    """What is given outranks the environment, and that outranks the service that runs on the state folder."""
    # With a state folder given, the environment's token goes with its server: it is for that one.
    folder, environment = state_folder(state), {} if state and os.environ.get("GPUFLEET_SERVER") else os.environ
    local = published_in(folder)
    if not (address := server or environment.get("GPUFLEET_SERVER") or (local and local.url)):
        raise NotRunningError(
            f"No service is running with its state in {folder}. Start `gpufleet serve`, or give --state or --server."
        )
    url = _checked(address.rstrip("/"))
    own = local if local and local.url == url else None
    if not token and not token_file:
        token, token_file = environment.get("GPUFLEET_TOKEN"), environment.get("GPUFLEET_TOKEN_FILE")
    if not (token or token_file or own):  # the owner's token is for the owner's service only
        raise InputError(f"{address} needs a token. Give --token-file, or set GPUFLEET_TOKEN.")
    secret = token.strip() if token else read_token(Path(token_file or folder / TOKEN_FILE))
    if not re.fullmatch(r"[\w-]+", secret, re.ASCII):
        raise InputError("That is not a token. Give the one word, beginning gpufleet_, that `token create` printed.")
    if url.startswith("http:"):
        return Endpoint(url, secret, None)
    return Endpoint(url, secret, _trust_only(own.certificate) if own else _trust(ca or os.environ.get("GPUFLEET_CA")))


def _checked(address: str) -> str:
    with suppress(ValueError):
        url = urlsplit(address)
        private = url.scheme == "https" or (url.scheme == "http" and is_loopback(url.hostname or ""))
        if private and url.hostname and url.port != 0 and re.fullmatch(r"[\w.:/%~\[\]-]+", address, re.ASCII):
            return url.geturl()
    raise InputError(
        f"The server cannot be '{address}'. Write https://HOST:PORT, or http://127.0.0.1:PORT: "
        "a token never leaves this machine unencrypted."
    )


def _trust(ca: PathLike | None) -> ssl.SSLContext:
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
