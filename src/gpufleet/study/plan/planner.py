"""`gpufleet plan`: checks what was asked, runs the searches together, and writes what they found."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from gpufleet.formats.clouds.section import currency_code
from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet import fleet_as_yaml
from gpufleet.formats.output import Output, write_json
from gpufleet.formats.run import VERSION
from gpufleet.model.errors import InputError
from gpufleet.model.fleet import DEFAULT_CURRENCY, Fleet
from gpufleet.model.units import HOUR
from gpufleet.policy.presets import NONE
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import Options
from gpufleet.replay.speeds import only_type
from gpufleet.report.plan import render_plan
from gpufleet.study.inputs import (
    FleetLike,
    Settings,
    TraceLike,
    as_fleet,
    as_recipes,
    as_trace,
    check_names,
    input_files,
    listed,
)
from gpufleet.study.plan.batches import run_searches
from gpufleet.study.plan.demand import MONTH
from gpufleet.study.plan.goals import Goals
from gpufleet.study.plan.offers import Offer, OffersLike, as_offers
from gpufleet.study.plan.purchase import PurchaseSearch
from gpufleet.study.plan.resize import size_of
from gpufleet.study.plan.search import FewestNodesSearch
from gpufleet.study.plan.sizes import mix_found, mix_searches, size_found, size_searches
from gpufleet.study.repeats import interval_rank, repetitions
from gpufleet.study.runner import open_runner, part_of
from gpufleet.study.runner.resume_log import ResumeLog

_BEFORE_MIXES = 0.7  # of the work, usually


def plan(
    trace: TraceLike,
    fleet: FleetLike,
    goal: Mapping[str, float | str],
    policies: Sequence[PathLike] | None = None,
    *,
    buy: OffersLike | None = None,
    most_options: int = 100,
    growth: Sequence[float] = (),
    gpu_price: float | None = None,
    currency: str | None = None,
    repeats: int | None = 5,
    settings: Settings | None = None,
    out: PathLike | None = None,
    workers: int | None = None,
    dask: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Returns what `plan.json` holds. `growth` has further multiples of today's demand to plan for.

    With `buy`, such as `{"H100": 2.5, "A100": 1.2}` or a file of offers, it finds the cheapest nodes to add, under
    `auto` by default. Without, it finds the fewest nodes like the fleet's, under `fifo`, `easy` and `auto`. Then with
    `gpu_price`, what an owned GPU costs an hour, policies that rent also get their cheapest mix.
    """
    named = listed(policies) if policies is not None else ["fifo", "easy", "auto"] if buy is None else ["auto"]
    goals, recipes = Goals.of(goal), as_recipes(named, settings)
    jobs, given, growths = (
        as_trace(trace),
        _priced_in(currency, as_fleet(fleet)),
        sorted({1.0, *map(float, listed(growth))}),
    )
    if options.get("speeds") and not options.get("ran_on"):  # or it would change with the fleet
        options["ran_on"] = only_type(given)
    how = repetitions(options, repeats)
    check_names(recipes)
    _check(how[0], goals, given, growths)
    _check_prices(gpu_price, buy, most_options)
    offers = [] if buy is None else as_offers(buy, given)
    files = ["plan.json", "plan.html", *(f"fleet-for-{recipe.name}.yaml" for recipe in recipes)]
    inputs = [*input_files(jobs, given, named, how[0]), *([] if buy is None or isinstance(buy, Mapping) else [buy])]
    output = None if out is None else Output(out, files, inputs)

    sizes, purchases = list[FewestNodesSearch](), list[PurchaseSearch]()
    for x in growths:
        if offers:
            purchases += (PurchaseSearch(jobs, given, offers, each, how, goals, x, most_options) for each in recipes)
        else:
            sizes += size_searches(jobs, replace(given, clouds=(), spending_cap=None), recipes, how, goals, x)
    searches: list[FewestNodesSearch | PurchaseSearch] = [*sizes, *purchases]
    resume_log = ResumeLog(jobs, output.folder if output else None)
    renting = [each for each in sizes if given.clouds and each.recipe.steps["burst"] != NONE and gpu_price is not None]
    with open_runner(jobs, workers, dask) as runner:
        run_searches(searches, jobs, resume_log, runner, part_of(progress, 0.0, _BEFORE_MIXES if renting else 1.0))
        mixes = [mix_searches(each, jobs, given, gpu_price or 0.0) for each in renting]
        run_searches(list(chain(*mixes)), jobs, resume_log, runner, part_of(progress, _BEFORE_MIXES, 1.0))
    if progress:
        progress(1.0)

    found = {
        "version": VERSION,
        "goal": goals.limits,
        "repeats": len(how),
        "confidence": interval_rank(len(how))[1],
        "options": how[0].model_dump(mode="json"),
        "fleet": {"nodes": size_of(given), "gpus": given.gpus},
        "gpu_price": gpu_price,
        "currency": given.currency,
        "sizes": [size_found(each, gpu_price) for each in sizes],
        "mixes": [mix_found(each, jobs) for each in mixes],
        "offers": list(map(_offer_found, offers)),
        "purchases": [each.found() for each in purchases],
        "warnings": list(dict.fromkeys(_warnings(searches, given, gpu_price))),
    }
    if output:
        with output.writing() as scratch:
            write_json(found, scratch / "plan.json")
            (scratch / "plan.html").write_text(render_plan(found), encoding="utf-8")
            for each in searches:
                if each.growth == 1 and (answer := each.answer()):
                    text = fleet_as_yaml(each.cases(answer)[0].fleet)  # type: ignore[arg-type]  # it is its own answer
                    (scratch / f"fleet-for-{each.recipe.name}.yaml").write_text(text, encoding="utf-8")
        resume_log.discard()
    return found


def _check(options: Options, goals: Goals, fleet: Fleet, growths: list[float]) -> None:
    if options.failures:
        raise InputError("--failures names nodes, which a plan adds and removes. Use --node-mtbf.")
    if wrong := [x for x in growths if not 0.01 <= x <= 100]:
        raise InputError(f"--growth cannot be {wrong[0]:g}. Give a multiple of today's demand, such as 1.5.")
    if not size_of(fleet):
        raise InputError("The fleet has no GPUs, so there is no kind of node to plan with. Add some.")
    if not options.speeds and (gains := [key for key, limit in goals.limits.items() if limit < 0]):
        raise InputError(f"--goal {gains[0]} can be below 0 only with --speeds, when jobs gain on faster GPUs.")


def _check_prices(gpu_price: float | None, buy: OffersLike | None, most_options: int) -> None:
    if gpu_price is not None and not 0 <= gpu_price < math.inf:
        raise InputError(f"--gpu-price cannot be {gpu_price:g}. Give what one owned GPU costs an hour.")
    if gpu_price is not None and buy is not None:
        raise InputError("--buy gives each type's price, and keeps the nodes that you have. Leave --gpu-price out.")
    if most_options < 1:
        raise InputError(f"--most-options cannot be {most_options}. Give how many options may be tried, such as 100.")


def _priced_in(currency: str | None, fleet: Fleet) -> Fleet:
    """A size such as `16x8`, or a slurm.conf, has nowhere to name its currency."""
    try:
        code = fleet.currency if currency is None else currency_code(currency)
    except ValueError as error:
        raise InputError(f"--currency cannot be '{currency!s:.20}'. {error}.") from None
    if fleet.currency not in (DEFAULT_CURRENCY, code):
        raise InputError(f"The fleet's prices are in {fleet.currency}, and nothing is converted. Leave --currency out.")
    return replace(fleet, currency=code)


def _offer_found(offer: Offer) -> dict[str, Any]:
    return {
        "name": offer.name,
        "cluster": offer.cluster,
        "gpu_type": offer.node.gpu_type,
        "gpus": offer.node.gpus,
        "price": offer.price,
        "monthly_cost": offer.hourly * MONTH / HOUR,
    }


def _warnings(
    searches: Sequence[FewestNodesSearch | PurchaseSearch], fleet: Fleet, gpu_price: float | None
) -> Iterator[str]:
    for search in searches:
        largest: Any = max(search.seen)
        yield from (each for each in search.seen[largest][0]["warnings"] if "has no cloud" not in each)
        if isinstance(search, FewestNodesSearch):
            if fleet.clouds and gpu_price is None:
                yield "The fleet's clouds are left out. Give --gpu-price to find the cheapest mix with them."
            continue
        if fleet.clouds and search.recipe.steps["burst"] == NONE:
            yield f"{search.recipe.name} never rents, so its options leave the fleet's clouds out."
        if not search.repeats[0].speeds:
            yield "Every type of GPU is taken to be equally fast. Give --speeds to say how they differ."
