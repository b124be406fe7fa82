"""Quantities of a run over time, worked out exactly from its tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from gpufleet.formats.run import Run
from gpufleet.model.arrays import Floats, Ints
from gpufleet.model.units import GPU
from gpufleet.scheduler.placement.gang_room import FreeNodes, gang_sizes, gangs_that_fit

_THOUSANDTHS = (pl.col("gpus") * GPU).round().cast(pl.Int64)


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
    """From the first submission to the last, or to the last end if they span less than a job's mean duration."""
    duration = pl.col("duration").filter(pl.col("state") == "finished").mean()
    last_submission, last_end, mean = jobs.select(pl.max("submit_time", "end_time"), duration).row(0)
    return float((last_end if last_submission < (mean or 0) else last_submission) or 1.0)


def _as_held(run: Run) -> pl.DataFrame:
    """The allocations, with a GPU that is shared by profile held whole from its first job's start to its last's end."""
    if run.shares.is_empty():
        return run.allocations
    keys, card = ["job_id", "run"], ["cluster", "node", "devices"]
    tenants = run.allocations.join(run.shares, on=keys, how="semi").sort("start_time", maintain_order=True)
    taken_until = pl.col("end_time").cum_max().shift(fill_value=0.0).over(card)
    added = tenants.with_columns(pl.col("start_time", "end_time").clip(lower_bound=taken_until), gpus=1.0)
    return run.allocations.join(run.shares, on=keys, how="anti", maintain_order="left").vstack(added)


def _by_node(changes: pl.DataFrame, nodes: int, times: Floats) -> Iterator[Ints]:
    """At each time, the sum of each node's changes until then. The array is reused."""
    numbers, amounts, sums = changes["number"].to_numpy(), changes["change"].to_numpy(), np.zeros(nodes, np.int64)
    for first, last in pairwise([0, *np.searchsorted(changes["time"].to_numpy(), times, side="right")]):
        np.add.at(sums, numbers[first:last], amounts[first:last])
        yield sums


class Timeline:
    def __init__(self, run: Run) -> None:
        self.fleet, self.jobs, self.allocations = run.fleet, run.jobs, _as_held(run)
        self.span, self._outages = span_of(run.jobs), run.outages

    def mean(self, quantity: StepFunction) -> float:
        return float(quantity.means(np.array([0.0, self.span]))[0])

    @cached_property
    def nodes(self) -> pl.DataFrame:
        rows = [(c.name, node.name, node.gpus * GPU, c.gpus * GPU) for c in self.fleet.clusters for node in c.nodes]
        return pl.DataFrame(rows, ["cluster", "node", "size", "cluster_size"], orient="row").with_row_index("number")

    @cached_property
    def holdings(self) -> pl.DataFrame:
        """Each change, in thousandths of a GPU, of what is held on the node of that number."""
        return self._changes(self.allocations)

    def _changes(self, allocations: pl.DataFrame, *keys: str) -> pl.DataFrame:
        spans = allocations.lazy().select("cluster", "node", "gpus", "start_time", "end_time", *keys)
        numbers = self.nodes.lazy().select("cluster", "node", "number")
        spans = spans.filter(pl.col("gpus") > 0).join(numbers, on=["cluster", "node"], maintain_order="left")
        return changes_of(spans.drop("cluster", "node").collect(), _THOUSANDTHS, "number", *keys)

    def _holdings_with(self, *of_nodes: pl.Expr) -> pl.DataFrame:
        return self.holdings.hstack(self.nodes.select(of_nodes)[self.holdings["number"]])

    def utilization(self) -> StepFunction:
        return StepFunction(self.holdings.with_columns(pl.col("change") / (self.fleet.gpus * GPU)))

    def fragmentation(self) -> StepFunction:
        """Free GPUs on partly used nodes, as a share of all GPUs."""

        def stranded(held: pl.Expr) -> pl.Expr:
            return pl.when(held > 0).then(pl.col("size") - held).otherwise(0)

        held = pl.col("change").cum_sum().over("number")
        change = stranded(held) - stranded(held - pl.col("change"))
        return StepFunction(self._holdings_with(pl.col("size")).with_columns(change=change / (self.fleet.gpus * GPU)))

    def imbalance(self) -> StepFunction:
        """The variance of the clusters' utilization."""
        count = sum(cluster.gpus > 0 for cluster in self.fleet.clusters)
        step = pl.col("change") / pl.col("cluster_size")
        used = pl.col("change").cum_sum().over("cluster") / pl.col("cluster_size")
        variance = (used**2 - (used - step) ** 2).cum_sum() / count - (step.cum_sum() / count) ** 2
        holdings = self._holdings_with(pl.col("cluster").rle_id(), pl.col("cluster_size"))
        levels = holdings.select("time", variance=variance if count > 1 else step * 0)
        return StepFunction(levels.with_columns(change=pl.col("variance") - pl.col("variance").shift(fill_value=0.0)))

    def gangs_that_fit(self, times: Floats) -> dict[int, Floats]:
        """For each size that the fleet can hold, how many gangs could have been placed at each of these times."""
        sizes = (self.nodes["size"] // GPU).to_numpy()
        clusters = self.nodes["cluster"].rle_id().to_numpy()
        down = changes_of(self._outages.join(self.nodes, on=["cluster", "node"]), pl.repeat(1, pl.len()), "number")
        counts = {gpus: np.zeros(len(times)) for gpus in gang_sizes(max(each.gpus for each in self.fleet.clusters))}
        levels = zip(_by_node(self._busy_cards, len(sizes), times), _by_node(down, len(sizes), times), strict=True)
        base = int(sizes.max()) + 1
        kinds = (clusters.astype(np.int64) * base + sizes) * base
        for moment, (busy, is_down) in enumerate(levels):
            found, nodes = np.unique((kinds + sizes - busy)[(is_down == 0) & (busy < sizes)], return_counts=True)
            by_cluster = defaultdict[int, list[FreeNodes]](list)
            for kind, count in zip(found.tolist(), nodes.tolist(), strict=True):
                by_cluster[kind // base**2].append(FreeNodes(kind // base % base, kind % base, count))
            for free, alike in Counter(map(tuple, by_cluster.values())).items():
                for gpus, series in counts.items():
                    series[moment] += alike * gangs_that_fit(free, gpus)
        return counts

    @cached_property
    def _busy_cards(self) -> pl.DataFrame:
        """Like `holdings`, but in GPUs of which any share is held."""
        change = pl.col("change")
        held = change.cum_sum().over("number", "devices")
        shares = self._changes(self.allocations.filter(_THOUSANDTHS < GPU), "devices")
        shares = shares.with_columns(change=(held > 0).cast(pl.Int64) - (held - change > 0).cast(pl.Int64))
        wholes = self.holdings.filter(change.abs() >= GPU).with_columns(change // GPU)
        return shares.drop("devices").merge_sorted(wholes, "time")
