"""Who may call the API. Only a token's hash is stored, so neither the database nor a backup gives one away."""

import hashlib
import json
import secrets
import time
from dataclasses import asdict, dataclass, field, replace

from gpufleet.live.errors import NoSuchError
from gpufleet.live.store import Store

_PREFIX = "gpufleet_"  # lets secret scanners recognise one
_SCHEMA = [["CREATE TABLE tokens (hash TEXT PRIMARY KEY, token TEXT NOT NULL)"]]


@dataclass(frozen=True)
class Token:
    """Its holder may name only its `teams`. An administrator is bound by neither them nor `max_priority`."""

    user: str
    admin: bool = False
    read_only: bool = False
    teams: tuple[str, ...] = ()
    max_priority: int = 0
    expires: float | None = None
    revoked: float | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    created: float = field(default_factory=time.time)

    def works_at(self, now: float) -> bool:
        return self.revoked is None and (self.expires is None or now < self.expires)


class Tokens:
    """Kept in memory too, so that checking a request never waits for the disk."""

    def __init__(self, store: Store) -> None:
        self._store = store
        store.migrate("tokens", _SCHEMA)
        with store.transaction() as db:
            rows = [(digest, json.loads(text)) for digest, text in db.execute("SELECT hash, token FROM tokens")]
        self._by_hash = {digest: Token(**fields | {"teams": tuple(fields["teams"])}) for digest, fields in rows}

    def issue(self, token: Token) -> str:
        """The token's secret, which cannot be had again."""
        secret = _PREFIX + secrets.token_urlsafe(32)
        self._save(_hash(secret), token)
        return secret

    def check(self, secret: str) -> Token | None:
        token = self._by_hash.get(_hash(secret))
        return token if token and token.works_at(time.time()) else None

    def revoke(self, token_id: str) -> Token:
        for digest, token in self._by_hash.items():
            if token.id == token_id:
                self._save(digest, revoked := replace(token, revoked=token.revoked or time.time()))
                return revoked
        raise NoSuchError(f"There is no token with the id '{token_id}'. `gpufleet token list` shows them.")

    def all(self) -> list[Token]:
        return sorted(self._by_hash.values(), key=lambda token: token.created)

    def _save(self, digest: str, token: Token) -> None:
        with self._store.transaction() as db:
            db.execute("REPLACE INTO tokens VALUES (?, ?)", (digest, json.dumps(asdict(token))))
            self._by_hash = self._by_hash | {digest: token}  # a new one, since readers take no lock


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
