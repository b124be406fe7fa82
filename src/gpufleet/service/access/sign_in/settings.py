"""The file that `gpufleet serve --sign-in` names."""

import hashlib
import os
import stat
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from gpufleet.formats.document import Name, Section, read_document
from gpufleet.formats.files import decode, read_bytes
from gpufleet.formats.quantities import parse_seconds
from gpufleet.model.errors import InputError
from gpufleet.service.access.tokens import MOST_PRIORITY, USER_NAME
from gpufleet.service.address import is_private_url
from gpufleet.service.client.connection import trusting

CALLBACK_PATH = "/sign-in/callback"
DISCOVERY_PATH = "/.well-known/openid-configuration"
_SHORTEST_SESSION, _LONGEST_SESSION = 60, 30 * 86400


def _private_url(url: str) -> str:
    if not is_private_url(url):
        raise ValueError("Write an address that begins https://, or http:// on 127.0.0.1")
    return url


def _without(path: str) -> AfterValidator:
    """A provider's console shows the longer address, so people copy that."""

    def check(url: str) -> str:
        if url.rstrip("/").endswith(path):
            raise ValueError(f"Leave out {path}")
        return url

    return AfterValidator(check)


def _words(words: object) -> object:
    return [word.strip() for word in words.split(",")] if isinstance(words, str) else words


def _session_seconds(time: object) -> float:
    if not _SHORTEST_SESSION <= (seconds := parse_seconds(str(time))) <= _LONGEST_SESSION:
        raise ValueError("Write a time from a minute to 30 days, with its unit, such as 12h")
    return seconds


Url = Annotated[str, AfterValidator(_private_url)]
Words = Annotated[list[Name], BeforeValidator(_words)]


class Group(Section):
    """The rights of a group's members, as `gpufleet token create` gives them."""

    admin: bool = False
    read_only: bool = False
    teams: Words = Field(default_factory=list)
    max_priority: Annotated[int, Field(ge=-MOST_PRIORITY, le=MOST_PRIORITY)] = 0
    members: Words = Field(default_factory=list)  # besides those whom the provider puts in the group


class SignInSettings(Section):
    version: Literal["1"] = "1"
    name: Name = "single sign-on"
    url: Annotated[Url, _without(CALLBACK_PATH), AfterValidator(lambda url: url.rstrip("/"))]  # of the service
    issuer: Annotated[Url, _without(DISCOVERY_PATH)]
    client_id: Name
    client_secret_file: Path | None = None
    ca_file: Path | None = None
    scopes: Words = Field(default_factory=lambda: ["email", "profile"])
    user_claim: Name = "email"
    groups_claim: Name = "groups"
    strip_domain: str = ""
    users: dict[Name, Annotated[str, Field(pattern=USER_NAME)]] = Field(default_factory=dict)
    groups: dict[Name, Group] = Field(default_factory=dict)
    team_prefix: str = ""
    session: Annotated[float, BeforeValidator(_session_seconds)] = 12 * 3600.0

    @property
    def redirect_uri(self) -> str:
        return self.url + CALLBACK_PATH

    @property
    def origin(self) -> str:
        return urlsplit(self.url)._replace(path="").geturl()

    def fingerprint(self) -> str:
        """Of the settings that decide who a person is and what they may do."""
        others = {"name", "url", "client_secret_file", "ca_file"}
        return hashlib.sha256(self.model_dump_json(exclude=others).encode()).hexdigest()

    def client_secret(self) -> str:
        """It is read at each use, so a new one needs no restart. A pod gets a Secret through its group's right."""
        if not (path := self.client_secret_file):
            return ""
        if not (secret := decode(read_bytes(path), path).strip()):
            raise InputError(f"{path} is empty. Put the client's secret in it.")
        if os.name == "posix" and path.stat().st_mode & stat.S_IROTH:
            raise InputError(f"{path}: every account can read this secret. Run: chmod 600 {path}")
        return secret


def read_sign_in(path: Path) -> SignInSettings:
    """It checks the files that the settings name, but not the provider: the service must start while that is down."""
    document = read_document(path)
    content = document.content if isinstance(document.content, dict) else {}
    if "client_secret" in content:
        document.fail(("client_secret",), "a secret is kept in a file of its own. Name that in client_secret_file.")
    settings = document.as_model(SignInSettings, 1)
    if not settings.groups and not settings.team_prefix:
        document.fail((), "nobody could sign in. Add `groups`, such as {staff: {}}, or a `team_prefix`.")
    # A key with no value is dropped from the content, and its line is kept.
    for where in document.lines:
        if len(where) == 2 and where[0] == "groups" and where[1] not in settings.groups:
            document.fail(where, "say what its members may do. Write {} for users with no team.")
    folder = path.absolute().parent
    files = {key: folder / value.expanduser() for key, value in settings if isinstance(value, Path)}
    settings = settings.model_copy(update=files)
    settings.client_secret()
    if settings.ca_file:
        trusting(settings.ca_file)
    return settings
