"""The commands about live jobs: submit, status, cancel and logs."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from gpufleet.cli import options as o
from gpufleet.cli.client import options as c
from gpufleet.model.errors import InputError

if TYPE_CHECKING:
    from gpufleet.service.client import Client

_JOBS_LISTED = 100


class SubmitCommand(TyperCommand):
    """What follows a command's first word is that command's. Options after a manifest or an sbatch script are ours."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from gpufleet.service.client.jobfiles import kind_of

        ctx.allow_interspersed_args = False
        given = self.make_parser(ctx).parse_args(list(args))[0]
        if isinstance(words := given.get("words"), tuple | list) and words:
            ctx.allow_interspersed_args = (given.get("kind") or kind_of(words, lambda: False)) != "command"
        return super().parse_args(ctx, args)


@c.calling
def submit(
    client: "Client",
    words: Annotated[
        list[str], Argument(metavar="COMMAND...", help="A command, a Kubernetes Job manifest or an sbatch script.")
    ],
    gpus: Annotated[float | None, Option(metavar="N", help="A command's GPUs, or a part of one.  [default: 1]")] = None,
    gpu_type: Annotated[list[str] | None, Option(metavar="NAME", help="A type of GPU that it can use.")] = None,
    cpus: Annotated[float | None, Option(metavar="N", help="A command's CPUs.")] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="A command's memory, such as 64Gi.")] = None,
    name: Annotated[str, Option(metavar="TEXT", help="Jobs of one name teach the estimates.")] = "",
    team: Annotated[str, Option(metavar="NAME", help="The team whose quota it uses.")] = "",
    profile: Annotated[str, Option(metavar="NAME", help="Its workload, in the tables that the service has.")] = "",
    max_latency: Annotated[
        str | None, Option(metavar="TIME", help="It gets at least the share on which its profile meets this.")
    ] = None,
    min_throughput: Annotated[float | None, Option(metavar="N", help="The same, in its profile's unit.")] = None,
    account: Annotated[str | None, Option(metavar="NAME", help="An sbatch script's Slurm account.")] = None,
    priority: Annotated[int | None, Option(metavar="N", help="Higher goes first.")] = None,
    time_limit: Annotated[str | None, Option(metavar="TIME", help="Such as 90m or 2-00:00:00.")] = None,
    checkpointable: Annotated[bool, Option("--checkpointable", help="It may be stopped and run again.")] = False,
    periodic: Annotated[bool, Option("--periodic", help="The same, but it saves only at intervals.")] = False,
    checkpoint_interval: Annotated[
        str | None, Option(metavar="TIME", help="Between its saves.  [default: 30m]")
    ] = None,
    max_lost_work: Annotated[
        str | None, Option(metavar="TIME", help="What a stop for another job's gain may lose.  [default: one interval]")
    ] = None,
    save_file: Annotated[Path | None, Option(metavar="FILE", help="A file that changes with each save.")] = None,
    progress_file: Annotated[Path | None, Option(metavar="FILE", help="A file with its count of steps.")] = None,
    required_topology: Annotated[
        str | None, Option(metavar="LEVEL", help="It must be in one domain of this level, such as nvlink.")
    ] = None,
    preferred_topology: Annotated[str | None, Option(metavar="LEVEL", help="It should be, if there is room.")] = None,
    segment: Annotated[
        int | None, Option(metavar="N", help="Each N of its pods or nodes must be in one domain.")
    ] = None,
    segment_topology: Annotated[str | None, Option(metavar="LEVEL", help="Of a segment.  [default: nvlink]")] = None,
    cluster: Annotated[list[str] | None, Option(metavar="NAME", help="A cluster or cloud that it may use.")] = None,
    env: Annotated[list[str] | None, Option(metavar="NAME[=VALUE]", help="A variable to set or pass on.")] = None,
    cwd: Annotated[Path | None, Option(metavar="DIR", help="Where it runs.  [default: here]")] = None,
    kind: Annotated[str | None, Option(metavar="command|kubernetes|slurm", help="[default: by the file]")] = None,
    key: Annotated[str, Option(metavar="TEXT", help="Submitting with the same key again gives the first job.")] = "",
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would happen, and change nothing.")] = False,
    wait: Annotated[bool, Option("--wait", help="Wait for its end, and exit with 1 unless it succeeds.")] = False,
    json: o.Json = False,
) -> None:
    """Queue a command, a Kubernetes Job or an sbatch script."""
    from gpufleet.cli.client.wording import after_submit, summary
    from gpufleet.cli.terminal import print_json, say, warn

    answer = client.submit(
        words,
        kind=kind,
        gpus=gpus,
        gpu_types=gpu_type or (),
        cpus=cpus,
        memory=memory,
        cwd=cwd,
        env=dict(map(_variable, env or ())),
        account=account,
        name=name,
        team=team,
        profile=profile,
        max_latency=max_latency,
        min_throughput=min_throughput,
        priority=priority,
        time_limit=time_limit,
        checkpointable="periodic" if periodic else checkpointable or None,
        checkpoint_interval=checkpoint_interval,
        max_lost_work=max_lost_work,
        save_file=save_file,
        progress_file=progress_file,
        required_topology=required_topology,
        preferred_topology=preferred_topology,
        segment=segment,
        segment_topology=segment_topology,
        clusters=cluster or (),
        key=key,
        dry_run=dry_run,
    )
    warn(f"{step['text']}." for step in answer["story"] if step["kind"] == "unknown-profile")
    if not json:
        say(
            "Nothing was submitted." if dry_run else f"Submitted job {answer['job']['id']}.",
            *after_submit(answer, dry_run),
        )
    if waited := wait and not dry_run:
        answer = client.why(client.wait(answer["job"]["id"])["id"])
    if json:
        print_json(answer)
    elif waited:
        say(summary(answer["job"]))
    if waited and answer["job"]["phase"] != "succeeded":
        raise Exit(1)


def _variable(text: str) -> tuple[str, str]:
    import os

    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise InputError(f"--env {name} passes on a variable that is not set. Set it, or write {name}=VALUE.")
    return name, value if equals else os.environ[name]


@c.calling
def status(
    client: "Client",
    job: Annotated[str | None, Argument(metavar="[JOB]", help="A job's id.  [default: your jobs]")] = None,
    everyone: Annotated[bool, Option("--all", help="List everyone's jobs.")] = False,
    nodes: Annotated[bool, Option("--nodes", help="List the nodes instead.")] = False,
    ended: Annotated[int, Option(metavar="N", help="How many ended jobs to list.")] = 10,
    search: Annotated[
        str, Option(metavar="WORDS", help="Only jobs with this id, user, team, cluster or node, or this in their name.")
    ] = "",
    limit: Annotated[
        int | None,
        Option(
            metavar="N",
            min=0,
            help="How many waiting jobs, and how many running ones, to list.  [default: 100; with --json all]",
        ),
    ] = None,
    json: o.Json = False,
) -> None:
    """Show live jobs, or the nodes."""
    from gpufleet.cli.client import wording as w
    from gpufleet.cli.terminal import print_json, print_table, say

    if job is not None:
        found = client.job(job)
        print_json(found) if json else say(w.summary(found), *w.saves(found), *w.speeds(found))
    elif nodes and json:
        print_json(client.nodes(search=search, limit=limit) if search or limit is not None else client.fleet())
    elif nodes:
        say(*w.overview(client.overview()))
        rows = map(w.node_row, client.nodes(search=search, limit=limit)["nodes"])
        print_table(w.NODE_COLUMNS, rows, text_columns=len(w.NODE_COLUMNS))
    elif json and limit is None:
        print_json({"jobs": client.jobs(everyone=everyone, ended=ended, search=search)})
    else:
        most = _JOBS_LISTED if limit is None else limit
        limits = {"waiting": most, "running": most, "ended": ended}
        pages = [client.find_jobs(state, everyone=everyone, search=search, limit=limits[state]) for state in limits]
        # A job that has moved on meanwhile is listed once.
        jobs = list({(each["id"], each["submit_time"]): each for page in pages for each in page["jobs"]}.values())
        if json:
            print_json({"jobs": jobs})
            return
        say(*w.overview(client.overview()))
        if jobs:
            print_table(w.JOB_COLUMNS, map(w.job_row, jobs), text_columns=len(w.JOB_COLUMNS))
        if left_out := w.left_out(pages[0]["total"] - most, pages[1]["total"] - most):
            say(left_out)
        elif not jobs:
            say(
                "No job matches."
                if search
                else "There are no jobs."
                if everyone
                else "You have no jobs. --all lists everyone's."
            )


@c.calling
def cancel(
    client: "Client",
    jobs: Annotated[list[str], Argument(metavar="JOB...", help="The ids of jobs.")],
    json: o.Json = False,
) -> None:
    """End live jobs for good."""
    from gpufleet.cli.terminal import print_json, say
    from gpufleet.service.errors import ServiceError

    cancelled, faults = [], []
    for job in jobs:
        try:
            cancelled.append(found := client.cancel(job))
        except ServiceError as error:  # one wrong id spares none of the others
            faults.append(str(error))
            continue
        if not json:
            outcome = {"cancelled": "is cancelled", "succeeded": "had succeeded", "failed": "had failed"}
            say(f"Job {found['id']} {outcome.get(found['phase'], 'is being cancelled')}.")
    if faults:
        raise InputError(" ".join(dict.fromkeys(faults)))
    if json:
        print_json({"jobs": cancelled})


@c.calling
def saved(
    client: "Client",
    job: Annotated[str, Argument(metavar="[JOB]", help="A job's id.  [default: the job whose token is given]")] = "",
    new_token: Annotated[
        bool, Option("--new-token", help="Only print a token that can report for this job and do nothing else.")
    ] = False,
    json: o.Json = False,
) -> None:
    """Report that a periodic job has just saved its work."""
    from gpufleet.cli.terminal import print_json, say

    if new_token and not job:
        raise InputError("--new-token needs the id of a job.")
    if new_token:
        secret = client.save_token(job)
        print_json({"secret": secret}) if json else say(secret)
    else:
        found = client.saved(job)
        print_json(found) if json else say(f"Job {found['id']} has saved.")


@c.calling
def progress(
    client: "Client",
    steps: Annotated[float, Argument(metavar="STEPS", help="Its count of steps so far, in any unit.")],
    job: Annotated[str, Argument(metavar="[JOB]", help="A job's id.  [default: the job whose token is given]")] = "",
    json: o.Json = False,
) -> None:
    """Report how far a running job has come, so that its speed on each type of GPU is learned."""
    from gpufleet.cli.terminal import print_json, say

    if not math.isfinite(steps):
        raise InputError(f"STEPS cannot be {steps}. Give a count, such as 1200.")
    found = client.progress(steps, job)
    print_json(found) if json else say(f"Job {found['id']} has done {steps:,.10g} steps.")


@c.calling
def logs(
    client: "Client",
    job: c.Job,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Print a live job's output."""
    import sys

    from gpufleet.cli.client.wording import for_a_terminal

    pieces = client.logs(job, follow=follow)
    for piece in for_a_terminal(pieces) if sys.stdout.isatty() else pieces:
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()
