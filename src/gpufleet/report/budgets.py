"""Teams' budgets in words."""

from collections.abc import Iterator

from gpufleet.formats.run import Summary
from gpufleet.model.budget import Unit
from gpufleet.report.wording import money


def in_unit(amount: float, unit: str, currency: str) -> str:
    return money(amount, currency) if unit == Unit.MONEY else f"{round(amount, 1):,.15g} GPU-hours"


def budget_sentences(summary: Summary) -> Iterator[str]:
    """About one replay."""
    for budget in summary.get("budgets", ()):
        used = [period["used"] for period in budget["periods"]]
        most, amount = (
            in_unit(each, budget["unit"], summary["currency"]) for each in (max(used, default=0), budget["amount"])
        )
        when = f" in the busiest of {len(used):,} periods" * (len(used) > 1)
        yield f"Team {budget['team']} used {most} of its budget of {amount}{when}."
