"""The `webhooks` key of a fleet file. An address may hold a token, so no message repeats one, or a secret."""

import base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field

from gpufleet.formats.document import Document, Section, Where
from gpufleet.formats.files import decode, read_bytes
from gpufleet.formats.hosts import is_loopback
from gpufleet.model.errors import InputError

EventName = Literal["started", "stopped", "ended"]

MAKE_SECRET = "openssl rand -base64 32"
_SHORTEST_SECRET = 24  # bytes, as Standard Webhooks has it
_KEY = "webhooks"


@dataclass(frozen=True)
class Webhook:
    """Each of `secrets` gives a signature. `authority` is PEM text, which replaces the usual authorities."""

    name: str
    url: str = field(repr=False)
    events: frozenset[str] = frozenset(get_args(EventName))
    secrets: tuple[bytes, ...] = field(default=(), repr=False)
    authority: str = field(default="", repr=False)


class _Entry(Section):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,60}$")]
    url: Any = None  # checked below, since Pydantic's errors show the value
    url_file: Path | None = None
    secret_file: Path | None = None
    ca_file: Path | None = None
    events: Annotated[
        list[EventName], BeforeValidator(lambda each: [each] if isinstance(each, str) else each), Field(min_length=1)
    ] = Field(list(get_args(EventName)))
    allow_http: bool = False


def webhooks_from(content: object, document: Document) -> tuple[Webhook, ...]:
    if not isinstance(content, list) or not all(isinstance(each, dict) for each in content):
        document.fail((_KEY,), "expected a list such as [{name: chat, url_file: chat.url}].")
    webhooks: dict[str, Webhook] = {}
    for index, keys in enumerate(content):
        where = (_KEY, index)
        entry = document.section(_Entry, keys, where)
        if entry.name in webhooks:
            document.fail((*where, "name"), f"another webhook is named '{entry.name}'. Rename one.")
        url, secrets = _url(entry, document, where), _secrets(entry, document, (*where, "secret_file"))
        authority = _authority(entry, document, (*where, "ca_file"))
        webhooks[entry.name] = Webhook(entry.name, url, frozenset(entry.events), secrets, authority)
    return tuple(webhooks.values())


def _url(entry: _Entry, document: Document, where: Where) -> str:
    if bool(entry.url) == bool(entry.url_file):
        document.fail(where, "give either url, or url_file if the address holds a token.")
    where = (*where, "url_file" if entry.url_file else "url")
    url = _text_of(entry.url_file, document, where) if entry.url_file else str(entry.url)
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        document.fail(where, "this is no address. Give one such as https://example.org/hook.")
    if parts.scheme == "http" and not (entry.allow_http or is_loopback(parts.hostname or "")):
        document.fail(where, "messages would cross the network unencrypted. Use https, or add allow_http: true.")
    return url


def _secrets(entry: _Entry, document: Document, where: Where) -> tuple[bytes, ...]:
    if not entry.secret_file:
        return ()
    lines = _text_of(entry.secret_file, document, where).split()
    try:
        secrets = tuple(base64.b64decode(line.removeprefix("whsec_"), validate=True) for line in lines)
    except ValueError:
        secrets = ()
    if min(map(len, secrets), default=0) < _SHORTEST_SECRET:
        advice = f"each line must be at least {_SHORTEST_SECRET} bytes in base64. Make one with: {MAKE_SECRET}"
        document.fail(where, advice)
    return secrets


def _authority(entry: _Entry, document: Document, where: Where) -> str:
    import ssl

    if not entry.ca_file:
        return ""
    text = _text_of(entry.ca_file, document, where).encode("ascii", "ignore").decode()  # comments may have any letters
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        document.fail(where, "the file holds no certificate. Give the authority's, as PEM.")
    return text


def _text_of(name: Path, document: Document, where: Where) -> str:
    """The name is not repeated, since the secret itself may have been written in its place."""
    path = document.path.absolute().parent / name.expanduser()
    try:
        return decode(read_bytes(path), path).strip()
    except InputError as error:
        document.fail(where, str(error).removeprefix(f"{path}: ").replace(str(path), "the file"))
