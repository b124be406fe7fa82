"""Venus with every feature in play, and each of the five decisions switched off in turn."""

from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

import gpufleet
from benchmarks.data import submit_repeats
from benchmarks.output import span, table, target
from benchmarks.sharing import curves_in, with_profiles
from gpufleet.model.units import DAY

CONDITIONS = {
    "compress": 1.1,
    "checkpointable": "all",
    "comm_share": 0.35,
    "collective": "mix",
    "node_mtbf": 60 * DAY,
    "delay_budget": 0.02,
}
_DELAYS = ("mean_delay", "large_job_mean_delay", "restarts")
_NOTHING, _NO_CLOUD = "Nothing", "Wait or pay: always wait"
SWITCHED_OFF = {
    _NOTHING: {},
    _NO_CLOUD: {"burst": "none"},
    "Wait or pay: always pay": {"burst": "no-wait"},
    "Which cluster": {"cluster": "none"},
    "Which nodes, and moves": {"place": "tightest", "room.moves": False},
    "Which links": {"network": "ecmp", "network.compact": True},
    "Which SMs": {"split": "none"},
}


def wired_venus(data, folder):
    """Its real clusters, on leaves of four nodes where two GPUs share an uplink, beside a cloud."""
    fleet = yaml.safe_load(data.fleet("venus").read_text())
    for cluster in fleet["clusters"]:
        cluster["fabric"] = {"nodes_per_leaf": 4, "spines": 16}
    fleet["clouds"] = [{"name": "cloud", "price_per_gpu_hour": 2.5, "startup_time": "1m"}]
    path = Path(folder, "wired.yaml")
    path.write_text(yaml.safe_dump(fleet))
    return gpufleet.read_fleet(path)


def venus(data, pool):
    with TemporaryDirectory() as scratch:
        trace = with_profiles(data, scratch)
        how = CONDITIONS | {"fleet": wired_venus(data, scratch), "profiles": curves_in(data)}
        pending = {
            name: submit_repeats(pool, data, trace, "auto", settings=settings, **how)
            for name, settings in SWITCHED_OFF.items()
        }
        found = {name: medians() for name, medians in pending.items()}
    table(
        "auto on Venus with everything, and one decision switched off",
        ["Switched off", "Cloud GPU-hours", "Their range", "Delay ÷ duration", "Mean delay", "32+ GPUs", "Restarts"],
        [
            [
                name,
                each["cloud_gpu_hours"],
                span([run["cloud_gpu_hours"] for run in each["repeats"]]),
                f"{each['delay_share']:.2%}",
                *(each[key] for key in _DELAYS),
            ]
            for name, each in found.items()
        ],
    )
    whole = found.pop(_NOTHING)
    target("Delay ÷ budget", whole["delay_share"] / CONDITIONS["delay_budget"], "<=", 1.1)
    target("Delay ÷ duration, against never renting", whole["delay_share"], "<", found.pop(_NO_CLOUD)["delay_share"])
    for name, each in found.items():
        target(f"Cloud GPU-hours, against '{name}' off", whole["cloud_gpu_hours"], "<=", each["cloud_gpu_hours"])
