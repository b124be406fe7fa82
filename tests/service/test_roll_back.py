"""From the first release's database to today's, and back."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import gpufleet
from gpufleet import Client, InputError
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.job_store import JobStore
from gpufleet.controller.storage.recovery import recover

from support.build import command
from support.manual import ROOT


def dump(path="state/gpufleet.db"):
    with closing(sqlite3.connect(path)) as db:
        return list(db.iterdump())


def sql(statement, path="state/gpufleet.db"):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def upgrade():
    """As a service does when it starts."""
    with closing(Database(Path("state"))) as database:
        JobStore.prepare(database)
        recover(database, 0.0)
        JobStore(database)


@pytest.fixture
def first_release():
    Path("state").mkdir()
    with closing(sqlite3.connect("state/gpufleet.db")) as db:
        db.executescript((ROOT / "tests/controller/stored/v1.sql").read_text())
    return dump()


def test_a_migration_keeps_one_private_copy_and_rolling_back_returns_to_it(first_release, capsys):
    assert "no before-upgrade" in command(capsys, "roll-back").err
    upgrade()
    upgrade()
    [copy], newer = Path("state").glob("before-upgrade-*.db"), dump()
    assert (dump(copy), copy.stat().st_mode & 0o077) == (first_release, 0)
    assert sql("SELECT version FROM schema WHERE part = 'live'") > [(1,)]  # so the first release refuses it
    done = json.loads(command(capsys, "roll-back --json").out)
    assert (Path(done["restored"]).name, dump(done["kept"])) == (copy.name, newer)
    assert sql("SELECT version FROM schema WHERE part = 'live'") == [(1,)]
    assert sql("SELECT json_type(token, '$.revoked') FROM tokens") == [("null",)]
    assert command(capsys, "roll-back").code == 2
    sql("UPDATE meta SET value = 9 WHERE key = 'last_job'")  # the earlier release goes on
    upgrade()
    assert sql("SELECT value FROM meta WHERE key = 'last_job'") == [("9",)]
    assert sql("SELECT id FROM jobs WHERE json_extract(record, '$.held')") == []


def test_what_has_happened_since_is_not_repeated(first_release):
    upgrade()
    sql("DELETE FROM jobs WHERE id = '4'")
    sql("UPDATE jobs SET record = json_set(record, '$.cancelled_by', 'ada') WHERE id = '3'")
    sql("UPDATE meta SET value = 20 WHERE key = 'last_job'")
    sql("INSERT INTO bills VALUES ('4', 'sky', 1, 2, 3, 0)")
    sql("UPDATE tokens SET token = json_set(token, '$.revoked', 5, '$.held', json('false'))")
    sql("""REPLACE INTO meta VALUES ('unwiring', '[["c", {"job": "4"}]]')""")
    gpufleet.roll_back()
    assert sql("SELECT json_extract(value, '$[0][1].job') FROM meta WHERE key = 'unwiring'") == [("4",)]
    assert sql("SELECT id, json_extract(record, '$.cancelled_by') FROM jobs ORDER BY id") == [("1", ""), ("3", "ada")]
    assert sql("SELECT value FROM meta WHERE key = 'last_job'") == [("20",)]
    assert sql("SELECT job FROM bills") == [("2",), ("4",)]
    assert sql("SELECT json_extract(token, '$.revoked'), json_type(token, '$.held') FROM tokens") == [(5, None)]


@pytest.mark.parametrize(
    "since",
    [
        "INSERT INTO jobs SELECT '5', record FROM jobs WHERE id = '4'",
        "UPDATE jobs SET record = json_set(record, '$.site', 'c', '$.runs', 1) WHERE id = '4'",
        "UPDATE jobs SET record = json_set(record, '$.run', NULL) WHERE id = '1'",
    ],
    ids=["submitted", "started", "stopped"],
)
def test_it_is_refused_while_a_job_would_be_lost(first_release, since):
    upgrade()
    sql(since)
    before = dump(), sorted(Path("state").iterdir())
    with pytest.raises(InputError, match=r"would lose jobs .* \(\d\)"):
        gpufleet.roll_back()
    assert (dump(), [each for each in sorted(Path("state").iterdir()) if each.name != "lock"]) == before


def test_it_is_refused_while_the_service_runs():
    with gpufleet.serve(gpus=1, port=0), pytest.raises(InputError, match="A service is using"):
        gpufleet.roll_back()
    assert not list(Path("state").glob("before-*"))


def test_without_room_for_the_copy_nothing_is_migrated(first_release, monkeypatch):
    def full(self, path):
        raise InputError("full")

    monkeypatch.setattr(Database, "backup", full)
    with pytest.raises(InputError, match="no copy of it can be made"):
        upgrade()
    assert dump() == first_release


def test_commands_that_only_read_leave_the_database_to_the_earlier_release(first_release):
    trace, _ = Client().export("history")
    Client().backup("backup.db")
    assert "will copy it, and migrate it" in str(gpufleet.doctor(timeout=60))
    assert len(trace.read_text().splitlines()) == 2
    assert dump() == dump("backup.db") == first_release


def test_a_backup_of_the_first_release_is_still_known_as_a_backup(first_release):
    Client().backup("backup.db")
    Path("backup.db").replace("state/gpufleet.db")
    upgrade()
    assert len(sql("SELECT id FROM jobs WHERE json_extract(record, '$.held')")) == 3


def test_what_a_restore_holds_is_not_released_by_rolling_back(first_release):
    Client().backup("backup.db")
    Path("backup.db").replace("state/gpufleet.db")
    upgrade()
    with pytest.raises(InputError, match=r"held since a restore.* \(1, 3"):
        gpufleet.roll_back()
    sql("UPDATE jobs SET record = json_set(record, '$.held', json('false'))")
    with pytest.raises(InputError, match="release --renting"):
        gpufleet.roll_back()
    sql("UPDATE meta SET value = 'false' WHERE key = 'renting_held'")
    gpufleet.roll_back()
    assert sql("SELECT json_type(token, '$.revoked') FROM tokens") == [("integer",)]
