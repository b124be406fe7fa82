"""Unix times as dates, in UTC."""

from datetime import date
from functools import lru_cache

from gpufleet.model.units import DAY

_FIRST_DAY = date(1970, 1, 1).toordinal()
_DAYS_IN_400_YEARS = 146_097  # after which the calendar repeats


def is_date(time: float) -> bool:
    """A time before 1973 is taken for a trace's own count of seconds."""
    return 1e8 < time < 1e11


@lru_cache(maxsize=1024)
def calendar_period(day: int, months: int) -> tuple[float, float]:
    """The start and end of the month, quarter or year that has this day since 1970."""
    cycles, day = divmod(day, _DAYS_IN_400_YEARS)
    today = date.fromordinal(_FIRST_DAY + day)
    first = (today.year * 12 + today.month - 1) // months * months
    start, end = (date(month // 12, month % 12 + 1, 1).toordinal() - _FIRST_DAY for month in (first, first + months))
    return (start + cycles * _DAYS_IN_400_YEARS) * DAY, (end + cycles * _DAYS_IN_400_YEARS) * DAY
