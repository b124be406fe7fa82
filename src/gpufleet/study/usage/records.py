"""A trace, a replay and a service's runs, in the one form that is added up. Null means that the source does not say."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import polars as pl

from gpufleet.controller.storage.runs import PastRun
from gpufleet.formats.run import Run
from gpufleet.formats.trace import Trace
from gpufleet.formats.trace.groups import alternatives
from gpufleet.model.fleet import Fleet, GpuWeights
from gpufleet.model.units import GPU, HOUR
from gpufleet.replay.options import checked_options
from gpufleet.replay.workload import arrange
from gpufleet.study.usage.prices import PriceList

_TEXT, _REAL = pl.String(), pl.Float64()
_SPANS: dict[str, pl.DataType] = {
    **dict.fromkeys(["job", "team", "user", "cluster"], _TEXT),  # a bill has no job
    **dict.fromkeys(["start", "end", "gpus"], _REAL),
    "rented": pl.Boolean(),
    "hourly": _REAL,
    "fee": _REAL,  # paid at its start
    "wait": _REAL,  # before its start, if it is its job's first run
    "lost": _REAL,  # GPU-hours, at its end
}
_BLANK = {"job": None, "gpus": 0.0, "rented": None, "fee": 0.0, "wait": None, "lost": None}


@dataclass(frozen=True)
class Records:
    """`spans` has a row for each run on GPUs, and one for each cloud's bill. `source` is in words."""

    source: str
    spans: pl.DataFrame
    currency: str
    notes: list[str] = field(default_factory=list)


def of_trace(trace: Trace, fleet: Fleet | None, prices: PriceList, currency: str) -> Records:
    """As recorded. A fleet says what a replay would take from it, such as the size of a shard."""
    rows = trace.jobs
    if fleet:
        rows = arrange(trace, fleet, checked_options({})).with_columns(
            pl.col("submit_time") + rows["submit_time"].min()
        )
    ran, notes = rows.drop_nulls("duration"), trace.warnings
    if never_ran := len(rows) - len(ran):
        notes.append(f"Jobs that never ran, and are left out: {never_ran:,}.")
    if no_start := ran["recorded_delay"].null_count():
        notes.append(f"Jobs with no start time, whose hours are counted from their submission: {no_start:,}.")
    start, gpus = pl.col("submit_time") + pl.col("recorded_delay").fill_null(0), pl.col("gpus") / GPU
    clouds = {cloud.name: cloud.price_per_gpu_hour for cloud in fleet.clouds} if fleet else {}

    def price(cluster: str, ran_on: str, asked: str) -> float | None:
        """The one price of all the types that the job may have had."""
        if cluster in clouds:
            return clouds[cluster]
        types = set(alternatives(ran_on or asked))
        if fleet and not types:
            homes = [each for each in fleet.clusters if each.name == cluster] or fleet.clusters
            types = {device.type for home in homes for node in home.nodes for device in node.devices}
        found = set(map(prices.of, types or [""]))
        return found.pop() if len(found) == 1 else None

    spans = _spans(
        _priced(ran, ["cluster", "ran_on", "gpu_type"], price),
        job="job_id",
        start=start,
        end=start + pl.col("duration"),
        gpus=gpus,
        hourly=_at_price(gpus),
        wait="recorded_delay",
    )
    names = ", ".join(source.path.name for source in trace.sources) or "a trace"
    return Records(f"{names}, as recorded", spans, currency, notes)


def of_replay(run: Run, prices: PriceList, currency: str) -> Records:
    nodes = dict(zip(run.fleet.node_names, run.fleet.nodes, strict=True))

    def price(cluster: str, node: str, devices: str) -> float | None:
        if not node:
            return 0.0  # the cloud's bill has it
        each = [prices.of(nodes[cluster, node].devices[int(index)].type) for index in devices.split()]
        return None if None in each or not each else sum(filter(None, each)) / len(each)

    hourly = _at_price(pl.col("gpus"))
    runs = (
        _priced(run.allocations, ["cluster", "node", "devices"], price)
        .group_by("job_id", "run", maintain_order=True)
        .agg(
            pl.first("cluster", "start_time", "end_time"),
            pl.sum("gpus"),
            rented=pl.first("node") == "",
            hourly=pl.when(hourly.is_not_null().all()).then(hourly.sum()),
        )
        .join(run.stops.select("job_id", "run", "lost_seconds"), ["job_id", "run"], "left", maintain_order="left")
    )
    owners = run.jobs.select("job_id", "team", "user", "submit_time")
    epoch = run.summary.get("first_submission", 0.0)
    times = {"start": pl.col("start_time") + epoch, "end": pl.col("end_time") + epoch}
    held = _spans(
        runs.join(owners, "job_id", maintain_order="left"),
        **times,
        job="job_id",
        gpus="gpus",
        rented="rented",
        hourly="hourly",
        wait=pl.when(pl.col("run") == 0).then(pl.col("start_time") - pl.col("submit_time")),
        lost=pl.col("lost_seconds").fill_null(0) * pl.col("gpus") / HOUR,
    )
    rentals = run.rentals.join(owners, "job_id", maintain_order="left").with_columns(cluster="cloud")
    bills = _spans(rentals, **times, rented=pl.lit(True), hourly="hourly_price", fee="transfer_cost", lost=pl.lit(0))
    label = " (clairvoyant)" if run.summary["clairvoyant"] else ""
    notes = ["The workload is synthetic."] if run.summary.get("synthetic") else []
    if rejected := run.summary["jobs"]["rejected"]:
        notes.append(f"Jobs that the replay rejected: {rejected:,}.")
    return Records(f"a replay under {run.summary['policy']}{label}", pl.concat([held, bills]), currency, notes)


def of_service(runs: Sequence[PastRun], prices: GpuWeights, currency: str) -> Records:
    """A run keeps the price that its GPUs had. One whose GPUs had none takes today's."""
    texts = ("job", "user", "team", "cluster", "gpu_type")
    schema = {name: _TEXT if name in texts else _REAL for name in PastRun._fields}
    rows = _priced(pl.DataFrame(runs, schema, orient="row").sort("start"), ["gpu_type"], PriceList(prices).of)
    rows = rows.with_columns(
        job=pl.format("{} {}", "job", "submit_time"),  # a cluster may use a name again
        rented=pl.col("billed_from").is_not_null(),
    )
    ran = rows.drop_nulls("waited")
    held = _spans(
        ran,
        job="job",
        start="start",
        end="until",
        gpus="gpus",
        rented="rented",
        hourly=pl.when("rented").then(0.0).otherwise(pl.coalesce("hourly", _at_price(pl.col("gpus")))),
        wait=pl.when(pl.col("job").is_first_distinct()).then("waited"),
        lost=pl.col("lost") * pl.col("gpus") / HOUR,
    )
    bills = _spans(
        rows.filter("rented"),
        start="billed_from",
        end="billed_until",
        rented="rented",
        hourly="hourly",
        fee="transfer",
        lost=pl.lit(0),
    )
    notes = []
    if merged := ran["lost"].null_count():
        notes.append(
            f"Restarted jobs from before each run was recorded, counted by the work that they kept: {merged:,}."
        )
    return Records("the service, with running jobs up to now", pl.concat([held, bills]), currency, notes)


def _spans(rows: pl.DataFrame, **columns: pl.Expr | str) -> pl.DataFrame:
    blank = {name: pl.lit(value) for name, value in _BLANK.items()}
    return rows.with_columns(**blank | columns).select(pl.col(name).cast(kind) for name, kind in _SPANS.items())


def _priced(rows: pl.DataFrame, keys: list[str], price: Callable[..., float | None]) -> pl.DataFrame:
    """With the `price` of a GPU-hour, which is asked once for each distinct value of the keys."""
    distinct = rows.select(keys).unique()
    prices = pl.Series("price", [price(*each) for each in distinct.iter_rows()], _REAL)
    return rows.join(distinct.with_columns(prices), keys, "left", maintain_order="left")


def _at_price(gpus: pl.Expr) -> pl.Expr:
    return pl.when(gpus == 0).then(0.0).otherwise(gpus * pl.col("price"))
