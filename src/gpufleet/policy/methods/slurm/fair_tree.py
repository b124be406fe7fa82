"""Fair Tree: if an account has used less of its share than a sibling, all its users rank above all the sibling's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from gpufleet.model.slurm import Association

Key = tuple[str, str, str]
"""An association's account, user and partition."""


class FairTree:
    def __init__(self) -> None:
        self._children: defaultdict[Key, list[Association]] = defaultdict(list)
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
                self._children[kept[position + 1].key].append(each)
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
        levels = [(level, child) for account in accounts for level, child in self._levels(account, usage)]
        levels.sort(key=itemgetter(0), reverse=True)
        for _, group in groupby(levels, itemgetter(0)):
            tied = [child for _, child in group]
            before = len(factors)
            factors.update((child.key, rank / self._users) for child in tied if child.user)
            self._rank([child.key for child in tied if not child.user], usage, factors, rank)
            if len(factors) > before:
                rank = self._users - len(factors)

    def _levels(self, account: Key, usage: Mapping[Key, float]) -> Iterable[tuple[float, Association]]:
        """Each child's part of its siblings' shares over its part of their usage, which Slurm calls Level FS."""
        children = self._children[account]
        shares, total = sum(child.shares or 0 for child in children), usage.get(account, 0.0)
        for child in children:
            if child.shares == 0:
                yield 0.0, child
            elif child.shares is None or not (used := usage.get(child.key)):
                yield math.inf, child
            else:
                yield child.shares / shares * total / used, child
