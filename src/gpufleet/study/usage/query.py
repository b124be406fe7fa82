"""What is asked: how to group, which jobs, and which period."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from gpufleet.model.errors import InputError, suggest
from gpufleet.study.inputs import listed

GROUPS = ("team", "user", "cluster", "month")
_YEARS = range(1971, 3000)

Names = str | Iterable[str]
Moment = str | date | None


@dataclass(frozen=True)
class Query:
    """`since` and `until` are Unix times."""

    by: tuple[str, ...]
    zone: tzinfo
    since: float | None
    until: float | None
    teams: tuple[str, ...]
    users: tuple[str, ...]


def query_of(
    by: Names = "team",
    since: Moment = None,
    until: Moment = None,
    timezone: str = "UTC",
    teams: Names = (),
    users: Names = (),
) -> Query:
    groups = tuple(dict.fromkeys(word.strip().casefold() for words in listed(by) for word in words.split(",")))
    for group in groups or ("",):
        if group not in GROUPS:
            raise InputError(f"--by cannot be '{group[:100]}'. {suggest(group, GROUPS)}")
    zone = _zone(timezone)
    start, end = time_of("--since", since, zone), time_of("--until", until, zone, to_its_end=True)
    if start is not None and end is not None and end <= start:
        raise InputError(f"--until {until} is not after --since {since}. Swap them, or choose another period.")
    return Query(groups, zone, start, end, tuple(listed(teams)), tuple(listed(users)))


def time_of(option: str, moment: Moment, zone: tzinfo, to_its_end: bool = False) -> float | None:
    """A month or a day stands for its first moment, or else for its end."""
    if moment is None:
        return None
    text = str(moment).strip()
    try:
        if whole := re.fullmatch(r"(\d{4})[-/](\d\d?)(?:[-/](\d\d?))?", text):
            found = datetime(int(whole[1]), int(whole[2]), int(whole[3] or 1))
            if to_its_end:
                found = found + timedelta(days=1) if whole[3] else next_month(found)
        else:
            found = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        found = None
    if found is None or found.year not in _YEARS:
        raise InputError(f"{option} cannot be '{text[:100]}'. Write 2026-09, 2026-09-30 or 2026-09-30T14:00.")
    return found.replace(tzinfo=found.tzinfo or zone).timestamp()


def next_month(first_day: datetime) -> datetime:
    return (first_day + timedelta(days=31)).replace(day=1)


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(f"--timezone cannot be '{name[:100]}'. Give UTC, or a name such as Europe/Berlin.") from None
