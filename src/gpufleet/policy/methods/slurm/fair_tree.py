"""Fair Tree: if an account has used less of its share than a sibling, all its users rank above all the sibling's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpufleet.model.slurm import Association

Key = tuple[str, str, str]
"""An association's account, user and partition."""


class FairTree:
    def __init__(self) -> None:
        self._children: defaultdict[Key, list[tuple[Key, int | None]]] = defaultdict(list)  # with their shares
        self._above: dict[Key, list[Key]] = {}  # the accounts above each association, the nearest first
        self._root: Key = ("", "", "")
        self._users = 0

    def add(self, chain: Sequence[Association]) -> bool:
        """A user's association and the accounts above it, up to the root. Returns whether the user is new.

        An account with `Fairshare=parent` is left out, so that its children share among its siblings.
        """
        if chain[0].key in self._above:
            return False
        kept = [chain[0], *(each for each in chain[1:-1] if each.shares is not None), chain[-1]]
        self._root, self._users = kept[-1].key, self._users + 1
        for position, each in enumerate(kept[:-1]):
            if each.key not in self._above:
                self._above[each.key] = [above.key for above in kept[position + 1 :]]
                self._children[kept[position + 1].key].append((each.key, each.shares))
        return True

    def factors(self, usage: Mapping[Key, float]) -> dict[Key, float]:
        """Each user's rank over the number of users, from what each has used. The first has 1."""
        totals = defaultdict(float, usage)
        for key, used in usage.items():
            for account in self._above.get(key, ()):
                totals[account] += used
        factors: dict[Key, float] = {}
        self._rank([self._root], totals, factors, self._users)
        return factors

    def _rank(self, accounts: Iterable[Key], usage: Mapping[Key, float], factors: dict[Key, float], rank: int) -> None:
        """Rank the users below these tied accounts. The first gets `rank`, and users who tie get the same."""
        by_level: dict[float, list[Key]] = {}
        for account in accounts:
            children, total = self._children[account], usage.get(account, 0.0)
            all_shares = sum([shares or 0 for _, shares in children])
            for key, shares in children:
                by_level.setdefault(_level(shares, all_shares, usage.get(key, 0.0), total), []).append(key)
        for level in sorted(by_level, reverse=True):
            below = []
            for key in by_level[level]:
                if key in self._children:
                    below.append(key)
                else:
                    factors[key] = rank / self._users
            if below:
                self._rank(below, usage, factors, rank)
            rank = self._users - len(factors)


def _level(shares: int | None, all_shares: int, used: float, all_used: float) -> float:
    """An association's part of its siblings' shares over its part of their usage, which Slurm calls Level FS."""
    if shares == 0:
        return 0.0
    return shares / all_shares * all_used / used if shares and used else math.inf
