"""What a replay tells its user about inputs that do not go together."""

import polars as pl

from gpufleet.chip.model.gpu import preset_for
from gpufleet.formats.run import Run
from gpufleet.formats.trace.groups import parse_groups
from gpufleet.model.fleet import NVLINK
from gpufleet.model.job import ONE_LEAF, ONE_NODE
from gpufleet.model.recipe import Recipe
from gpufleet.policy.presets import preset
from gpufleet.replay.load import overloads
from gpufleet.replay.site_warnings import site_warnings
from gpufleet.scheduler.plugin_set import Stages


def warnings_of(run: Run, recipe: Recipe, stages: Stages, has_profiles: bool, at_home: bool) -> list[str]:
    ran, fleet, warnings = run.jobs.drop_nulls("duration"), run.fleet, _left_out(run.jobs) + overloads(run, at_home)

    def is_the_point(step: str) -> bool:
        """`auto` has a stage for everything, and users do not expect every one to have work."""
        return getattr(stages, step) is not None and recipe.steps[step] != preset("auto").steps[step]

    named = {*ran["team"].unique(), *(team.parent for team in fleet.queues)}
    if unused := [team.name for team in fleet.queues if team.name not in named]:
        warnings.append(f"No job belongs to the fleet's team {', '.join(unused)}. Check the trace's team column.")
    levels = {*(level for node in fleet.nodes for level, _ in node.domains), "", ONE_LEAF, ONE_NODE, NVLINK}
    levels |= {"pod" for cluster in fleet.clusters if cluster.fabric and cluster.fabric.pods}
    in_groups = (group.topology for text in {*ran["task_groups"].unique()} - {""} for group in parse_groups(text))
    if unknown := sorted({*ran["preferred_topology"].unique(), *in_groups} - levels):
        warnings.append(f"Jobs name the topology level '{unknown[0]}', which no node has. Check the fleet's domains.")
    warnings += site_warnings(ran, fleet, recipe)
    if is_the_point("burst") and not fleet.clouds:
        warnings.append(f"{recipe.name} rents GPUs, but the fleet has no cloud. Add `clouds` to the fleet file.")
    if (stages.room or stages.tidy) and not ran["checkpointable"].any():
        warnings.append(
            f"{recipe.name} can stop jobs, but none is checkpointable, so it stopped none. See --checkpointable all."
        )
    if not any(cluster.fabric for cluster in fleet.clusters):
        if ran["comm_share"].max() or (ran["network"] != "").any():
            warnings.append("No cluster has a fabric, so the network is perfect. Add one to the fleet file.")
    elif not ran["comm_share"].max():
        warnings.append("No job communicates, so the fabric slows none. See --comm-share.")
    profiled = not ran.filter(pl.col("profile") != "", pl.col("gpus").is_between(0, 1, closed="right")).is_empty()
    if not profiled and (has_profiles or is_the_point("split")):
        warnings.append("No job of one GPU or less has a profile, so none shares by it. Add a profile column.")
    elif profiled and stages.split and not has_profiles and run.throughputs.is_empty():
        warnings.append("Jobs name profiles, but none was read, so they change nothing. See --profiles and --speeds.")
    elif (
        has_profiles
        and stages.split
        and not all(map(preset_for, {d.type for node in fleet.nodes for d in node.devices}))
    ):
        warnings.append(f"GPUs of unknown type are shared as if they were {stages.split.gpu}. See --set split.gpu.")
    return warnings


def runaways_of(rows: pl.DataFrame) -> list[str]:
    """`rows` is the arranged trace."""
    ids = rows.filter("runaway")["job_id"]
    return [
        f"Jobs listed as running on GPUs that later jobs were given, and ended then: {len(ids):,}, such as job {job}. "
        "See sacctmgr show runawayjobs."
        for job in ids.head(1)
    ]


def _left_out(jobs: pl.DataFrame) -> list[str]:
    warnings = []
    for state in ("rejected", "skipped"):
        if len(left_out := jobs.filter(pl.col("state") == state)):
            job, reason = left_out.select("job_id", "reason").row(0)
            warnings.append(f"{len(left_out):,} of {len(jobs):,} jobs {state}, such as job {job}: {reason}.")
    return warnings
