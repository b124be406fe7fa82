"""How many nodes a goal takes, as words, tables and charts."""

import math
from functools import partial
from itertools import cycle

from gpufleet.formats.run import Summary
from gpufleet.report.figures import COLOURS, Figure, figure, log_time_axis, titled
from gpufleet.report.plan.wording import Charts, Table, amount, goal_line, in_words, title_of, with_bars
from gpufleet.report.wording import counted, label, percent


def verdict(plan: Summary) -> list[str]:
    goal, today = in_words(plan["goal"]), [each for each in plan["sizes"] if each["growth"] == 1]
    if not (met := [each for each in today if each["gpus"]]):
        return [f"No fleet of up to {today[0]['tried'][-1]['gpus']:,} GPUs gives {goal}."]
    best = min(reversed(met), key=lambda each: (each["clairvoyant"], each["gpus"]))
    mixes = [mix for mix in plan["mixes"] if mix["growth"] == 1 and mix["gpus"]]
    mix = min(mixes, key=lambda each: (each["clairvoyant"], each["monthly_cost"]), default=None)
    baseline = next((each for each in met if each["gpus"] > best["gpus"]), None)

    needs = f"{label(best)} needs {_size(best)}"
    if baseline:
        needs += f", which saves {_saving(plan, best, baseline['gpus'])} against {label(baseline)}"
    elif best["gpus"] < plan["fleet"]["gpus"]:
        needs += f", which saves {_saving(plan, best, plan['fleet']['gpus'])} against the fleet as it is"
    if mix and mix["gpus"] < best["gpus"] and (saved := best["monthly_cost"] - mix["monthly_cost"]) > 0:
        saving = f"{amount(plan, saved)} a month ({percent(saved / best['monthly_cost'])})"
        told = [
            f"For {goal}, {_action(plan, mix)} and rent the rest under {label(mix)}, "
            f"which saves {saving} against owning all.",
            f"Renting pays: {_cost_of_mix(plan, mix, best)}.",
            f"With no cloud, {needs}.",
        ]
    else:
        told = [f"For {goal}, {_action(plan, best)}: {needs}."]
        if plan["gpu_price"] and (more := best["gpus"] - plan["fleet"]["gpus"]) > 0:
            told.append(f"The added GPUs cost {amount(plan, best['monthly_cost'] * more / best['gpus'])} a month.")
        told += [f"Renting does not pay: {_cost_of_mix(plan, mix, best)}."] if mix else []
    told.append(
        " ".join(
            [f"The fleet has {_size(plan['fleet'])}.", *(_needs(each, best) for each in today if each is not best)]
        )
    )
    return told + ["Give --gpu-price to see what that costs."] * (plan["gpu_price"] is None)


def _size(found: Summary) -> str:
    return f"{counted(found['nodes'], 'node')} with {counted(found['gpus'], 'GPU')}"


def _action(plan: Summary, found: Summary) -> str:
    more = found["nodes"] - plan["fleet"]["nodes"]
    return f"add {counted(more, 'node')}" if more > 0 else "buy nothing"


def _saving(plan: Summary, best: Summary, gpus: int) -> str:
    saved = gpus - best["gpus"]
    in_gpus, share = counted(saved, "GPU"), percent(saved / gpus)
    if not plan["gpu_price"]:
        return f"{in_gpus} ({share})"
    return f"{in_gpus}, or {amount(plan, best['monthly_cost'] * saved / best['gpus'])} a month ({share}),"


def _cost_of_mix(plan: Summary, mix: Summary, best: Summary) -> str:
    return (
        f"the cheapest mix is {mix['gpus']:,} owned GPUs under {label(mix)}, at {amount(plan, mix['monthly_cost'])} "
        f"a month with the cloud's bill, against {amount(plan, best['monthly_cost'])} for owning all"
    )


def _needs(other: Summary, best: Summary) -> str:
    if not other["gpus"]:
        return f"{label(other)} misses the goal even with {other['tried'][-1]['gpus']:,} GPUs."
    sure = other["gpus"] <= best["gpus"] or (other["gpus_interval"][0] or 0) > (best["gpus_interval"][1] or math.inf)
    doubt = "" if sure else f", but its interval overlaps that of {label(best)}"
    return f"{label(other)} needs {counted(other['gpus'], 'GPU')}{doubt}."


def sizes_table(plan: Summary) -> Table:
    priced = plan["gpu_price"] is not None
    rows = [["Policy", "Demand", "Nodes", "GPUs", *["Cost a month"] * priced, "GPUs' interval"]]
    for each in plan["sizes"]:
        ends = _interval(*(f"{end:,}" if end else "unknown" for end in each["gpus_interval"]))
        cost = amount(plan, each["monthly_cost"]) if each["monthly_cost"] is not None else ""
        rows.append([*_size_cells(each), *[cost] * priced, ends if each["gpus"] else ""])
    return _with_intervals_if_repeated(plan, rows)


def mixes_table(plan: Summary) -> Table:
    rows = [
        [
            *_size_cells(mix),
            amount(plan, mix["monthly_cloud_cost"]),
            amount(plan, mix["monthly_cost"]),
            _interval(*map(partial(amount, plan), mix["cost_interval"])),
        ]
        if mix["gpus"]
        else [*_size_cells(mix), "", "", ""]
        for mix in plan["mixes"]
    ]
    header = ["With a cloud", "Demand", "Nodes", "GPUs", "Cloud a month", "In all", "Interval"]
    return rows and _with_intervals_if_repeated(plan, [header, *rows])


def _interval(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _with_intervals_if_repeated(plan: Summary, table: Table) -> Table:
    """They are the last column. One replay gives none."""
    return table if plan["repeats"] > 1 else [row[:-1] for row in table]


def _size_cells(found: Summary) -> list[str]:
    sizes = [f"{found['nodes']:,}", f"{found['gpus']:,}"] if found["gpus"] else ["", "out of reach"]
    return [label(found), f"{found['growth']:.0%}", *sizes]


def charts(plan: Summary) -> Charts:
    today, cost = [each for each in plan["sizes"] if each["growth"] == 1], f"Cost a month, in {plan['currency']}"
    found = {
        key: (f"{title_of(key)} against the fleet's size", _delay_against_size(today, key, limit))
        for key, limit in plan["goal"].items()
    }
    if len(today) < len(plan["sizes"]):
        found["growth"] = "GPUs needed as demand grows", _size_against_growth(plan["sizes"])
    if plan["mixes"]:
        found["mix"] = "Cost of the mixes that meet the goal", _cost_against_size(plan["mixes"], cost)
    return found


def _delay_against_size(found: list[Summary], key: str, limit: float) -> Figure:
    is_log = key != "delay_share" and limit >= 0
    floor = 1.0 if is_log else -math.inf

    def point(tried: Summary) -> tuple[float, ...]:
        return tried["gpus"], *(max(value, floor) for value in (tried[key], *tried["intervals"][key]))

    traces = [
        with_bars(label(each), [t for t in each["tried"] if _is_comparable(t, each, key)], point, colour)
        for each, colour in zip(found, cycle(COLOURS))
    ]
    linear = titled(title_of(key), **{"tickformat": ".1~%"} if key == "delay_share" else {"ticksuffix": " s"})
    y = log_time_axis(title_of(key), floor="≤ 1 s") if is_log else linear
    return figure(traces, titled("GPUs"), y, shapes=[goal_line(max(limit, floor))], showlegend=True, height=340)


def _is_comparable(tried: Summary, found: Summary, key: str) -> bool:
    """A fleet that turns the largest jobs away would look better than it is."""
    return tried[key] is not None and tried["rejected"] <= found["tried"][-1]["rejected"]


def _size_against_growth(sizes: list[Summary]) -> Figure:
    def point(each: Summary) -> tuple[float, ...]:
        return each["growth"], each["gpus"], *(end or each["gpus"] for end in each["gpus_interval"])

    traces = [
        with_bars(name, [each for each in sizes if label(each) == name and each["gpus"]], point, colour)
        for name, colour in zip(dict.fromkeys(map(label, sizes)), cycle(COLOURS))
    ]
    return figure(traces, titled("Demand", tickformat=".0%"), titled("GPUs", rangemode="tozero"), showlegend=True)


def _cost_against_size(mixes: list[Summary], title: str) -> Figure:
    def point(tried: Summary) -> tuple[float, ...]:
        return tried["gpus"], tried["monthly_cost"], *tried["cost_interval"]

    traces = [
        with_bars(f"{label(mix)}, {mix['growth']:.0%}", [t for t in mix["tried"] if t["meets_goal"]], point, colour)
        for mix, colour in zip(mixes, cycle(COLOURS[1:]))
    ]
    return figure(traces, titled("Owned GPUs"), titled(title, rangemode="tozero"), showlegend=True)
