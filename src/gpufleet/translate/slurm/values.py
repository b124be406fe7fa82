"""The values that Slurm's commands print: TRES, GRES, durations, sizes and `scontrol` records."""

import re
from typing import NamedTuple

from gpufleet.model.units import DAY, HOUR, MINUTE, UNLIMITED

_ABSENT = {"", "(null)", "n/a", "none", "unknown", "unlimited", "infinite", "partition_limit", "invalid", "not_set"}
_AMOUNT = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)([KMGTP]?)", re.IGNORECASE)
_DURATION = re.compile(r"(?:(\d{1,9})-)?(\d{1,12})(?::(\d{1,9}))?(?::(\d{1,9}(?:\.\d{1,9})?))?")
_KEY = re.compile(r"(?:^|(?<=\s))([A-Z][\w/:]{0,60})=")
_DETAIL = re.compile(r"\([^()]*\)")  # sockets or indexes, with commas of their own
_YEAR = 365 * DAY


class Tres(NamedTuple):
    """Totals. `cpus` counts cores and `memory` bytes. `others` names the generic resources other than GPUs."""

    gpus: int = 0
    gpu_types: tuple[str, ...] = ()
    cpus: int = 0
    memory: int = 0
    nodes: int = 0
    others: tuple[str, ...] = ()
    shards: int = 0


def is_absent(text: str) -> bool:
    """Whether this is one of Slurm's many words for no value."""
    return text.strip().casefold() in _ABSENT


def parse_tres(text: str) -> Tres:
    """`cpu=8,gres/gpu:h100=2,gres/gpu=2,mem=64G,node=1`."""
    amounts = {}
    for item in [] if is_absent(text) else text.split(","):
        name, equals, amount = item.strip().rpartition("=")
        if not equals:
            raise ValueError("Write resources as Slurm does, such as cpu=8,gres/gpu=2,mem=64G.")
        amounts[name] = amount
    gpus, gpu_types = _count_of("gres/gpu", amounts)
    return Tres(
        gpus=gpus,
        gpu_types=gpu_types,
        cpus=parse_count(amounts.get("cpu", "0")),
        memory=parse_memory(amounts.get("mem", "0")),
        nodes=parse_count(amounts.get("node", "0")),
        others=tuple(
            name.removeprefix("gres/")
            for name in amounts
            if name.startswith("gres/") and name.partition(":")[0] not in ("gres/gpu", "gres/gpumem", "gres/gpuutil")
        ),
        shards=_count_of("gres/shard", amounts)[0],
    )


def _count_of(resource: str, amounts: dict[str, str]) -> tuple[int, tuple[str, ...]]:
    """The total and the types. The untyped count includes the typed ones, but not every site accounts for it."""
    typed = {name.partition(":")[2]: parse_count(n) for name, n in amounts.items() if name.startswith(f"{resource}:")}
    total = max(parse_count(amounts.get(resource, "0")), sum(typed.values()))
    return total, tuple(name for name, count in typed.items() if count)


def parse_gres(text: str, resource: str = "gpu") -> dict[str, int]:
    """The count of the resource for each type, which is blank if none is named.

    Reads a node's `gpu:h100:8(S:0-1),shard:64` and a job's `gres:gpu:2` or `gres/gpu:h100=2`.
    """
    gpus: dict[str, int] = {}
    for item in [] if is_absent(text) else _DETAIL.sub("", text).split(","):
        name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", item.strip()))
        if name.casefold() == resource:
            count = parse_count(rest.pop()) if rest and _AMOUNT.fullmatch(rest[-1]) else 1
            gpu_type = next((part for part in rest if part != "no_consume"), "")
            gpus[gpu_type] = gpus.get(gpu_type, 0) + count
    return gpus


def parse_count(text: str) -> int:
    """Slurm shortens 2048 to `2K`."""
    return _scaled(text, "", "Write a whole number.")


def parse_memory(text: str) -> int:
    """In bytes, from `64G`, `1.50T` or a bare number of mebibytes."""
    return _scaled(text, "M", "Write a size as Slurm does, such as 64G.")


def _scaled(text: str, bare_unit: str, advice: str) -> int:
    if not (amount := _AMOUNT.fullmatch(text.strip())):
        raise ValueError(advice)
    scaled: float = float(amount[1]) * 1024 ** ["", *"KMGTP"].index(amount[2].upper() or bare_unit)
    if scaled >= UNLIMITED:
        raise ValueError("That is too large. Check its unit.")
    return round(scaled)


def parse_duration(text: str) -> float | None:
    """Seconds, or None for `UNLIMITED` and the like. As in `sbatch --time`, a bare number is minutes."""
    if is_absent(text):
        return None
    if not (match := _DURATION.fullmatch(text.strip())):
        raise ValueError("Write a length of time as Slurm does: [DD-[HH:]]MM:SS.")
    days, *clock = match.groups()
    parts = [float(part) for part in clock if part is not None]
    units = (HOUR, MINUTE, 1.0) if days is not None or len(parts) == 3 else (MINUTE, 1.0)
    return int(days or 0) * DAY + sum(part * unit for part, unit in zip(parts, units, strict=False))


def time_limit(seconds: float | None) -> float | None:
    """A job's limit as Slurm shows it. Its backfill scheduler writes a year on each job that it starts without one."""
    return None if seconds == _YEAR else seconds


def parse_record(text: str) -> dict[str, str]:
    """One job, node or partition of `scontrol show`, on one line or several.

    Values are not quoted, so one ends where the next `Key=` begins. Text that a user wrote can imitate a key.
    The first value of a key is kept, which is safe only if the one free text comes last.
    """
    _, *parts = _KEY.split(text)
    record: dict[str, str] = {}
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        record.setdefault(key, value.strip())
    return record


def parse_records(text: str, first_key: str) -> list[dict[str, str]]:
    """Every record that begins a line with `first_key`, such as `NodeName` or `JobId`."""
    return [parse_record(each) for each in re.split(rf"(?m)^(?={re.escape(first_key)}=)", text)[1:]]
