"""Which nodes to buy, as words, tables and charts."""

import math
from itertools import cycle

from gpufleet.formats.run import Summary
from gpufleet.model.units import DAY, HOUR, MINUTE
from gpufleet.report.figures import COLOURS, FAINT, Figure, clock, figure, text, titled
from gpufleet.report.plan.wording import Charts, Table, amount, goal_line, in_words, title_of, with_bars, written
from gpufleet.report.wording import label

_COVERAGE = {
    "all": "Every option that could be cheaper was tried.",
    "largest": "Every cheaper option was tried, or has fewer nodes than one that missed the goal.",
    "some": "Not every cheaper mix was tried; a higher --most-options tries more.",
}
_SUFFIXES = {MINUTE: " min", HOUR: " h", DAY: " days"}
_SHOWN_COST = 1.5  # times that of the dearest choice; the largest fleets that were tried are far off the chart


def verdict(plan: Summary) -> list[str]:
    today = [each for each in plan["purchases"] if each["growth"] == 1]
    found, goal = _leading(plan), in_words(plan["goal"])
    under = f" under {label(found)}" if len(today) > 1 or found["clairvoyant"] else ""
    if not (best := found["best"]):
        nearest = min(found["tried"], key=lambda option: _miss(plan, option))
        return [
            f"Nothing on offer gives {goal}{under}.",
            f"The nearest is to {_action(nearest)}, for {_gives(plan, nearest)}.",
        ]
    if not best["nodes"] and not best["rents"]:
        return [f"Buy nothing: the fleet gives {_gives(plan, best)}{under} already.", *_how_sure(plan, found)]
    answer, cost = f"To reach {goal} most cheaply{under}, {_action(best)}", amount(plan, best["monthly_cost"])
    if other := found["instead_of"]:
        saving = f"{amount(plan, found['monthly_saving'])} a month ({found['saving_share']:.0%})"
        told = [f"{answer}, {_instead_of(best, other)}, and save {saving}."]
        cost += f" a month, against {amount(plan, other['monthly_cost'])}"
    else:
        told, cost = [f"{answer}, for {cost} a month."], f"{cost} a month"
    paid = f" The nodes' price is {amount(plan, best['price'])}." if best["price"] else ""
    budget = f" It rents with --delay-budget {best['delay_budget']:.3g}." if best["rents"] else ""
    told.append(f"That costs {cost}, and gives {_gives(plan, best)}.{paid}{budget} {_today(plan, found)}")
    return [*told, *_how_sure(plan, found), *_renting(plan, found), *_not_enough(found)]


def _leading(plan: Summary) -> Summary:
    """For today's demand, the policy with the cheapest answer. One that knows the future comes last."""

    def order(found: Summary) -> tuple[bool, bool, float]:
        return not found["best"], found["clairvoyant"], found["best"]["monthly_cost"] if found["best"] else 0.0

    today: list[Summary] = [each for each in plan["purchases"] if each["growth"] == 1]
    return min(today, key=order)


def _nodes(option: Summary) -> str:
    return " and ".join(f"{count:,} {name} node{'s' * (count > 1)}" for name, count in option["nodes"].items())


def _action(option: Summary) -> str:
    if not option["nodes"]:
        return "rent" if option["rents"] else "buy nothing"
    return f"add {_nodes(option)}{' and rent the rest' * option['rents']}"


def _instead_of(best: Summary, other: Summary) -> str:
    if not other["nodes"]:
        return "rather than rent it all"
    return f"not {_nodes(other)}" if best["nodes"] and not best["rents"] else f"rather than add {_nodes(other)}"


def _gives(plan: Summary, option: Summary) -> str:
    return in_words({key: option[key] or 0.0 for key in plan["goal"]})


def _miss(plan: Summary, option: Summary) -> tuple[int, float, float]:
    over = max(((option[key] or 0.0) - limit) / (abs(limit) or 1.0) for key, limit in plan["goal"].items())
    return option["rejected"], round(over, 2), option["monthly_cost"]


def _today(plan: Summary, found: Summary) -> str:
    if more := found["today"]["rejected"] - min(each["rejected"] for each in found["tried"] if each["meets_goal"]):
        return f"The fleet as it is cannot run {more:,} of the jobs."
    return f"The fleet as it is gives {_gives(plan, found['today'])}."


def _renting(plan: Summary, found: Summary) -> list[str]:
    owned, rented = (
        next((each for each in found["choices"] if each["rents"] is rents), None) for rents in (False, True)
    )
    if not owned or not rented:
        return []
    if found["best"]["rents"]:
        cost = amount(plan, owned["monthly_cost"])
        return [f"Renting pays: with no cloud, the cheapest way found is to {_action(owned)}, for {cost} a month."]
    cost = amount(plan, rented["monthly_cost"])
    return [f"Renting does not pay: the cheapest way found to rent is to {_action(rented)}, for {cost} a month."]


def _not_enough(found: Summary) -> list[str]:
    ways = [f"with {name} nodes alone" if name else "by renting alone" for name in found["not_enough"]]
    return [f"The goal was not reached {' or '.join(ways)}."] if ways else []


def _how_sure(plan: Summary, found: Summary) -> list[str]:
    best, surest, repeats = found["best"], found["surest"], plan["repeats"]
    told = [f"It meets the goal in {best['repeats_that_meet_goal']} of {repeats} replays."] * (repeats > 1)
    if surest and surest != best:
        cost = amount(plan, surest["monthly_cost"])
        told.append(f"To meet it in {surest['repeats_that_meet_goal']}, {_action(surest)}, for {cost} a month.")
    if (other := found["instead_of"]) and other["cost_interval"][0] < best["cost_interval"][1]:
        told.append("The cloud's bill varies by more than the saving.")
    if best["monthly_cost"]:
        told.append(_COVERAGE[found["coverage"]])
    return [" ".join(told)] if told else []


def tables(plan: Summary) -> list[Table]:
    found, keys = _leading(plan), list(plan["goal"])
    header = ["Option", "Cost a month", *map(title_of, keys), *["Meets the goal"] * (plan["repeats"] > 1)]
    options = [*found["choices"], *[found["today"]] * (found["today"] not in found["choices"])]
    choices = [header, *([_action(each).capitalize()[0] + _action(each)[1:], *_cells(plan, each)] for each in options)]
    rows = [
        [label(each), f"{each['growth']:.0%}", _action(best), amount(plan, best["monthly_cost"])]
        if (best := each["best"])
        else [label(each), f"{each['growth']:.0%}", "out of reach", ""]
        for each in plan["purchases"]
    ]
    return [choices, [["Policy", "Demand", "Cheapest option", "Cost a month"], *rows] if len(rows) > 1 else []]


def _cells(plan: Summary, option: Summary) -> list[str]:
    cells = [_with_interval(*(amount(plan, each) for each in (option["monthly_cost"], *option["cost_interval"])))]
    for key in plan["goal"]:
        values = [] if option[key] is None else [option[key], *option["intervals"][key]]
        cells.append(_with_interval(*(written(key, each) for each in values)) if values else "none")
    return [*cells, *[f"{option['repeats_that_meet_goal']} of {plan['repeats']}"] * (plan["repeats"] > 1)]


def _with_interval(middle: str, low: str, high: str) -> str:
    return middle if low == high else f"{middle} ({low} to {high})"


def offers(plan: Summary) -> list[str]:
    return [
        f"{each['name']}: {each['gpus']} × {each['gpu_type']} in {each['cluster']}, "  # noqa: RUF001
        f"at {amount(plan, each['monthly_cost'])} a month for each node."
        for each in plan["offers"]
    ]


def charts(plan: Summary) -> Charts:
    found = _leading(plan)
    dearest = max((each["monthly_cost"] for each in found["choices"]), default=0.0) * _SHOWN_COST or math.inf
    fewest = min(each["rejected"] for each in found["tried"] if not each["rents"])  # the others would look too good
    shown = [each for each in found["tried"] if each["monthly_cost"] <= dearest and each["rejected"] <= fewest]
    return {key: (f"{title_of(key)} against cost", _against_cost(plan, found, shown, key)) for key in plan["goal"]}


def _against_cost(plan: Summary, found: Summary, shown: list[Summary], key: str) -> Figure:
    """The axis ends at a few times the goal, since a fleet that is too small is off by far more."""
    limit, shown = plan["goal"][key], [each for each in shown if each[key] is not None]
    values = sorted([limit, *(each[key] for each in shown)])
    top = min(values[-1], max(limit + 3 * (limit - values[0]), values[len(values) * 2 // 3]))
    unit = 1.0 if key == "delay_share" else clock(max(top, -values[0]))[0]

    def point(option: Summary) -> tuple[float, ...]:
        return round(option["monthly_cost"], 2), *(each / unit for each in (option[key], *option["intervals"][key]))

    def trace(name: str, options: list[Summary], colour: str, mode: str) -> Figure:
        labels = {"text": [text(_action(each)) for each in options], "hoverinfo": "text+x+y", "mode": mode}
        return with_bars(name, options, point, colour) | labels

    owned = [each for each in shown if not each["rents"]]
    mixes, rented = [each for each in owned if len(each["nodes"]) > 1], [each for each in shown if each["rents"]]
    traces = [trace("Mixes", mixes, FAINT, "markers"), trace("With the cloud", rented, COLOURS[-1], "markers")]
    for offer, colour in zip(plan["offers"], cycle(COLOURS[1:-1])):
        alone = [each for each in owned if set(each["nodes"]) <= {offer["name"]}]
        traces.append(trace(offer["name"], alone, colour, "lines+markers"))
    best = trace("Cheapest", [each for each in shown if each == found["best"]], "var(--alarm)", "markers")
    traces.append(best | {"marker": {"size": 16, "symbol": "circle-open", "line": {"width": 2}}})
    margin = (top - values[0]) / 10 or unit / 10
    y = titled(title_of(key), range=[(values[0] - margin) / unit, (top + margin) / unit])
    y |= {"tickformat": ".1~%"} if key == "delay_share" else {"ticksuffix": _SUFFIXES[unit]}
    x = titled(f"Cost a month, in {plan['currency']}", rangemode="tozero")
    drawn = [each for each in traces if each["x"]]
    return figure(drawn, x, y, shapes=[goal_line(limit / unit)], showlegend=True, height=360)
