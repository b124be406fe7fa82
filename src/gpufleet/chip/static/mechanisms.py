"""The four ways to split a real GPU: the best split that each one's rules allow."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from gpufleet.chip.model.goal import Goal
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.model.slices import COMPUTE_SLICES, PROFILES
from gpufleet.chip.model.workload import Curve, Workload
from gpufleet.chip.static import mig
from gpufleet.chip.static.split import best_split, expected_speeds, needed_sms
from gpufleet.model.errors import InputError
from gpufleet.model.units import GIB

_MPS_STEP = 2  # SMs come in pairs


class Mechanism(StrEnum):
    MIG = "mig"
    MPS = "mps"
    GREEN_CONTEXT = "green-context"
    CU_MASK = "cu-mask"

    def works_on(self, gpu: Gpu) -> bool:
        if self is Mechanism.MIG:
            return gpu.vendor == "nvidia" and bool(gpu.mig_sms)
        return (gpu.vendor == "amd") == (self is Mechanism.CU_MASK)

    def step(self, gpu: Gpu) -> int:
        """Each share is a multiple of so many SMs, but for MIG, which has its profiles."""
        # AMD deals work to all the chiplets alike, so a mask must have the same count on each.
        return {Mechanism.MPS: _MPS_STEP, Mechanism.CU_MASK: gpu.chiplets}.get(self, gpu.group_sms)


@dataclass(frozen=True)
class Share:
    sms: int
    speed: float
    instance: mig.Instance | None = None


def best_shares(
    gpu: Gpu, workloads: Mapping[str, Workload], floors: Mapping[str, float], mechanism: Mechanism, goal: Goal
) -> dict[str, Share]:
    _check(gpu, workloads, mechanism)
    members, promised = list(workloads.values()), [floors.get(name, 0.0) for name in workloads]
    if mechanism is Mechanism.MIG:
        layout = mig.best_layout(gpu, members, promised, goal)
        if layout is None:
            raise InputError(_no_layout(gpu, workloads, floors))
        return {
            name: Share(mig.sms_of(gpu, instance.profile), mig.speed_on(gpu, workload, instance.profile), instance)
            for (name, workload), instance in zip(workloads.items(), layout, strict=True)
        }
    step = mechanism.step(gpu)
    least = needed_sms(gpu, members, promised, step)
    if least.sum() > gpu.sms:
        needs = ", ".join(f"{name} {sms}" for name, sms in zip(workloads, least, strict=True))
        raise InputError(
            f"The floors cannot all be met. In steps of {step}, and with none below the smallest slice that it was "
            f"measured on, they need {least.sum()} SMs ({needs}), and {gpu.name} has {gpu.sms}. "
            "Lower a floor, or leave a workload out."
        )
    sms = best_split(gpu, members, least, step, goal)
    return dict(zip(workloads, map(Share, sms.tolist(), expected_speeds(gpu, members, sms).tolist()), strict=True))


def _check(gpu: Gpu, workloads: Mapping[str, Workload], mechanism: Mechanism) -> None:
    if not mechanism.works_on(gpu):
        others = ", ".join(other for other in Mechanism if other.works_on(gpu))
        raise InputError(f"{gpu.name} cannot be split by {mechanism}. Choose from: {others}.")
    for name, workload in workloads.items():
        if isinstance(workload, Curve) and len(workload.shares) < 2:
            raise InputError(
                f"The curve of '{name}' has one point, on the whole GPU, and needs two or more. "
                "Add its speed on a smaller slice, or give it a GPU of its own."
            )
    if sum(workload.memory for workload in workloads.values()) > gpu.memory:
        needs = ", ".join(f"{name} {workload.memory / GIB:.3g}" for name, workload in workloads.items())
        raise InputError(
            f"The workloads need more memory than the {gpu.memory / GIB:.3g} GiB of {gpu.name} ({needs}). "
            "Leave one out, or choose a larger GPU."
        )


def _no_layout(gpu: Gpu, workloads: Mapping[str, Workload], floors: Mapping[str, float]) -> str:
    if len(workloads) > COMPUTE_SLICES:
        return f"MIG makes at most {COMPUTE_SLICES} instances. Leave some workloads out, or choose another mechanism."
    needs = "; ".join(
        f"{name} fits {', '.join(profile.name for profile in PROFILES if mig.speed_on(gpu, workload, profile))}"
        + (f" and has a floor of {floors[name]:.0%}" if floors.get(name) else "")
        for name, workload in workloads.items()
    )
    if any(floors.values()):
        return f"The floors cannot all be met by any MIG layout: {needs}. Lower a floor, or leave a workload out."
    return f"No MIG layout holds them all: {needs}. Leave a workload out, or choose another mechanism."
