"""`plan --buy`: which nodes to add, and whether to rent."""

import json
import math
import random
from itertools import product
from pathlib import Path

import pytest

import gpufleet
from gpufleet import InputError
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.model.cloud import Cloud
from gpufleet.model.fleet import Cluster, Fleet, Node
from gpufleet.model.units import DAY
from gpufleet.study.plan.cheapest import CheapestOption, Coverage, Outcome

from support.build import command, fleet_of, trace_of, write

SPEEDS = """profile,gpu_type,gpus,throughput
gains,A100,1,1\ngains,H100,1,3\ngains,L4,1,0.3
flat,A100,1,1\nflat,H100,1,1.2\nflat,L4,1,0.9
"""
# Every hour, twelve jobs of a whole node come together and last twenty minutes on an A100.
WAVES = [(f"{hour}-{n}", 3600 * hour, 1200, 8, {"profile": "gains"}) for hour in range(6) for n in range(12)]


def plan(goal, buy, jobs=WAVES, fleet="1x8:A100", policies=("fifo",), **options):
    options = {"repeats": None, "speeds": write("speeds.csv", SPEEDS)} | options
    (found,) = gpufleet.plan(trace_of(jobs), fleet, goal, policies, buy=buy, **options)["purchases"]
    return found


def test_the_answer_comes_first_with_its_saving(capsys):
    """11 more A100 nodes give every job 20 minutes. On 3 H100 nodes, 11 jobs end after 7, 13, 20 or 27."""
    trace_of(WAVES), write("speeds.csv", SPEEDS)
    line = "plan trace.csv --fleet 1x8:A100 --speeds speeds.csv --policy fifo --goal mean_jct=20m --repeats 2"
    line += " --buy H100=3 --buy A100=1 --currency eur --most-options 1"
    answer = (
        "To reach a mean completion time of 20.0 min most cheaply, add 3 H100 nodes, not 11 A100 nodes, "
        "and save €11,520 a month (18%)."
    )
    assert command(capsys, line).out.splitlines()[0] == answer
    best = json.loads(Path("gpufleet-out/plan.json").read_text(encoding="utf-8"))["purchases"][0]["best"]
    again = gpufleet.compare(
        "trace.csv", "gpufleet-out/fleet-for-fifo.yaml", ["fifo"], repeats=2, speeds="speeds.csv", ran_on="A100"
    )
    assert again.summary["policies"]["fifo"]["mean_jct"] == best["mean_jct"] <= 1200
    assert (best["nodes"], best["repeats_that_meet_goal"]) == ({"H100": 3}, 2)


@pytest.mark.parametrize(("seed", "policy", "rent"), [(0, "auto", 0), (3, "no-wait", 2)])
def test_finds_the_same_purchase_as_trying_every_option(seed, policy, rent):
    draw = random.Random(seed)
    profiles = [{"profile": "gains"}, {"profile": "flat"}]
    jobs = [(str(n), 600 * n, draw.randrange(600, 6000), draw.choice([2, 4]), draw.choice(profiles)) for n in range(20)]
    prices, clouds = (
        {"H100": draw.uniform(1.5, 2.5), "A100": 1.0},
        (Cloud("sky", rent, gpu_types=("A100",)),) * bool(rent),
    )
    trace, options = trace_of(jobs), {"speeds": write("speeds.csv", SPEEDS), "ran_on": "A100", "delay_budget": 0}

    def monthly(h100s, a100s):
        return 720 * 4 * (h100s * prices["H100"] + a100s)

    def cost(h100s, a100s, rents):
        types = ["A100"] * (1 + a100s) + ["H100"] * h100s
        nodes = tuple(Node.uniform(f"n{index}", 4, name) for index, name in enumerate(types))
        summary = gpufleet.simulate(
            trace, Fleet((Cluster("n", nodes),), clouds=clouds[:rents]), policy, **options
        ).summary
        total = monthly(h100s, a100s) + summary["cloud_cost"] * 30 * DAY / jobs[-1][1]
        return total if summary["mean_jct"] <= 3600 else math.inf

    costs = {}
    for h100s, a100s in sorted(product(range(20), repeat=2), key=lambda counts: monthly(*counts)):
        if monthly(h100s, a100s) <= min(costs.values(), default=math.inf):
            costs |= {(h100s, a100s, rents): cost(h100s, a100s, rents) for rents in range(1 + bool(rent))}
    cheapest = min(costs, key=costs.get)
    fleet = fleet_of([4], gpu_type="A100", clouds=clouds)
    found = plan({"mean_jct": "1h"}, prices, jobs, fleet, [policy], delay_budget=0)
    best = found["best"]
    assert (best["nodes"].get("H100", 0), best["nodes"].get("A100", 0), best["rents"]) == cheapest
    assert (best["monthly_cost"], found["coverage"]) == (pytest.approx(costs[cheapest]), "all")


@pytest.mark.parametrize("seed", range(6))
def test_a_case_too_large_to_try_in_full_is_solved_if_more_nodes_never_hurt(seed):
    draw, kinds = random.Random(seed), 2 + seed % 2
    prices, worths = ([draw.uniform(1, 3) for _ in range(kinds)] for _ in range(2))
    most, needed = (80, 60) if kinds == 2 else (16, 20)

    def cost(counts):
        enough = sum(worth * count**0.8 for worth, count in zip(worths, counts, strict=True)) >= needed
        return sum(price * count for price, count in zip(prices, counts, strict=True)) if enough else math.inf

    search = CheapestOption(prices, (most,) * kinds, 2, may_rent=False, most_options=400)
    for batch in search.batches():
        search.outcomes |= {option: Outcome(cost(option.counts), True) for option in batch}
    assert search.best().counts == min(product(range(most + 1), repeat=kinds), key=cost)
    assert search.coverage() is not Coverage.SOME


def test_a_mix_is_found_where_no_type_is_enough_alone():
    jobs = [
        (name + id, at, lasts, gpus, labels | {"gpu_type": name})
        for name in ("H100", "L4")
        for id, at, lasts, gpus, labels in WAVES[: 2 + len(name)]
    ]
    found = plan({"mean_delay": 0}, {"H100": 3, "L4": 1}, jobs, most_options=1)
    assert (found["best"]["nodes"], found["not_enough"]) == ({"H100": 6, "L4": 4}, ["H100", "L4"])


@pytest.mark.parametrize(
    ("price", "first"),
    [(0.1, "add 11 A100 nodes, rather than rent it all"), (2, "rent, rather than add 11 A100 nodes")],
)
def test_buying_is_compared_with_renting(capsys, price, first):
    trace_of(WAVES)
    write("fleet.yaml", fleet_as_yaml(fleet_of([8], gpu_type="A100", clouds=[Cloud("sky", 2.0)])))
    line = "plan trace.csv --fleet fleet.yaml --policy no-wait --goal max_delay=0 --repeats 1 --jitter 0"
    told = command(capsys, f"{line} --buy A100={price} --most-options 1")
    assert f"most cheaply, {first}, and save $" in told.out.splitlines()[0]
    assert "equally fast" in told.err


def test_gains_on_faster_gpus_pay_for_waits_that_save_rent():
    """The goal is shorter than the trace's jobs, so it leaves no delay budget. With none, `b` would rent at once."""
    jobs = [(name, at, 36_000, 8, {"profile": "gains"}) for name, at in (("a", 0), ("b", 11_990))]
    fleet = fleet_of([8], gpu_type="H100", clouds=[Cloud("sky", 9.0, gpu_types=("H100",))])
    given = {"policies": ["auto"], "ran_on": "A100", "clairvoyant": True, "most_options": 1}
    tried = plan({"mean_jct": "4h"}, {"H100": 3}, jobs, fleet, **given)["tried"]
    assert [(each["delay_budget"], each["monthly_cost"]) for each in tried if each["rents"]] == [(0.05, 0)]


def test_a_file_of_offers_gives_prices_shapes_and_the_most_that_can_be_had():
    offers = """offers:
      - {gpu_type: H100, price: $87600, years: 5, price_per_gpu_hour: 0.25, most: 2}
      - {name: twin A100, gpu_type: A100, gpus: 16, price_per_gpu_hour: 1}"""
    best = plan({"mean_jct": "20m"}, write("offers.yaml", offers))["best"]
    assert best["nodes"] == {"H100": 2, "twin A100": 1}
    assert (best["price"], best["monthly_cost"]) == (175_200, pytest.approx(720 * (2 * (2 + 2) + 16)))


def test_a_goal_may_be_met_already_below_zero_or_out_of_reach(capsys):
    assert plan({"mean_delay": "-10m"}, {"H100": 3}, most_options=1)["best"]["nodes"] == {"H100": 7}
    line = "plan trace.csv --fleet 1x8:A100 --speeds speeds.csv --policy fifo --buy A100=1"
    line += " --repeats 1 --most-options 1 --goal"
    assert command(capsys, f"{line} mean_jct=2d").out.startswith("Buy nothing: the fleet gives a mean completion time")
    assert command(capsys, f"{line} mean_jct=5m").out.splitlines()[:2] == [
        "Nothing on offer gives a mean completion time of 5.0 min.",
        "The nearest is to add 16 A100 nodes, for a mean completion time of 20.0 min.",
    ]


def test_a_job_that_no_type_can_run_does_not_put_the_goal_out_of_reach():
    jobs, speeds = (
        [*WAVES[:2], ("new", 0, 60, 8, {"profile": "new", "ran_on": "H100"})],
        write("more.csv", f"{SPEEDS}new,A100,1,0\nnew,H100,1,1\n"),
    )
    assert plan({"mean_delay": 0}, {"A100": 1}, jobs, speeds=speeds)["best"]["nodes"] == {"A100": 1}
    found = gpufleet.plan("trace.csv", "1x8:A100", {"mean_delay": 0}, ["fifo"], repeats=None, speeds=speeds)
    assert found["sizes"][0]["nodes"] == 2


@pytest.mark.parametrize(
    ("buy", "options", "message"),
    [
        ({"H100": 0}, {}, "--buy cannot be 'H100=0'"),
        ({"H100": "dear"}, {}, "--buy cannot be 'H100=dear'"),
        ({"H100": 1, "h100": 2}, {}, "Two offers"),
        ({"B300": 1}, {}, "no throughput for the profile 'gains' on 'B300'"),
        ({"H100": 1}, {"gpu_price": 1}, "Leave --gpu-price out"),
        ({"H100": 1}, {"currency": "euros"}, "three letters"),
        ("offers: [{gpu_type: H100}]", {}, r"line 1: offers\[0\]: give a node's price"),
        ("offers: [{gpu_type: H100, price: 9, cluster: flet}]", {}, "Did you mean 'fleet'"),
    ],
)
def test_a_wrong_offer_is_refused(buy, options, message):
    with pytest.raises(InputError, match=message):
        plan({"mean_delay": 5}, write("offers.yaml", buy) if isinstance(buy, str) else buy, **options)
