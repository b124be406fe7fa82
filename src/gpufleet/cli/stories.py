"""The why command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gpufleet
from gpufleet.cli import options as o

_MOST_LINES = 40


def why(
    job: Annotated[str, Argument(metavar="JOB", help="A job's id.")],
    run: Annotated[Path, Option(metavar="DIR", help="The folder that a replay wrote.")] = o.DEFAULT_OUT,
    at: Annotated[
        float | None, Option(metavar="S", help="Give the job's prospects at this time of the replay.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Tell why a job waited, who was ahead and why it moved."""
    from gpufleet.cli.terminal import print_json, say
    from gpufleet.report.wording import label, span

    told = gpufleet.why(job, run, at=at)
    if json:
        print_json(told)
        return
    row, story = told["job"], told["story"]
    outcome = (
        f"ran for {span(row['duration'])} and was delayed by {span(row['delay'])}"
        if row["end_time"] is not None
        else f"was {row['state']}"
    )
    say(f"Job {job} asked for {row['gpus']:g} GPU{'s' * (row['gpus'] != 1)}. Under {label(told)} it {outcome}.", "")
    lines = [f"{step['time']:>12,.0f} s  {step['text']}" for step in story]
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines[half:-half] = [f"{'':>14}  ({len(lines) - _MOST_LINES:,} more, which --json lists)"]
    say(*lines)
    if told["outlook"]:
        say("", *_prospects(told["outlook"]))


def _prospects(outlook: dict[str, Any]) -> list[str]:
    from gpufleet.report.wording import span

    time, count, expected = outlook["time"], outlook["jobs_ahead"], outlook["expected_start"]
    named = ", ".join(outlook["first_ahead"]) + (" and more" if count > len(outlook["first_ahead"]) else "")
    ahead = (
        f"{count:,} {'job was' if count == 1 else 'jobs were'} ahead of it: {named}"
        if count
        else "it was first in its queue"
    )
    forecast = (
        "It could not start until a node came back"
        if expected is None
        else f"It was expected to start in {span(expected - time)}"
    )
    return [f"At {time:,.0f} s {ahead}.", f"{forecast}, and started after {span(outlook['actual_start'] - time)}."]
