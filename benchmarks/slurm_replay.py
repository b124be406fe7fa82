"""The preset `slurm` against recordings of a real Slurm, and Slurm against itself."""

import gzip
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import gpufleet
from benchmarks.output import table, target

RECORDED = Path(__file__).parents[1] / "tests" / "slurm_site" / "recorded"
USED_IN_DEVELOPMENT = ("site", "seed-11", "seed-12")


def fidelity(data, pool):
    rows, agreements = [], {}
    for folder in sorted(RECORDED.iterdir(), key=lambda folder: (folder.name not in USED_IN_DEVELOPMENT, folder.name)):
        with TemporaryDirectory() as scratch:
            fleet = Path(scratch, "fleet.yaml")
            gpufleet.import_fleet([folder / name for name in ("slurm.conf", "qos.psv", "assoc.psv")], fleet)
            ours, easy = (gpufleet.simulate(_log(folder), fleet, policy).jobs for policy in ("slurm", "easy"))
        found = _agreement(ours["recorded_delay"], ours["delay"])
        name = folder.name + " (used in development)" * (folder.name in USED_IN_DEVELOPMENT)
        means = (f"{ours[column].mean():.1f}" for column in ("recorded_delay", "delay"))
        rows.append(
            [name, len(ours), *means, *_cells(found), *_cells(_agreement(easy["recorded_delay"], easy["delay"]))]
        )
        agreements[folder.name] = found
    header = [
        "Recording",
        "Jobs",
        "Recorded, s",
        "Replayed, s",
        "Error",
        "Rank correlation",
        "`easy`'s error",
        "Its rank correlation",
    ]
    table("The mean wait under slurm, with no jitter", header, rows)
    for name, (error, correlation) in agreements.items():
        target(f"{name}: error of the mean wait", abs(error), "<=", 0.1)
        target(f"{name}: rank correlation", correlation, ">=", 0.8)

    rows = []
    for first in sorted(RECORDED.glob("*a")):
        both = _waits(first).join(_waits(first.with_name(first.name[:-1] + "b")), ["order", "SubmitLine"])
        means = (f"{both[column].mean():.1f}" for column in ("wait", "wait_right"))
        rows.append([first.name[:-1], len(both), *means, *_cells(_agreement(both["wait"], both["wait_right"]))])
    table("One seed recorded twice", ["Seed", "Jobs", "First, s", "Second, s", "Difference", "Rank correlation"], rows)


def _log(folder):
    return next(folder.glob("jobs.psv*"))


def _waits(folder):
    """In order of submission, since the ids of array tasks depend on when they start."""
    jobs = pl.read_csv(gzip.decompress(_log(folder).read_bytes()), separator="|", schema_overrides={"JobID": pl.String})
    in_order = jobs.sort(pl.col("JobID").str.extract(r"^(\d+)").cast(int), "JobID")
    return in_order.with_row_index("order").select("order", "SubmitLine", wait=pl.col("Start") - pl.col("Eligible"))


def _agreement(recorded, other):
    return other.mean() / recorded.mean() - 1, pl.select(pl.corr(recorded, other, method="spearman")).item()


def _cells(agreement):
    return f"{agreement[0]:+.1%}", f"{agreement[1]:.2f}"
