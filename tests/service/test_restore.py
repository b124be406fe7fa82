"""Restoring backups, and the archive of old history."""

import csv
import gzip
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpufleet
from gpufleet import Client, InputError, ServiceError
from gpufleet.backends.local.run import detached_supervisors

from support.build import command
from support.serving import WAIT, until
from support.watching import reaches

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")


def serve(**options):
    return gpufleet.serve(gpus=1, port=0, **options)


def submit(script, **options):
    return Client().submit(["sh", "-c", script], **options)["job"]["id"]


def runs():
    return Path("runs").read_text().split()


def works(token):
    try:
        return Client(token=token["secret"]).jobs() is not None
    except ServiceError:
        return False


def restore_database(backup="backup.db"):
    Path("state").mkdir(exist_ok=True)
    for path in Path("state").glob("gpufleet.db*"):
        path.unlink()
    shutil.copy(backup, "state/gpufleet.db")


def restore_on_a_new_machine():
    shutil.rmtree("state")
    restore_database()


def restore_folder():
    shutil.rmtree("state")
    shutil.copytree("folder", "state")


def restore_over_folder():
    shutil.copytree("folder", "state", dirs_exist_ok=True)


def restore_both_databases():
    for path in Path("folder").glob("*.db"):
        shutil.copy(path, "state")


@pytest.fixture
def past():
    """A job waits when the backup is made. Then it runs, a token is revoked, and another job runs."""
    with serve():
        client = Client()
        node = client.fleet()["clusters"][0]["nodes"][0]["name"]
        client.drain(node)
        revoked, kept = client.create_token("ada", admin=True), client.create_token("ben")
        waiting = submit("echo waiting >> runs")
        client.backup("backup.db")
    shutil.copytree("state", "folder")
    with serve():
        client.drain(node, undo=True)
        client.wait(waiting, 60)
        client.revoke_token(revoked["token"]["id"])
        client.wait(later := submit("echo later >> runs", key="once"), 60)
    return SimpleNamespace(node=node, revoked=revoked, kept=kept, waiting=waiting, later=later)


def test_a_database_that_is_restored_as_the_manual_says_is_rolled_forward(past, caplog):
    restore_database()
    with serve():
        client = Client()
        assert (works(past.revoked), works(past.kept)) == (False, True)
        assert [client.job(job)["phase"] for job in (past.waiting, past.later)] == ["succeeded"] * 2
        assert submit("echo later >> runs", key="once") == past.later
        assert client.wait(submit("true"), 60)["id"] == str(int(past.later) + 1)
        assert "revoke-token" in [entry["action"] for entry in client.audit()]
    assert runs() == ["waiting", "later"]
    with serve():
        assert caplog.text.count("gone back in time") == 1


@pytest.mark.parametrize(
    "restore", [restore_on_a_new_machine, restore_folder, restore_over_folder, restore_both_databases]
)
def test_where_nothing_says_what_has_happened_since_jobs_and_tokens_are_held(past, restore, capsys):
    restore()
    for _ in range(2):
        with serve():
            client = Client()
            assert (works(past.revoked), works(past.kept)) == (False, False)
            client.drain(past.node, undo=True)
            assert int(client.wait(submit("true"), 60)["id"]) > int(past.later)
            assert client.job(past.waiting)["phase"] == "held"
            assert f"gpufleet release {past.waiting}" in client.job(past.waiting)["reason"]
    assert runs() == ["waiting", "later"]
    with serve():
        assert command(capsys, f"release {past.waiting} --token {past.kept['token']['id']}").code == 0
        assert client.wait(past.waiting, 60)["phase"] == "succeeded"
    with serve():
        assert (works(past.revoked), works(past.kept)) == (False, True)


@pytest.mark.parametrize("count", [b"", bytes(20), b"1".zfill(20)])
def test_a_crash_that_left_the_count_of_commits_behind_is_no_restore(past, count):
    Path("state/commits.count").write_bytes(count)
    for _ in range(2):
        with serve():
            assert works(past.kept)


def test_a_job_that_started_after_the_backup_is_found_running_and_not_cancelled():
    with serve():
        client = Client()
        reaches(client, first := submit("sleep 600"), "running")
        second = submit(f"echo second >> runs; {WAIT}")
        client.backup("backup.db")
        client.cancel(first)
        reaches(client, second, "running")
        until(lambda: len(list(Path("state").glob("local/*/job.json"))) == 1)
    Path("state/recovery.db").unlink(missing_ok=True)
    restore_database()
    with serve():
        reaches(client, second, "running")
        Path("go").touch()
        assert client.wait(second, 60)["phase"] == "succeeded"
        assert client.job(first)["phase"] == "held"
    assert runs() == ["second"]


def test_the_service_does_not_start_beside_a_command_whose_folder_was_replaced():
    with serve():
        Client().backup("backup.db")
        reaches(Client(), submit(WAIT), "running")
    restore_on_a_new_machine()
    try:
        with pytest.raises(InputError, match="deleted or replaced"), serve():
            pass
    finally:
        Path("go").touch()
    until(lambda: not detached_supervisors(Path("state")))
    with serve():
        assert Client().wait(submit("true"), 60)["phase"] == "succeeded"


def exported(**options):
    with Client(**options).export("history")[0].open() as trace:
        return [row["job_id"] for row in csv.DictReader(trace)]


def test_old_history_is_archived_by_default_and_export_and_backups_still_have_it():
    with serve():
        jobs = [Client().wait(submit("true"), 60)["id"] for _ in range(3)]
    Path("state/recovery.db").unlink(missing_ok=True)  # or it would undo this edit
    with closing(sqlite3.connect("state/gpufleet.db")) as db, db:
        db.execute("UPDATE history SET view = json_set(view, '$.end_time', 1e9) WHERE id != ?", (jobs[-1],))
        db.execute("UPDATE audit SET time = 1e9")
    with serve():
        until(lambda: [job["id"] for job in Client().jobs()] == jobs[-1:], 10)
        assert exported() == jobs
        Client().backup("backup.db")
    (audit,) = Path("state/history.archive").glob("audit-*")
    assert "submit" in [json.loads(line)["action"] for line in gzip.decompress(audit.read_bytes()).splitlines()]
    restore_on_a_new_machine()
    assert exported() == jobs
    with serve():
        assert exported() == jobs
    assert audit.exists()
