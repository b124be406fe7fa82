"""What each association has used, in billed seconds that decay."""

import math
from dataclasses import dataclass

from gpufleet.policy.methods.slurm.fair_tree import Key


@dataclass(slots=True)
class _Meter:
    used: float
    at: float
    rate: float = 0.0
    jobs: int = 0


class DecayedUsage:
    """Slurm decays usage in steps, at each calculation. This is the limit of that for short steps."""

    def __init__(self, half_life: float) -> None:
        self.half_life = half_life
        self._meters: dict[Key, _Meter] = {}

    def start(self, key: Key, rate: float, now: float) -> None:
        meter = self._meter(key, now)
        meter.rate, meter.jobs = meter.rate + rate, meter.jobs + 1

    def stop(self, key: Key, rate: float, now: float) -> None:
        meter = self._meter(key, now)
        meter.jobs -= 1
        meter.rate = meter.rate - rate if meter.jobs else 0.0

    def set(self, key: Key, used: float, now: float) -> None:
        self._meter(key, now).used = used

    def at(self, time: float) -> dict[Key, float]:
        """At a time since the last start or stop."""
        return {key: self._used(meter, time) for key, meter in self._meters.items()}

    def _meter(self, key: Key, now: float) -> _Meter:
        meter = self._meters.setdefault(key, _Meter(0.0, now))
        meter.used, meter.at = self._used(meter, now), now
        return meter

    def _used(self, meter: _Meter, time: float) -> float:
        elapsed = max(time - meter.at, 0.0)
        if not self.half_life:
            return meter.used + meter.rate * elapsed
        mean_life = self.half_life / math.log(2)
        return meter.used * math.exp(-elapsed / mean_life) - meter.rate * mean_life * math.expm1(-elapsed / mean_life)
