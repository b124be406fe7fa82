"""Measures how a command's speed grows with its share of a GPU."""

import math
import os
import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from gpufleet.chip.model.workload import Curve
from gpufleet.formats.chip.profiles import write_profiles
from gpufleet.formats.files import PathLike
from gpufleet.formats.output import Output
from gpufleet.formats.quantities import parse_bytes, parse_number, parse_seconds
from gpufleet.model.errors import InputError
from gpufleet.model.units import GPU
from gpufleet.replay.driver import Progress

SHARES = (0.125, 0.25, 0.5, 0.75, 1.0)
_MOST_RUNS = 1000


def profile(
    command: Sequence[PathLike],
    out: PathLike | None = None,
    *,
    name: str = "",
    shares: Sequence[float] = SHARES,
    speed: str = "",
    latency: str = "",
    memory: int | str | None = None,
    repeats: int = 1,
    device: str = "",
    gpu_type: str = "",
    on_run: Callable[[float], object] = lambda share: None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Run the command to its end on each share of an idle GPU, as the service would, and write its profile to `out`.

    `speed` and `latency` are regular expressions that find those in its output. Without `speed`, its runs are timed.
    `gpu_type` declares a GPU that NVML does not find. `on_run` is told each share as its run begins.
    """
    if os.name != "posix" or not (find_spec("psutil") and find_spec("pynvml")):
        raise InputError('Profiling needs Linux and an extra. In the project\'s folder, run: pip install ".[serve]"')
    from gpufleet.backends.local.trials import trials_on

    words = [os.fspath(word) for word in ([command] if isinstance(command, str | os.PathLike) else command)]
    if not words or not words[0]:
        raise InputError("There is nothing to profile. Give a command after --.")
    name, parts = name.strip() or Path(words[0]).stem, _thousandths(shares, repeats)
    speed_in, latency_in = _pattern("--speed", speed), _pattern("--latency", latency)
    stated, path = _bytes(memory), Path(out or re.sub(r"[^\w.-]", "_", name) + ".csv")
    output = Output(path.parent, [path.name], kind="profile")

    speeds, latencies, peak = list[float](), list[float](), 0
    begun, in_all = count(), len(parts) * repeats + (not speed_in)

    def begin(share: float) -> None:
        on_run(share)
        if progress:
            progress(next(begun) / in_all)

    with trials_on(device, gpu_type) as trials:
        if not speed_in:  # the first run also fills caches, which would count against its share
            begin(1.0)
            trials.run(words, GPU)
        for part in parts:
            runs = []
            for _ in range(repeats):
                begin(part / GPU)
                runs.append(trials.run(words, part))
            peak = max(peak, *(run.memory for run in runs))
            found = (_number_in(run.output, speed_in, parse_number) if speed_in else 1 / run.seconds for run in runs)
            speeds.append(median(found))
            if latency_in:
                latencies.append(median(_number_in(run.output, latency_in, parse_seconds) for run in runs))
        gpu = trials.gpu

    curve = Curve(name, tuple(p / GPU for p in parts), tuple(speeds), stated or peak, latencies=tuple(latencies))
    with output.writing() as scratch:
        write_profiles([curve], scratch / path.name)
    return {
        "name": name,
        "file": str(path),
        "gpu": gpu.type,
        "shares": list(curve.shares),
        "speeds": speeds,
        "latencies": latencies,
        "memory": curve.memory,
        "warnings": _warnings(curve, declared=not gpu.real),
    }


def _thousandths(shares: Sequence[float], repeats: int) -> list[int]:
    """The whole GPU is always among them, since speeds are relative to it."""
    for share in shares:
        if not 1 / GPU <= share <= 1:
            raise InputError(f"--shares cannot have {share:g}. Give numbers from 0.001 to 1, such as 0.25,0.5,1.")
    if len(parts := sorted({GPU, *(round(share * GPU) for share in shares)})) < 2:
        raise InputError("--shares needs one below 1, since a curve has two points or more.")
    if not 1 <= repeats <= _MOST_RUNS:
        raise InputError(f"--repeats cannot be {repeats}. Give a number from 1 to {_MOST_RUNS}.")
    return parts


def _bytes(memory: int | str | None) -> int:
    try:
        size = parse_bytes(memory) if isinstance(memory, str) else memory or 0
        if not 0 <= size < math.inf:
            raise ValueError("Write a size such as 12Gi.")
    except ValueError as error:
        raise InputError(f"--memory cannot be '{memory}'. {error}") from None
    return round(size)


def _pattern(option: str, text: str) -> re.Pattern[str] | None:
    try:
        pattern = re.compile(text, re.MULTILINE)
    except re.error as error:
        raise InputError(f"{option} is not a regular expression: {error}.") from None
    if text and pattern.groups != 1:
        raise InputError(f"{option} needs one pair of parentheses around the number, as in '([0-9.]+) it/s'.")
    return pattern if text else None


def _number_in(output: str, pattern: re.Pattern[str], parse: Callable[[str], float]) -> float:
    """From the last match, since earlier ones are slowed by the start."""
    if not (matches := pattern.findall(output)):
        raise InputError(f"The command printed nothing that matches '{pattern.pattern}'. It ended: {output[-200:]!r}")
    try:
        if 0 < (number := parse(matches[-1])) < math.inf:
            return number
        raise ValueError("It must be above 0.")
    except ValueError as error:
        raise InputError(f"'{pattern.pattern}' found '{matches[-1]:.40}' in the command's output. {error}") from None


def _warnings(curve: Curve, declared: bool) -> list[str]:
    cases = {
        "The GPU was only declared, so no driver of NVIDIA's has enforced these shares.": declared,
        "Its GPU memory was not seen, so a share may leave it too little. Give --memory.": not curve.memory,
        "Its speed hardly depends on its share. If it spends its time starting up, give --speed or a longer run.": (
            curve.shares[0] <= 1 / 4 and curve.speeds[0] > 0.9 * curve.speeds[-1]
        ),
    }
    return [text for text, holds in cases.items() if holds]
