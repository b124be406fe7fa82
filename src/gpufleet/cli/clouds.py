"""The commands about renting: train and optimum."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import gpufleet
from gpufleet.cli import options as o


@o.taking(trace=o.trace)
def train(
    trace: Any,
    fleet: o.Fleet,
    out: Annotated[Path, Option(metavar="FILE", help="The policy file to write.")] = Path("placer.yaml"),
    rounds: Annotated[int, Option(metavar="N", help="Steps of learning, each from two replays.")] = 30,
    holdout: Annotated[float, Option(metavar="F", help="The last share of the jobs, kept for judging.")] = 0.4,
    delay_budget: o.DelayBudget = 0.05,
    clairvoyant: o.Clairvoyant = False,
    workers: o.Workers = None,
    seed: o.Seed = 0,
    settings: o.Set = None,
    json: o.Json = False,
) -> None:
    """Train lhrs's placer, and judge it on later jobs."""
    from gpufleet.cli.terminal import print_json, print_table, progress_bar, say
    from gpufleet.report.wording import money

    with progress_bar("Training") as progress:
        found = gpufleet.train(
            trace,
            fleet,
            out,
            rounds=rounds,
            holdout=holdout,
            settings=o.settings_of(settings),
            workers=workers,
            progress=progress,
            delay_budget=delay_budget,
            clairvoyant=clairvoyant,
            seed=seed,
        )
    if json:
        print_json(found)
        return
    verdict = "beats" if found["learned"]["score"] > found["rule"]["score"] else "does not beat"
    told = ", both told the durations" if clairvoyant else ""
    say(f"On the last {found['jobs']['judged_on']:,} jobs, which it never saw, the placer {verdict} the rule{told}.")
    layout = {"delay_share": ".2%", "utilization": ".1%", "score": ".4f"}
    rows = [
        [
            name,
            money(found[name]["cloud_cost"], found["currency"]),
            *(format(found[name][key], spec) for key, spec in layout.items()),
        ]
        for name in ("rule", "learned")
    ]
    print_table(["Medians of five", "Cloud cost", "Delay / duration", "Used", "Score"], rows)
    say(f"Use it with --policy {out}")


@o.taking(trace=o.trace)
def optimum(
    trace: Any,
    fleet: o.Fleet,
    delay_budget: o.DelayBudget = 0.05,
    time_limit: Annotated[float, Option(metavar="S", help="How long the solver may take.")] = 60,
    json: o.Json = False,
) -> None:
    """Find the least cloud bill in hindsight, for a small case."""
    from gpufleet.cli.terminal import print_json, progress_bar, say
    from gpufleet.report.wording import money

    with progress_bar("Solving", at_most=time_limit):
        found = gpufleet.optimum(trace, fleet, delay_budget=delay_budget, time_limit=time_limit)
    if json:
        print_json(found)
        return
    cost, least = (money(found[key], found["currency"]) for key in ("cloud_cost", "lower_bound"))
    proof = "None pays less." if found["proven"] else f"Time ran out; none pays under {least}."
    say(f"The best schedule found pays {cost}, at a delay of {found['delay_share']:.2%}. {proof}")
