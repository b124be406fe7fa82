"""How much of a fleet a placement policy can fill."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from gpufleet.formats.files import PathLike
from gpufleet.formats.output import Output, write_json
from gpufleet.formats.run import VERSION
from gpufleet.formats.trace.packing import read_pods
from gpufleet.model.errors import InputError
from gpufleet.model.units import GPU
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import checked_options
from gpufleet.replay.packing import pack_pods
from gpufleet.replay.workload import requests_in
from gpufleet.report.page import render_packing
from gpufleet.study.inputs import FleetLike, Settings, as_fleet, as_recipes, is_policy_file

_POINTS = 130


def pack(
    pods: PathLike,
    fleet: FleetLike,
    policy: PathLike = "auto",
    *,
    demand: float = 1.3,
    seed: int = 0,
    settings: Settings | None = None,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Place pods that never end until they have asked for `demand` times the fleet's GPUs.

    With `out`, write `pack.json` and a plot, `pack.html`, to that folder.
    """
    if not 0 < demand <= 100:
        raise InputError(f"--demand cannot be {demand}. Give a multiple of the fleet's GPUs, such as 1.3.")
    seed, (recipe,) = checked_options({"seed": seed}).seed, as_recipes([policy], settings)
    hardware = as_fleet(fleet)
    inputs = [pods, *hardware.files, *filter(is_policy_file, [policy])]
    output = None if out is None else Output(out, ["pack.json", "pack.html"], inputs)
    packing = pack_pods(list(requests_in(read_pods(Path(pods)))), hardware, recipe, demand, seed, progress)

    capacity = hardware.gpus * GPU
    asked = list(accumulate((pod.gpus for pod in packing.pods), initial=0))
    given = list(accumulate((pod.gpus * ok for pod, ok in zip(packing.pods, packing.placed, strict=True)), initial=0))
    points = sorted({len(packing.pods) * point // _POINTS for point in range(_POINTS + 1)})
    summary = {
        "version": VERSION,
        "policy": recipe.name,
        "seed": seed,
        "demand": demand,
        "gpus": hardware.gpus,
        "pods": {"placed": sum(packing.placed), "dropped": packing.placed.count(False)},
        "allocation": given[-1] / capacity,
        "pack_cpu_seconds": packing.cpu_seconds,
        "curve": {
            "demand": [asked[at] / capacity for at in points],
            "allocation": [given[at] / capacity for at in points],
        },
    }
    if output:
        with output.writing() as scratch:
            write_json(summary, scratch / "pack.json")
            (scratch / "pack.html").write_text(render_packing(summary), encoding="utf-8")
    return summary
