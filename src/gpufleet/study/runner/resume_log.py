"""Lets a sweep or a plan resume after an interruption."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from gpufleet.formats.files import read_bytes
from gpufleet.formats.output import append_line
from gpufleet.formats.run import Summary
from gpufleet.formats.trace import Trace
from gpufleet.replay.driver import Progress
from gpufleet.study.runner.calls import Runner, part_of
from gpufleet.study.runner.replays import ReplayCase, replayed, summary_of


class ResumeLog:
    """The summaries of finished replays, appended to a file as they finish, so that interrupted work can resume."""

    def __init__(self, trace: Trace, folder: Path | None) -> None:
        self._trace, self._path = trace, folder and folder / ".finished-replays.jsonl"
        self.known: dict[str, Summary] = {}
        self._inputs = hashlib.sha256(_code_checksum() + trace.jobs.hash_rows().to_numpy().tobytes())
        if self._path and self._path.is_file():
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # the header, or a line that the interruption cut short
                    key, summary = json.loads(line)
                    self.known[key] = summary

    def summaries(self, runner: Runner, cases: Sequence[ReplayCase], progress: Progress | None = None) -> list[Summary]:
        keys = [self.key(case) for case in cases]
        due = {key: case for key, case in zip(keys, cases, strict=True) if key not in self.known}
        self.check_writable()
        order, rest = list(due), part_of(progress, 1 - len(due) / len(cases), 1.0)
        for position, summary in replayed(runner, summary_of, self._trace, list(due.values()), rest):
            self.add(order[position], summary)
        return [self.known[key] for key in keys]

    def check_writable(self) -> None:
        """So that a file that is not ours, or cannot be written, is refused before any replay starts."""
        self._append("")

    def add(self, key: str, summary: Summary) -> None:
        self.known[key] = summary
        self._append(json.dumps([key, summary]))

    def discard(self) -> None:
        """Once the results are written."""
        if self._path:
            self._path.unlink(missing_ok=True)

    def key(self, case: ReplayCase) -> str:
        digest = self._inputs.copy()
        digest.update(repr(case).encode())
        for path in case.options.files:
            digest.update(read_bytes(path))
        return digest.hexdigest()

    def _append(self, line: str) -> None:
        if self._path:
            append_line(self._path, line)


def _code_checksum() -> bytes:
    """Of gpufleet and the installed stages, so that a resumed run never mixes in the results of other code."""
    specs = [find_spec(point.module) for point in entry_points(group="gpufleet.stages")]
    return _own_checksum() + _checksum_of(Path(spec.origin) for spec in specs if spec and spec.origin)


@cache
def _own_checksum() -> bytes:
    return _checksum_of(Path(__file__).parents[2].rglob("*.py"))


def _checksum_of(files: Iterable[Path]) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files) if file.is_file())).digest()
