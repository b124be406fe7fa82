import argparse
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import joblib

import gpufleet
from benchmarks import (
    chip,
    chip_search,
    cloud,
    dashboard,
    delay,
    domains,
    fabrics,
    kubernetes,
    loads,
    network,
    operators,
    placement,
    scale,
    sharing,
    slurm,
    slurm_replay,
    speed,
    speeds,
    starts,
    stress,
    testbed,
    together,
)
from benchmarks.data import Data
from benchmarks.output import finish, section

# Speed comes first, while no worker is competing for the processor.
SECTIONS = {
    "speed": speed.replays,
    "speed-packing": speed.packing,
    "speed-overload": stress.overload,
    "speed-teams": stress.teams,
    "speed-small-nodes": stress.small_nodes,
    "chip-speed": chip.decisions,
    "chip-search-speed": chip_search.decisions,
    "network-speed": network.decisions,
    "network-cost": network.cost,
    "scale": scale.replays,
    "scale-million": scale.million,
    "scale-pass": scale.passes,
    "scale-changes": scale.changes,
    "dashboard": dashboard.pages,
    "reading": operators.reading,
    "testbed": testbed.testbed,
    "kubernetes": kubernetes.throughput,
    "kubernetes-anti-affinity": kubernetes.anti_affinity,
    "kubernetes-rules": kubernetes.agreement,
    "kubernetes-packing": kubernetes.packing,
    "slurm": slurm.polling,
    "report": speed.report_size,
    "known": delay.known_answers,
    "venus": delay.venus,
    "spread": delay.spread,
    "others": delay.other_traces,
    "tuning": loads.tuning,
    "held-out": loads.held_out,
    "parts": delay.parts_of_auto,
    "defrags": delay.defrags,
    "starts": starts.ranges,
    "plan": operators.plan,
    "slurm-replay": slurm_replay.fidelity,
    "packing": placement.packing,
    "mcg": placement.mcg,
    "network-loads": network.loads,
    "domains": domains.freeing,
    "network-order": network.same_order,
    "network-rails": fabrics.rails,
    "network-tiers": fabrics.three_tiers,
    "cloud-known": cloud.known_answers,
    "cloud-costs": cloud.costs,
    "cloud-budgets": cloud.budgets,
    "cloud-placer": cloud.placer,
    "cloud-optimum": cloud.optimum,
    "chip-curves": chip.curves,
    "chip-search": chip_search.search,
    "chip": chip.methods,
    "chip-fleet": sharing.venus,
    "chip-fleet-philly": sharing.philly,
    "chip-links": chip.links,
    "chip-handover": chip.handover,
    "types": speeds.published,
    "types-seeds": speeds.other_seeds,
    "types-no-stops": speeds.no_stops,
    "together": together.venus,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Rerun the figures of docs/results.md.")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="keep each replay's figures here, and reuse them")
    parser.add_argument("--workers", type=int, help="replays at one time; one for each core by default")
    asked = parser.parse_args()
    names = asked.sections or SECTIONS
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    shared = Path(os.environ.get("GPUFLEET_SHARED", "../shared")).resolve()
    if not (shared / "reference.py").exists():
        print(f"Skipped: the traces are not in {shared}. Set GPUFLEET_SHARED.")
        return
    kept = asked.resume and asked.resume / _version_of_source()
    sys.stdout.reconfigure(line_buffering=True)
    build = "compiled" if gpufleet.is_compiled() else "not compiled"
    print(f"Python {platform.python_version()} on {platform.machine()}, {os.cpu_count()} cores, {build}")
    for name in names:
        with section(name), _pool(asked.workers) as pool:
            SECTIONS[name](Data(shared, kept), pool)
    finish()


def _version_of_source():
    """Replays that other code made must not pass for this code's."""
    folders = Path(gpufleet.__file__).parent, Path(__file__).parent
    return joblib.hash([path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))])


@contextmanager
def _pool(workers):
    """Each section has its own, so that a worker that is killed, or work that is left over, spoils no later one."""
    pool = ProcessPoolExecutor(workers, mp_context=get_context("spawn"))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
