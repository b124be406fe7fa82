"""GPUs that can be rented, and what renting them for one job costs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gpufleet.model.units import HOUR, UNLIMITED

START_TIMEOUT = 1800.0
"""Seconds beyond a cloud's start-up time for which a job waits for its machines."""

BUDGET_TOLERANCE = 1.1
"""A policy keeps its delay budget if its delay is at most this many times that."""


@dataclass(frozen=True, slots=True)
class Instance:
    """A shape of machine. Prices are for an hour of all of it; None means that it is not sold that way."""

    name: str
    gpus: int
    price: float | None
    spot_price: float | None = None
    gpu_type: str = ""
    cpus: int = UNLIMITED
    memory: int = UNLIMITED


@dataclass(frozen=True, slots=True)
class Cloud:
    """It sells `instances`, or if there are none, any amount of GPU at the prices for a GPU-hour."""

    name: str
    price_per_gpu_hour: float | None = None
    spot_price_per_gpu_hour: float | None = None
    gpu_types: tuple[str, ...] = ()  # of those GPUs; none means whatever a job asks for
    instances: tuple[Instance, ...] = ()
    capacity: int | None = None  # GPUs at one time
    startup_time: float = 0.0
    billing_minimum: float = 0.0
    transfer_cost: float = 0.0
    transfer_cost_per_gib: float = 0.0
    spot_lifetime: float = math.inf  # the mean time until a spot machine is taken away


@dataclass(frozen=True, slots=True)
class SpendingCap:
    """At most `amount` in each `period`, counted from time 0. A job with no time limit commits `lease` at a time."""

    amount: float
    period: float
    lease: float = HOUR


class Quote(NamedTuple):
    """One way to run one job in a cloud. `gpus`, in thousandths, is what is rented, which may be more than is used."""

    cloud: Cloud
    instance: str
    machines: int
    gpus: int
    spot: bool
    hourly: float
    transfer: float

    def cost(self, seconds: float) -> float:
        """Of having the machines that long, start-up included."""
        return self.transfer + self.hourly * max(seconds, self.cloud.billing_minimum) / HOUR
