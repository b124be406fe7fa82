"""The service's answers, as the command prints them."""

import pytest

from gpufleet.cli.client.wording import overview


@pytest.mark.parametrize(
    ("same", "decisions", "sentence"),
    [
        (0, 0, "There is no decision to compare yet."),
        (0, 1, "The present scheduler did the same in 0 of the last 1 decision."),
        (2, 3, "The present scheduler did the same in 2 of the last 3 decisions."),
    ],
)
def test_shadow_mode_counts_its_decisions(same, decisions, sentence):
    fleet = {"clusters": [], "phases": {"running": 0, "waiting": 0}, "policy": "auto", "cap": None, "budgets": []}
    lines = overview({**fleet, "shadow": {"same": same, "decisions": decisions}})
    assert f"Shadow mode: nothing is changed. {sentence}" in lines
