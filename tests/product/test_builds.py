"""What must hold whether or not the core is compiled. CI runs these, like all the tests, on the compiled build."""

from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from unittest.mock import patch

import numpy as np
import pytest

import gpufleet
import hatch_build
from gpufleet.estimate.base import Estimator
from gpufleet.policy import ChooseCluster, Order, Place, registry
from gpufleet.policy.auto.order import ExpectedWork
from gpufleet.policy.auto.place import LeastWaste
from gpufleet.policy.methods.plain import TryInOrder
from gpufleet.scheduler.plugin import Stage
from gpufleet.scheduler.scheduler import Scheduler

from support.build import column, command, fleet_of, trace_of

MODULES = [import_module(path.removesuffix(".py").replace("/", ".")) for path in hatch_build.compiled_files()]
QUEUE = [("busy", 0, 100, 8), ("large", 1, 10, 8), ("small", 2, 10, 1)]


@pytest.fixture
def replay(monkeypatch):
    def with_stages(jobs, nodes, policy="fifo", **stages):
        for step, stage in stages.items():
            monkeypatch.setitem(registry.BUILT_IN[step], "mine", stage)
        return gpufleet.simulate(trace_of(jobs), fleet_of(nodes), policy, settings=dict.fromkeys(stages, "mine"))

    return with_stages


def test_the_version_says_which_build_this_is(capsys):
    assert {module.__file__.endswith(tuple(EXTENSION_SUFFIXES)) for module in MODULES} == {gpufleet.is_compiled()}
    assert command(capsys, "--version").out.endswith("(compiled)\n" if gpufleet.is_compiled() else "(not compiled)\n")


def test_no_stage_is_compiled():
    """Users subclass them. And only in interpreted code does Python hear Ctrl-C, or let another thread run."""
    classes = [(module, each) for module in MODULES for each in vars(module).values() if isinstance(each, type)]
    own = [each for module, each in classes if each.__module__ == module.__name__]
    assert Scheduler in own
    assert [each for each in own if issubclass(each, Stage | Estimator)] == []


@pytest.mark.parametrize(
    "rank", [int, np.int64, np.float32, np.float64, lambda gpus: (0, gpus), lambda gpus: 2**70 + gpus, str]
)
def test_a_rank_is_kept_as_it_was_given(replay, rank):
    class Fewest(Order):
        def rank(self, entry):
            return rank(entry.job.request.gpus)

    assert column(replay(QUEUE, [8], order=Fewest), "start_time") == {"busy": 0, "small": 100, "large": 110}


@pytest.mark.parametrize("score", [int, np.int64, np.float32, lambda idle: (idle, "tie")])
def test_a_score_is_kept_as_it_was_given(replay, score):
    class Emptiest(Place):
        def pick(self, entry, cluster, nodes, task):
            node = max((node for node in cluster.members(nodes) if node.fits(task)), key=lambda node: node.idle)
            return score(-node.idle), node, None

    class ByNode(ChooseCluster):
        def score(self, entry, cluster, node_score):
            return node_score

    run = replay([("job", 0, 10, 1)], {"east": [2, 4], "west": [2, 8]}, place=Emptiest, cluster=ByNode)
    assert run.allocations["node"].to_list() == ["west1"]


def test_a_stage_may_extend_one_of_ours(replay):
    asked = []

    class Counting:
        def __init__(self):
            self.calls = 0

    class LargestFirst(Counting, ExpectedWork):
        def rank(self, entry):
            self.calls += 1
            asked.append(self.calls)
            return np.float32(super().rank(entry) / entry.job.request.gpus**2)

        def review_at(self, entry):
            return np.float64("inf")

    @dataclass
    class Skipping(TryInOrder):
        skip: bool = True

    class Loose(LeastWaste):
        pack, tight = "", 0

    jobs = [("busy", 0, 100, 7), ("large", 1, 10, 8), ("small", 2, 10, 1)]
    run = replay(jobs, [8], "auto", order=LargestFirst, walk=Skipping, place=Loose)
    assert column(run, "start_time") == {"busy": 0, "small": 2, "large": 100}
    assert asked[:3] == [1, 2, 3]


def test_a_test_can_watch_each_pass_of_a_replay(replay):
    """The property tests check the scheduler in this way, and would pass unseen if compiled code went around it."""
    times, step = [], Scheduler.step
    with patch.object(Scheduler, "step", lambda self, now, events: times.append(now) or step(self, now, events)):
        replay(QUEUE, [8])
    assert times == [0, 1, 2, 100, 110, 120]


@pytest.mark.parametrize(("variable", "value"), [("CC", "/nonexistent/cc"), ("CC", "false"), ("CFLAGS", "-nostdinc")])
def test_a_build_is_uncompiled_without_a_working_compiler_or_headers(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert not hatch_build.can_build_extensions()


def test_only_a_wheel_that_is_compiled_asks_for_mypy(monkeypatch):
    monkeypatch.chdir(hatch_build.ROOT)
    monkeypatch.setenv("GPUFLEET_COMPILE", "1")
    assert hatch_build.MYPY in hatch_build.get_requires_for_build_wheel()
    assert hatch_build.MYPY not in hatch_build.get_requires_for_build_editable()
