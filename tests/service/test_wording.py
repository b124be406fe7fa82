"""The service's answers, as the command prints them."""

import pytest

from gpufleet.cli.client.wording import overview

SAME = "both schedulers started the job on the same nodes. Start times are not compared."


@pytest.mark.parametrize(
    ("same", "decisions", "sentence"),
    [
        (0, 0, "There is no decision to compare yet."),
        (0, 1, f"In 0 of the last 1 decision, {SAME}"),
        (2, 3, f"In 2 of the last 3 decisions, {SAME}"),
    ],
)
def test_shadow_mode_counts_its_decisions(same, decisions, sentence):
    fleet = {"clusters": [], "phases": {"running": 0, "waiting": 0}, "policy": "auto", "cap": None, "budgets": []}
    lines = overview({**fleet, "shadow": {"same": same, "decisions": decisions}})
    assert f"Shadow mode: nothing is changed. {sentence}" in lines
