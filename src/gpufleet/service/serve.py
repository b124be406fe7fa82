"""`gpufleet serve` as a Python call."""

import math
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from gpufleet.formats.chip.profiles import read_profiles
from gpufleet.formats.files import PathLike
from gpufleet.formats.limits import MOST_GPUS_IN_A_NODE
from gpufleet.formats.quantities import parse_seconds
from gpufleet.formats.speeds import read_speeds
from gpufleet.model.errors import InputError
from gpufleet.model.speeds import BUILT_IN, DEFAULT, Speeds
from gpufleet.service.private import make_private_folder, state_folder
from gpufleet.study.inputs import Settings, as_recipes

if TYPE_CHECKING:
    from gpufleet.service.server import Service

DEFAULT_PORT = 8470
_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "psutil", "pynvml", "limits", "structlog", "watchfiles", "joserfc")


def serve(
    fleet: PathLike | None = None,
    policy: PathLike = "auto",
    *,
    state: PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    shadow: bool = False,
    gpus: int | None = None,
    gpu_type: str = "",
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    sign_in: PathLike | None = None,
    settings: Settings | None = None,
    profiles: PathLike | Sequence[PathLike] = (),
    speeds: PathLike | None = None,
    restart_cost: float = 60.0,
    delay_budget: float = 0.05,
    max_stops: int = 8,
    rate_limit: float = 50.0,
    seed: int = 0,
    keep_history: float | str = "90d",
    forget_clusters: Sequence[str] = (),
) -> "Service":
    """Start the service and return at once. With no fleet it runs commands on this machine. Port 0 is any free one."""
    require_extra()
    from gpufleet.controller.clusters.pool import cluster_folder
    from gpufleet.controller.manager import ControllerManager
    from gpufleet.controller.settings import Settings as ControllerSettings
    from gpufleet.service.access.sign_in.settings import read_sign_in
    from gpufleet.service.api.middleware import Limits
    from gpufleet.service.listener import Listener
    from gpufleet.service.reload import FleetFileWatcher
    from gpufleet.service.server import Service, this_machine

    check_declared_gpus(fleet, gpus, gpu_type)
    check_range("--restart-cost", restart_cost, 0)
    check_range("--delay-budget", delay_budget, 0)
    check_range("--max-stops", max_stops, 1)
    check_range("--rate-limit", rate_limit, 0.01)
    try:
        keep_seconds = parse_seconds(keep_history) if isinstance(keep_history, str) else keep_history
    except ValueError as error:
        raise InputError(f"--keep-history cannot be '{keep_history}'. {error}") from None
    check_range("--keep-history", keep_seconds, 0)
    sign_in_settings = read_sign_in(Path(sign_in)) if sign_in else None
    folder, watcher = state_folder(state), FleetFileWatcher(Path(fleet)) if fleet else None
    controller_settings = ControllerSettings(
        watcher.read() if watcher else this_machine(gpus, gpu_type),
        as_recipes([policy], settings)[0],
        profiles=read_profiles(profiles),
        speeds=None if speeds is None else _with_default_rows(read_speeds(speeds)),
        shadow=shadow,
        restart_cost=restart_cost,
        delay_budget=delay_budget,
        seed=seed,
        max_stops=max_stops,
        keep_history=keep_seconds,
        forget_clusters=(forget_clusters,) if isinstance(forget_clusters, str) else tuple(forget_clusters),
    )
    manager = ControllerManager(controller_settings, folder)
    listener = Listener(host, port, Path(tls_cert) if tls_cert else None, Path(tls_key) if tls_key else None)
    try:
        make_private_folder(folder, (cluster_folder(folder, name) for name in controller_settings.fleet.backends))
    except InputError:
        listener.socket.close()
        raise
    return Service(manager, listener, Limits(rate_limit), watcher, sign_in_settings)


def _with_default_rows(table: Speeds) -> Speeds:
    """As in a replay. A job with no profile may come at any time."""
    return table if DEFAULT in table.profiles else Speeds([*table.rows, *BUILT_IN])


def require_extra() -> None:
    if os.name != "posix":
        raise InputError("The service needs Linux or another Unix. The commands that call it work anywhere.")
    if absent := [name for name in _EXTRA if not find_spec(name)]:
        raise InputError(f'The service needs {absent[0]}. In the project\'s folder, run: pip install ".[serve]"')


def check_declared_gpus(fleet: PathLike | None, gpus: int | None, gpu_type: str = "") -> None:
    if fleet and gpus is not None:
        raise InputError("--gpus declares this machine's GPUs when there is no --fleet. List them in the fleet file.")
    if gpu_type and gpus is None:
        raise InputError("--gpu-type names the GPUs that --gpus declares. Add --gpus.")
    check_range("--gpus", gpus or 0, 0, MOST_GPUS_IN_A_NODE)


def check_range(option: str, value: float, least: float, most: float = math.inf) -> None:
    if not (least <= value <= most and math.isfinite(value)):
        allowed = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise InputError(f"{option} cannot be {value:g}. Give a number {allowed}.")
