"""`gpufleet login` and `gpufleet logout` as Python calls.

The person signs in with a browser on any machine and pastes a code back, so it works over SSH and with any provider.
"""

import base64
import hashlib
import os
import re
import secrets
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpufleet.formats.files import PathLike
from gpufleet.model.errors import InputError
from gpufleet.service.address import is_private_url
from gpufleet.service.client.connection import Endpoint
from gpufleet.service.client.saved_login import SavedLogin, delete_login, read_login, save_login
from gpufleet.service.errors import ServiceError


def challenge_of(verifier: str) -> str:
    """PKCE's S256, of RFC 7636."""
    return base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")


def _ask_on_terminal(address: str) -> str:
    print(f"Open this address in a browser, on any machine:\n\n  {address}\n", file=sys.stderr)
    print("Then paste the code that it shows: ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline()


def login(
    server: str | None = None, *, ca: PathLike | None = None, ask: Callable[[str], str] = _ask_on_terminal
) -> dict[str, Any]:
    """Sign in, and keep the session for later commands and clients. Returns its rights, and the `server`.

    `ask` is given the address to open in a browser, and returns the code that the browser shows.
    """
    last = read_login()
    if not (address := server or os.environ.get("GPUFLEET_SERVER") or (last and last.server)):
        raise InputError("Say which service to sign in to: gpufleet login --server https://HOST:PORT")
    ca = ca or os.environ.get("GPUFLEET_CA") or (last.ca if last and last.server == address.rstrip("/") else None)
    service = Endpoint.at(address, "", ca)
    offer = service.call("GET", "/v1/sign-in")
    if not offer.get("offered") or not is_private_url(str(offer.get("start"))):
        raise InputError(f"{service.url} offers no sign-in. Ask an administrator for a token.")
    verifier = secrets.token_urlsafe(32)
    code = ask(f"{offer['start']}?challenge={challenge_of(verifier)}").strip()
    if not re.fullmatch("[0-9a-f]{32}", code):
        raise InputError("That is not the code that the browser shows. Run `gpufleet login` again.")
    session = replace(service, token=f"{code}.{verifier}").call("POST", "/v1/sign-in/session")
    save_login(SavedLogin(service.url, session["secret"], str(Path(ca).absolute()) if ca else None))
    if last and last.server == service.url:  # or it would outlast `logout`
        _end(replace(last, ca=str(ca) if ca else None))
    return {"server": service.url, **session["token"]}


def logout() -> dict[str, Any]:
    """End the saved session, and delete it. If the service cannot be told, `problem` says why."""
    if not (last := read_login()):
        return {"server": "", "problem": ""}
    delete_login()
    return {"server": last.server, "problem": _end(last)}


def _end(login: SavedLogin) -> str:
    """Ask the service to end the session. Returns why it could not be asked, or nothing."""
    try:
        Endpoint.at(login.server, login.token, login.ca).call("POST", "/v1/sign-out")
    except InputError as error:
        has_ended = isinstance(error, ServiceError) and error.status == 401
        return "" if has_ended else str(error)
    return ""
