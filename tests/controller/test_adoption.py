"""What a cluster reports, where that is not what the scheduler decided."""

from dataclasses import replace

import pytest

from gpufleet.backends.base import Phase

from support.live import Bench, Memory


@pytest.mark.parametrize("phase", [Phase.STARTING, Phase.STOPPING])
def test_a_start_that_was_given_up_is_undone_and_counts_as_no_run(phase):
    cluster = Memory("c", [8])
    cluster.add("other", 8, on="n0", managed=False)
    bench = Bench(cluster).settle()
    job = bench.submit(8)
    name = bench.settle().controller.records[job].name
    cluster.create_held(name, bench.controller.records[job].submission)
    bench.controller.records[job].cluster = "c"
    bench.controller.store.save(bench.controller.records[job])
    cluster.jobs[name].phase, cluster.prompt = phase, False
    cluster.finish("other")
    bench.settle().restart().settle()
    assert (("stop", name) in cluster.calls) == (phase is Phase.STARTING)
    assert ("start", name) not in cluster.calls
    cluster.let_go(name)
    view = bench.settle(2).view(job)
    assert (view.phase, view.restarts) == ("running", 0)


def test_two_jobs_that_got_each_others_devices_are_booked_on_those():
    class Exact(Memory):
        def poll(self):
            report = super().poll()
            return replace(report, jobs={name: replace(job, exact_devices=True) for name, job in report.jobs.items()})

    cluster = Exact("c", [2])
    cluster.add("a", 1)
    cluster.add("b", 1)
    bench = Bench(cluster).settle()
    a, b = cluster.jobs["a"], cluster.jobs["b"]
    a.tasks, b.tasks = b.tasks, a.tasks
    bench.settle()
    cluster.finish("a")
    assert [bool(held) for held in bench.settle().state.ledger.nodes[0].used] == [
        (i,) == b.tasks[0].devices for i in (0, 1)
    ]
