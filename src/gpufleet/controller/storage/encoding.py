"""Records as JSON. What a release has written must always load, so a key is never renamed or given a new meaning.

A release that adds a key also adds a version in `job_store.py`, so that earlier ones refuse its database.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

from gpufleet.backends.base import Phase, PlacedTask, Submission
from gpufleet.controller.records import JobRecord, Run, RunState
from gpufleet.controller.views import JobView, TaskView
from gpufleet.formats.routes.stored import Cells
from gpufleet.model.cloud import Cloud, Quote, Rental
from gpufleet.model.job import DomainLimit, Job, Request, TaskGroup
from gpufleet.model.sharing import GpuShare, MigInstance

Json = dict[str, Any]

_RECORD = ("name", "delivered", "managed", "cancelled_by", "runs", "progress", "first_start", "cost")


def dump_record(record: JobRecord) -> str:
    submission, run = record.submission, record.real_run
    content = {key: getattr(record, key) for key in _RECORD}
    content |= {"job": _job(record.job), "site": record.cluster, "held": record.held, "lost": record.lost}
    content |= {"failed_runs": record.failed_runs, "time_used": record.time_used, "step_rates": record.step_rates}
    content["submission"] = submission and _fields(submission) | {"body": dict(submission.body)}
    content["run"] = _run(run) if run else None
    return json.dumps(content)


def load_record(text: str, clouds: Mapping[str, Cloud]) -> JobRecord:
    content = json.loads(text)
    record = JobRecord(_job_from(content["job"]), **{key: content[key] for key in _RECORD})
    record.cluster, record.held = content["site"], content.get("held", False)
    record.lost, record.failed_runs = content.get("lost", 0.0), content.get("failed_runs", 0)
    record.time_used, record.step_rates = content.get("time_used", record.progress), content.get("step_rates", {})
    if submission := content["submission"]:
        record.submission = Submission(**submission | {"clusters": tuple(submission["clusters"])})
    if run := content["run"]:
        record.run = _run_from(run, clouds)
    return record


def dump_job(job: Job) -> str:
    return json.dumps(_job(job))


def load_job(text: str) -> Job:
    return _job_from(json.loads(text))


def dump_view(view: JobView) -> str:
    return json.dumps(_fields(view) | {"seats": [_fields(seat) for seat in view.seats]})


def load_view(text: str) -> JobView:
    content = json.loads(text)
    seats = tuple(TaskView(seat["node"], seat["gpus"], tuple(seat["devices"])) for seat in content["seats"])
    return JobView(**content | {"seats": seats, "phase": Phase(content["phase"])})


def _fields(value: Any) -> Json:
    return {name: getattr(value, name) for name in value.__dataclass_fields__}


def _job(job: Job) -> Json:
    groups = [group._asdict() for group in job.request.on_any_node().groups]
    return _fields(job) | {"request": job.request._asdict() | {"groups": groups}}


def _job_from(content: Json) -> Job:
    asked = content["request"]
    if "groups" in asked:
        groups = tuple(TaskGroup(**_with_tuples(group)) for group in asked["groups"])
        request = Request(**_with_tuples(asked))
        request = request._replace(groups=groups, max_domains=tuple(map(DomainLimit._make, request.max_domains)))
    else:  # version 1 has the whole job's amounts
        request = Request.simple(**_with_tuples(asked))
    labels: Json = _with_tuples(content) | {"request": request}
    return Job(**labels)


def _with_tuples(content: Json) -> Json:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return {key: frozen(value) for key, value in content.items()}


def _run(run: Run) -> Json:
    content = {key: getattr(run, key) for key in ("since", "wiring", "routes", "saved_at", "reported_save")}
    content |= {"seats": run.tasks, "confirmed": run.has_run, "share": run.share and run.share._asdict()}
    if run.deadline < math.inf:
        content["deadline"] = run.deadline
    if rental := run.rental:
        content["quote"] = rental.quote._asdict() | {"cloud": rental.quote.cloud.name}
        content["rented"] = rental.start, rental.paid_until if rental.paid_until < math.inf else rental.start
    return content


def _share_from(content: Json) -> GpuShare:
    instance, layout = content["instance"], tuple(MigInstance(*each) for each in content["layout"])
    return GpuShare(**content)._replace(instance=instance and MigInstance(*instance), layout=layout)


def _run_from(content: Json, clouds: Mapping[str, Cloud]) -> Run:
    tasks = tuple(
        PlacedTask(node, gpus, cpus, memory, tuple(devices), *group)
        for node, gpus, cpus, memory, devices, *group in content["seats"]
    )
    run = Run(RunState.RECOVERED if content["confirmed"] else RunState.UNCERTAIN, tasks, content["since"])
    run.routes, run.deadline = content["routes"], content.get("deadline", math.inf)
    run.saved_at, run.reported_save = content.get("saved_at"), content.get("reported_save")
    if share := content.get("share"):
        run.share = _share_from(share)
    if wiring := content["wiring"]:
        run.wiring = wiring[0], Cells(*wiring[1])
    if quote := content.get("quote"):
        cloud = clouds.get(quote["cloud"]) or Cloud(quote["cloud"])
        start, paid_until = content["rented"]
        run.rental = Rental(Quote(**quote | {"cloud": cloud}), start, paid_until if paid_until > start else math.inf)
    return run
