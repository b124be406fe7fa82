"""The why command, for a replay or for the live service."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import gpufleet
from gpufleet.cli import options as o
from gpufleet.cli.client import options as c
from gpufleet.model.errors import InputError

_MOST_LINES = 40


def why(
    job: c.Job,
    run: Annotated[
        Path | None,
        Option(metavar="DIR", help=f"The folder that a replay wrote.  [default: the service, or {o.DEFAULT_OUT}]"),
    ] = None,
    at: Annotated[
        float | None, Option(metavar="S", help="Give the job's prospects at this time of the replay.")
    ] = None,
    json: o.Json = False,
    state: c.State = None,
    server: c.Server = None,
    token_file: c.TokenFile = None,
    ca: c.Ca = None,
) -> None:
    """Tell why a job waits or waited, who is ahead and why it moved."""
    from gpufleet.cli.terminal import print_json, warn
    from gpufleet.service.errors import NotRunningError

    of_replay, of_service = run is not None or at is not None, bool(state or server or token_file)
    if of_replay and of_service:
        raise InputError("--run and --at are for a replay, and --state and --server for the service. Give one kind.")
    if not of_replay:
        try:
            answer = c.client(state, server, token_file, ca).why(job)
        except NotRunningError as error:
            if of_service:
                raise
            if not o.DEFAULT_OUT.exists():
                raise InputError(f"{error} For a replay, give its folder with --run.") from None
        else:
            if not of_service and o.DEFAULT_OUT.exists():
                warn([f"This is the service's job. For the replay's, add --run {o.DEFAULT_OUT}."])
            print_json(answer) if json else _print_live(answer)
            return
    answer = gpufleet.why(job, run or o.DEFAULT_OUT, at=at)
    print_json(answer) if json else _print_replayed(job, answer)


def _print_live(answer: dict[str, Any]) -> None:
    from gpufleet.cli.client.wording import clock, outlook, saves, speeds, summary
    from gpufleet.cli.terminal import say

    say(summary(answer["job"]), *saves(answer["job"]), *speeds(answer["job"]), *outlook(answer))
    if answer["story"]:
        say("", *_shortened([f"{clock(step['time'])}  {step['text']}" for step in answer["story"]]))


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) <= _MOST_LINES:
        return lines
    half = _MOST_LINES // 2
    return [*lines[:half], f"{'':>14}  ({len(lines) - _MOST_LINES:,} more, which --json lists)", *lines[-half:]]


def _outcome(row: dict[str, Any]) -> str:
    from gpufleet.report.wording import span

    if row["end_time"] is None:
        return f"was {row['state']}"
    if row["delay"] < 0:
        taken = span(row["end_time"] - row["submit_time"])
        return f"took {taken}, which is {span(-row['delay'])} less than its duration in the trace"
    return f"ran for {span(row['duration'])} and was delayed by {span(row['delay'])}"


def _print_replayed(job: str, answer: dict[str, Any]) -> None:
    from gpufleet.cli.terminal import say
    from gpufleet.report.wording import label

    row, story, outcome = answer["job"], answer["story"], _outcome(answer["job"])
    say(f"Job {job} asked for {row['gpus']:g} GPU{'s' * (row['gpus'] != 1)}. Under {label(answer)} it {outcome}.", "")
    say(*_shortened([f"{step['time']:>12,.0f} s  {step['text']}" for step in story]))
    if answer["outlook"]:
        say("", *_forecast(answer["outlook"]))


def _forecast(outlook: dict[str, Any]) -> list[str]:
    from gpufleet.cli.client.wording import expected_in, some_of
    from gpufleet.report.wording import span

    time, count = outlook["time"], outlook["jobs_ahead"]
    named = ", ".join(outlook["first_ahead"]) + (" and more" if count > len(outlook["first_ahead"]) else "")
    ahead = (
        f"{count:,} {'job was' if count == 1 else 'jobs were'} ahead of it: {named}"
        if count
        else "it was first in its queue"
    )
    nodes = outlook["nodes_down"]
    down = [f"It waited for {'nodes that were' if nodes[1:] else 'a node that was'} down: {some_of(nodes)}."]
    forecast = (
        "No start could be estimated"
        if outlook["expected_start"] is None
        else f"It was expected to start {expected_in(outlook, time)}"
    )
    actual = span(outlook["actual_start"] - time)
    return [f"At {time:,.0f} s {ahead}.", *down * bool(nodes), f"{forecast}. It started after {actual}."]
