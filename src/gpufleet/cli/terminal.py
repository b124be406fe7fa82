"""Printing. Results go to standard output; progress and warnings go to standard error."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.table import Table
from rich.text import Text

_PIPE_WIDTH = 200
_LONGEST_LIMIT = 1e9  # seconds; a longer one is as good as none


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """The first `text_columns` are set to the left, and the others to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print("", table, "")


@contextmanager
def progress_bar(title: str, then: str = "", at_most: float = math.inf) -> Iterator[Callable[[float], None]]:
    """A bar that shows only on a terminal, and goes when the work is done. It is told the share that is done.

    While that is not known, it shows only the time so far, or what is left of `at_most` seconds. Once the share is 1,
    it begins again for the step named `then`.
    """
    columns = TextColumn("{task.description}"), BarColumn(), _Times(at_most)
    hidden, console = not sys.stderr.isatty(), Console(stderr=True)
    bar = Progress(
        *columns, console=console, transient=True, disable=hidden, refresh_per_second=4, redirect_stdout=False
    )
    task = bar.add_task(title, total=None)

    def tell(share: float) -> None:
        nonlocal task, then
        if share >= 1 and then:
            bar.remove_task(task)
            task, then = bar.add_task(then, total=None), ""
        elif 0 < share < 1:
            bar.update(task, total=1.0, completed=share)

    with bar:
        yield tell


class _Times(ProgressColumn):
    """Rich's own time left comes from the last 30 s, and so vanishes during a long step."""

    def __init__(self, at_most: float) -> None:
        super().__init__()
        self._at_most = at_most

    def render(self, task: Task) -> Text:
        spent = task.elapsed or 0.0
        if 0 <= self._at_most < _LONGEST_LIMIT:
            return Text(f"at most {timedelta(seconds=math.ceil(max(self._at_most - spent, 0)))} left")
        if not task.total:
            return Text(f"{timedelta(seconds=int(spent))} so far")
        left = math.ceil(spent * (1 - task.completed) / task.completed)
        return Text(f"{task.completed:4.0%}  about {timedelta(seconds=left)} left")
