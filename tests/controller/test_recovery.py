"""Money and the first release's databases across a restore, and edits of the fleet under rented jobs."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from gpufleet import InputError
from gpufleet.backends.base import Phase
from gpufleet.controller.fleet_check import StoredState, check_fleet, describe_backends
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.recovery import recover
from gpufleet.formats.backends.base import PoolSection
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.formats.backends.live_fleet import BackendConfig, LiveFleet
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.fleet import Fleet
from gpufleet.model.units import DAY, HOUR
from gpufleet.service.access import Access
from gpufleet.service.access.sessions import Session

from support.live import Bench, Memory


def bench_of(cluster, **options):
    return Bench(cluster, policy="no-wait", clouds=(Cloud("sky", 1.0),), cap=SpendingCap(100, DAY), **options)


def restart(bench, backup=None, keep_folder=True):
    bench.database.close()
    if not keep_folder:
        shutil.rmtree("state")
        Path("state").mkdir()
    if backup:
        shutil.copy(backup, "state/gpufleet.db")
    bench.database = Database(Path("state"))
    recover(bench.database, bench.now)
    bench.restart()
    return bench.settle()


@pytest.fixture
def spent():
    """80 of a cap of 100 is spent after the backup."""
    cluster = Memory("c", [], clouds=["sky"])
    bench = restart(bench_of(cluster, now=10.0 * DAY))
    bench.database.backup(Path("backup.db"))
    job = bench.submit(8, time_limit=10 * HOUR, checkpointable=True)
    bench.settle().now += 10 * HOUR
    cluster.finish(bench.view(job).local_name)
    assert bench.settle().view(job).cost == 80
    return bench


def test_money_spent_since_the_backup_still_counts(spent):
    bench = restart(spent, "backup.db")
    assert sum(bench.state.ledger.accounts.charged.values()) == 80


def test_where_spending_is_not_known_nothing_is_rented_until_it_is_released(spent):
    bench = restart(spent, "backup.db", keep_folder=False)
    job = bench.submit(1, time_limit=HOUR, checkpointable=True)
    assert bench.settle(100).view(job).cluster == ""
    bench.loop.release([], renting=True)
    assert bench.settle().view(job).cluster == "sky"


@pytest.fixture
def first_release():
    Path("state").mkdir()
    with closing(sqlite3.connect("state/gpufleet.db")) as database:
        database.executescript((Path(__file__).with_name("stored") / "v1.sql").read_text())
        database.execute("VACUUM")  # a service's database has had many commits
        with closing(sqlite3.connect("backup.db")) as backup:
            database.backup(backup)
    cluster = Memory("c", [8], clouds=["sky"])
    cluster.reachable = False
    return bench_of(cluster, now=1_003_600.0)


def test_the_first_releases_state_is_upgraded_with_nothing_held_and_its_backups_roll_forward(first_release):
    bench = restart(first_release)
    assert not any(record.held for record in bench.controller.records.values())
    tokens = Access(bench.database, Path("state")).tokens
    assert tokens.all()[0].works_at(0)
    tokens.revoke(tokens.all()[0].id)
    assert bench.submit(1) == "5"
    restart(bench, "backup.db")
    assert Access(bench.database, Path("state")).tokens.all()[0].revoked
    assert bench.submit(1) == "6"


def test_a_backup_of_the_first_release_is_noticed_where_there_is_no_copy(first_release):
    bench = restart(first_release, "backup.db", keep_folder=False)
    assert [job for job, record in bench.controller.records.items() if record.held] == ["1", "3", "4"]
    assert bench.view("2").phase is Phase.SUCCEEDED
    assert Access(bench.database, Path("state")).tokens.all()[0].held
    assert int(bench.submit(1)) > 1000


def test_a_session_that_may_have_been_revoked_since_the_backup_is_ended():
    bench = restart(bench_of(Memory("c", [], clouds=["sky"])))
    secret = Access(bench.database, Path("state")).sessions.begin(Session("ada"))
    bench.database.backup(Path("backup.db"))
    assert Access(restart(bench, "backup.db").database, Path("state")).check(secret)
    assert not Access(restart(bench, "backup.db", keep_folder=False).database, Path("state")).check(secret)


def fleet_of(name="c", clouds=("sky",), pool="rented", **settings):
    pools = {cloud: PoolSection(selector={"pool": pool}) for cloud in clouds}
    return LiveFleet(Fleet(()), {name: BackendConfig(KubernetesSection(**settings), pools)})


@pytest.mark.parametrize(
    ("edited", "message"),
    [
        (fleet_of("d"), "cluster c was removed or renamed"),
        (fleet_of(clouds=()), "cloud sky was removed"),
        (fleet_of(pool="other"), "given other nodes"),
        (fleet_of(context="other"), "context of c was changed"),
        (fleet_of(scheduler_name="other"), "scheduler_name of c was changed"),
    ],
)
def test_edits_that_put_a_rented_job_out_of_reach_are_refused_until_it_ends(edited, message):
    bench = bench_of(Memory("c", [], clouds=["sky"])).settle()
    bench.submit(1, time_limit=HOUR, checkpointable=True)
    state = StoredState(Path("state"), bench.settle().controller.store.records({}), describe_backends(fleet_of()))
    check_fleet(state, fleet_of(clouds=("sky", "more"), resync=5))
    with pytest.raises(InputError, match=message):
        check_fleet(state, edited)
    check_fleet(replace(state, jobs=[]), edited)


def test_one_cluster_under_two_names_is_refused():
    twice = LiveFleet(Fleet(()), {**fleet_of("c").backends, **fleet_of("d", ()).backends})
    with pytest.raises(InputError, match="c and d would schedule the same nodes"):
        check_fleet(StoredState(Path("state"), [], {}), twice)
