"""What really happened, how far the replay of the present policy is from it, and what that leaves of a saving.

The present policy is the first of a comparison.
"""

from typing import Any

from gpufleet.formats.run import Summary
from gpufleet.report.wording import label, span

UNPROVEN, BEYOND_GAP = "unproven", "beyond-gap"


def against_reality(summaries: list[Summary]) -> dict[str, Any] | None:
    """The key `recorded` of comparison.json."""
    present = summaries[0]
    if not (recorded := present.get("recorded")):
        return None
    savings = {each["policy"]: saving for each in summaries[1:] if (saving := _saving(each, present))}
    return {"present_policy": present["policy"], **recorded, "savings": savings}


def gap_of(summaries: list[Summary]) -> float:
    """Seconds of mean delay by which the replay is known to be wrong. A smaller difference proves nothing."""
    return abs(float((summaries[0].get("recorded") or {}).get("gap", 0.0)))


def what_happened(summaries: list[Summary]) -> list[str]:
    present = summaries[0]
    if not (recorded := present.get("recorded")):
        return []
    real = f"In reality {recorded['jobs']:,} of these jobs waited {span(recorded['mean_delay'])} on average."
    if "gap" not in recorded:  # an earlier release wrote the summary
        return [real]
    role = ", taken as the present policy," * (len(summaries) > 1)
    replayed = f"Replayed under {label(present)}{role} they wait {span(recorded['replayed_mean_delay'])}"
    if len(summaries) > 1:
        closing = _what_is_proven(summaries)
    else:
        closing = "Unless that is the policy in use, this gap is no saving: compare the two to tell gain from error."
    return [real, f"{replayed}: {_gap(recorded)}. {_ranks(recorded['rank_correlation'])}", closing]


def _saving(summary: Summary, present: Summary) -> dict[str, Any] | None:
    if None in (summary["mean_delay"], present["mean_delay"]) or summary["mean_delay"] >= present["mean_delay"]:
        return None
    seconds = present["mean_delay"] - summary["mean_delay"]
    return {"seconds": seconds, "verdict": UNPROVEN if seconds < gap_of([present]) else BEYOND_GAP}


def _gap(recorded: Summary) -> str:
    gap, real = recorded["gap"], recorded["mean_delay"]
    if abs(gap) < 0.5:
        return "a gap of under a second"
    return f"a gap of {span(abs(gap))}" + (
        f", or {abs(gap) / real:,.0%} {'more' if gap > 0 else 'less'}" if real else ""
    )


def _ranks(correlation: float | None) -> str:
    if correlation is None:
        return "The waits have no rank correlation, since on one side they are all alike."
    return f"The rank correlation of the jobs' waits is {correlation:.2f}, where 1 would be the same order."


def _what_is_proven(summaries: list[Summary]) -> str:
    savings = [(each, saving) for each in summaries[1:] if (saving := _saving(each, summaries[0]))]
    if not savings:
        return f"No policy has a lower mean delay than {label(summaries[0])}."
    return " ".join(
        f"{label(each)} saves {span(saving['seconds'])}, which is "
        + (f"less than the gap, and so {UNPROVEN}." if saving["verdict"] == UNPROVEN else "more than the gap.")
        for each, saving in savings
    )
