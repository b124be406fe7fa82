"""Measures how a workload's speed grows with its SMs."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter

from gpufleet.chip.model.workload import Curve
from gpufleet.formats.chip.profiles import write_profiles
from gpufleet.formats.files import PathLike
from gpufleet.formats.output import Output
from gpufleet.model.errors import InputError
from gpufleet.runtime.driver import Context, Device

_SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
_ROUNDS = 3


def measure_curve(
    name: str, step: Callable[[int], object], out: PathLike, *, steps: int = 20, memory: int = 0, device: int = 0
) -> dict[int, float]:
    """Steps a second by SMs, which are also written to `out` as a profile. The GPU should be otherwise idle.

    `step` launches one step on the stream that it is given. `memory` is the bytes that the workload needs.
    """
    if steps < 1:
        raise InputError(f"steps cannot be {steps}. Give 1 or more.")
    output = Output(Path(out).parent, [Path(out).name])
    with closing(Device(device)) as gpu:
        sizes = sorted({max(1, round(share * gpu.groups)) for share in _SHARES})
        contexts = [gpu.context(groups) for groups in (*map(range, sizes), gpu.whole)]
        speeds = {context.sms: _speed(context, step, steps) for context in contexts}
    curve = Curve(name, tuple(sms / gpu.sms for sms in speeds), tuple(speeds.values()), memory)
    with output.writing() as scratch:
        write_profiles([curve], scratch / Path(out).name)
    return speeds


def _speed(context: Context, step: Callable[[int], object], steps: int) -> float:
    def timed() -> float:
        start = perf_counter()
        with context.current():
            for _ in range(steps):
                step(int(context.stream))
        context.synchronize()
        return perf_counter() - start

    timed()  # the first steps in a context load and tune kernels
    return steps / median(timed() for _ in range(_ROUNDS))
