"""Which clusters could take a submitted job, and what it then asks of them."""

from collections.abc import Mapping
from dataclasses import replace

from gpufleet.backends.base import JobSpec, Submission
from gpufleet.backends.errors import ForbiddenError, RefusedError, UnreachableError
from gpufleet.controller.site import Site
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.job import Job


def asks_of(submission: Submission, sites: Mapping[str, Site], vet: bool = False) -> dict[str, JobSpec]:
    """By site. To `vet` is to ask the clusters too. If none would take the job, the first one's refusal is raised."""
    places = [place for name, site in sites.items() for place in dict.fromkeys([name, *site.backend.setup.clouds])]
    for place in submission.clusters:
        if place not in places:
            raise InputError(f"The fleet has no cluster or cloud named '{place}'. {suggest(place, places)}")
    asks, refusals = {}, list[InputError]()
    for name, site in sites.items():
        setup = site.backend.setup
        named = not submission.clusters or {name, *setup.clouds}.intersection(submission.clusters)
        if named and setup.settings.kind == submission.kind:
            try:
                asks[name] = _ask(submission, site, vet and not site.trouble)
            except InputError as refusal:
                refusals.append(refusal)
    if not asks:
        refusals.sort(key=lambda refusal: isinstance(refusal, ForbiddenError))  # where the user may go says more
        among = "of those named" if submission.clusters else "of this fleet"
        raise (
            refusals[0]
            if refusals
            else InputError(f"This is a job for a {submission.kind} cluster, and none {among} is one.")
        )
    # One job has one size. The same text can mean another elsewhere, as where GPUs are time-sliced.
    usable = [ask for ask in asks.values() if frozenset() not in (ask.nodes or ())] or list(asks.values())
    request = max((ask.job.request for ask in usable), key=lambda request: request.gpus)
    return {name: ask for name, ask in asks.items() if ask.job.request.gpus == request.gpus}


def _ask(submission: Submission, site: Site, vet: bool) -> JobSpec:
    ask = site.backend.read(submission)
    if vet:
        try:
            site.backend.dry_run(submission)
        except RefusedError as refusal:
            raise InputError(f"{site.name} refuses the job: {refusal}") from None
        except UnreachableError:
            pass  # it is asked again when the job is delivered
    return ask


def job_from(ask: JobSpec, id: str, submit_time: float, submission: Submission | None) -> Job:
    """A backend's view of a job, under its fleet-wide id, and with what its user said when submitting it."""
    job = ask.job
    if submission is None:
        return replace(job, id=id, submit_time=submit_time)
    return replace(
        job,
        id=id,
        submit_time=submit_time,
        user=submission.user,
        name=submission.name or job.name,
        team=submission.team or job.team,
        priority=job.priority if submission.priority is None else submission.priority,
        checkpointable=job.checkpointable if submission.checkpointable is None else submission.checkpointable,
        time_limit=submission.time_limit or job.time_limit,
    )
