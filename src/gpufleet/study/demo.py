"""Synthetic workloads, and the demo that compares policies on one."""

import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpufleet.formats.chip.profiles import profile_files, read_profiles
from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet import read_fleet
from gpufleet.formats.output import Output
from gpufleet.formats.table import write_table
from gpufleet.formats.trace import read_trace
from gpufleet.model.units import DAY
from gpufleet.replay.driver import Progress
from gpufleet.replay.synthetic import synthesize
from gpufleet.study.compare import Comparison, compare
from gpufleet.study.runner import part_of
from gpufleet.study.saving import comparison_output, save_comparison

_BEFORE_WRITING = 0.75  # the share of the time of `generate` that goes on making up the jobs
_POLICIES = ("fifo", "easy", "no-wait", "star-wait", "auto")
_INPUTS = ("demo-trace.csv", "demo-fleet.yaml", "demo-profiles.csv")
_CONDITIONS: dict[str, Any] = {"comm_share": 0.2, "collective": "mix", "node_mtbf": 30 * DAY}
_FLEET = """\
version: 1
clusters:
  - name: east
    nodes: [{count: 12, gpus: 8, gpu_type: A100}]
    fabric: {nodes_per_leaf: 4, spines: 16}
  - name: west
    nodes: [{count: 8, gpus: 8, gpu_type: A100}]
  - name: lab
    nodes: [{count: 4, gpus: 4, gpu_type: A100}]
teams:
  - {name: team-0, quota: 48}
  - {name: team-1, quota: 32}
clouds:
  - {name: cloud, price_per_gpu_hour: 2.5, startup_time: 1m}
"""
_PROFILES = """\
workload,share,speed,memory
embed,0.25,72,4Gi
embed,1,100,4Gi
evaluate,0.25,50,8Gi
evaluate,1,100,8Gi
finetune,0.25,30,16Gi
finetune,1,100,16Gi
"""


def generate(
    out: PathLike,
    *,
    jobs: int,
    gpus: int,
    load: float,
    seed: int = 0,
    clusters: int = 1,
    profiles: PathLike | Sequence[PathLike] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write a synthetic trace that offers `load` to `gpus` GPUs, whose teams live in `clusters` equal clusters.

    With `profiles`, each experiment of one GPU is given one of those workloads.
    """
    names = list(read_profiles(profiles)) if profiles else []
    path = Path(out)
    # A generated trace with no checksum may be the very one that is asked for, which only shows once it is made.
    early = [] if _looks_generated(path) else [path.name]
    output = Output(path.parent, early, profile_files(profiles or ()), kind="synthetic-trace")
    table = synthesize(jobs, gpus, load, seed, clusters, names)
    with output.writing() as scratch:
        write_table(table, scratch / path.name, part_of(progress, _BEFORE_WRITING, 1.0))


def _looks_generated(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return b",experiment-" in file.read(1000)
    return False


def demo(out: PathLike | None = None, *, progress: Progress | None = None) -> Comparison:
    """Compare policies on a synthetic workload, with every feature in play. With `out`, its inputs are written too."""
    output = None if out is None else comparison_output(out, _POLICIES, True, [], _INPUTS)
    with TemporaryDirectory() as scratch:
        trace, fleet, profiles = (Path(scratch, name) for name in _INPUTS)
        fleet.write_text(_FLEET, encoding="utf-8")
        profiles.write_text(_PROFILES, encoding="utf-8")
        table = synthesize(3500, read_fleet(fleet).gpus, load=0.9, profiles=list(read_profiles(profiles)))
        # A small job that can rent seldom needs to share a GPU, so those with a profile may not rent.
        write_table(table.with_columns(may_burst=table["profile"].is_null()), trace)
        inputs = {path.name: path.read_text(encoding="utf-8") for path in (trace, fleet, profiles)}
        jobs = dataclasses.replace(read_trace(trace), synthetic=True)
        result = compare(jobs, fleet, _POLICIES, profiles=profiles, progress=progress, **_CONDITIONS)
    for summary in (*result.summary["policies"].values(), *(run.summary for run in result.runs.values())):
        summary["profiles"] = [profiles.name]
    if output:
        save_comparison(result.summary, result.runs, output, report=True, extra_files=inputs)
    return result
