"""A comparison shows what really happened, and claims no more than its replay can support."""

import pytest

from gpufleet import compare, simulate

from support.build import column, command, write

# The shortest first saves `c` and `d` 100 s each, and costs `b` 10 s.
JOBS = [("a", 0, 1000, 8), ("b", 1, 100, 8), ("c", 2, 10, 4), ("d", 3, 10, 4)]
FIFO = [0, 999, 1098, 1097]


def history(waits):
    rows = (f"{job},{at},{at + wait},{time},{gpus}\n" for (job, at, time, gpus), wait in zip(JOBS, waits, strict=True))
    return write("jobs.csv", "job_id,submit_time,start_time,duration,gpus\n" + "".join(rows))


def test_the_gap_and_the_rank_correlation_worked_by_hand():
    run = simulate(history([0, 1400, 1200, 1000]), "1x8", "fifo")
    assert column(run, "recorded_delay") == {"a": 0, "b": 1400, "c": 1200, "d": 1000}
    assert list(column(run, "delay").values()) == FIFO
    found = run.summary["recorded"]
    assert (found["mean_delay"], found["replayed_mean_delay"], found["gap"]) == (900, 798.5, -101.5)
    assert found["rank_correlation"] == pytest.approx(1 - 6 * (4 + 1 + 1) / (4 * 15))
    assert simulate(history([5] * 4), "1x8", "fifo").summary["recorded"]["rank_correlation"] is None


@pytest.mark.parametrize(("waits", "verdict"), [([0, 1400, 1200, 1000], "unproven"), (FIFO, "beyond-gap")])
def test_a_saving_smaller_than_the_gap_is_called_unproven_everywhere(waits, verdict, capsys):
    line = f"compare {history(waits)} --fleet 1x8 --policy fifo --policy sjf --clairvoyant --workers 1"
    recorded = command(capsys, f"{line} --json").json["recorded"]
    assert (recorded["present_policy"], recorded["savings"]) == ("fifo", {"sjf": {"seconds": 47.5, "verdict": verdict}})
    answer, real, replayed, proven, *_ = command(capsys, line).out.splitlines()
    assert answer.startswith("sjf (clairvoyant) delays jobs 48 s (6%) less than fifo")
    assert real.startswith("In reality 4 of these jobs waited")
    assert "rank correlation" in replayed
    assert ("unproven" in answer) == ("unproven" in proven) == (verdict == "unproven")


def test_on_a_slurm_site_its_own_rules_are_the_present_policy():
    write("fleet.yaml", "clusters: [{name: c, nodes: [{count: 1, gpus: 8}], slurm: {}}]")
    summary = compare(history(FIFO), "fleet.yaml", ["greedy"], workers=1).summary
    assert ([*summary["policies"]], summary["recorded"]["present_policy"]) == (["slurm", "greedy"], "slurm")
    summary = compare("jobs.csv", "fleet.yaml", ["greedy"], compress=2, workers=1).summary
    assert ([*summary["policies"]], summary["recorded"]) == (["greedy"], None)
