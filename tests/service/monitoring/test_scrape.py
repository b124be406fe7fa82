"""What a scrape says of a control loop whose clock the test moves."""

from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from gpufleet.controller.pages.metrics import MetricsSnapshot, QueueTotals
from gpufleet.controller.pages.nodes import NodeTable
from gpufleet.controller.state import histograms
from gpufleet.controller.status.teams import JobTotals
from gpufleet.model.fleet import Queue
from gpufleet.service.api.metrics import Scrape

from support.live import Bench, Memory

HOSTILE = 'a"} 1\n\\'


def scrape(bench):
    """Each sample by its name and then its labels' values, in the order of their names."""
    state = bench.controller
    fleet = MetricsSnapshot(state, JobTotals(state), QueueTotals(state), NodeTable(state))
    families = text_string_to_metric_families(Scrape(fleet, {}, False, Path()).text().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(each.name.removeprefix("gpufleet_"), *each.labels.values()): each.value for each in samples}


def test_gangs_that_fit_leave_out_closed_nodes_and_clusters_that_do_not_answer():
    a, b = Memory("a", [8, 8, 8, 8]), Memory("b", [1])
    bench = Bench(a, b, policy="fifo").settle()
    b.reachable = False
    bench.loop.drain("a", "n3", True)
    bench.settle()
    bench.submit(0.5), bench.submit(1)
    found = scrape(bench.settle())
    assert [found["gangs_that_fit", "a", str(gpus)] for gpus in (1, 2, 4, 8, 16, 32)] == [22, 11, 5, 2, 1, 0]
    assert found["gangs_that_fit", "b", "1"] == found["cluster_up", "b"] == 0
    assert [found[name, "a"] for name in ("gpus", "gpus_held", "gpus_stranded", "nodes_closed")] == [32, 1.5, 6, 1]


def test_each_jobs_wait_is_counted_once_under_its_team():
    cluster = Memory("a", [8])
    bench = Bench(cluster, policy="fifo", teams=(Queue("vision"), Queue("idle"))).settle()
    first, _ = bench.submit(8), bench.submit(8, team="vision")
    found = scrape(bench.settle().settle(700))
    assert found["jobs_waiting", "capacity"] == found["jobs", "waiting"] == found["jobs", "running"] == 1
    assert found["gpus_wanted",] == found["team_gpus_wanted", "vision"] == 8
    assert [found["job_wait_seconds_count", team] for team in ("(none)", "vision", "idle")] == [1, 0, 0]

    cluster.finish(bench.view(first).local_name)
    found = scrape(bench.settle().settle(100))
    assert [found["job_wait_seconds_bucket", bound, "vision"] for bound in ("300.0", "900.0")] == [0, 1]
    assert found["job_wait_seconds_sum", "vision"] == 700
    assert found["job_wait_seconds_count", "(none)"] == 1
    assert found["pass_duration_seconds_count",] == found["passes_total",] > 0
    assert found["pass_duration_seconds_sum",] == found["pass_seconds_total",]
    assert scrape(bench.restart().settle())["job_wait_seconds_count", "vision"] == 0


def test_teams_beyond_the_limit_share_one_histogram(monkeypatch):
    monkeypatch.setattr(histograms, "MOST_TEAMS", 2)
    bench = Bench(Memory("a", [8]), policy="fifo", teams=(Queue("vision"),)).settle()
    for team in (HOSTILE, "second", "third", "vision"):
        bench.submit(1, team=team)
        bench.settle()
    counts = {key[1]: count for key, count in scrape(bench).items() if key[0] == "job_wait_seconds_count"}
    assert counts == {"(none)": 0, "vision": 1, HOSTILE: 1, "(other)": 2}
