"""Figures as words, the same on the terminal and on the page."""

from collections.abc import Callable
from functools import partial

from gpufleet.formats.run import Summary
from gpufleet.model.job import LARGE_JOB_GPUS
from gpufleet.model.units import DAY, HOUR, MINUTE

_SYMBOLS = {"USD": "$", "EUR": "€", "GBP": "£"}


def span(seconds: float) -> str:
    for unit, size, from_seconds in (("days", DAY, 3 * DAY), ("h", HOUR, 1.5 * HOUR), ("min", MINUTE, 2 * MINUTE)):
        if abs(seconds) >= from_seconds:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"


def money(amount: float, currency: str) -> str:
    """Such as `$12.50`, `€11,520` or `900.00 CHF`."""
    size = round(abs(amount), 2)
    number, sign = f"{size:,.{2 if 0 < size < 1000 else 0}f}", "-" * (amount < 0 < size)
    return f"{sign}{_SYMBOLS[currency]}{number}" if currency in _SYMBOLS else f"{sign}{number} {currency}"


def percent(share: float) -> str:
    """With a decimal only where rounding would make it all or nothing."""
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:,.0%}"


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"


def shortened(name: str, most: int) -> str:
    """Names often differ only at their ends, so the middle goes."""
    return name if len(name) <= most else f"{name[: (most - 1) // 2]}…{name[len(name) - most // 2 :]}"


_COLUMNS: dict[str, tuple[str, Callable[[float], str] | None]] = {
    "cloud_cost": ("Cloud cost", None),  # in the summary's currency
    "delay_share": ("Delay / duration", "{:,.1%}".format),
    "mean_delay": ("Mean delay", span),
    "p99_delay": ("p99", span),
    "max_delay": ("Worst", span),
    "large_job_mean_delay": (f"{LARGE_JOB_GPUS}+ GPUs", span),
    "utilization": ("Used", "{:.1%}".format),
    "fragmentation": ("Stranded", "{:.1%}".format),
    "restarts": ("Restarts", "{:,.0f}".format),
}


def rented(summaries: list[Summary]) -> bool:
    return any(summary["cloud_gpu_hours"] or summary["cloud_cost"] for summary in summaries)


def columns(summaries: list[Summary]) -> dict[str, str]:
    """The keys of the main table, with their titles."""
    left_out = ("max_delay", "fragmentation") if rented(summaries) else ("delay_share", "cloud_cost")
    return {key: title for key, (title, _) in _COLUMNS.items() if key not in left_out}


def label(summary: Summary) -> str:
    return f"{summary['policy']} (clairvoyant)" if summary["clairvoyant"] else str(summary["policy"])


def cell(summary: Summary, key: str) -> tuple[str, str]:
    """A figure, and its interval if it has one."""
    if key not in summary:
        return "", ""
    if summary[key] is None:
        return "none", ""
    write = _COLUMNS[key][1] or partial(money, currency=summary["currency"])
    low, high = map(write, summary.get("intervals", {}).get(key, (0, 0)))
    return write(summary[key]), f"{low} to {high}" if low != high else ""


def as_recorded(summaries: list[Summary]) -> list[Summary]:
    """What really happened, as a row of the main table, if the trace says."""
    recorded = summaries[0].get("recorded")
    return [{"policy": "as recorded", "clairvoyant": False, **recorded}] if recorded else []


def about_repeats(comparison: Summary) -> str:
    if comparison["repeats"] == 1:
        return "One replay of each. Queues are chaotic: run compare with --repeats 5 before trusting a small gap."
    return f"Medians of {comparison['repeats']} jittered repeats, with {comparison['confidence']:.0%} intervals."


def packing_verdict(summary: Summary) -> str:
    idle = f"{round(summary['gpus'] * (1 - summary['allocation']), 1):,.10g} of {summary['gpus']:,}"
    allocated = f"{summary['allocation']:.2%} of the GPUs at {summary['demand']:.0%} demand"
    return f"{summary['policy']} allocates {allocated}, and leaves {idle} idle."


SYNTHETIC = "This workload is synthetic. Replay your own jobs before drawing conclusions."
