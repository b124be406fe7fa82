"""How each kind of value in a site's rules is read and written. A `ValueError` carries advice."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gpufleet.model.slurm import Weights
from gpufleet.model.units import MINUTE
from gpufleet.translate.slurm.values import is_absent, parse_count, parse_duration, parse_memory

_MIB = 2**20
_MEMORY_UNITS = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2, "P": 1024**3}
_COUNTED = re.compile(r"cpu|mem|node|billing|gres/gpu(:.+)?")


class Kind(NamedTuple):
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str


class Key(NamedTuple):
    """One of Slurm's keys, and the field of the model that holds it."""

    name: str
    field: str
    kind: Kind
    aliases: tuple[str, ...] = ()


def is_unset(text: str) -> bool:
    """`sacctmgr` clears a value with -1."""
    return is_absent(text) or text.strip() == "-1"


def is_counted(tres: str) -> bool:
    """Whether the model knows how much of this TRES a job has."""
    return bool(_COUNTED.fullmatch(tres))


def pairs_in(text: str) -> list[tuple[str, str]]:
    """The names and values of `cpu=8,gres/gpu=2`."""
    items = [] if is_unset(text) else [item.strip().rpartition("=") for item in text.split(",") if item.strip()]
    if not all(name for name, _, _ in items):
        raise ValueError("Write resources as Slurm does, such as cpu=8,gres/gpu=2,mem=64G.")
    return [(name.strip().casefold(), value.strip()) for name, _, value in items]


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 2**32:
        raise ValueError("Write a number from 0 to 4294967295.")
    return value


def whole(text: str) -> int:
    if (value := number(text)) != int(value):
        raise ValueError("Write a whole number.")
    return int(value)


def _positive(text: str) -> int:
    if not (value := whole(text)):
        raise ValueError("Write a number above 0.")
    return value


def _length(text: str) -> float:
    if (seconds := parse_duration(text)) is None:
        raise ValueError("Write a length of time as Slurm does: [DD-[HH:]]MM:SS.")
    return seconds


def _period(text: str) -> float:
    if (seconds := _length(text)) < MINUTE:
        raise ValueError("Write a minute or more.")
    return seconds


def _show_time(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hour:02}:{minute:02}:{second:02}"


def _names(text: str) -> tuple[str, ...]:
    names = () if is_absent(text) or text.strip().casefold() == "all" else text.split(",")
    return tuple(name.strip() for name in names if name.strip())


def _amounts(text: str) -> Weights:
    return tuple(
        (name, parse_memory(value) / _MIB if name == "mem" else parse_count(value))
        for name, value in pairs_in(text)
        if is_counted(name) and not is_unset(value)
    )


def _show_amounts(amounts: Weights) -> str:
    return ",".join(f"{name}={_show_mebibytes(n) if name == 'mem' else round(n)}" for name, n in amounts)


def _show_mebibytes(amount: float) -> str:
    return f"{round(amount)}M" if amount % 1024 else f"{round(amount / 1024)}G"


def _weights(text: str) -> Weights:
    """`Mem=0.25G` is 0.25 for each GiB."""
    weights = []
    for name, value in pairs_in(text):
        unit = value[-1:].upper() if value[-1:].upper() in _MEMORY_UNITS else ""
        if is_counted(name):
            weights.append((name, number(value[: len(value) - len(unit)]) / _MEMORY_UNITS[unit]))
    return tuple(weights)


def _show_weights(weights: Weights, memory_unit: str = "") -> str:
    units = {"mem": memory_unit}
    return ",".join(f"{k}={n * _MEMORY_UNITS[units.get(k, '')]:.15g}{units.get(k, '')}" for k, n in weights)


def choice(yes: str, no: str) -> Kind:
    def parse(text: str) -> bool:
        word = {"true": "yes", "1": "yes", "false": "no", "0": "no"}.get(text.casefold(), text.casefold())
        if word not in (yes.casefold(), no.casefold()):
            raise ValueError(f"Write {yes} or {no}.")
        return word == yes.casefold()

    return Kind(parse, lambda value: yes if value else no)


def flags(*known: str) -> Kind:
    """Those of a list that the model acts on."""
    return Kind(
        lambda text: tuple(flag for flag in known if flag.casefold() in _names(text.casefold())),
        lambda names: ",".join(names) or "none",
    )


NAME = Kind(lambda text: "" if is_absent(text) else text)
NAMES = Kind(_names, ",".join)
YES_OR_NO = choice("YES", "NO")
WHOLE = Kind(whole)
POSITIVE = Kind(_positive)
INTERVAL = Kind(lambda text: -1 if text == "-1" else whole(text) or 1)
WHOLE_OR_NONE = Kind(lambda text: None if is_unset(text) else whole(text))
SHARES = Kind(
    lambda text: None if text.casefold() == "parent" else whole(text), lambda n: "parent" if n is None else str(n)
)
NUMBER = Kind(number, "{:.15g}".format)
LENGTH = Kind(_length, _show_time)
PERIOD = Kind(_period, _show_time)
TIME_OR_NONE = Kind(lambda text: None if is_unset(text) else parse_duration(text), _show_time)
WHOLE_MINUTES = Kind(lambda text: _positive(text) * MINUTE, lambda seconds: str(round(seconds / MINUTE)))
AMOUNTS = Kind(_amounts, _show_amounts)
PRIORITY_WEIGHTS = Kind(_weights, _show_weights)
BILLING_WEIGHTS = Kind(_weights, lambda weights: _show_weights(weights, "G"))
