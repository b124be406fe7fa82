"""Prints tables as Markdown, and figures beside their targets."""

import operator

MISSES = []
_RELATIONS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge}


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(map(_cell, row))} |", flush=True)
    print()


def target(name, value, relation, bound):
    met = _RELATIONS[relation](value, bound)
    print(f"{'ok  ' if met else 'MISS'} {name}: {value:,.6g} {relation} {bound:,.6g}", flush=True)
    if not met:
        MISSES.append(name)


def _cell(value):
    return value if isinstance(value, str) else "" if value is None else f"{value:,.0f}"
