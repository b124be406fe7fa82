"""The tokens, the sessions and the audit log of one state folder."""

import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gpufleet.backends.errors import NoSuchError
from gpufleet.backends.local.account import own_name
from gpufleet.controller.storage.database import Database
from gpufleet.formats.atomic import write_private
from gpufleet.model.errors import InputError
from gpufleet.service.access.audit import Audit
from gpufleet.service.access.sessions import Sessions
from gpufleet.service.access.tokens import Token, Tokens
from gpufleet.service.private import TOKEN_FILE, read_token


class Access:
    def __init__(self, database: Database, folder: Path, sign_in_rules: str = "") -> None:
        self.tokens, self.sessions, self.audit = Tokens(database), Sessions(database, sign_in_rules), Audit(database)
        self._owners_file, self._lock = folder / TOKEN_FILE, threading.Lock()
        self.ensure_owner_token()

    def check(self, secret: str) -> Token | None:
        return self.tokens.check(secret) or self.sessions.check(secret)

    def revoke(self, token_id: str) -> Token:
        """A token or a session."""
        with suppress(NoSuchError):
            return self.sessions.revoke(token_id)
        return self.tokens.revoke(token_id)

    def ensure_owner_token(self) -> None:
        """Keep an administrator's token in the owner's file. One that others could have read is revoked."""
        with self._lock:
            self._ensure_owner_token()

    def _ensure_owner_token(self) -> None:
        try:
            if self.tokens.check(read_token(self._owners_file)):
                return
        except InputError:
            with suppress(OSError):
                if exposed := self.tokens.check(self._owners_file.read_text(errors="replace").strip()):
                    self.tokens.revoke(exposed.id)
        token = Token(own_name(), admin=True)
        write_private(self._owners_file, f"{self.tokens.issue(token)}\n".encode())
        self.audit.record("create-token", None, "", **asdict(token))
