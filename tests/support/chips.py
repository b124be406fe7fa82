"""Workloads and GPUs for the tests of sharing."""

from dataclasses import replace

from gpufleet.chip.model.gpu import PRESETS
from gpufleet.chip.model.slices import PROFILES
from gpufleet.chip.model.workload import BANDWIDTH_OF_KIND, Curve, Kernel, Series
from gpufleet.model.units import GIB

MCM = PRESETS["mcm-gpu"]


def steady(gpu, bandwidth, sms, seconds=5e-4):
    return Series(f"{bandwidth}-{sms}", (Kernel(round(sms * gpu.sms), seconds, bandwidth * gpu.bandwidth * seconds),))


def any_gpu(draw):
    gpu = draw.choice(list(PRESETS.values()))
    return replace(gpu, link_bandwidth=gpu.link_bandwidth * draw.choice([1, 0.5, 0.1]))


def any_workload(draw, name):
    memory = draw.choice([0, 1, 4, 16]) * GIB
    if draw.random() < 0.5:
        kernels = [
            Kernel(
                draw.choice([1, 20, 64, 150, 1000]),
                draw.uniform(5e-5, 1e-3),
                draw.choice([None, draw.uniform(0, 1e9)]),
                draw.choice(list(BANDWIDTH_OF_KIND)),
            )
            for _ in range(draw.randint(1, 6))
        ]
        return Series(name, tuple(kernels), memory)
    shares = [profile.share for profile in PROFILES[draw.randint(0, 2) :]]
    speeds = sorted(draw.uniform(1, 10) for _ in shares)
    return Curve(name, tuple(shares), tuple(speeds), memory, on_mig=draw.random() < 0.5)
