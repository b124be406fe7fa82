"""The options that resolve ambiguous columns, units, dates and numbers in a trace."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpufleet.model.errors import InputError

DAY_FIRST, MONTH_FIRST = "day-first", "month-first"
DECIMAL_MARKS = {"comma": ",", "point": "."}


@dataclass(frozen=True)
class Hints:
    """Each is the argument of `read_trace` of the same name."""

    columns: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    dates: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    fields: str | None = None

    def __post_init__(self) -> None:
        for option, value, choices in (
            ("dates", self.dates, (DAY_FIRST, MONTH_FIRST)),
            ("decimal", self.decimal, tuple(DECIMAL_MARKS)),
        ):
            if value not in (None, *choices):
                raise InputError(f"--{option} cannot be '{value}'. Give {' or '.join(choices)}.")
