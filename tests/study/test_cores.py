"""Work is spread over every core, and the results do not depend on how many there are."""

import os
import time
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path

import pytest

import gpufleet
from gpufleet import InputError
from gpufleet.model.cloud import Cloud
from gpufleet.study.plan import planner
from gpufleet.study.runner import Runner, choice
from gpufleet.study.runner.calls import Work
from gpufleet.study.runner.processes import on_processes

from support.build import fleet_of, trace_of

WAVES = [(f"{wave}-{job}", 3600 * wave + job, 1500, 8) for wave in range(2) for job in range(23)]
FLEET = fleet_of([8] * 4, clouds=[Cloud("sky", 9.0)])
PLANS = {"sizes": {"gpu_price": 1}, "purchases": {"buy": {"A": 1}, "most_options": 1}}


def plan(kind, **options):
    return gpufleet.plan(trace_of(WAVES), FLEET, {"mean_delay": 60}, ["no-wait"], repeats=1, **PLANS[kind], **options)


class InRounds(Runner):
    """Pretends to so many cores, on which every replay takes one round."""

    def __init__(self, cores):
        self.cores, self.rounds = cores, 0

    def results(self, function, shared, work):
        while work.needed:
            self.rounds += 1
            for key, item in dict(islice(chain(work.needed.items(), work.guesses()), self.cores)).items():
                work.finish(key)
                yield key, function(shared, item, None)


@pytest.mark.parametrize("kind", PLANS)
def test_a_search_that_asks_for_one_replay_at_a_time_ends_sooner_on_more_cores(monkeypatch, kind):
    found, runners, shares = [], [InRounds(1), InRounds(6)], []
    for runner in runners:
        monkeypatch.setattr(planner, "open_runner", lambda *_, runner=runner: nullcontext(runner))
        found.append(plan(kind, progress=(shares := []).append))
    assert found[0] == found[1]
    assert runners[1].rounds <= runners[0].rounds / 2
    assert shares == sorted(shares)
    assert shares[-1] == 1


def test_by_default_a_plan_moves_to_as_many_processes_as_the_container_has_cores(monkeypatch):
    alone, children = plan("sizes"), os.times().children_user
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.setattr(choice, "_HEAD_START", 0.05)
    assert plan("sizes") == alone
    assert os.times().children_user > children


def test_idle_workers_take_guesses_which_never_fail_or_delay_what_is_needed():
    def call(folder, name, progress):
        if name == "bad":
            raise InputError("It is bad.")
        (folder / name).touch()
        while name == "endless" or not (folder / "seen").exists():
            progress(0.5)
            time.sleep(0.01)
        return name

    def on_progress(left):
        if left == 0.5 and Path("endless").exists():
            Path("seen").touch()

    work = Work({"first": "first"}, on_progress, lambda: [("bad", "bad"), ("endless", "endless")])
    with on_processes(2, head_start=0) as runner:
        assert list(runner.results(call, Path.cwd(), work)) == [("first", "first")]
        assert runner.map(call, Path.cwd(), ["a", "b", "c"]) == ["a", "b", "c"]
        with pytest.raises(InputError, match="It is bad"):
            runner.map(call, Path.cwd(), ["a", "bad"])
