"""Which nodes meet a `--constraint`."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(r"[&,|()]|[^&,|()]+")


def is_about_each_node(constraint: str) -> bool:
    """Counts (`a*2`) and matching sets (`[a|b]`) are about the job's nodes together."""
    return not set(constraint) & set("*[]")


def meets(features: frozenset[str], constraint: str) -> bool:
    return _evaluate(iter(_TOKEN.findall(constraint)), features)


def _evaluate(tokens: Iterator[str], features: frozenset[str], nested: bool = False) -> bool:
    """As in Slurm, from left to right: `&` binds no tighter than `|`, and parentheses do not nest."""
    result, either = True, False
    for token in tokens:
        if token == ")":
            break
        if token in "&,|":
            either = token == "|"
        else:
            value = _evaluate(tokens, features, True) if token == "(" and not nested else token in features
            result = result or value if either else result and value
    return result
