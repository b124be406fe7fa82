"""gpufleet: a GPU-fleet scheduler. The names below are its public API; see docs/python.md."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpufleet.model.errors import InputError

if TYPE_CHECKING:
    from gpufleet.backends.slurm import hand_back
    from gpufleet.formats.fleet import read_fleet
    from gpufleet.formats.run import Run, read_run
    from gpufleet.formats.speeds import read_speeds
    from gpufleet.formats.trace import read_trace
    from gpufleet.service.client import Client
    from gpufleet.service.client.login import login, logout
    from gpufleet.service.doctor import doctor
    from gpufleet.service.errors import ServiceError
    from gpufleet.service.roll_back import roll_back
    from gpufleet.service.serve import serve
    from gpufleet.study.compare import Comparison, compare
    from gpufleet.study.demo import demo, generate
    from gpufleet.study.fleets import import_fleet
    from gpufleet.study.inspect import inspect
    from gpufleet.study.optimum import optimum
    from gpufleet.study.pack import pack
    from gpufleet.study.partition import partition
    from gpufleet.study.plan import plan
    from gpufleet.study.profile import profile
    from gpufleet.study.routes import routes
    from gpufleet.study.simulate import simulate
    from gpufleet.study.sweep import sweep
    from gpufleet.study.train import train
    from gpufleet.study.usage import usage
    from gpufleet.study.what_if import what_if
    from gpufleet.study.why import why

__all__ = [
    "Client",
    "Comparison",
    "InputError",
    "Run",
    "ServiceError",
    "compare",
    "demo",
    "doctor",
    "generate",
    "hand_back",
    "import_fleet",
    "inspect",
    "is_compiled",
    "login",
    "logout",
    "optimum",
    "pack",
    "partition",
    "plan",
    "profile",
    "read_fleet",
    "read_run",
    "read_speeds",
    "read_trace",
    "roll_back",
    "routes",
    "serve",
    "simulate",
    "sweep",
    "train",
    "usage",
    "what_if",
    "why",
]

# Imported on first use, so that `gpufleet --help` need not load Polars.
_HOMES = {
    "formats.fleet": ["read_fleet"],
    "formats.run": ["Run", "read_run"],
    "formats.speeds": ["read_speeds"],
    "formats.trace": ["read_trace"],
    "backends.slurm": ["hand_back"],
    "service.client": ["Client"],
    "service.client.login": ["login", "logout"],
    "service.doctor": ["doctor"],
    "service.errors": ["ServiceError"],
    "service.roll_back": ["roll_back"],
    "service.serve": ["serve"],
    "study.compare": ["Comparison", "compare"],
    "study.demo": ["demo", "generate"],
    "study.fleets": ["import_fleet"],
    "study.inspect": ["inspect"],
    "study.pack": ["pack"],
    "study.partition": ["partition"],
    "study.plan": ["plan"],
    "study.profile": ["profile"],
    "study.routes": ["routes"],
    "study.simulate": ["simulate"],
    "study.optimum": ["optimum"],
    "study.sweep": ["sweep"],
    "study.train": ["train"],
    "study.usage": ["usage"],
    "study.what_if": ["what_if"],
    "study.why": ["why"],
}


def is_compiled() -> bool:
    """Whether the scheduler's core was compiled when this copy was built."""
    return find_spec("gpufleet.core__mypyc") is not None  # the library that hatch_build.py makes


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"gpufleet.{module}"), name)
        raise AttributeError(f"module 'gpufleet' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__
