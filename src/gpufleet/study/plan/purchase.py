"""Which nodes to add to a fleet, and whether to rent: each option is replayed, priced and described."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from gpufleet.formats.limits import MOST_NODES
from gpufleet.formats.run import Summary
from gpufleet.formats.trace import Trace
from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe
from gpufleet.model.units import HOUR
from gpufleet.policy.presets import NONE
from gpufleet.replay.options import Options
from gpufleet.study.plan.cheapest import CheapestOption, Option, Outcome
from gpufleet.study.plan.demand import MONTH, mean_duration, peak_nodes, span_of
from gpufleet.study.plan.goals import HIGH_END, Goals
from gpufleet.study.plan.offers import Offer
from gpufleet.study.plan.resize import size_of, with_nodes
from gpufleet.study.repeats import interval
from gpufleet.study.runner.replays import ReplayCase

_PEAKS = 4  # the search gives up at so many times the peak demand, since jobs last longer on slow nodes


class PurchaseSearch:
    """For one policy and one growth. Costs are for a month."""

    def __init__(
        self,
        trace: Trace,
        fleet: Fleet,
        offers: Sequence[Offer],
        recipe: Recipe,
        repeats: list[Options],
        goals: Goals,
        growth: float,
        most_options: int,
    ) -> None:
        self.fleet, self.offers, self.recipe, self.goals, self.growth = fleet, offers, recipe, goals, growth
        compress = repeats[0].compress * growth
        self.repeats = [each.model_copy(update={"compress": compress}) for each in repeats]
        self._budgets = goals.delay_budgets(mean_duration(trace), repeats[0])
        self.seen: dict[Option, list[Summary]] = {}
        may_rent = bool(fleet.clouds) and recipe.steps["burst"] != NONE
        self._months = span_of(trace, compress) / MONTH if may_rent else 1.0
        room = (MOST_NODES - len(fleet.nodes)) // len(offers)
        most = (min(each.most or room, room, _PEAKS * peak_nodes(trace, each.node.gpus, compress)) for each in offers)
        prices = [each.hourly * MONTH / HOUR for each in offers]
        self._search = CheapestOption(prices, tuple(most), max(size_of(fleet) // 8, 1), may_rent, most_options)
        self._batches = self._all_batches()

    def due(self) -> list[Option]:
        return next(self._batches, [])

    def guesses(self) -> list[Option]:
        return self._search.guesses

    def choices_left(self) -> int:
        return self._search.options_left()

    def cases(self, option: Option) -> list[ReplayCase]:
        """The repeats with each delay budget. Only an option that rents has more than one."""
        fleet = self._fleet_with(option)
        return [
            ReplayCase(fleet, self.recipe, options.model_copy(update={"delay_budget": budget}))
            for budget in (self._budgets if option.rents else self._budgets[:1])
            for options in self.repeats
        ]

    def answer(self) -> Option | None:
        return self._search.best()

    def _fleet_with(self, option: Option) -> Fleet:
        bought = zip(self.offers, option.counts, strict=True)
        fleet = with_nodes(self.fleet, [(offer.cluster, offer.node, count) for offer, count in bought])
        return fleet if option.rents else replace(fleet, clouds=(), spending_cap=None)

    def _all_batches(self) -> Iterator[list[Option]]:
        """The largest fleet comes first. It shows which jobs can run at all, and any fault in the inputs."""
        largest = Option(self._search.most)
        yield [largest]
        self.goals = replace(self.goals, rejected=self.seen[largest][0]["jobs"]["rejected"])
        self._judge([largest])
        for batch in self._search.batches():
            yield batch
            self._judge(batch)

    def _judge(self, options: list[Option]) -> None:
        for option in options:
            self.seen[option] = self._with_best_budget(self.seen[option])
            cost = median(self._costs(option)) if self.goals.met(self.seen[option]) else math.inf
            self._search.outcomes[option] = Outcome(cost, self.goals.met(self.seen[option], HIGH_END))

    def _with_best_budget(self, summaries: list[Summary]) -> list[Summary]:
        """The repeats that meet the goal with the lowest bill, or else those of the smallest budget."""
        count = len(self.repeats)
        by_budget = [summaries[first : first + count] for first in range(0, len(summaries), count)]
        return min(filter(self.goals.met, by_budget), key=_bill, default=by_budget[0])

    def _costs(self, option: Option) -> list[float]:
        nodes = sum(count * price for count, price in zip(option.counts, self._search.prices, strict=True))
        return [nodes + each["cloud_cost"] / self._months for each in self.seen[option]]

    def found(self) -> dict[str, Any]:
        """As `plan.json` has it."""
        search, best = self._search, self.answer()
        nothing = Option((0,) * len(self.offers))
        plain = [search.best(_only(index)) for index in range(len(self.offers))]
        if search.may_rent:
            plain.append(search.best(nothing._replace(rents=True).__eq__))
        others = {each for each in plain if each and each != best}
        instead_of = search.best(others.__contains__) if best != nothing else None
        surest = search.best(lambda option: search.outcomes[option].sure)
        mixes = search.best(lambda option: not option.rents), search.best(self._pays_a_cloud)
        shown = {*filter(None, [*plain, *mixes, best, surest])}
        saving = best and instead_of and search.outcomes[instead_of].cost - search.outcomes[best].cost
        return {
            "policy": self.recipe.name,
            "clairvoyant": self.recipe.clairvoyant or self.repeats[0].clairvoyant,
            "growth": self.growth,
            "best": best and self._described(best),
            "instead_of": instead_of and self._described(instead_of),
            "monthly_saving": saving,
            "saving_share": instead_of and saving and saving / search.outcomes[instead_of].cost,
            "surest": surest and self._described(surest),
            "today": self._described(nothing),
            "choices": self._cheapest_first(shown),
            "not_enough": [name for name, each in zip(self._plain_names(), plain, strict=False) if not each],
            "coverage": search.coverage().value,
            "tried": self._cheapest_first(set(self.seen)),
        }

    def _pays_a_cloud(self, option: Option) -> bool:
        return bool(_bill(self.seen[option]))

    def _plain_names(self) -> list[str | None]:
        """None stands for renting."""
        return [*(offer.name for offer in self.offers), None]

    def _cheapest_first(self, options: set[Option]) -> list[dict[str, Any]]:
        return [self._described(each) for each in sorted(options, key=lambda each: (median(self._costs(each)), each))]

    def _described(self, option: Option) -> dict[str, Any]:
        repeats, costs = self.seen[option], self._costs(option)
        bought = [(offer, count) for offer, count in zip(self.offers, option.counts, strict=True) if count]
        return {
            "nodes": {offer.name: count for offer, count in bought},
            "gpus": sum(offer.node.gpus * count for offer, count in bought),
            "rents": option.rents,
            "price": sum(offer.price * count for offer, count in bought),
            "monthly_cost": median(costs),
            "cost_interval": interval(costs),
            "monthly_cloud_cost": _bill(repeats) / self._months,
            "delay_budget": repeats[0]["delay_budget"] if option.rents else None,
            "repeats_that_meet_goal": sum(self.goals.met([each]) for each in repeats),
            **self.goals.figures(repeats),
        }


def _bill(repeats: list[Summary]) -> float:
    return float(median(each["cloud_cost"] for each in repeats))


def _only(offer: int) -> Callable[[Option], bool]:
    return lambda option: not option.rents and sum(option.counts) == option.counts[offer]
