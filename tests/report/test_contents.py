"""What a report says and draws, without a browser."""

import json
import re
from pathlib import Path

import pytest

import gpufleet
from gpufleet.model.cloud import Cloud
from gpufleet.model.fleet import Queue
from gpufleet.model.reason import Cause
from gpufleet.report import plan as planning
from gpufleet.report.charts import CAUSES
from gpufleet.report.fabric import fabric_pictures
from gpufleet.report.network import link_map
from gpufleet.report.verdict import verdict

from support.build import fleet_of, trace_of
from support.serving import saved


def figures_in(path):
    return json.loads(re.search(r'<script id="figures".*?>(.*?)</script>', Path(path).read_text(encoding="utf-8"))[1])


def summary(policy, mean, worst=1000, **others):
    delays = {"mean_delay": mean, "p99_delay": 10, "max_delay": worst, "large_job_mean_delay": None}
    cloud = {"cloud_gpu_hours": 0, "cloud_cost": 0, "currency": "EUR", "delay_share": 0.02, "delay_budget": 0.05}
    how = {"policy": policy, "clairvoyant": False, "restarts": 0, "restart_cost": 60, "checkpointable": "all"}
    return how | {"jobs": {"finished": 200}} | delays | cloud | others


def test_a_replay_begins_with_its_delay_and_lists_each_teams_share_and_quota():
    jobs = [(team, 100 * n, 200, 8, {"team": team}) for n, team in enumerate("abcde")]
    gpufleet.simulate(trace_of(jobs), fleet_of([8], [Queue("a", quota=6000)]), "fifo", out="out")
    page = Path("out/report.html").read_text(encoding="utf-8").partition("</main>")[0]
    words = " ".join(re.sub("<[^>]*>", " ", page.partition("<main>")[2]).split())
    assert words.startswith("Under fifo, a job is delayed by 3.3 min on average, which adds 100% to its run time.")
    assert " a 1 50.0% 75.0% 0 s 0 s " in words
    assert " d 1 0.0% none 5.0 min 5.0 min " in words


def test_one_restart_is_not_plural():
    assert verdict([summary("auto", 25, restarts=1)])[1].startswith("The price is 1 restart, 0.5 for every 100 jobs.")


def test_the_verdict_names_the_price_the_losses_and_what_knew_the_future():
    assert verdict(
        [summary("fifo", 100), summary("auto", 25, 7200, restarts=30), summary("srtf", 5, clairvoyant=True)]
    ) == [
        "auto delays jobs 75 s (75%) less than fifo: 25 s on average, against 100 s.",
        "The price is 30 restarts, 15.0 for every 100 jobs. Each costs 60 s, which the delay includes.",
        "Its worst delay is 2.0 h, where fifo has 16.7 min.",
        "srtf reaches 5 s, but is told every job's duration.",
    ]


def test_the_price_of_periodic_jobs_restarts_names_the_lost_work():
    price = verdict([summary("auto", 25, restarts=30, checkpointable="periodic")])[1]
    assert price.endswith("Each costs 60 s and the work since the job's last save, which the delay includes.")


def test_a_winner_that_turns_the_large_jobs_away_is_said_to():
    told = verdict([summary("ecmp", 100, large_job_mean_delay=500), summary("vclos", 50, jobs={"finished": 199})])
    assert told[1:] == ["It cannot run 1 job that ecmp can, and its figures leave that work out."]


@pytest.mark.parametrize(
    ("baselines_delay", "saving"), [(0.01, "€3,000 (75%) less than first."), (0.5, "€1,000 (50%) less than second.")]
)
def test_money_is_saved_only_against_a_policy_that_keeps_the_delay_budget(baselines_delay, saving):
    first = summary("first", 1, cloud_cost=4000, delay_share=baselines_delay)
    told = verdict([first, summary("second", 1, cloud_cost=2000), summary("auto", 1, cloud_cost=1000)])
    assert told[0] == f"Within the delay budget of 5%, auto pays the cloud least: €1,000, which is {saving}"


@pytest.mark.parametrize(
    ("nodes", "policies", "gpu_price", "answer"),
    [
        (1, ["fifo"], None, "add 3 nodes: fifo needs 4 nodes with 32 GPUs."),
        (5, ["fifo"], None, "buy nothing: fifo needs 4 nodes with 32 GPUs, which saves 8 GPUs (20%) against the fleet"),
        (5, ["fifo"], 1, "which saves 8 GPUs, or $5,760 a month (20%), against the fleet as it is."),
        (1, ["no-wait"], 1, "buy nothing and rent the rest under no-wait, which saves $15,552 a month (68%) against"),
    ],
)
def test_a_plan_begins_with_what_to_buy(nodes, policies, gpu_price, answer):
    """Four nodes are needed for the first hour of ten. Renting three for that hour costs 24, or 1,728 a month."""
    jobs = trace_of([*((job, 0, 3600, 8) for job in "abcd"), ("last", 36_000, 1, 1)])
    fleet = fleet_of([8] * nodes, clouds=[Cloud("sky", 1.0)])
    found = gpufleet.plan(jobs, fleet, {"mean_delay": 0}, policies, gpu_price=gpu_price, repeats=None)
    assert answer in planning.verdict(found)[0]


def test_every_cause_of_waiting_has_its_own_colour_in_the_chart():
    causes = list(Cause)
    assert set(CAUSES) == set(causes[causes.index(Cause.CAPACITY) : causes.index(Cause.OUTRANKED)])
    assert len({colour for _, colour in CAUSES.values()}) == len(CAUSES)


def test_links_that_were_used_only_after_the_last_submission_are_drawn_by_their_peaks():
    fleet = fleet_of([8] * 2, fabric={"nodes_per_leaf": 1, "spines": 2})
    jobs = [("first", 0, 2000, 8), ("wide", 1, 10, 16), ("last", 1000, 1, 0)]
    run = gpufleet.simulate(trace_of(jobs), fleet, "ecmp", comm_share=0.3)
    assert run.links["mean_up"].max() == 0
    assert link_map(run).loads.max() == fabric_pictures(run)[0].most_load == run.links["peak"].max() > 0
    assert link_map(gpufleet.simulate(trace_of(jobs[:1]), fleet, "ecmp", comm_share=0.3)) is None


def test_a_large_fabric_is_drawn_with_every_host_in_a_few_boxes():
    fabric = {"nodes_per_leaf": 3, "rails": 2, "spines": 40, "leaves_per_pod": 5, "cores": 4}
    fleet = saved({"clusters": [{"name": "c", "nodes": [{"count": 600, "gpus": 2}], "fabric": fabric}]})
    (picture,) = fabric_pictures(gpufleet.simulate(trace_of([("a", 0, 100, 64)]), fleet, "ecmp", comm_share=0.3))
    assert sum(int(box.short_label) for box in picture.boxes if "host" in box.label) == 600
    assert picture.merged
    assert len(picture.boxes) < 250
    assert picture.lines[-1].band == 3


def test_with_a_cloud_it_shows_spend_and_the_curve_of_cost_against_delay():
    gpufleet.generate("jobs.csv", jobs=100, gpus=32, load=1.2)
    fleet = fleet_of([8] * 4, clouds=[Cloud("sky", 2.5)])
    gpufleet.compare("jobs.csv", fleet, ["no-wait", "star-wait", "lhrs"], curve=True, out="out")
    figures = figures_in("out/report.html")
    assert [len(trace["x"]) for trace in figures["curve"]["data"]] == [1, 5, 5]
    assert len(figures["spent"]["data"]) == len(figures["spenders"]["data"]) == 3
    assert figures["spenders"]["x_title"] == "Spent, in USD"


def test_the_size_of_the_report_does_not_follow_the_trace_or_the_fleet():
    gpufleet.generate("t.csv", jobs=20_000, gpus=16_000, load=0.5, clusters=200)
    gpufleet.simulate(
        "t.csv", fleet_of({f"cluster-{i}": [8] * 10 for i in range(200)}), "fifo", routing="home", out="large"
    )
    gpufleet.simulate(trace_of([("a", 0, 5, 1)]), fleet_of([8]), out="small")
    assert Path("large/report.html").stat().st_size < Path("small/report.html").stat().st_size + 200_000
