"""Which policy did best, at what price, and how sure that is."""

from gpufleet.formats.run import Summary
from gpufleet.model.cloud import BUDGET_TOLERANCE
from gpufleet.report.budgets import budget_sentences
from gpufleet.report.reality import UNPROVEN, gap_of
from gpufleet.report.wording import counted, label, money, percent, rented, span


def verdict(summaries: list[Summary]) -> list[str]:
    """The result in one sentence, then its restarts, losses and uncertainty. The first summary is the baseline."""
    return [*_verdict_on_policies(summaries), *(budget_sentences(summaries[0]) if len(summaries) == 1 else ())]


def _verdict_on_policies(summaries: list[Summary]) -> list[str]:
    best, base = winner(summaries), summaries[0]
    if best is None:
        return ["No job could run on this fleet."]
    if rented(summaries):
        return _verdict_on_cost(best, summaries)
    delay = span(best["mean_delay"])
    if len(summaries) == 1 and best["mean_delay"] < 0:
        gain = f"ends {span(-best['mean_delay'])} sooner on average than if it had run at once on the trace's GPUs"
        return [f"Under {label(best)}, a job {gain}.", *_restarts(best)]
    if len(summaries) == 1:
        share = f", which adds {percent(best['delay_share'])} to its run time" if best["delay_share"] else ""
        return [f"Under {label(best)}, a job is delayed by {delay} on average{share}.", *_restarts(best)]

    others = [summary for summary in summaries if summary is not best]
    compared = base if best is not base else winner(others) or base
    if compared["mean_delay"] == best["mean_delay"]:
        headline = f"{label(best)} and {label(compared)} delay jobs equally: {delay} on average."
    elif compared["mean_delay"] < best["mean_delay"]:
        headline = f"{label(best)} has the least delay without knowing durations: {delay} on average."
    elif best["mean_delay"] < 0:  # on faster GPUs than the trace's, where a percentage would mean nothing
        sooner, theirs = span(compared["mean_delay"] - best["mean_delay"]), span(compared["mean_delay"])
        headline = f"{label(best)} ends jobs {sooner} sooner than {label(compared)}: a delay of {delay}, not {theirs}."
    else:
        saved = compared["mean_delay"] - best["mean_delay"]
        share = percent(saved / compared["mean_delay"])
        headline = (
            f"{label(best)} delays jobs {span(saved)} ({share}) less than {label(compared)}: "
            f"{delay} on average, against {span(compared['mean_delay'])}."
        )
        if saved < gap_of(summaries):
            headline += f" That saving is {UNPROVEN}."
    price = _turned_away(best, compared) + _restarts(best) + _losses(best, others)
    return [
        headline,
        *(price or ["It restarts no job, and loses on no other measure of delay."]),
        *_caveats(best, others),
    ]


def winner(summaries: list[Summary]) -> Summary | None:
    """The lowest mean delay, or with a cloud the lowest cost within the budget. Clairvoyant policies come last."""
    ran = [summary for summary in summaries if summary["mean_delay"] is not None]
    if rented(ran) and (kept := list(filter(_keeps_its_budget, ran))):
        return min(kept, key=lambda summary: (summary["clairvoyant"], summary["cloud_cost"]))
    return min(ran, key=lambda summary: (summary["clairvoyant"], summary["mean_delay"]), default=None)


def _keeps_its_budget(summary: Summary) -> bool:
    return bool((summary["delay_share"] or 0.0) <= summary["delay_budget"] * BUDGET_TOLERANCE)


def _verdict_on_cost(best: Summary, summaries: list[Summary]) -> list[str]:
    others, budget = [summary for summary in summaries if summary is not best], f"{100 * best['delay_budget']:g}%"
    cost, delay = money(best["cloud_cost"], best["currency"]), f"a delay of {best['delay_share'] or 0:.1%} of run time"
    if not others or not _keeps_its_budget(best):
        over = [] if _keeps_its_budget(best) else [f"That is over the delay budget of {budget}."]
        return [f"{label(best)} pays the cloud {cost} for {delay}.", *over, *_restarts(best)]

    # A saving counts only against a policy that keeps the budget too: the baseline if it does, or else the cheapest.
    dearer = [each for each in others if _keeps_its_budget(each) and each["cloud_cost"] > best["cloud_cost"]]
    compared = summaries[0] if summaries[0] in dearer else winner(dearer)
    among = " without knowing durations" * any(other["clairvoyant"] > best["clairvoyant"] for other in others)
    headline = f"Within the delay budget of {budget}, {label(best)} pays the cloud least{among}: {cost}"
    if compared:
        saved = compared["cloud_cost"] - best["cloud_cost"]
        share = percent(saved / compared["cloud_cost"])
        told = [f"{headline}, which is {money(saved, best['currency'])} ({share}) less than {label(compared)}."]
        told += [f"It has {delay}.", *_turned_away(best, compared)]
    else:
        told = [f"{headline} for {delay}."]
    named = others[0], winner(others), compared
    alternatives = [each for each in others if each in named or each["cloud_cost"] < best["cloud_cost"]]
    return [*told, *_restarts(best), *map(_bill, alternatives)]


def _turned_away(best: Summary, compared: Summary) -> list[str]:
    if (fewer := compared["jobs"]["finished"] - best["jobs"]["finished"]) <= 0:
        return []
    return [f"It cannot run {counted(fewer, 'job')} that {label(compared)} can, and its figures leave that work out."]


def _bill(summary: Summary) -> str:
    pays = f"pays {money(summary['cloud_cost'], summary['currency'])}" if summary["cloud_cost"] else "pays nothing"
    if _keeps_its_budget(summary):
        return f"{label(summary)} {pays} for a delay of {summary['delay_share'] or 0:.1%}."
    return f"{label(summary)} {pays}, but its delay of {summary['delay_share']:,.1%} is over the budget."


def _restarts(summary: Summary) -> list[str]:
    if not summary["restarts"]:
        return []
    each = 100 * summary["restarts"] / summary["jobs"]["finished"]
    lost = " and the work since the job's last save" if summary["checkpointable"] == "periodic" else ""
    return [
        f"The price is {counted(round(summary['restarts']), 'restart')}, {each:.1f} for every 100 jobs. "
        f"Each costs {summary['restart_cost']:g} s{lost}, which the delay includes."
    ]


def _losses(best: Summary, others: list[Summary]) -> list[str]:
    names = {"p99_delay": "p99 delay", "max_delay": "worst delay", "large_job_mean_delay": "delay of large jobs"}
    peers, losses = [other for other in others if other["clairvoyant"] <= best["clairvoyant"]], []
    for key, name in names.items():
        better = min((peer for peer in peers if peer[key] is not None), key=lambda peer: peer[key], default=None)
        if better and best[key] is not None and better[key] < best[key] and span(better[key]) != span(best[key]):
            losses.append(f"Its {name} is {span(best[key])}, where {label(better)} has {span(better[key])}.")
    return losses


def _caveats(best: Summary, others: list[Summary]) -> list[str]:
    caveats = []
    for other in others:
        if other["mean_delay"] < best["mean_delay"]:
            caveats.append(f"{other['policy']} reaches {span(other['mean_delay'])}, but is told every job's duration.")
        elif "intervals" in best and other["intervals"]["mean_delay"][0] < best["intervals"]["mean_delay"][1]:
            caveats.append(f"Its interval overlaps that of {label(other)}, so chance could explain that gap.")
    return caveats
