"""What all Kubernetes objects have in common: quantities, labels and annotations."""

import re
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

Object = Mapping[str, Any]

MILLI = 1000
"""Amounts of resources are counted in thousandths."""

QUANTITY = re.compile(r"([+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE]))?")
_SUFFIXES = {f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", 1)} | {
    letter: Fraction(1000) ** power for power, letter in enumerate("num kMGTPE", -3)
}


@lru_cache(maxsize=4096)
def parse_quantity(quantity: str | float) -> Fraction:
    """`500m`, `64Gi`, `1e3` and the like, exactly. Unlike in a fleet file, `1G` is a thousand million."""
    if not (match := QUANTITY.fullmatch(str(quantity))):
        raise ValueError(f"'{quantity!s:.40}' is not a quantity. Write one such as 500m or 64Gi.")
    return Fraction(match[1]) * Fraction(10) ** int(match[2] or 0) * _SUFFIXES.get(match[3], 1)


def annotations_of(raw: Object) -> dict[str, str]:
    """The object's annotations and labels together, since every setting that gpufleet reads may be either."""
    metadata = raw.get("metadata") or {}
    return {**(metadata.get("annotations") or {}), **(metadata.get("labels") or {})}


def whole_number(annotations: Mapping[str, str], key: str, allow_zero: bool = False) -> int | None:
    if key not in annotations:
        return None
    if not (re.fullmatch(r"[0-9]{1,15}", str(annotations[key])) and (allow_zero or int(annotations[key]))):
        raise ValueError(f"{key} is '{annotations[key]!s:.40}'. Write a whole number above 0.")
    return int(annotations[key])
