"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gpufleet.cli.completion import presets
from gpufleet.model.errors import InputError

DEFAULT_OUT = Path("gpufleet-out")

Traces = Annotated[list[Path], Argument(metavar="TRACE...", help="Tables of jobs, or the output of sacct or kubectl.")]
Fleet = Annotated[
    Path, Option(metavar="FILE", help="A fleet file, what sinfo or kubectl prints, or a size such as 16x8.")
]
Policy = Annotated[
    str,
    Option(metavar="NAME", help="A preset, such as fifo or greedy, or a YAML file of stages.", autocompletion=presets),
]
Out = Annotated[Path, Option(metavar="DIR", help="Where to write the results.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Seed = Annotated[int, Option(metavar="N", help="The seed of all randomness.")]
Routing = Annotated[str, Option(metavar="home|any", help="Keep each job in its own cluster, or let it go to any.")]
Checkpointable = Annotated[
    str | None,
    Option(
        metavar="all|periodic|none",
        help="Jobs save when told to stop, only at intervals, or never.  [default: as in the trace]",
    ),
]
RestartCost = Annotated[float, Option(metavar="S", help="Seconds for which a resumed job makes no progress.")]
Clairvoyant = Annotated[bool, Option("--clairvoyant", help="Tell the policy the true durations.")]
Compress = Annotated[float, Option(metavar="X", help="Divide the time between submissions by X.")]
Jitter = Annotated[float | None, Option(metavar="S", help="Put off each submission by a random 0 to S seconds.")]
CommShare = Annotated[float, Option(metavar="F", help="The share of a job's time spent communicating, if not given.")]
Collective = Annotated[
    str, Option(metavar="NAME", help="ring, halving-doubling, all-to-all or mix, for jobs whose trace gives none.")
]
DelayBudget = Annotated[
    float, Option(metavar="F", help="With a cloud: the total delay allowed, as a share of the total duration.")
]
Profiles = Annotated[
    list[Path] | None, Option(metavar="FILE", help="The workloads that jobs' profiles name: a table, or a folder.")
]
Speeds = Annotated[
    str | None, Option(metavar="FILE|builtin", help="A table of each profile's throughput on each type of GPU.")
]
RanOn = Annotated[str | None, Option(metavar="TYPE", help="The type of GPU that jobs ran on, if the trace gives none.")]
Failures = Annotated[Path | None, Option(metavar="FILE", help="A table of failures: time, node or switch, duration.")]
NodeMtbf = Annotated[float | None, Option(metavar="S", help="Fail each node at random, every S seconds on average.")]
RepairTime = Annotated[float, Option(metavar="S", help="Seconds for which a failed node stays down.")]
CheckpointInterval = Annotated[float, Option(metavar="S", help="Seconds of work between a job's checkpoints.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Swap a stage (order=shortest) or change a setting (walk.skip=true)."),
]
Repeats = Annotated[
    int | None, Option(metavar="N", help="Replay N times with 30 s of jitter, for medians and intervals.")
]
Workers = Annotated[int | None, Option(metavar="N", help="Processes.  [default: one for each core]")]
Dask = Annotated[str | None, Option(metavar="ADDRESS", help="Replay on this Dask scheduler's workers.")]
NoReport = Annotated[bool, Option("--no-report", help="Write no HTML.")]


def pairs_of(option: str, pairs: list[str] | None, example: str) -> list[tuple[str, str]]:
    for pair in pairs or []:
        if "=" not in pair:
            raise InputError(f"{option} cannot be '{pair}'. Write KEY=VALUE, as in {example}.")
    return [(key.strip(), value.strip()) for key, _, value in (pair.partition("=") for pair in pairs or [])]


def settings_of(pairs: list[str] | None) -> dict[str, object]:
    return dict(pairs_of("--set", pairs, "walk.skip=true"))


def trace(
    traces: Traces,
    column: Annotated[list[str] | None, Option(metavar="FIELD=NAME", help="The column that holds a field.")] = None,
    unit: Annotated[list[str] | None, Option(metavar="FIELD=UNIT", help="The unit of a field's bare numbers.")] = None,
    dates: Annotated[str | None, Option(metavar="day-first|month-first", help="How to read 01/02/2026.")] = None,
    decimal: Annotated[str | None, Option(metavar="comma|point", help="The decimal mark.")] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")] = None,
    fields: Annotated[str | None, Option(metavar="A,B,...", help="The fields of sacct -n, as given to -o.")] = None,
) -> object:
    from gpufleet import read_trace
    from gpufleet.cli.terminal import progress_bar

    columns, units = pairs_of("--column", column, "gpus=Cards"), pairs_of("--unit", unit, "duration=min")
    hints = {"dates": dates, "decimal": decimal, "sheet": sheet, "fields": fields}
    with progress_bar("Reading", then="Checking") as progress:
        return read_trace(traces, columns=dict(columns), units=dict(units), progress=progress, **hints)


def optional_trace(traces: list[Path] | None, **options: Any) -> object:
    """A dump of a fabric is passed on as its path."""
    from gpufleet.formats.topology.infiniband.file import begins_as_a_dump

    if traces and len(traces) == 1 and begins_as_a_dump(traces[0]):
        return traces[0]
    return trace(traces, **options) if traces else None


_files, *_options = inspect.signature(trace).parameters.values()
vars(optional_trace)["__signature__"] = inspect.Signature([_files.replace(default=None), *_options])


def replaying(
    routing: Routing = "any",
    checkpointable: Checkpointable = None,
    restart_cost: RestartCost = 60,
    clairvoyant: Clairvoyant = False,
    compress: Compress = 1,
    jitter: Jitter = None,
    comm_share: CommShare = 0,
    collective: Collective = "ring",
    delay_budget: DelayBudget = 0.05,
    profiles: Profiles = None,
    speeds: Speeds = None,
    ran_on: RanOn = None,
    failures: Failures = None,
    node_mtbf: NodeMtbf = None,
    repair_time: RepairTime = 3600,
    checkpoint_interval: CheckpointInterval = 1800,
    seed: Seed = 0,
    settings: Set = None,
) -> dict[str, Any]:
    """Each has the same name in Python."""
    given = {name: value for name, value in locals().items() if value is not None}
    return given | {"settings": settings_of(settings)}


def taking(**groups: Callable[..., object]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the arguments of each of these functions, and pass it each one's result under that name."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        taken = {name: inspect.signature(group).parameters for name, group in groups.items()}
        own = [each for name, each in inspect.signature(command).parameters.items() if name not in groups]
        parameters = [*own, *(each for group in taken.values() for each in group.values())]

        @wraps(command)
        def run(**given: Any) -> None:
            results = {name: groups[name](**{key: given.pop(key) for key in keys}) for name, keys in taken.items()}
            command(**results, **given)

        signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
        vars(run)["__signature__"] = signature
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
