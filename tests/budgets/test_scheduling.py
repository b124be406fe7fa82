"""Teams' budgets in the scheduler and in a replay."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet import InputError, read_fleet, simulate
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.model.budget import Budget
from gpufleet.model.cloud import Cloud
from gpufleet.model.decisions import WakeAt
from gpufleet.model.events import Submitted
from gpufleet.model.fleet import Node, Queue
from gpufleet.model.job import Job, Request
from gpufleet.model.reason import Cause
from gpufleet.model.units import DAY, GPU, HOUR
from gpufleet.policy import registry
from gpufleet.policy.presets import preset
from gpufleet.scheduler.features.budgets import BudgetEnforcer
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.preemption.stage import MakeRoom
from gpufleet.scheduler.scheduler import Scheduler

from support.build import column, fleet_of, trace_of, write
from support.manual import follow, text_of
from support.strategies import hybrids, job_lists
from support.world import Reject, Start, Stop, World

RED = {"team": "red"}
PRICES = {"A": 2.0, "B": 0.5}


def red(**budget):
    return [Queue("red", budget=Budget(**{"period": DAY} | budget))]


def test_a_fleet_with_no_budget_has_no_plugin():
    assert World([8], "auto", teams=[Queue("red", 8 * GPU)]).state.find(BudgetEnforcer) is None


def test_a_job_commits_its_time_limit_and_gives_back_what_it_does_not_use():
    world = World([8, 8], "fifo", teams=red(gpu_hours=50))
    world.submit("a", 8, time_limit=4 * HOUR, **RED)
    world.submit("b", 8, time_limit=4 * HOUR, **RED)
    world.submit("short", 8, time_limit=HOUR, **RED)
    assert world.step() == [Start("a", on="n0"), Start("short", on="n1")]
    assert str(world.scheduler.reason("b")) == (
        "it must commit 32.00 GPU-hours, and 10.00 are left of team red's budget of 50 GPU-hours "
        "for the period to 86,400 s"
    )
    world.finish("a", "short")
    assert world.step(after=HOUR) == [Start("b", on="n0")]


def test_a_job_starts_before_its_period_ends_once_the_part_that_falls_in_it_fits():
    world = World([8, 8], "greedy", teams=red(gpu_hours=50))
    world.submit("a", 8, time_limit=4 * HOUR, **RED)
    world.submit("b", 8, time_limit=4 * HOUR, **RED)
    assert world.step() == [Start("a", on="n0")]
    world.finish("a")
    assert world.step(after=4 * HOUR) == []
    world.submit("other", 1)
    assert world.step(after=18 * HOUR) == [Start("b", on="n0"), Start("other", on="n1")]


@pytest.mark.parametrize(
    ("job", "why"),
    [
        ({"time_limit": 7 * HOUR}, "commit 56.00 GPU-hours in one period, which is more than team red's budget of 50"),
        ({}, "team red has a budget, so it needs a time limit, or else must be checkpointable"),
        ({"checkpointable": True, "restartable": False}, "needs a time limit"),
    ],
)
def test_a_job_that_could_never_commit_is_rejected(job, why):
    world = World([8], "auto", teams=red(gpu_hours=50))
    world.submit("a", 8, **job, **RED)
    world.submit("no gpus", cpus=1, **RED)
    rejected, started = world.step()
    assert (type(rejected), started) == (Reject, Start("no gpus", on="n0"))
    assert why in rejected.why


def test_a_job_that_spans_periods_commits_in_each():
    world = World([8], "greedy", teams=red(gpu_hours=30))
    world.submit("long", 1, time_limit=3 * DAY, **RED)
    assert world.step(after=23 * HOUR) == [Start("long", on="n0")]
    world.submit("today", 4, time_limit=HOUR, **RED)
    world.submit("into tomorrow", 4, time_limit=3 * HOUR, **RED)
    assert world.step() == [Start("today", on="n0")]
    assert "8.00 GPU-hours, and 6.00 are left" in str(world.scheduler.reason("into tomorrow"))


def test_a_parents_budget_holds_for_its_children_together():
    teams = [Queue("lab", budget=Budget(10, period=DAY)), Queue("red", parent="lab"), Queue("blue", parent="lab")]
    world = World([8, 8], "greedy", teams=teams)
    world.submit("a", 8, time_limit=HOUR, team="red")
    world.submit("b", 8, time_limit=HOUR, team="blue")
    assert world.step() == [Start("a", on="n0")]
    assert "team lab's budget" in str(world.scheduler.reason("b"))


def test_nobody_is_stopped_for_a_job_that_its_budget_refuses():
    world = World([8, 8], "auto", teams=red(gpu_hours=10))
    world.running(theirs=(8, "n0"), more=(8, "n1"), checkpointable=True)
    world.submit("a", 8, time_limit=HOUR, priority=1, **RED)
    world.submit("b", 8, time_limit=HOUR, priority=1, **RED)
    assert [type(each) for each in world.step()] == [Stop]
    assert [each.job for each in world.step()] == ["a"]
    assert world.cause("b") is Cause.GPU_HOUR_BUDGET
    world.assert_settled()


def test_a_priority_does_not_get_a_job_past_a_budget_that_only_the_cheapest_type_would_fit():
    world = World([8], "auto", teams=red(money=20), gpu_type="A")
    world.add_node(Node.uniform("cheap", 8, "B"))
    world.edit_fleet(gpu_prices=tuple(PRICES.items()))
    world.submit("first", 4, time_limit=HOUR, checkpointable=True, gpu_type="A", **RED)
    assert world.step() == [Start("first", on="n0")]
    world.submit("either", 8, time_limit=HOUR, priority=1, **RED)
    assert (world.step(), world.cause("either")) == ([], Cause.MONEY_BUDGET)
    world.submit("modest", 8, time_limit=HOUR, gpu_type="B", **RED)
    assert world.step() == [Start("modest", on="cheap")]


def test_a_plan_that_is_ready_at_once_asks_for_a_pass_also_in_one_that_was_asked_for():
    """Or no later pass would be asked for, and leases would run out unseen."""

    class StopsNobody(MakeRoom):
        def plan(self, entry, avoid):
            return PreemptionPlan({}, {entry: self.state.entries["a"].allocation}) if self.state.now else None

    stages = replace(registry.build(preset("fifo")), room=StopsNobody())
    scheduler = Scheduler(fleet_of([8], red(gpu_hours=50)), stages)
    a, b = (Job(name, 0, Request.simple(8 * GPU), checkpointable=True, **RED) for name in "ab")
    assert WakeAt(HOUR) in scheduler.step(0, [Submitted(a)])
    assert WakeAt(HOUR) in scheduler.step(HOUR, [Submitted(b)])


@pytest.mark.parametrize(("grace", "stops"), [(0, [Stop("theirs")]), (HOUR, [])])
def test_a_job_commits_for_the_time_that_its_victims_may_take(grace, stops):
    world = World([8], "auto", teams=red(gpu_hours=10))
    world.running(theirs=(8, "n0"), checkpointable=True, grace=grace)
    world.submit("a", 8, time_limit=HOUR, priority=1, **RED)
    assert world.step() == stops


@pytest.mark.parametrize("policy", ["fifo", "easy", "slurm", "auto"])
def test_no_room_is_kept_for_a_job_that_waits_on_its_budget(policy):
    jobs = [
        ("spends", 0, 3 * HOUR, 4, RED | {"time_limit": 3 * HOUR}),
        ("large", 1, HOUR, 8, RED | {"time_limit": HOUR}),
        ("other", 2, 9 * HOUR, 4, {"time_limit": 9 * HOUR}),
    ]
    run = simulate(trace_of(jobs), fleet_of([8], red(gpu_hours=12)), policy)
    starts = column(run, "start_time")
    assert starts["other"] < 100
    assert DAY <= starts["large"] < DAY + 100


def test_a_job_that_can_checkpoint_stops_at_the_budget_and_goes_on_next_month():
    job = {"submit_time": "2026-01-20 00:00:00", "duration": 5 * HOUR, "gpus": 8, "checkpointable": True} | RED
    run = simulate(trace_of([job]), fleet_of([8], red(gpu_hours=28, period="month")), "auto", restart_cost=0)
    assert run.allocations.select("start_time", "end_time").rows() == [
        (0, 3.5 * HOUR),
        (12 * DAY, 12 * DAY + 1.5 * HOUR),
    ]
    assert run.stops["other"][0] == "team red's budget of 28 GPU-hours for the period to 2026-02-01 00:00 UTC"
    assert [each["used"] for each in run.summary["budgets"][0]["periods"]] == [28, 12]


def test_a_periodic_job_is_stopped_just_as_it_has_saved():
    trace, fleet = trace_of([("a", 0, 5 * HOUR, 8, RED)]), fleet_of([8], red(gpu_hours=30))
    run = simulate(trace, fleet, "fifo", checkpointable="periodic", checkpoint_interval=1300)
    assert run.stops.select("time", "lost_seconds").rows() == [(13_000, 0)]


def test_a_job_that_outlasts_the_whole_budget_is_not_begun_again_for_ever():
    jobs = [("fits", 0, 2 * HOUR, 8, RED), ("endless", 2 * DAY, 9 * HOUR, 8, RED)]
    run = simulate(trace_of(jobs), fleet_of([8], red(gpu_hours=24, stop_any_job=True)), "auto", out="out")
    assert column(run, "state") == {"fits": "finished", "endless": "rejected"}
    assert column(run, "lost_seconds") == {"fits": 0, "endless": 3 * HOUR}
    assert "more than team red's budget of 24 GPU-hours" in column(run, "reason")["endless"]


def test_money_for_clouds_alone_leaves_owned_gpus_open():
    jobs = [
        (name, 0, HOUR, 8, RED | {"time_limit": limit})
        for name, limit in zip("abcd", [None, None, HOUR, HOUR], strict=True)
    ]
    run = simulate(trace_of(jobs), fleet_of([8], red(money=30), clouds=[Cloud("sky", 2.5)]), "no-wait")
    assert column(run, "cloud_cost") == {"a": 0, "b": 0, "c": 20, "d": 0}
    assert set(column(run, "state").values()) == {"finished"}


def test_a_first_budget_counts_running_jobs_and_stops_none_that_would_lose_its_work():
    world = World([8, 8], "fifo", teams=[Queue("red")])
    world.running(fragile=(8, "n0"), for_seconds=0, **RED)
    world.running(saves=(8, "n1"), for_seconds=0, checkpointable=True, **RED)
    world.edit_fleet(queues=tuple(red(gpu_hours=20)))
    assert world.step(after=2 * HOUR) == [Stop("saves")]
    assert world.step(after=5 * HOUR) == []
    world.edit_fleet(queues=tuple(red(gpu_hours=200)))
    assert world.step() == [Start("saves", on="n1")]


def test_a_trial_leaves_the_accounts_exactly_as_they_were():
    world = World([8], "fifo", teams=red(gpu_hours=50))
    world.submit("a", 3, time_limit=1000.1, **RED)
    world.step()
    budgets = world.state.ledger.budgets
    account, before = budgets.account(budgets.limits[0], 0), dict(budgets.open)
    charged = budgets.charged(account)
    with world.state.ledger.trial():
        budgets.commit(("b", True), before["a", False].ending(12345.678))
        budgets.commit(("a", False), None)
    assert (budgets.charged(account), budgets.open) == (charged, before)


@pytest.mark.parametrize(
    ("period", "first", "last"),
    [("month", (2028, 2), (2028, 3)), ("quarter", (2028, 1), (2028, 4)), ("year", (2028, 1), (2029, 1))],
)
def test_periods_follow_the_calendar(period, first, last):
    start, end = (datetime(*month, 1, tzinfo=UTC).timestamp() for month in (first, last))
    epoch = datetime(2028, 2, 29, 12, tzinfo=UTC).timestamp()
    assert Budget(period=period).period_at(0, epoch) == (start - epoch, end - epoch)
    assert Budget(period=period).period_at(end - epoch, epoch)[0] == end - epoch


FLEET = "clusters: [{name: c, nodes: [{count: 1, gpus: 8, gpu_type: H100}]}]\n"


def test_a_fleet_file_is_written_back_with_its_budgets_and_prices():
    text = "currency: EUR\ngpu_prices: 2\nteams: [{name: a, budget: {gpu_hours: 5 000, money: 9, period: week}}]"
    fleet = read_fleet(write("fleet.yaml", FLEET + text))
    assert fleet.queues[0].budget == Budget(5000, 9, 7 * DAY, currency="EUR")
    assert read_fleet(write("again.yaml", fleet_as_yaml(fleet))) == fleet


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("teams: [{name: a, budget: {period: 7d}}]", "give it gpu_hours, money or both"),
        ("teams: [{name: a, budget: {money: 5}}]", "nothing in this fleet has a price"),
        ("teams: [{name: a, budget: {gpu_hours: 5, period: 30}}]", "month, quarter, year, or a length"),
        ("teams: [{name: a, budget: {gpu_hours: -5}}]", "gpu_hours"),
        ("teams: [{name: a, budget: {gpu_hours: 5,000}}]", r"budget.000: this is read as a key with no value"),
        ("teams: [{name: a, budget: {gpu_hours: 5, period:year}}]", "a colon needs a space"),
        ("gpu_prices: {any: 2,5}", "a comma ends a value"),
        ("gpu_prices: {H10O: 2}", "no GPU of the fleet is of this type"),
    ],
)
def test_a_wrong_budget_or_price_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read_fleet(write("fleet.yaml", FLEET + text))


def test_the_docs_example_waits_as_it_says(capsys):
    assert "32.00 GPU-hours, and 4.00 are left of team vision's budget" in follow(text_of("teams.md"), capsys)


SPEEDS = "profile,gpu_type,gpus,throughput\n,A,1,1\n,B,1,0.4\n"
TREES = [
    (Queue("red", 8 * GPU, budget=Budget(60, period=6 * HOUR)), Queue("blue", budget=Budget(money=150, period=DAY))),
    (
        Queue("lab", budget=Budget(150, 250, DAY, lease=2 * HOUR, stop_any_job=True)),
        Queue("red", 8 * GPU, 16 * GPU, parent="lab", budget=Budget(40, period=7 * HOUR, stop_any_job=True)),
        Queue("blue", parent="lab"),
    ),
]


def used_in_each_period(run, teams, length):
    """From the tables alone, by unit and period."""
    used, team_of, nodes = Counter(), column(run, "team"), dict(zip(run.fleet.node_names, run.fleet.nodes, strict=True))
    gpus, seen = column(run, "gpus"), set()

    def add(unit, start, end, hourly):
        for period in range(int(start // length), int(end // length) + 1):
            used[unit, period] += hourly * (min(end, (period + 1) * length) - max(start, period * length)) / HOUR

    for job, number, cluster, node, held, _, start, end, _ in run.allocations.iter_rows():
        if team_of[job] in teams:
            add("gpu_hours", start, end, gpus[job] * ((job, number) not in seen))
            add("money", start, end, held * PRICES[nodes[cluster, node].gpu_type] if node and held else 0)
            seen.add((job, number))
    for bill in run.rentals.iter_rows(named=True):
        if team_of[bill["job_id"]] in teams:
            add("money", bill["start_time"], bill["end_time"], bill["hourly_price"])
            used["money", int(bill["start_time"] // length)] += bill["transfer_cost"]
    return used


@pytest.mark.parametrize("policy", ["auto", "auto with speeds", "no-wait"])
@settings(max_examples=settings().max_examples // 8)
@given(
    hybrids(), job_lists(), st.sampled_from(TREES), st.sampled_from([None, "periodic"]), st.sampled_from([None, 5e4])
)
def test_no_periods_budget_is_ever_passed(policy, fleet, jobs, teams, checkpointable, node_mtbf):
    fleet = replace(fleet, queues=teams, gpu_prices=tuple(PRICES.items()))
    jobs = [job | {"duration": min(job["duration"], 30_000)} for job in jobs]
    policy, _, has_speeds = policy.partition(" with ")
    speeds = {"speeds": write("speeds.csv", SPEEDS), "ran_on": "A"} if has_speeds else {}
    run = simulate(trace_of(jobs), fleet, policy, checkpointable=checkpointable, node_mtbf=node_mtbf, **speeds)
    for budget in run.summary["budgets"]:
        length = next(team.budget.period for team in teams if team.name == budget["team"])
        used = used_in_each_period(run, {"red", "blue"} if budget["team"] == "lab" else {budget["team"]}, length)
        found = {period: amount for (unit, period), amount in used.items() if unit == budget["unit"] and amount > 1e-4}
        assert max(found.values(), default=0) <= budget["amount"] + 1e-4
        reported = {round(each["start"] / length): each["used"] for each in budget["periods"] if each["used"] > 1e-4}
        assert reported == pytest.approx(found, abs=1e-4)
