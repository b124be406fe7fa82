"""The commands that replay many times over: plan and sweep."""

from typing import Annotated, Any

from typer import Option

import gpufleet
from gpufleet.cli import options as o
from gpufleet.cli.completion import presets
from gpufleet.model.errors import InputError

Policies = Annotated[
    list[str], Option(metavar="NAME", help="A preset or a YAML file, once for each.", autocompletion=presets)
]


@o.taking(trace=o.trace, how=o.replaying)
def plan(
    trace: Any,
    how: dict[str, Any],
    fleet: o.Fleet,
    goal: Annotated[list[str], Option(metavar="KEY=VALUE", help="Such as mean_delay=600 or mean_jct=4h.")],
    buy: Annotated[
        list[str] | None,
        Option(metavar="TYPE=PRICE", help="A type to consider adding, with its price for a GPU-hour; or a YAML file."),
    ] = None,
    most_options: Annotated[int, Option(metavar="N", help="With --buy, try no more mixes after so many.")] = 100,
    policy: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A preset or a YAML file, once for each.",
            show_default="fifo, easy, auto",
            autocompletion=presets,
        ),
    ] = None,
    growth: Annotated[list[float] | None, Option(metavar="X", help="Also plan for X times the demand.")] = None,
    gpu_price: Annotated[
        float | None, Option(metavar="X", help="What an owned GPU costs an hour, used or not.")
    ] = None,
    currency: Annotated[
        str | None, Option(metavar="CODE", help="The currency of the prices, if the fleet names none.")
    ] = None,
    repeats: o.Repeats = 5,
    out: o.Out = o.DEFAULT_OUT,
    workers: o.Workers = None,
    dask: o.Dask = None,
    json: o.Json = False,
) -> None:
    """Find how many nodes a goal takes, which type to buy, and whether to rent."""
    from gpufleet.cli.terminal import print_json, print_table, progress_bar, say, warn
    from gpufleet.report import plan as planning

    goals = dict(o.pairs_of("--goal", goal, "mean_delay=600"))
    how |= {"growth": growth or (), "gpu_price": gpu_price, "repeats": repeats, "workers": workers, "dask": dask}
    how |= {"buy": _offers(buy), "most_options": most_options, "currency": currency}
    with progress_bar("Planning", then="Writing") as progress:
        found = gpufleet.plan(trace, fleet, goals, policy or None, out=out, progress=progress, **how)
    if json:
        print_json(found)
    else:
        say(*planning.verdict(found))
        for header, *rows in planning.tables(found):
            print_table(header, rows)
        say(planning.method(found), f"Report: {out / 'plan.html'}")
    warn(found["warnings"])


def _offers(given: list[str] | None) -> dict[str, str] | str | None:
    if not given or (len(given) == 1 and given[0].casefold().endswith((".yaml", ".yml"))):
        return given[0] if given else None
    if len(prices := dict(o.pairs_of("--buy", given, "H100=2.5"))) < len(given):
        raise InputError("--buy names a type twice. Give each once, or list the offers in a file.")
    return prices


@o.taking(trace=o.trace, how=o.replaying)
def sweep(
    trace: Any,
    how: dict[str, Any],
    fleet: o.Fleet,
    policy: Policies = ["auto"],  # noqa: B006 (Typer shows it, and nothing changes it)
    vary: Annotated[
        list[str] | None, Option(metavar="KEY=A,B", help="Values to try of an option, a setting, load or fleet.")
    ] = None,
    repeats: o.Repeats = None,
    out: o.Out = o.DEFAULT_OUT,
    workers: o.Workers = None,
    dask: o.Dask = None,
    json: o.Json = False,
) -> None:
    """Replay every combination of policies, settings, loads and seeds, into one table."""
    from gpufleet.cli.terminal import print_json, progress_bar, say

    varied: dict[str, list[object]] = {}
    for key, values in o.pairs_of("--vary", vary, "load=0.7,0.9"):
        varied.setdefault(key, []).extend(value.strip() for value in values.split(";" if ";" in values else ","))
    how |= {"repeats": repeats, "workers": workers, "dask": dask}
    with progress_bar("Replaying") as progress:
        table = gpufleet.sweep(trace, fleet, policy, vary=varied, out=out, progress=progress, **how)
    if json:
        print_json({"version": 1, "rows": table.to_dicts()})
    else:
        say(f"Wrote {len(table):,} replays to {out / 'sweep.csv'}.")
