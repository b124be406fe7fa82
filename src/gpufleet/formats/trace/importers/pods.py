"""The pods that `kubectl get pods -o json` prints. Those of one gang make one job.

The list may also have the pods' Jobs, PodGroups and operators' resources, which say more about gangs and queues.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from gpufleet.formats.objects import parse_timestamp, read_each
from gpufleet.formats.table import Table
from gpufleet.formats.table.hints import Hints
from gpufleet.formats.trace.fields import STILL_RUNNING, TraceFile, count_note, with_derived_columns
from gpufleet.formats.trace.groups import format_groups
from gpufleet.formats.trace.importers.pod_gangs import Candidate, gangs_as_run
from gpufleet.model.errors import InputError
from gpufleet.translate.kubernetes.gangs import KINDS, Gang, gang_of
from gpufleet.translate.kubernetes.gangs.pod_groups import kueue_gang
from gpufleet.translate.kubernetes.gpus import GPU_RESOURCES
from gpufleet.translate.kubernetes.jobs import owners_time_limit
from gpufleet.translate.kubernetes.objects import Object, annotations_of
from gpufleet.translate.kubernetes.pods import KUEUE_QUEUE, PodRequest, task_groups
from gpufleet.translate.kubernetes.queues import queue_of
from gpufleet.translate.kubernetes.related import JOB, RESOURCE_QUOTA, ObjectIndex, Related, api_group

_SERVICES = {"DaemonSet", "ReplicaSet", "StatefulSet", "Node"}
_OTHER_KINDS = {kind.name for kind in (JOB, RESOURCE_QUOTA, *KINDS)}
_EXPORT = "kubectl get pods,jobs -A -o json"
_RESUMING = 10.0  # seconds for a Job that Kueue has admitted to create its pods


class _Pod(NamedTuple):
    pod: str
    is_service: bool
    name: str
    namespace: str
    team: str
    node: str  # if it has plain GPUs, which on a time-sliced node are replicas
    created: float
    submitted: float
    start: float | None
    end: float | None
    last_seen: float
    gpus: float
    gpus_exact: bool
    priority: float
    time_limit: float | None


def read_pod_list(path: Path, items: Sequence[Any], hints: Hints | None) -> TraceFile:
    schema = {name: kind if kind in (str, bool) else float for name, kind in _Pod.__annotations__.items()}
    objects = ObjectIndex()
    read_each(path, items, "a pod", partial(_index_unless_pod, objects))
    read = {item: each for item, each in enumerate(read_each(path, items, "a pod", partial(_pod, objects)), 1) if each}
    if not read:
        raise InputError(f"{path}: the list has no pods. Export with: {_EXPORT}")
    requests = {item: candidate.pod for item, (_, candidate) in read.items()}
    pods = pl.DataFrame([row for row, _ in read.values()], schema, orient="row")
    pods = pods.with_columns(item=pl.Series(list(read), dtype=pl.UInt32))
    now = pods["last_seen"].max()
    pods = pods.sort("last_seen", "item").unique(["pod", "created"], keep="last")  # exports may have been appended
    pods = _with_gangs(pods, gangs_as_run([read[item][1] for item in pods["item"]]))
    kept = pods.filter(~pl.col("is_service") | (pl.col("gpus") > 0) | pl.col("in_gang"))
    kept = kept.with_columns(running=pl.col("start").is_not_null() & pl.col("end").is_null())
    kept = kept.with_columns(end=pl.when("running").then(now).otherwise("end"))
    together = _at_the_peak(_in_attempts(kept))
    jobs = together.group_by("job_id", "kind", "attempt").agg(
        pl.col("item").filter("at_peak").alias("members"),
        pl.col("node").filter(pl.col("gpus") > 0).first(),
        pl.col("item", "submitted", "start").min(),
        pl.col("end", "running", "priority", "time_limit").max(),
        pl.col("name", "namespace", "team").sort_by(pl.col("gpus") * pl.col("at_peak"), maintain_order=True).last(),
    )
    jobs = jobs.sort("item")
    gangs = (task_groups(requests[item] for item in members) for members in jobs["members"].to_list())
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
        pod_namespace="namespace",
        submit_time=("creationTimestamp", jobs["submitted"]),
        start_time=("PodScheduled", jobs["start"]),
        duration=("finishedAt", (jobs["end"] - jobs["start"]).clip(0)),
        task_groups=("requests", groups),
        ran_on_node=("nodeName", jobs["node"]),
        **{name: ("spec", jobs[name]) for name in ("priority", "time_limit")},
    )
    return replace(made, snapshot=True)


def _with_gangs(pods: pl.DataFrame, gangs: Sequence[Gang | None]) -> pl.DataFrame:
    name = pl.Series([gang and _text(gang.name) for gang in gangs], dtype=pl.String)
    pods = pods.with_columns(gang=name, kind=pl.Series([gang.kind if gang else "" for gang in gangs], dtype=pl.String))
    return pods.with_columns(
        in_gang=pl.col("gang").is_not_null(),
        job_id=pl.coalesce(pl.col("namespace") + "/" + pl.col("gang"), "pod"),
        name=pl.coalesce("gang", "name"),
    )


def _in_attempts(pods: pl.DataFrame) -> pl.DataFrame:
    """A pod that is made after all earlier ones of its job have ended begins another attempt."""
    pods = pods.sort("created", "item")
    ended = pl.col("end").fill_null(float("inf")).cum_max().shift()
    anew = (pl.col("created") >= ended) & (pl.col("created") > pl.col("created").shift()) | ~pl.col("in_gang")
    return pods.with_columns(attempt=anew.fill_null(True).cum_sum().over("job_id", "kind"))


def _at_the_peak(pods: pl.DataFrame) -> pl.DataFrame:
    """A pod that replaced another adds its time to the gang, but not its size."""
    gang = ["job_id", "kind", "attempt"]
    made = pods.select(*gang, time="created", change=pl.lit(1))
    gone = pods.filter(pl.col("end") > pl.col("created")).select(*gang, time="end", change=pl.lit(-1))
    alive = pl.concat([gone, made]).sort("time", "change")
    peaks = alive.group_by(gang).agg(peak=pl.col("time").get(pl.col("change").cum_sum().arg_max()))
    there = (pl.col("created") <= pl.col("peak")) & (
        (pl.col("end") > pl.col("peak")) | (pl.col("end") <= pl.col("created"))
    ).fill_null(True)
    pods = pods.join(peaks, on=gang, maintain_order="left")
    return pods.with_columns(at_peak=there)


def _index_unless_pod(objects: ObjectIndex, item: Object) -> None:
    if (kind := item.get("kind", "Pod")) in _OTHER_KINDS:
        objects.update(api_group(item), kind, item)
    elif kind != "Pod":
        raise ValueError(f"this is a {kind!s:.40} and not a pod. Export with: {_EXPORT}")


def _pod(objects: ObjectIndex, pod: Object) -> tuple[_Pod, Candidate] | None:
    if pod.get("kind", "Pod") != "Pod":
        return None
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status") or {}
    request = PodRequest(pod)
    namespace, related = request.namespace, Related(objects, request.namespace)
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
        is_service=owner.get("kind") in _SERVICES,
        name=_text(owner.get("name") or metadata["name"]),
        namespace=_text(namespace),
        team=_text(queue_of(request, related) or namespace),
        node=_text(request.node) * is_plain,
        created=created,
        submitted=_submitted(pod, created, related),
        start=start,
        end=max(filter(None, finishes), default=last_seen) if request.finished else None,
        last_seen=last_seen,
        gpus=gpus,
        gpus_exact=gpus_exact,
        priority=float(spec.get("priority") or 0),
        time_limit=request.time_limit or owners_time_limit(pod, related),
    )
    return row, Candidate(request, _gang(request, related), created, start, row.end)


def _gang(pod: PodRequest, related: Related) -> Gang | None:
    """A pod whose gang is written wrongly is still part of the history."""
    try:
        return gang_of(pod, related)
    except ValueError:
        return kueue_gang(pod, size=None)


def _submitted(pod: Object, created: float, related: Related) -> float:
    """A Job that Kueue kept suspended had waited before it got its first pods."""
    owners = list(related.with_controllers(pod))[1:]
    resumed = _time((owners[0].get("status") or {}).get("startTime")) if owners else None
    if resumed and created <= resumed + _RESUMING and any(KUEUE_QUEUE in annotations_of(each) for each in owners):
        return min(_time(owners[0]["metadata"].get("creationTimestamp")) or created, created)
    return created


def _time(text: str | None) -> float | None:
    """A container that never started has times at the beginning of 1970."""
    return (text and max(parse_timestamp(text), 0.0)) or None


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()
