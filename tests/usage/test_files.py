"""`usage` of traces and replays, and its table, CSV and page."""

import csv
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import gpufleet
from gpufleet import InputError, usage
from gpufleet.model.cloud import Cloud
from gpufleet.model.units import HOUR

from support.build import command, fleet_of, trace_of, write
from support.manual import follow, text_of

TRACE = """team,user,submit_time,start_time,duration,gpus,ran_on
red,ada,2026-02-28 18:00:00,2026-02-28 20:00:00,10h,8,H100
red,ben,2026-03-02 09:00:00,2026-03-02 09:30:00,2h,4,NVIDIA-H100-80GB-HBM3
blue,cai,2026-03-31 23:00:00,2026-03-31 23:00:00,1h,0.5,T4
blue,cai,2026-03-31 23:00:00,,,1,T4
"""


def figures(found, *keys):
    return {row["name"]: tuple(row[key] for key in keys) for row in found["rows"]}


@pytest.mark.parametrize(("by", "heading"), [("team", "vc"), ("user", "user")])
def test_venus_equals_the_sums_of_its_trace(shared, capsys, by, heading):
    jobs, hours, path = Counter(), Counter(), shared / "data" / "venus" / "jobs.csv"
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            jobs[row[heading]] += 1
            hours[row[heading]] += int(row["gpu_num"]) * int(row["duration"])
    found = command(capsys, ["usage", path, "--by", by, "--json"]).json
    assert {row["name"]: row["jobs"] for row in found["rows"]} == jobs
    assert {row["name"]: round(row["gpu_hours"] * HOUR) for row in found["rows"]} == hours
    assert [found["total"][key] for key in ("mean_wait", "lost_gpu_hours", "cloud_cost", "cost")] == [None] * 4


def test_hours_are_divided_between_months_and_a_wait_counts_once():
    found = usage(write("t.csv", TRACE), "month,team")
    assert figures(found, "jobs", "gpu_hours", "mean_wait") == {
        "2026-02 / red": (1, 32, 2 * HOUR),
        "2026-03 / red": (2, 56, HOUR / 2),
        "2026-03 / blue": (1, 0.5, 0),
    }
    assert (found["total"]["jobs"], found["notes"]) == (3, ["Jobs that never ran, and are left out: 1."])


def test_months_and_periods_begin_in_the_time_zone_also_when_its_clocks_have_changed():
    found = usage(write("t.csv", TRACE), "month", timezone="Europe/Berlin")
    assert figures(found, "gpu_hours") == {"2026-02": (24,), "2026-03": (72 - 8,), "2026-04": (0.5,)}
    found = usage("t.csv", "user", since="2026-03", until="2026-03-02", timezone="Europe/Berlin", teams="red")
    assert figures(found, "gpu_hours", "mean_wait") == {"ada": (56, None), "ben": (8, HOUR / 2)}
    assert (found["since"], found["until"]) == ("2026-03-01T00:00:00+01:00", "2026-03-03T00:00:00+01:00")


def test_a_cost_is_unknown_if_any_of_its_gpus_has_no_price():
    found = usage(write("t.csv", TRACE), prices={"H100": 2})
    assert (figures(found, "cost"), found["total"]["cost"]) == ({"red": (176,), "blue": (None,)}, None)
    assert usage("t.csv", prices={"H100": 2, "any": 1})["total"]["cost"] == 176.5


def test_prices_may_be_listed_with_commas_and_one_that_is_not_used_is_named(capsys):
    write("t.csv", TRACE)
    assert command(capsys, "usage t.csv --price H100=2,T4=1 --json").json["total"]["cost"] == 176.5
    assert command(capsys, "usage t.csv --price H100=2,5").code == 2
    assert usage("t.csv", prices={"H10O": 2, "t4": 1, "any": 1})["notes"][1:] == [
        "No job is known to have run on 'H10O', so its price was not used. Did you mean 'H100'?"
    ]


def test_a_period_does_not_end_before_it_begins():
    found = usage(write("t.csv", TRACE), until="2020-01")
    assert (found["since"], found["until"]) == (None, "2020-02-01T00:00:00+00:00")


def test_a_trace_that_counts_seconds_has_months_only_if_it_is_dated():
    trace = trace_of([("a", 0, 2 * HOUR, 1)])
    assert figures(usage(trace, "month"), "month", "gpu_hours") == {"unknown": (None, 2)}
    assert figures(usage(trace, "month", time_zero="2026-01-31T23:00"), "gpu_hours") == {
        "2026-01": (1,),
        "2026-02": (1,),
    }
    with pytest.raises(InputError, match="no dates"):
        usage(trace, since="2026-01")


def test_sacct_equals_its_own_elapsed_times():
    text = """JobID|User|Account|Submit|Start|End|ElapsedRaw|State|AllocTRES
7|ada|red|2026-01-31T22:00:00|2026-01-31T23:00:00|2026-02-01T02:00:00|10800|COMPLETED|cpu=8,gres/gpu=4,node=1
7.batch|||2026-01-31T23:00:00|2026-01-31T23:00:00|2026-02-01T02:00:00|10800|COMPLETED|cpu=8,gres/gpu=4,node=1
8|ben|red|2026-02-01T00:00:00|None|2026-02-01T00:10:00|0|CANCELLED by 5|
"""
    found = usage(write("sacct.txt", text), ["team", "month"])
    assert figures(found, "jobs", "gpu_hours", "mean_wait") == {
        "red / 2026-01": (1, 4, HOUR),
        "red / 2026-02": (1, 8, None),
    }


def test_a_replay_has_its_lost_work_and_its_bills(capsys):
    jobs = [
        ("fails", "2026-01-31 23:00:00", 2 * HOUR, 8, {"team": "red", "may_burst": False}),
        ("rents", "2026-01-31 23:00:00", 2 * HOUR, 4, {"team": "blue"}),
    ]
    fleet = fleet_of([8], clouds=[Cloud("sky", 2.0, startup_time=900, transfer_cost=5)])
    fleet, failures = (
        replace(fleet, gpu_prices=(("any", 1.0),)),
        write("f.csv", "time,node,duration\n2026-01-31 23:30:00,n0,1\n"),
    )
    run = gpufleet.simulate(
        trace_of(jobs), fleet, "no-wait", failures=failures, restart_cost=0, out="out", report=False
    )
    found = command(capsys, "usage out --json").json
    assert found == usage(run)
    assert figures(found, "gpu_hours", "mean_wait", "lost_gpu_hours", "cloud_gpu_hours", "cloud_cost", "cost") == {
        "red": (20, 0, 4, 0, 0, 20),
        "blue": (8, 900, 0, 8, run.summary["cloud_cost"], 5 + 2.25 * 8),
    }
    assert [(month["name"], month["cloud_cost"]) for month in found["months"]] == [("2026-01", 13), ("2026-02", 10)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--by teams", "Did you mean 'team'"),
        ("--since 2026-13", "--since cannot be '2026-13'"),
        ("--since 2026-04 --until 2026-02", "is not after --since"),
        ("--timezone ../etc", "--timezone cannot be"),
        ("--price H100=-1", "--price cannot be '-1'"),
        ("--time-zero 2026-01-01", "this one has dates"),
        ("--csv --json", "cannot both be printed"),
        ("--server http://127.0.0.1:1", "Both files and a service"),
    ],
)
def test_a_wrong_option_is_refused(capsys, options, message):
    result = command(capsys, f"usage {write('t.csv', TRACE)} {options}")
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_period_with_no_jobs_has_a_page_that_says_so(capsys):
    assert command(capsys, f"usage {write('t.csv', TRACE)} --since 2030-01 --out out").out.startswith("No job ran")
    assert "<h1>No job ran in this period.</h1>" in Path("out/usage.html").read_text(encoding="utf-8")


def test_the_examples_run_and_print_what_the_docs_show(capsys):
    printed = " ".join(follow(text_of("usage.md"), capsys).split())
    for line in text_of("usage.md").partition("```text")[2].partition("```")[0].splitlines():
        assert " ".join(line.split()) in printed


MARKUP = "<img src=x onerror=alert(1)></script>"


def test_names_stay_text_in_the_csv(capsys):
    write("t.csv", TRACE.replace("red", MARKUP).replace("blue", "=1+1"))
    printed = command(capsys, "usage t.csv --csv --price 2 --out out").out
    assert printed == Path("out/usage.csv").read_text(encoding="utf-8")
    rows = list(csv.DictReader(printed.splitlines()))
    assert [(row["team"], row["lost_gpu_hours"]) for row in rows] == [(MARKUP, ""), ("'=1+1", "")]
