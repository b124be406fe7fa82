"""The `usage` command."""

import inspect
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import gpufleet
from gpufleet.cli import options as o
from gpufleet.cli.client.options import client
from gpufleet.model.errors import InputError

_Sources = Annotated[
    list[Path] | None,
    Argument(metavar="[TRACE...|DIR]", help="Traces, or the folder of a replay.  [default: the service]"),
]


def _source(traces: list[Path] | None, **options: Any) -> object:
    from gpufleet.study.usage.call import is_run_folder

    if traces and len(traces) == 1 and is_run_folder(traces[0]):
        return traces[0]
    return o.trace(traces, **options) if traces else None


def _service(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _prices(options: list[str]) -> dict[str, str]:
    """A comma parts two prices only before a type, so that `1,5` is refused and not read as 5."""
    from gpufleet.model.fleet import ANY_GPU

    parts = (part.rpartition("=") for option in options for part in re.split(r",(?=[^,]*=)", option))
    return {name.strip() or ANY_GPU: amount for name, _, amount in parts}


_files, *_options = inspect.signature(o.trace).parameters.values()
vars(_source)["__signature__"] = inspect.Signature([_files.replace(annotation=_Sources, default=None), *_options])
vars(_service)["__signature__"] = inspect.signature(client)


@o.taking(source=_source, service=_service)
def usage(
    source: Any,
    service: dict[str, Any],
    by: Annotated[
        list[str] | None, Option(metavar="team|user|cluster|month", help="Group by one or more.  [default: team]")
    ] = None,
    since: Annotated[str | None, Option(metavar="DATE", help="The first month or day, such as 2026-09.")] = None,
    until: Annotated[str | None, Option(metavar="DATE", help="The last month or day, which is included.")] = None,
    timezone: Annotated[str, Option(metavar="NAME", help="Of days and months, such as Europe/Berlin.")] = "UTC",
    team: Annotated[list[str] | None, Option(metavar="NAME", help="Only this team's jobs.")] = None,
    user: Annotated[list[str] | None, Option(metavar="NAME", help="Only this user's jobs.")] = None,
    fleet: Annotated[Path | None, Option(metavar="FILE", help="A fleet file, for its prices and currency.")] = None,
    price: Annotated[list[str] | None, Option(metavar="[TYPE=]PRICE", help="Of an hour of an owned GPU.")] = None,
    time_zero: Annotated[
        str | None, Option(metavar="DATE", help="When time 0 was, if the source has no dates.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write usage.html, usage.csv and usage.json.")] = None,
    csv: Annotated[bool, Option("--csv", help="Print the rows as CSV and nothing else.")] = False,
    json: o.Json = False,
) -> None:
    """Show GPU-hours, waits, lost work and cost: of a trace as recorded, of a replay, or of the service."""
    from gpufleet.cli.terminal import print_json, print_table, printable, say, warn
    from gpufleet.report import usage as words
    from gpufleet.study.usage.files import PAGE, csv_of

    if csv and json:
        raise InputError("--csv and --json cannot both be printed. Choose one, or write both with --out.")
    asked: dict[str, Any] = {"by": by or "team", "since": since, "until": until, "timezone": timezone, "out": out}
    asked |= {"teams": team or (), "users": user or ()}
    if source is None:
        if fleet or price or time_zero:
            raise InputError("--fleet, --price and --time-zero are for a trace or a replay. The service has its own.")
        found = client(**service).usage(**asked)
    elif service:
        raise InputError("Both files and a service are named. Leave one of them out.")
    else:
        found = gpufleet.usage(source, fleet=fleet, prices=_prices(price or []), time_zero=time_zero, **asked)
    if json:
        print_json(found)
    elif csv:
        print(*map(printable, csv_of(found).split("\n")), sep="\n", end="")
        warn(found["notes"])
    else:
        say(words.headline(found), words.about(found))
        print_table(*words.table(found), text_columns=len(found["by"]))
        say(*words.notes(found), *([f"The page is {out / PAGE}."] if out else []))
