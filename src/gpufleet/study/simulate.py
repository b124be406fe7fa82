"""Replay a trace under one policy."""

from typing import Any

from gpufleet.formats.files import PathLike
from gpufleet.formats.run import Run
from gpufleet.replay.driver import Progress
from gpufleet.replay.options import checked_options
from gpufleet.replay.replay import replay
from gpufleet.study.inputs import FleetLike, Settings, TraceLike, as_fleet, as_recipes, as_trace, input_files
from gpufleet.study.saving import run_output, save_run


def simulate(
    trace: TraceLike,
    fleet: FleetLike,
    policy: PathLike = "auto",
    *,
    settings: Settings | None = None,
    out: PathLike | None = None,
    report: bool = True,
    progress: Progress | None = None,
    write_progress: Progress | None = None,
    **options: Any,
) -> Run:
    """Replay `trace` on `fleet`. Files are written only if `out` names a folder.

    `policy` is a preset or a policy file, `settings` is what `--set` takes, and `options` are the
    command's other options, such as `routing="home"` or `restart_cost=30`.
    """
    checked, (recipe,) = checked_options(options), as_recipes([policy], settings)
    hardware, jobs = as_fleet(fleet), as_trace(trace)
    output = None if out is None else run_output(out, report, input_files(jobs, hardware, [policy], checked))
    run = replay(jobs, hardware, recipe, checked, progress)
    if progress:
        progress(1.0)
    if output:
        save_run(run, output, report, write_progress)
    return run
