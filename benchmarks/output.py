"""Prints tables as Markdown, and figures beside their targets."""

import operator
import subprocess
import sys
import time
import traceback
from contextlib import contextmanager

MISSES, FAILURES, SKIPS = [], [], []
MET, MISSED = "Met. ", "Missed. "
_RELATIONS = {"<=": (operator.le, "at most"), "<": (operator.lt, "under"), ">=": (operator.ge, "at least")}


class CannotRunError(Exception):
    """This machine lacks something that a section needs."""


@contextmanager
def section(name):
    """An error ends only this section, since a whole run takes hours."""
    print(f"\n## {name}", flush=True)
    began, outcome = time.monotonic(), "took"
    try:
        yield
    except CannotRunError as reason:
        print(reason)
        SKIPS.append(name)
        outcome = "SKIPPED after"
    except Exception as error:
        traceback.print_exc(file=sys.stdout)
        if isinstance(error, subprocess.CalledProcessError) and error.stderr:
            print(error.stderr if isinstance(error.stderr, str) else error.stderr.decode(errors="replace"))
        FAILURES.append(name)
        outcome = "FAILED after"
    print(f"Section {name} {outcome} {time.monotonic() - began:,.0f} s", flush=True)


def finish():
    print()
    for title, names in ("Sections that failed", FAILURES), ("Sections skipped", SKIPS), ("Targets missed", MISSES):
        print(f"{title}: {'; '.join(names) or 'none'}")
    sys.exit(bool(FAILURES or SKIPS or MISSES))


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)
    print()


def span(values):
    return f"{min(values):,.0f} to {max(values):,.0f}"


def target(name, value, relation, bound):
    holds, words = _RELATIONS[relation]
    met = holds(value, bound)
    print(f"{MET if met else MISSED}{name}: {_number(value)} (target: {words} {_number(bound)})", flush=True)
    if not met:
        MISSES.append(name)


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _cell(value):
    return value if isinstance(value, str) else "" if value is None else f"{value:,.0f}"
