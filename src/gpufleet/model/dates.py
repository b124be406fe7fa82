"""Unix times as dates, in UTC. NumPy has the calendar, since `datetime` would bring a clock."""

from functools import lru_cache


def is_date(time: float) -> bool:
    """A time before 1973 is taken for a trace's own count of seconds."""
    return 1e8 < time < 1e11


@lru_cache(maxsize=1024)
def calendar_period(day: int, months: int) -> tuple[float, float]:
    """The start and end of the month, quarter or year that has this day since 1970."""
    import numpy as np

    first = int(np.datetime64(day, "D").astype("datetime64[M]").astype(int)) // months * months
    start, end = np.array([first, first + months], "datetime64[M]").astype("datetime64[s]").astype(float)
    return float(start), float(end)


@lru_cache(maxsize=1024)
def to_the_minute(time: float) -> str:
    import numpy as np

    return f"{np.datetime64(round(time) // 60, 'm')} UTC".replace("T", " ", 1)
