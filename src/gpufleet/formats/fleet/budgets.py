"""A team's `budget` in a fleet file."""

from dataclasses import asdict
from typing import Annotated

from pydantic import BeforeValidator, Field

from gpufleet.formats.clouds.section import Money, Seconds
from gpufleet.formats.document import Document, Section, Where
from gpufleet.formats.quantities import parse_number, parse_seconds
from gpufleet.model.budget import LONGEST_PERIOD, MONTHS_IN, Budget
from gpufleet.model.units import HOUR


def _period(given: object) -> str | float:
    text = str(given).strip().casefold()
    if (name := text.removeprefix("1").strip().removesuffix("ly")) in MONTHS_IN:
        return name
    try:
        seconds = parse_seconds(f"1 {text}" if text.isalpha() else text)
    except ValueError:
        seconds = 0.0
    if not HOUR <= seconds <= LONGEST_PERIOD:
        raise ValueError("Give month, quarter, year, or a length from 1h to 366d")
    return seconds


class BudgetSection(Section):
    gpu_hours: (
        Annotated[float, BeforeValidator(lambda hours: parse_number(str(hours))), Field(ge=0, le=1e15)] | None
    ) = None
    money: Money | None = None
    period: Annotated[str | float, BeforeValidator(_period)] = "month"
    lease: Annotated[Seconds, Field(ge=60, le=LONGEST_PERIOD)] = HOUR
    stop_any_job: bool = False


def budget_from(spec: BudgetSection, currency: str, has_prices: bool, document: Document, where: Where) -> Budget:
    if spec.gpu_hours is None and spec.money is None:
        document.fail(where, "give it gpu_hours, money or both, such as {gpu_hours: 5000}.")
    if spec.money is not None and not has_prices:
        document.fail(
            (*where, "money"), "nothing in this fleet has a price. Add gpu_prices or a cloud, or use gpu_hours."
        )
    return Budget(**spec.model_dump(), currency=currency)


def budget_as_content(budget: Budget) -> dict[str, object]:
    usual = asdict(Budget(currency=budget.currency))
    return {key: value for key, value in asdict(budget).items() if value != usual[key]}
