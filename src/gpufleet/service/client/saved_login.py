"""The file in which `gpufleet login` leaves its session."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from gpufleet.formats.atomic import write_private
from gpufleet.model.errors import InputError
from gpufleet.service.private import read_token


@dataclass(frozen=True)
class SavedLogin:
    server: str
    token: str = field(repr=False)
    ca: str | None


def _path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "gpufleet" / "login.json"


def read_login() -> SavedLogin | None:
    if not os.path.isfile(path := _path()):  # noqa: PTH113, since Path.is_file raises in a home that cannot be entered
        return None
    text = read_token(path)
    try:
        content = json.loads(text)
        return SavedLogin(str(content["server"]), str(content["token"]), content["ca"] and str(content["ca"]))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Delete it, and run `gpufleet login` again.") from None


def save_login(login: SavedLogin) -> None:
    path = _path()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(path, json.dumps({"version": 1, **asdict(login)}).encode() + b"\n")
    except OSError as error:
        raise InputError(f"{path}: cannot keep the session there ({error.strerror}). Set XDG_CONFIG_HOME.") from None


def delete_login() -> None:
    _path().unlink(missing_ok=True)
