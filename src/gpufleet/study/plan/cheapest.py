"""Finds the cheapest numbers of nodes to buy, by asking for as few options to be tried as it can."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from heapq import nsmallest
from itertools import chain, islice, zip_longest
from operator import le
from typing import NamedTuple

from gpufleet.study.plan.guesses import halvings, in_turns

Counts = tuple[int, ...]
"""Nodes of each offer."""

_AT_ONCE = 4  # options in a batch, for the workers to share
_MOST_GUESSES = 128
_MOST_LISTED = 20_000  # options, of which a few are then chosen to be tried


class Option(NamedTuple):
    counts: Counts
    rents: bool = False


class Outcome(NamedTuple):
    """`cost` is infinite if the median repeat misses the goal. It is `sure` if the repeats' whole interval meets it."""

    cost: float
    sure: bool


class Coverage(StrEnum):
    """What is known of the options that could be cheaper than the answer."""

    ALL = "all"  # each was tried
    LARGEST = "largest"  # each was tried, or has fewer nodes of every kind than one that missed the goal
    SOME = "some"


class _Step(NamedTuple):
    batch: list[Option]
    guesses: Iterable[Option] = ()  # at the batches after it, the likeliest first


_Steps = Iterator[_Step]


@dataclass
class CheapestOption:
    """The caller puts each batch of `batches` into `outcomes` before it asks for the next.

    Each offer alone, and then renting, are always searched. Mixes are tried until `most_options` have been.
    """

    prices: Sequence[float]  # of a node
    most: Counts
    first_step: int
    may_rent: bool
    most_options: int
    outcomes: dict[Option, Outcome] = field(default_factory=dict, init=False)
    guesses: list[Option] = field(init=False)  # at what comes after the present batch

    def __post_init__(self) -> None:
        self.guesses = list(chain(*next(self._search())))

    def batches(self) -> Iterator[list[Option]]:
        for step in self._search():
            if batch := [each for each in dict.fromkeys(step.batch) if each not in self.outcomes]:
                self.guesses = list(islice(step.guesses, _MOST_GUESSES))
                yield batch

    def options_left(self) -> int:
        """Those that could still be cheaper, up to the limit. The search often ends sooner."""
        return sum(1 for _ in islice(self._untried(), max(self._left(), 0)))

    def best(self, among: Callable[[Option], bool] = lambda option: True) -> Option | None:
        met = [option for option, outcome in self.outcomes.items() if outcome.cost < math.inf and among(option)]
        return min(met, key=lambda each: (round(self.outcomes[each].cost, 6), each.rents, each.counts), default=None)

    def coverage(self) -> Coverage:
        untried = list(islice(self._untried(), _MOST_LISTED))
        if not untried:
            return Coverage.ALL
        cheaper = list(islice(self._largest_within(self._bound(), 1), _MOST_LISTED))
        if self.may_rent or len(cheaper) == _MOST_LISTED or not all(map(self._is_ruled_out, cheaper)):
            return Coverage.SOME
        return Coverage.LARGEST

    def _search(self) -> _Steps:
        nothing = (0,) * len(self.prices)
        offers = range(len(nothing))
        first_steps = [next(self._grow(nothing, [index], self._meets)).batch[0] for index in offers]
        yield _Step([Option(nothing), *[Option(nothing, True)] * self.may_rent], first_steps)
        if self._meets(Option(nothing)):
            return
        yield from _side_by_side(self._grow(nothing, [index], self._meets) for index in offers)
        if not self.best(lambda option: not option.rents and sum(map(bool, option.counts)) == 1):
            yield from self._grow(nothing, offers, self._meets)
            if together := self.best(lambda option: not option.rents):
                yield from self._trim(together.counts)
        if self.may_rent:
            yield from self._trade_nodes_for_rent()
        yield from self._mix()
        yield from self._try_the_rest()
        yield from self._make_sure()

    def _grow(self, start: Counts, offers: Iterable[int], is_enough: Callable[[Option], bool]) -> _Steps:
        """Add as many of each of these offers as is enough, where one fewer is not. `start` is not enough."""
        grown = set(offers)

        def after(more: int) -> Option:
            return Option(tuple(min(n + more * (at in grown), self.most[at]) for at, n in enumerate(start)))

        def step(too_few: int, enough: int) -> _Step:
            doubled = (min(enough << times, most) for times in range(1, most.bit_length() + 1))
            return _Step([after(enough)], map(after, in_turns(doubled, halvings(too_few, enough))))

        too_few, most = 0, max(self.most[at] - start[at] for at in grown)
        enough = min(1 if any(start) else self.first_step, most)
        yield step(too_few, enough)
        while not is_enough(after(enough)):
            if enough == most:
                return
            too_few, enough = enough, min(2 * enough, most)
            yield step(too_few, enough)
        yield from _bisect(after, too_few, enough, is_enough)

    def _mix(self) -> _Steps:
        """Try the largest options that cost less than the best so far: in coarse steps first, and near the best."""
        step = 1 << max(max(map(self._most_within, range(len(self.prices)))).bit_length() - 2, 0)
        while step and self._left() > 0:
            best = self.best(lambda option: not option.rents)
            near = best.counts if best else self.most
            largest = islice(self._largest_within(self._bound(), step), _MOST_LISTED)
            if not (open_options := [counts for counts in largest if not self._is_ruled_out(counts)]):
                step //= 2
                continue
            option, *others = map(Option, nsmallest(_MOST_GUESSES, open_options, partial(math.dist, near)))
            yield _Step([option], others)
            if self._meets(option):
                yield from self._trim(option.counts)

    def _trim(self, counts: Counts) -> _Steps:
        """Leave out the nodes that an option does not need, the dearest first."""
        for index in sorted(range(len(counts)), key=self.prices.__getitem__, reverse=True):

            def with_count(count: int, counts: Counts = counts, index: int = index) -> Option:
                return Option((*counts[:index], count, *counts[index + 1 :]))

            enough, step = counts[index], 1
            while enough:
                too_few = max(enough - step, 0)
                guesses = in_turns([max(too_few - 2 * step, 0)], halvings(too_few, enough))
                yield _Step([with_count(too_few)], map(with_count, guesses))
                if not self._meets(with_count(too_few)):
                    yield from _bisect(with_count, too_few, enough, self._meets)
                    break
                enough, step = too_few, 2 * step
            counts = next(each for each in map(with_count, range(enough + 1)) if self._meets(each)).counts

    def _trade_nodes_for_rent(self) -> _Steps:
        """The cloud's bill is known only from a replay, so this moves to the cheapest neighbour, in shrinking steps."""
        owned = self.best(lambda option: not option.rents)
        start = owned.counts if owned else self.most
        step = max(max(start) // 4, 1)
        first = [Option(start, True), Option(tuple(count // 2 for count in start), True)]
        yield _Step(first, in_turns(*(self._neighbours(each, step) for each in first)))
        while step and (here := self.best(lambda option: option.rents)):
            near = [
                each for each in self._neighbours(here, step) if self._price(each.counts) < self.outcomes[here].cost
            ]
            yield _Step(near, in_turns(self._neighbours(here, step // 2), *(self._neighbours(n, step) for n in near)))
            if self.best(lambda option: option.rents) == here:
                step //= 2

    def _neighbours(self, option: Option, step: int) -> list[Option]:
        return [
            Option((*option.counts[:at], count, *option.counts[at + 1 :]), option.rents)
            for at, now in enumerate(option.counts)
            for count in (max(now - step, 0), min(now + step, self.most[at]))
        ]

    def _try_the_rest(self) -> _Steps:
        """More nodes can do worse, by luck or because jobs land on slow ones. So a small case is tried in full."""
        while 0 < len(untried := list(islice(self._untried(), max(self._left(), 0) + 1))) <= self._left():
            untried.sort(key=lambda option: self._price(option.counts))
            yield _Step(untried[:_AT_ONCE], untried[_AT_ONCE:])

    def _make_sure(self) -> _Steps:
        """Look for a slightly larger purchase that also meets the goal in the worse repeats."""
        if (best := self.best()) and not best.rents and not self.outcomes[best].sure:
            most_spent = max(range(len(self.prices)), key=lambda at: best.counts[at] * self.prices[at])
            yield from self._grow(best.counts, [most_spent], lambda option: self.outcomes[option].sure)

    def _untried(self) -> Iterator[Option]:
        """Those whose nodes alone cost less than the best option."""
        for counts in self._within(self._bound(), len(self.prices), 1):
            for option in (Option(counts), *[Option(counts, True)] * self.may_rent):
                if option not in self.outcomes:
                    yield option

    def _within(self, bound: float, offers: int, step: int) -> Iterator[Counts]:
        """The counts of the first so many offers, in these steps, that cost less than `bound`."""
        if not offers:
            yield from [()] * (bound > 0)
            return
        for head in self._within(bound, offers - 1, step):
            for count in range(0, self._most_within(offers - 1, bound - self._price(head)) + 1, step):
                yield (*head, count)

    def _largest_within(self, bound: float, step: int) -> Iterator[Counts]:
        """Each spends what is left on the last offer, and then on the others."""
        for head in self._within(bound, len(self.prices) - 1, step):
            counts = [*head, 0]
            for at in reversed(range(len(counts))):
                counts[at] = max(
                    counts[at], self._most_within(at, bound - self._price(counts) + counts[at] * self.prices[at])
                )
            yield tuple(counts)

    def _most_within(self, offer: int, bound: float | None = None) -> int:
        affordable = (self._bound() if bound is None else bound) / self.prices[offer]
        return self.most[offer] if affordable > self.most[offer] else math.ceil(affordable) - 1

    def _is_ruled_out(self, counts: Counts) -> bool:
        return Option(counts) in self.outcomes or _has_fewer_than_a_miss(counts, self.outcomes)

    def _meets(self, option: Option) -> bool:
        return option in self.outcomes and self.outcomes[option].cost < math.inf

    def _bound(self) -> float:
        """A little under the best cost, so that rounding does not make an option cheaper than itself."""
        return self.outcomes[best].cost * (1 - 1e-9) if (best := self.best()) else math.inf

    def _price(self, counts: Sequence[int]) -> float:
        return sum(count * price for count, price in zip(counts, self.prices, strict=False))

    def _left(self) -> int:
        return self.most_options - len(self.outcomes)


def _has_fewer_than_a_miss(counts: Counts, outcomes: Mapping[Option, Outcome]) -> bool:
    """Of the same kinds, since a kind that slows jobs down can be why the larger option missed."""
    kinds = list(map(bool, counts))
    return any(
        outcome.cost == math.inf and all(map(le, counts, option.counts)) and list(map(bool, option.counts)) == kinds
        for option, outcome in outcomes.items()
        if not option.rents
    )


def _side_by_side(searches: Iterable[_Steps]) -> _Steps:
    """For searches of which none depends on another's outcomes."""
    for turn in zip_longest(*searches, fillvalue=_Step([])):
        yield _Step([each for step in turn for each in step.batch], in_turns(*(step.guesses for step in turn)))


def _bisect(option: Callable[[int], Option], too_few: int, enough: int, is_enough: Callable[[Option], bool]) -> _Steps:
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        yield _Step([option(middle)], map(option, halvings(too_few, enough)))
        too_few, enough = (too_few, middle) if is_enough(option(middle)) else (middle, enough)
