"""The pods that `kubectl get pods -o json` prints. Those of one gang make one job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from gpufleet.formats.objects import parse_timestamp, read_each
from gpufleet.formats.table import Table
from gpufleet.formats.table.hints import Hints
from gpufleet.formats.trace.fields import STILL_RUNNING, TraceFile, count_note, with_derived_columns
from gpufleet.formats.trace.groups import format_groups
from gpufleet.translate.kubernetes.gpus import GPU_RESOURCES
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.pods import PodRequest, task_groups

_SERVICES = {"DaemonSet", "ReplicaSet", "StatefulSet", "Node"}


class _Pod(NamedTuple):
    pod: str
    job_id: str
    in_gang: bool
    is_service: bool
    name: str
    namespace: str
    team: str
    node: str  # if it has plain GPUs, which on a time-sliced node are replicas
    created: float
    start: float | None
    end: float | None
    last_seen: float
    gpus: float
    gpus_exact: bool
    priority: float
    time_limit: float | None


def read_pod_list(path: Path, items: Sequence[Any], hints: Hints | None) -> TraceFile:
    schema = {name: kind if kind in (str, bool) else float for name, kind in _Pod.__annotations__.items()}
    rows, requests = zip(*read_each(path, items, "a pod", _pod), strict=True)
    pods = pl.DataFrame(list(rows), schema, orient="row").with_row_index("item", 1)
    now = pods["last_seen"].max()
    pods = pods.sort("last_seen", "item").unique(["pod", "created"], keep="last")  # exports may have been appended
    kept = pods.filter(~pl.col("is_service") | (pl.col("gpus") > 0) | pl.col("in_gang"))
    kept = kept.with_columns(running=pl.col("start").is_not_null() & pl.col("end").is_null())
    kept = kept.with_columns(end=pl.when("running").then(now).otherwise("end"))
    together = _at_the_peak(_in_attempts(kept))
    jobs = together.group_by("job_id", "attempt").agg(
        pl.col("item").filter("at_peak").alias("members"),
        pl.col("node").filter(pl.col("gpus") > 0).first(),
        pl.col("item", "created", "start").min(),
        pl.col("end", "running", "priority", "time_limit").max(),
        pl.col("name", "namespace", "team").sort_by(pl.col("gpus") * pl.col("at_peak"), maintain_order=True).last(),
    )
    jobs = jobs.sort("item")
    gangs = (task_groups(requests[item - 1] for item in members) for members in jobs["members"].to_list())
    groups = pl.Series([_text(format_groups([group for group, _ in gang])) for gang in gangs], dtype=pl.String)

    notes = count_note(len(pods) - len(kept), "Pods of services that use no GPU, which were passed over")
    notes += count_note(jobs["running"].sum(), STILL_RUNNING)
    notes += count_note((~kept["gpus_exact"]).sum(), "Pods whose share or claim of a GPU was counted as whole GPUs")
    labels = jobs.select(pl.col("job_id", "name", "namespace", "team").replace("", None))
    table = Table(path, labels, jobs["item"], hints=hints, counted_in="item")
    made = with_derived_columns(
        "Kubernetes pods",
        table,
        notes,
        **{name: name for name in ("job_id", "name", "team")},
        user="namespace",
        submit_time=("creationTimestamp", jobs["created"]),
        start_time=("PodScheduled", jobs["start"]),
        duration=("finishedAt", (jobs["end"] - jobs["start"]).clip(0)),
        task_groups=("requests", groups),
        ran_on_node=("nodeName", jobs["node"]),
        **{name: ("spec", jobs[name]) for name in ("priority", "time_limit")},
    )
    return replace(made, snapshot=True)


def _in_attempts(pods: pl.DataFrame) -> pl.DataFrame:
    """A pod that is made after all earlier ones of its job have ended begins another attempt."""
    pods = pods.sort("created", "item")
    ended = pl.col("end").fill_null(float("inf")).cum_max().shift()
    anew = (pl.col("created") >= ended) & (pl.col("created") > pl.col("created").shift()) | ~pl.col("in_gang")
    return pods.with_columns(attempt=anew.fill_null(True).cum_sum().over("job_id"))


def _at_the_peak(pods: pl.DataFrame) -> pl.DataFrame:
    """A pod that replaced another adds its time to the gang, but not its size."""
    gang = ["job_id", "attempt"]
    made = pods.select(*gang, time="created", change=pl.lit(1))
    gone = pods.filter(pl.col("end") > pl.col("created")).select(*gang, time="end", change=pl.lit(-1))
    alive = pl.concat([gone, made]).sort("time", "change")
    peaks = alive.group_by(gang).agg(peak=pl.col("time").get(pl.col("change").cum_sum().arg_max()))
    there = (pl.col("created") <= pl.col("peak")) & (
        (pl.col("end") > pl.col("peak")) | (pl.col("end") <= pl.col("created"))
    ).fill_null(True)
    pods = pods.join(peaks, on=gang, maintain_order="left")
    return pods.with_columns(at_peak=there)


def _pod(pod: Object) -> tuple[_Pod, PodRequest]:
    if (kind := pod.get("kind", "Pod")) != "Pod":
        raise ValueError(f"this is a {kind!s:.40} and not a pod. Export with: kubectl get pods -A -o json")
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    request = PodRequest(pod)
    namespace, gang = request.namespace, request.gang.name if request.gang else ""
    created = parse_timestamp(metadata["creationTimestamp"])
    changes = {each.get("type"): _time(each.get("lastTransitionTime")) for each in status.get("conditions") or ()}
    states = [
        each.get("state") or {}
        for key in ("initContainerStatuses", "containerStatuses")
        for each in status.get(key) or ()
    ]
    finishes = [_time((state.get("terminated") or {}).get("finishedAt")) for state in states]
    # GPUs are held from the binding, while images are still being pulled.
    start = (changes.get("PodScheduled") or _time(status.get("startTime")) or created) if spec.get("nodeName") else None
    last_seen = max(filter(None, [created, start, *changes.values(), *finishes]), default=created)
    owner: Object = next(iter(metadata.get("ownerReferences") or ()), {})
    gpus, gpus_exact = request.gpus
    is_plain = request.gpu_resource.removesuffix(".shared") in GPU_RESOURCES and gpus >= 1
    _ = request.task, request.constraints, request.order  # so that an error in them names this item
    row = _Pod(
        pod=_text(f"{namespace}/{metadata['name']}"),
        job_id=_text(f"{namespace}/{gang or metadata['name']}"),
        in_gang=bool(gang),
        is_service=owner.get("kind") in _SERVICES,
        name=_text(gang or owner.get("name") or metadata["name"]),
        namespace=_text(namespace),
        team=_text(request.team),
        node=_text(request.node) * is_plain,
        created=created,
        start=start,
        end=max(filter(None, finishes), default=last_seen) if request.finished else None,
        last_seen=last_seen,
        gpus=gpus,
        gpus_exact=gpus_exact,
        priority=float(spec.get("priority") or 0),
        time_limit=request.time_limit,
    )
    return row, request


def _time(text: str | None) -> float | None:
    """A container that never started has times at the beginning of 1970."""
    return (text and max(parse_timestamp(text), 0.0)) or None


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()
