"""Who gains and who loses by a change of rules, as words and tables."""

from collections.abc import Iterator
from typing import Any

from gpufleet.report.reality import UNPROVEN, what_happened
from gpufleet.report.wording import label, percent, span

Found = dict[str, Any]

_TITLES = {"by_account": "Account", "by_user": "User", "by_qos": "QOS", "by_partition": "Partition"}
_DOUBTS = {
    "unclear": ", which is within the spread of the repeats",
    UNPROVEN: ", which is unproven: the replay's gap to reality is larger",
}
_AT_EACH_END = 10  # rows of a long table


def reality(found: Found) -> list[str]:
    """What really happened, and how close the replay of the present rules comes."""
    return what_happened([found])[:2]


def verdict(found: Found) -> str:
    total = found["total"]
    rejected = f" Jobs that could no longer start: {total['newly_rejected']:,}." if total["newly_rejected"] else ""
    if total["change"] is None:
        return f"No job runs both before and after the change.{rejected}"
    before, after = span(total["mean_delay_before"]), span(total["mean_delay_after"])
    low, high = total["interval"]  # rejected jobs settle the verdict, but do not make the change in delay real
    noise = _DOUBTS.get("unclear" if low < 0 < high else total["verdict"], "")
    how = " with jitter" * bool(found["jitter"])
    whose = " of the jobs that run on both sides" * bool(total["newly_rejected"] or total["newly_admitted"])
    change = f"goes from {before} to {after}{_saving(total)}{noise}"
    return f"Under {label(found)}{how}, the mean delay{whose} {change}.{rejected}"


def _saving(total: Found) -> str:
    """The median change of the pairs of replays, which need not be the difference of the two medians."""
    if not round(change := total["change"]):
        return ""
    share = f" ({percent(abs(change) / total['mean_delay_before'])})" if total["mean_delay_before"] > 0 else ""
    return f", a {'saving' if change < 0 else 'loss'} of {span(abs(change))}{share}"


def tables(found: Found) -> Iterator[list[list[str]]]:
    """One for each kind of group that the trace names, with its header first."""
    counts = {"newly_rejected": "Now rejected", "newly_admitted": "Now admitted"}
    counts = {key: title for key, title in counts.items() if found["total"][key]}
    for key, title in _TITLES.items():
        if not any(row["name"] for row in found[key]):
            continue
        header = [title, "Verdict", "Jobs", "Delay before", "After", "Change", "Interval", *counts.values()]
        rows = [[*_cells(row), *(f"{row[count]:,}" for count in counts)] for row in found[key]]
        if (hidden := len(rows) - 2 * _AT_EACH_END) > 1:
            rows[_AT_EACH_END:-_AT_EACH_END] = [[f"({hidden:,} more in --json)"]]
        yield [header, *rows]


def method(found: Found) -> str:
    if found["repeats"] == 1:
        return "One pair of replays. Queues are chaotic, so it takes --repeats to tell a gain from chance."
    return (
        f"Medians of {found['repeats']} pairs of jittered replays, with {found['confidence']:.0%} intervals. "
        "Users are taken to submit the same jobs under the new rules."
    )


def _cells(row: Found) -> list[str]:
    cells = [row["name"] or "(none)", row["verdict"], f"{row['jobs']:,}"]
    if row["change"] is None:
        return [*cells, "", "", "", ""]
    low, high = map(_signed, row["interval"])
    delays = span(row["mean_delay_before"]), span(row["mean_delay_after"]), _signed(row["change"])
    return [*cells, *delays, f"{low} to {high}" if low != high else ""]


def _signed(seconds: float) -> str:
    return ("" if not round(seconds) else "-" if seconds < 0 else "+") + span(abs(seconds))
