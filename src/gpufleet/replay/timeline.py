"""Quantities of a run over time, worked out exactly from its tables."""

from functools import cached_property

import numpy as np
import polars as pl

from gpufleet.formats.run import Run
from gpufleet.model.arrays import Floats
from gpufleet.model.units import GPU


class StepFunction:
    """A quantity that starts at zero and changes by the column `change` at each `time`."""

    def __init__(self, changes: pl.DataFrame) -> None:
        changes = changes.select("time", "change").sort("time", maintain_order=True)
        self._times = np.concatenate([[0.0], changes["time"].to_numpy()])
        self._values = np.concatenate([[0.0], changes["change"].cum_sum().to_numpy()])
        self._areas = np.concatenate([[0.0], np.cumsum(self._values[:-1] * np.diff(self._times))])

    def area_until(self, times: Floats) -> Floats:
        last = np.searchsorted(self._times, times, side="right") - 1
        return np.asarray(self._areas[last] + self._values[last] * (times - self._times[last]))

    def means(self, edges: Floats) -> Floats:
        """The mean between each two consecutive times."""
        return np.maximum(np.diff(self.area_until(edges)) / np.diff(edges), 0.0)


def changes_of(spans: pl.DataFrame, amount: pl.Expr, *keys: str) -> pl.DataFrame:
    """Rows with a start and an end time as changes of `amount`, in order of time."""
    up = spans.select(*keys, time="start_time", change=amount)
    down = spans.select(*keys, time="end_time", change=-amount)
    return pl.concat([down, up]).sort("time", maintain_order=True)


def span_of(jobs: pl.DataFrame) -> float:
    """From the first submission to the last, or to the last end if all were submitted at once."""
    last_submission, last_end = jobs.select(pl.max("submit_time"), pl.max("end_time")).row(0)
    return float(last_submission or last_end or 1.0)


def _as_held(run: Run) -> pl.DataFrame:
    """The allocations, with a GPU that is shared by profile held whole from its first job's start to its last's end."""
    if run.shares.is_empty():
        return run.allocations
    keys, card = ["job_id", "run"], ["cluster", "node", "devices"]
    tenants = run.allocations.join(run.shares, on=keys, how="semi").sort("start_time", maintain_order=True)
    taken_until = pl.col("end_time").cum_max().shift(fill_value=0.0).over(card)
    added = tenants.with_columns(pl.col("start_time", "end_time").clip(lower_bound=taken_until), gpus=1.0)
    return run.allocations.join(run.shares, on=keys, how="anti", maintain_order="left").vstack(added)


class Timeline:
    def __init__(self, run: Run) -> None:
        self.fleet, self.jobs, self.allocations = run.fleet, run.jobs, _as_held(run)
        self.span = span_of(run.jobs)

    def mean(self, quantity: StepFunction) -> float:
        return float(quantity.means(np.array([0.0, self.span]))[0])

    @cached_property
    def nodes(self) -> pl.DataFrame:
        rows = [(c.name, node.name, node.gpus * GPU, c.gpus * GPU) for c in self.fleet.clusters for node in c.nodes]
        return pl.DataFrame(rows, ["cluster", "node", "size", "cluster_size"], orient="row").with_row_index("number")

    @cached_property
    def holdings(self) -> pl.DataFrame:
        """Each change, in thousandths of a GPU, of what is held on a node, beside the columns of `nodes`."""
        spans = self.allocations.filter(pl.col("gpus") > 0).join(
            self.nodes, on=["cluster", "node"], maintain_order="left"
        )
        return changes_of(spans, (pl.col("gpus") * GPU).round().cast(pl.Int64), "devices", *self.nodes.columns)

    def utilization(self) -> StepFunction:
        return StepFunction(self.holdings.with_columns(pl.col("change") / (self.fleet.gpus * GPU)))

    def fragmentation(self) -> StepFunction:
        """Free GPUs on partly used nodes, as a share of all GPUs."""

        def stranded(held: pl.Expr) -> pl.Expr:
            return pl.when(held > 0).then(pl.col("size") - held).otherwise(0)

        held = pl.col("change").cum_sum().over("number")
        change = stranded(held) - stranded(held - pl.col("change"))
        return StepFunction(self.holdings.with_columns(change=change / (self.fleet.gpus * GPU)))

    def imbalance(self) -> StepFunction:
        """The variance of the clusters' utilization."""
        count = sum(cluster.gpus > 0 for cluster in self.fleet.clusters)
        step = pl.col("change") / pl.col("cluster_size")
        used = pl.col("change").cum_sum().over("cluster") / pl.col("cluster_size")
        variance = (used**2 - (used - step) ** 2).cum_sum() / count - (step.cum_sum() / count) ** 2
        levels = self.holdings.select("time", variance=variance if count > 1 else step * 0)
        return StepFunction(levels.with_columns(change=pl.col("variance") - pl.col("variance").shift(fill_value=0.0)))

    def gangs_that_fit(self, gpus: int) -> StepFunction:
        """How many gangs of this many GPUs could start: inside nodes, or on a cluster's smaller empty ones."""
        size, change = pl.col("size") // GPU, pl.col("change")
        idle = size - change.cum_sum().over("number")

        def in_node(free: pl.Expr) -> pl.Expr:
            return free // gpus

        def on_empty_nodes(free: pl.Expr) -> pl.Expr:
            return pl.when((free == size) & (size < gpus)).then(size).otherwise(0)

        at_first = self.nodes.group_by("cluster").agg(inside=in_node(size).sum(), empty=on_empty_nodes(size).sum())
        changes = self._busy_cards.join(at_first, on="cluster", maintain_order="left").with_columns(
            inside=in_node(idle) - in_node(idle + change), emptied=on_empty_nodes(idle) - on_empty_nodes(idle + change)
        )
        empty = pl.col("empty") + pl.col("emptied").cum_sum().over("cluster")
        across = empty // gpus - (empty - pl.col("emptied")) // gpus
        first = at_first.select(time=0.0, change=(pl.col("inside") + pl.col("empty") // gpus).sum())
        return StepFunction(pl.concat([first, changes.select("time", change=pl.col("inside") + across)]))

    @cached_property
    def _busy_cards(self) -> pl.DataFrame:
        """Like `holdings`, but in GPUs of which any share is held."""
        change = pl.col("change")
        held = change.cum_sum().over("number", "devices")
        shares = self.holdings.filter(change.abs() < GPU)
        shares = shares.with_columns(change=(held > 0).cast(pl.Int64) - (held - change > 0).cast(pl.Int64))
        wholes = self.holdings.filter(change.abs() >= GPU).with_columns(change // GPU)
        return pl.concat([shares, wholes]).sort("time", "change", maintain_order=True)
