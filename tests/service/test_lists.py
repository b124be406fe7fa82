"""Pages and searches of jobs, nodes and teams, and who may see what in them."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from gpufleet import Client, ServiceError
from gpufleet.backends.base import Phase
from gpufleet.controller.pages.job_filter import JobFilter
from gpufleet.controller.pages.jobs import ended_jobs
from gpufleet.controller.pages.shared import SharedResults
from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.job_store import JobStore
from gpufleet.controller.storage.team_samples import TeamSamples, add_sample
from gpufleet.controller.views import TeamView
from gpufleet.model.fleet import Queue
from gpufleet.model.units import DAY, GPU

from support.build import command
from support.serving import until
from support.stand_in import StandIn, serve_stand_ins

JOBS = {
    "1": {"user": "ada", "team": "vision", "name": "Über-net"},
    "10": {"user": "ada", "team": "vision", "name": "run-10 [a*b]"},
    "21": {"user": "Grace", "team": "speech", "name": "secret-1"},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Each of `JOBS` has ended in the cluster named old, and runs in the one named new, where 1,100 more wait."""
    folder, nodes = tmp_path_factory.mktemp("lists") / "state", [f"n{id}" for id in JOBS]
    old, new = StandIn("old", nodes), StandIn("new", nodes)
    for id, labels in JOBS.items():
        for cluster in (old, new):
            cluster.add(id, 8, on=[f"n{id}"], age=60, **labels)
    for index in range(1100):
        new.add(f"w{index}", 8, age=2000 - index, user="alan" if index % 100 else "ada")
    teams = (Queue("lab"), Queue("vision", 8 * GPU, parent="lab"))
    service, _ = serve_stand_ins(folder, [old, new], "fifo", local_gpus=1, queues=teams)
    with service:
        admin = Client(state=folder)
        for id in JOBS:
            old.end(id, Phase.FAILED if id == "21" else Phase.SUCCEEDED)
        until(lambda: admin.find_jobs("ended", everyone=True)["total"] == 3)
        secret = admin.create_token("ada")["secret"]
        admin.ada, admin.folder = Client(service.address, secret), folder
        admin.ada.raw = lambda path: httpx.get(
            f"{service.address}/v1/{path}", headers={"Authorization": f"Bearer {secret}"}, timeout=60, trust_env=False
        )
        yield admin


def ids(page):
    return sorted(job["id"].partition("/")[2] for job in page["jobs"])


@pytest.mark.parametrize(("state", "cluster"), [("running", "new"), ("ended", "old")])
def test_running_and_ended_jobs_are_searched_by_the_same_rules(site, state, cluster):
    def found(client, search="", **filters):
        return ids(client.find_jobs(state, everyone=True, search=search, **filters))

    expected = {
        f"{cluster}/1": ["1"],
        f"{cluster}/": [],
        "1": ["21"],
        "N1": ["1"],
        "grace": ["21"],
        "grac": [],
        "üBER": ["1"],
        "[a*b]": ["10"],
        "*": ["10"],
        "?": [],
        "%": [],
        "'\"\0": [],
        f"VISION {cluster} run": ["10"],
    }
    assert {search: found(site, search) for search in expected} == expected
    assert (found(site, team="lab"), found(site, node="n1"), found(site, user="Grace")) == (["1", "10"], ["1"], ["21"])
    assert found(site, cluster="elsewhere") == []
    # Neither a row nor the count tells of another's name, even just after an administrator has asked the same.
    assert (found(site, "secret"), found(site.ada, "run")) == (["21"], ["10"])
    for filters in ({"everyone": True}, {"user": "Grace"}):
        assert site.ada.find_jobs(state, search="secret", **filters)["total"] == 0
    assert "secret" not in json.dumps([site.ada.find_jobs(state, everyone=True), site.ada.overview(), site.ada.nodes()])


def test_a_user_is_refused_anothers_job_its_log_and_its_cancellation(site):
    for call in (site.ada.job, site.ada.why, site.ada.cancel, lambda job: list(site.ada.logs(job))):
        with pytest.raises(ServiceError) as refusal:
            call("new/21")
        assert refusal.value.status == 403
    assert site.ada.raw("logs/new/21?tail=10").status_code == 403
    assert site.job("new/21")["phase"] == "running"


def test_pages_of_the_queue_keep_its_order_and_places(site):
    page = site.find_jobs("waiting", everyone=True, offset=1098)
    assert (page["total"], page["places"]) == (1100, {"new/w1098": 1099, "new/w1099": 1100})
    own = site.ada.find_jobs("waiting", offset=2, limit=2)
    assert (own["total"], own["places"]) == (11, {"new/w200": 201, "new/w300": 301})
    for search, places in {"NEW/w300": [301], "ada new": range(1, 1100, 100), "ada alan": [], "ad": []}.items():
        assert list(site.find_jobs("waiting", everyone=True, search=search)["places"].values()) == list(places)
    answer = site.why("new/w1099")
    assert (answer["ahead_count"], answer["ahead"]) == (1099, [f"new/w{index}" for index in range(1000)])
    assert (ids(site.find_jobs("failed", everyone=True)), site.find_jobs("ended", everyone=True, offset=9)["jobs"]) == (
        ["21"],
        [],
    )
    assert len(site.jobs(everyone=True)) == 1106
    cut = site.ada.raw("jobs?state=running&seats=0").json()
    assert ([job["seats"] for job in cut["jobs"]], cut["node_counts"]) == ([[], []], {"new/1": 1, "new/10": 1})
    for wrong in ("jobs?state=lost", "jobs?offset=-1", "teams?span=year", f"nodes?search={'x' * 201}"):
        assert site.ada.raw(wrong).status_code == 400


def test_the_overview_the_map_and_the_nodes_agree_with_the_whole_fleet(site):
    overview, whole = site.overview(), site.fleet()
    assert [(each["name"], each["held_gpus"], each["gpus"]) for each in overview["clusters"]] == [
        ("old", 0, 24),
        ("new", 24, 24),
        ("lab", 0, 1),
    ]
    assert (overview["waiting_jobs"], overview["waiting_gpus"], overview["phases"]["running"]) == (1100, 8800, 3)
    assert site.nodes()["nodes"] == [
        node | {"cluster": each["name"]} for each in whole["clusters"] for node in each["nodes"]
    ]
    assert [site.nodes(state)["total"] for state in ("idle", "mixed", "allocated", "closed")] == [4, 0, 3, 0]
    drawn = site.gpu_map()
    assert (drawn["owners"], drawn["clusters"]["new"][0]["nodes"]) == (
        ["vision", "speech"],
        ["a" * 8, "a" * 8, "b" * 8],
    )


def test_status_lists_the_head_of_a_long_queue_and_what_runs(site, capsys):
    def status(*options):
        return command(capsys, ["status", "--all", f"--state={site.folder}", *options]).out

    printed = status("--limit=2")
    assert all(
        words in printed for words in ("1,100 waiting", "new/w1", "new/10", "1,098 more waiting and 1 more running")
    )
    assert "new/w2" not in printed
    assert ids(json.loads(status("--json", "--search=speech"))) == ["21", "21"]


def test_attempts_and_a_teams_samples_outlast_a_restart():
    cluster = StandIn("c", ["n0", "n1"])
    cluster.add("job", 8, team="red", checkpointable=True)
    client = Client(state="state")
    with serve_stand_ins(Path("state"), [cluster])[0]:
        until(lambda: client.job("c/job")["phase"] == "running" and any(client.teams()["teams"][0]["held"]))
        client.drain("n0")
        until(lambda: client.job("c/job")["restarts"] and client.job("c/job")["phase"] == "running")
        cluster.end("job")
        client.wait("c/job", 60)
    with serve_stand_ins(Path("state"), [cluster])[0]:
        (red,) = client.teams("week")["teams"]
        first, second = client.why("c/job")["attempts"]
    assert (red["team"]["name"], red["team"]["gpus"], red["held"][0]) == ("red", 0, None)
    assert any(red["held"][-2:])
    assert (first["place"], second["place"], second["outcome"]) == ("on n0 of c", "on n1 of c", "succeeded")
    assert "drain" in first["outcome"]
    assert first["start"] <= first["end"] <= second["start"] <= second["end"]


def test_samples_are_averaged_with_idle_times_and_only_a_month_is_kept():
    with closing(Database(Path("state"))) as database:
        JobStore(database)
        now = 900 * 2_000_000
        for ago, teams in (
            (40 * DAY, [TeamView("gone", 0, None, 1, 0)]),
            (120, [TeamView("red", 4, None, 8, 2)]),
            (60, []),
        ):
            add_sample(database, now - ago, teams)
        assert [series[-4:] for series in TeamSamples(database, "hour", now).of("red")] == [
            [None, 8, 0, None],
            [None, 2, 0, None],
            [None, 4, 0, None],
        ]
        assert TeamSamples(database, "day", now).of("red")[0][-2:] == [4, None]
        assert database.read("SELECT * FROM team_samples WHERE team = 'gone'") == []


def test_the_first_releases_history_is_searched_once_it_has_been_migrated():
    Path("state").mkdir()
    with closing(sqlite3.connect("state/gpufleet.db")) as old:
        old.executescript((Path(__file__).parents[1] / "controller/stored/v1.sql").read_text())
    with closing(Database(Path("state"))) as database:
        JobStore(database)
        total, (job,) = ended_jobs(database, "succeeded", JobFilter(search="ada sky"), 0, 10)
        assert (total, job.id, TeamSamples(database, "day", 0).teams()) == (1, "2", [])


def test_a_costly_result_is_shared_until_its_reader_has_acted():
    def costly():
        end = time.thread_time() + 0.3
        while time.thread_time() < end:
            pass
        return "first"

    shared = SharedResults()
    assert [shared.get("key", costly), shared.get("key", lambda: "second")] == ["first", "first"]
    assert shared.get("key", lambda: "third", newer_than=time.monotonic()) == "third"
