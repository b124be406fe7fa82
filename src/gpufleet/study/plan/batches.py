"""Replays what the searches of a plan ask for. None waits for another, and idle cores replay what each may ask next.

A search sees only the results that it has asked for, so its answer does not depend on the number of cores.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from gpufleet.formats.run import Summary
from gpufleet.formats.trace import Trace
from gpufleet.model.errors import InputError
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import Options
from gpufleet.study.plan.guesses import in_turns
from gpufleet.study.runner.calls import Runner, Work
from gpufleet.study.runner.replays import Placed, ReplayCase, summary_of
from gpufleet.study.runner.resume_log import ResumeLog

_CHOICES_KEPT = 256


class Search(Protocol):
    """A choice is a fleet to try. `due` is asked once for each batch, after the last is in `seen`."""

    seen: dict[Any, list[Summary]]
    repeats: list[Options]

    def due(self) -> list[Any]: ...

    def guesses(self) -> Iterable[Any]:
        """The choices that may be due after this batch, the likeliest first."""

    def choices_left(self) -> int:
        """An estimate, this batch included."""

    def cases(self, choice: Any, /) -> list[ReplayCase]: ...


def run_searches(
    searches: Sequence[Search], trace: Trace, log: ResumeLog, runner: Runner, progress: Progress | None
) -> None:
    log.check_writable()
    batches = _Batches(searches, log, progress)
    for key, summary in runner.results(summary_of, trace, batches.work):
        log.add(key, summary)
        batches.advance()


class _Batches:
    """Searches are known by their positions."""

    def __init__(self, searches: Sequence[Search], log: ResumeLog, progress: Progress | None) -> None:
        self._searches, self._log, self._progress = searches, log, progress
        self._cases = lru_cache(_CHOICES_KEPT)(self._keyed_cases)
        self.work = Work[Placed]({}, self._tell, self._guesses)
        self._asked, self._share = 0, 0.0  # replays, and what `progress` was last told
        self._later = [0] * len(searches)  # the replays that each expects after its batch
        self._batches = [self._next_batch(at) for at in range(len(searches))]
        self.advance()

    def advance(self) -> None:
        """Give each search its batch if that is complete, and take its next."""
        known = self._log.known
        for at, search in enumerate(self._searches):
            while (batch := self._batches[at]) and all(key in known for keys in batch.values() for key in keys):
                search.seen |= {choice: [known[key] for key in keys] for choice, keys in batch.items()}
                self._batches[at] = self._next_batch(at)

    def _next_batch(self, at: int) -> dict[Any, list[str]]:
        search = self._searches[at]
        batch = {choice: self._cases(at, choice) for choice in search.due()}
        self.work.needed |= (each for cases in batch.values() for each in cases if each[0] not in self._log.known)
        self._asked += sum(map(len, batch.values()))
        self._later[at] = max(search.choices_left() - len(batch), 0) * len(search.repeats) if batch else 0
        return {choice: [key for key, _ in cases] for choice, cases in batch.items()}

    def _guesses(self) -> Iterator[tuple[str, Placed]]:
        def of_search(at: int) -> Iterator[tuple[int, Any]]:
            search = self._searches[at]
            return ((at, choice) for choice in search.guesses() if choice not in search.seen)

        for at, choice in in_turns(*(of_search(at) for at, batch in enumerate(self._batches) if batch)):
            with suppress(InputError):  # a fleet that cannot be built is an error only once it is due
                for key, case in self._cases(at, choice):
                    if key not in self._log.known and key not in self.work.needed:
                        yield key, case

    def _keyed_cases(self, at: int, choice: Any) -> list[tuple[str, Placed]]:
        return [(self._log.key(case), (case, Path.cwd())) for case in self._searches[at].cases(choice)]

    def _tell(self, unfinished: float) -> None:
        if self._progress:
            self._share = max(self._share, (self._asked - unfinished) / (self._asked + sum(self._later) + 1))
            self._progress(self._share)
