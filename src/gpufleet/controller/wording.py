"""Nodes and placements in messages."""

from collections.abc import Iterable

from gpufleet.backends.base import PlacedTask
from gpufleet.model.cloud import Rental

_NAMES_LISTED = 4


def listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _NAMES_LISTED
    return ", ".join(distinct[:_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")


def where(cluster: str, tasks: Iterable[PlacedTask], rental: Rental | None = None, currency: str = "") -> str:
    if rental:
        return f"in {rental.quote.cloud.name}, at {rental.quote.hourly:g} {currency} an hour"
    return f"on {listed(task.node for task in tasks)} of {cluster}"
