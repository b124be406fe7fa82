"""What becomes of sessions, and where the client sends a saved one."""

import time
from contextlib import closing
from pathlib import Path

import pytest

from gpufleet import InputError
from gpufleet.backends.errors import ForbiddenError
from gpufleet.controller.storage.database import Database
from gpufleet.service.access.sessions import Session, Sessions
from gpufleet.service.client.connection import find_endpoint
from gpufleet.service.client.saved_login import SavedLogin, save_login


@pytest.fixture
def database():
    with closing(Database(Path("state"))) as database:
        database.read("PRAGMA synchronous = OFF")
        yield database


def session(subject="1", lasts=60):
    return Session("ada", expires=time.time() + lasts, issuer="https://login.test", subject=subject)


def test_sessions_outlast_a_restart_but_not_their_time_or_a_change_of_the_rules(database):
    sessions = Sessions(database, "rules")
    secret, expired = sessions.begin(session()), sessions.begin(session(lasts=-1))
    assert not sessions.check(expired)
    assert Sessions(database, "rules").check(secret) == sessions.check(secret) is not None
    assert not Sessions(database, "other rules").check(secret)
    assert not Sessions(database, "rules").check(secret)


def test_a_name_stays_with_its_first_holder_until_it_is_forgotten(database):
    secret = Sessions(database, "").begin(session("1"))
    sessions = Sessions(database, "")
    with pytest.raises(ForbiddenError, match="gpufleet token forget ada"):
        sessions.begin(session("2"))
    assert len(sessions.forget("ada")) == 1
    assert not sessions.check(secret)
    assert sessions.check(sessions.begin(session("2"))).subject == "2"


def test_sessions_do_not_pile_up(database):
    sessions = Sessions(database, "")
    sessions.begin(session(lasts=-1))
    secrets = [sessions.begin(session()) for _ in range(52)]
    assert [bool(sessions.check(secret)) for secret in secrets] == [False] * 2 + [True] * 50
    assert database.read("SELECT count(*) FROM sessions") == [(50,)]


def test_a_saved_session_goes_only_to_its_service_and_no_other_token_goes_there_unasked(monkeypatch, tmp_path):
    def found(server=None, token=None, state=None):
        endpoint = find_endpoint(server, token, None, state, None)
        return endpoint.url, endpoint.token

    own = "http://127.0.0.1:1"
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("GPUFLEET_STATE")
    save_login(SavedLogin(own, "session", None))
    assert found() == found(f"{own}/") == (own, "session")
    assert found(own, "given") == (own, "given")
    with pytest.raises(InputError, match="needs a token"):
        found("http://127.0.0.1:2")
    for other in ({"token": "given"}, {"state": "elsewhere"}):
        with pytest.raises(InputError, match="No service is running"):
            found(**other)
