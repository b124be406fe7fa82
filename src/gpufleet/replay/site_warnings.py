"""What a replay tells its user where a trace and a Slurm site's rules do not go together."""

import polars as pl

from gpufleet.model.fleet import Fleet
from gpufleet.model.recipe import Recipe

_MOST_NAMED = 5


def site_warnings(jobs: pl.DataFrame, fleet: Fleet, recipe: Recipe) -> list[str]:
    sites = {cluster.name: cluster.slurm for cluster in fleet.clusters if cluster.slurm}
    warnings = []
    if recipe.steps["walk"].use == "slurm":
        if not sites:
            warnings.append(
                f"The fleet has no Slurm rules, so {recipe.name} has Slurm's defaults: order of arrival, with "
                "backfill. For a site's own, see import-fleet."
            )
        if len(jobs) and jobs["time_limit"].is_null().all():
            warnings.append("No job has a time limit, which Slurm's backfill plans with. Export the column Timelimit.")
    if not sites:
        return warnings
    jobs = jobs.filter(~pl.col("cluster").is_in([each.name for each in fleet.clusters if not each.slurm]))
    associations = [each for site in sites.values() for each in site.associations]
    partitions = {each.name for site in sites.values() for each in site.partitions}
    for what, column, known, outcome in (
        ("partition", "partition", partitions, "go to the default one"),
        ("QOS", "qos", {each.name for site in sites.values() for each in site.qos}, "get no priority or limit from it"),
        ("account", "team", {each.account for each in associations}, "have one share and no limit"),
        (
            "user",
            "user",
            {each.user for each in associations if each.user},
            "have one share and their account's limits",
        ),
    ):
        named = {name for names in jobs[column].drop_nulls().unique() for name in names.split(",") if name}
        if known and (unknown := sorted(named - known)):
            listed = ", ".join(unknown[:_MOST_NAMED]) + (" and others" if len(unknown) > _MOST_NAMED else "")
            warnings.append(f"The site has no {what} {listed}, so those jobs {outcome}. Add it to the fleet file.")
    if len(partitions) > 1 and len(jobs) and (jobs["partition"].fill_null("") == "").all():
        warnings.append("No job names a partition, so all go to the default one. Export the column Partition.")
    return warnings
