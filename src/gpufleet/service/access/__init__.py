"""The tokens and the audit log of one state folder."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gpufleet.backends.local.account import own_name
from gpufleet.controller.store import Store
from gpufleet.model.errors import InputError
from gpufleet.service.access.audit import Audit
from gpufleet.service.access.tokens import Token, Tokens
from gpufleet.service.private import TOKEN_FILE, read_token, write_private


class Access:
    def __init__(self, store: Store, folder: Path) -> None:
        self.tokens, self.audit = Tokens(store), Audit(store)
        self._owners_file = folder / TOKEN_FILE
        self.provide_for_owner()

    def provide_for_owner(self) -> None:
        """Keep an administrator's token in the owner's file. One that others could have read is revoked."""
        try:
            if self.tokens.check(read_token(self._owners_file)):
                return
        except InputError:
            with suppress(OSError):
                if exposed := self.tokens.check(self._owners_file.read_text(errors="replace").strip()):
                    self.tokens.revoke(exposed.id)
        token = Token(own_name(), admin=True)
        write_private(self._owners_file, self.tokens.issue(token) + "\n")
        self.audit.record("create-token", None, "", **asdict(token))
