"""Which jobs a reader asks for. The same rules are applied to records in memory, and to the history in SQL."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpufleet.controller.records import JobRecord
from gpufleet.model.job import Job
from gpufleet.scheduler.jobs.queue import Entry

Listed = Entry | JobRecord


@dataclass(frozen=True)
class JobFilter:
    """Each word of `search` must be a job's whole id, user, team, cluster or node, or part of its name, in any case.

    A number is found in a name only whole. Names are private, so with a `reader` only that user's are searched.
    """

    user: str | None = None
    teams: tuple[str, ...] = ()
    cluster: str = ""
    node: str = ""
    search: str = ""
    reader: str | None = None

    @property
    def words(self) -> list[str]:
        return self.search.replace("\0", " ").lower().split()

    def select(
        self, jobs: Sequence[Listed], found: Sequence[int], records: Mapping[str, JobRecord], places: Container[str]
    ) -> Sequence[int]:
        """The positions in `found` whose jobs match. Finding a record is slow, so only `places` are sought there."""
        for test in self._tests(records, places):
            found = [position for position in found if test(jobs[position].job)]
        return found

    def _tests(self, records: Mapping[str, JobRecord], places: Container[str]) -> Iterator[Callable[[Job], bool]]:
        user, teams, cluster, node = self.user, set(self.teams), self.cluster, self.node
        if user is not None:
            yield lambda job: job.user == user
        if teams:
            yield lambda job: job.team in teams
        if cluster:
            yield lambda job: _places_of(records.get(job.id))[0] == cluster
        if node:
            yield lambda job: node in _places_of(records.get(job.id))[1:]
        for word in self.words:
            yield self._test_of_word(word, records if word in places else {})

    def _test_of_word(self, word: str, records: Mapping[str, JobRecord]) -> Callable[[Job], bool]:
        reader, whole_number = self.reader, re.compile(rf"(?<![0-9]){word}(?![0-9])") if _is_number(word) else None

        def test(job: Job) -> bool:
            is_in_name = word in job.name.lower() and (reader is None or reader == job.user)
            if is_in_name and (whole_number is None or whole_number.search(job.name)):
                return True
            if word in (job.id.lower(), job.user.lower(), job.team.lower()):
                return True
            return bool(records) and word in map(str.lower, _places_of(records.get(job.id)))

        return test

    def conditions(self) -> Iterator[tuple[str, Sequence[object]]]:
        """On the table `history`, each with its values. They use only what the index `history_search` holds."""
        if self.user is not None:
            yield "user = ?", [self.user]
        if self.teams:
            yield f"{field('team')} IN ({', '.join('?' * len(self.teams))})", self.teams
        if self.cluster:
            yield f"{field('cluster')} = ?", [self.cluster]
        if self.node:
            yield f"instr({field('seats')}, '\"node\":' || json_quote(?))", [self.node]
        for word in self.words:
            pattern, name = _in_any_case(word), field("name")
            whole = " OR ".join(f"{column} GLOB ?" for column in ("id", "user", field("team"), field("cluster")))
            # LIKE is much faster, so it first rules most rows out. It takes any character for one that is not English.
            part = "%" + re.sub("[^ -~]", "_", word) + "%"
            on_node = f"{field('seats')} LIKE ? AND {field('seats')} GLOB ?"
            named = f"{name} LIKE ? AND user = coalesce(?, user) AND ' ' || {name} || ' ' GLOB ?"
            in_name = f"*[^0-9]{word}[^0-9]*" if _is_number(word) else f"*{pattern}*"
            values = [*[pattern] * 4, part, f'*"node":"{pattern}"*', part, self.reader, in_name]
            yield f"({whole} OR {on_node} OR {named})", values


def field(name: str) -> str:
    """Of an ended job's view, written as in the index."""
    return f"json_extract(view, '$.{name}')"


def _is_number(word: str) -> bool:
    return word.isascii() and word.isdigit()


def _in_any_case(word: str) -> str:
    """As a GLOB pattern, since LIKE knows the cases of English letters alone."""
    cases = ({letter, letter.upper() if len(letter.upper()) == 1 else letter} for letter in word)
    return "".join(f"[{''.join(each)}]" if len(each) > 1 or each & set("*?[") else "".join(each) for each in cases)


def _places_of(record: JobRecord | None) -> list[str]:
    """Its cluster or cloud, and then its nodes."""
    if not record or not (run := record.real_run):
        return [record.cluster if record else ""]
    return [run.rental.quote.cloud.name if run.rental else record.cluster, *(task.node for task in run.tasks)]
