"""The sessions of people who have signed in, and which person has each user name."""

import time
from dataclasses import dataclass, replace

from gpufleet.backends.errors import ForbiddenError, NoSuchError
from gpufleet.controller.storage.database import Database
from gpufleet.service.access.tokens import Token, Tokens

_MOST_OF_ONE_USER = 50
_IDENTITIES = [["CREATE TABLE identities (user TEXT PRIMARY KEY, issuer TEXT NOT NULL, subject TEXT NOT NULL)"]]


@dataclass(frozen=True)
class Session(Token):
    """A token that a sign-in gave. Its `issuer` and `subject` are the one thing that a person cannot change."""

    issuer: str = ""
    subject: str = ""
    rules: str = ""  # the fingerprint of the settings that gave its rights


class Sessions(Tokens):
    """Those that were given under other `rules` end, so that rights which were taken away do not linger."""

    table, prefix, kind = "sessions", "gpufleet_session_", Session

    def __init__(self, database: Database, rules: str) -> None:
        super().__init__(database)
        database.migrate("identities", _IDENTITIES)
        self._rules = rules
        self._delete([each for each in self.all() if isinstance(each, Session) and each.rules != rules])

    def begin(self, session: Session) -> str:
        """The session's secret. A name stays with the first person to sign in under it."""
        person, now = (session.issuer, session.subject), time.time()
        with self._lock:
            with self._database.transaction() as db:
                db.execute("INSERT OR IGNORE INTO identities VALUES (?, ?, ?)", (session.user, *person))
                holder = db.execute("SELECT issuer, subject FROM identities WHERE user = ?", (session.user,)).fetchone()
            if holder != person:
                raise ForbiddenError(
                    f"Another account of the provider has signed in as {session.user} before. If the name is now "
                    f"yours, ask an administrator to run: gpufleet token forget {session.user}"
                )
            own = [each for each in self.all() if each.user == session.user and each.works_at(now)]
            self._delete([each for each in self.all() if not each.works_at(now)] + own[: 1 - _MOST_OF_ONE_USER])
            return self.issue(replace(session, rules=self._rules))

    def forget(self, user: str) -> list[Token]:
        """End the user's sessions, and free the name for the next person who signs in under it."""
        with self._lock:
            if not self._database.read("SELECT 1 FROM identities WHERE user = ?", user):
                raise NoSuchError(f"Nobody has signed in as '{user}'. `gpufleet token list` shows the sessions.")
            now = time.time()
            ended = [self.revoke(each.id) for each in self.all() if each.user == user and each.works_at(now)]
            with self._database.transaction() as db:
                db.execute("DELETE FROM identities WHERE user = ?", (user,))
        return ended
