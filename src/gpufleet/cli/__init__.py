"""The `gpufleet` command: parse, call, print. Everything heavy is imported inside the command that needs it."""

import io
import sys
from collections.abc import Callable
from functools import cache
from typing import Annotated

import typer
from typer.core import TyperCommand

from gpufleet import is_compiled
from gpufleet.cli import (
    clouds,
    operations,
    packing,
    partitions,
    profiles,
    replays,
    routes,
    serving,
    slurm,
    studies,
    traces,
    usage,
    what_if,
    why,
)
from gpufleet.cli.client import admin, jobs, login
from gpufleet.model.errors import InputError
from gpufleet.model.garbage import rare_collections

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # with Python's default, a fifth of a command's start-up goes on collections

_TAKES_A_COMMAND: dict[object, type[TyperCommand]] = {
    jobs.submit: jobs.SubmitCommand,
    profiles.profile: profiles.ProfileCommand,
}

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    replays.demo,
    replays.simulate,
    replays.compare,
    studies.plan,
    studies.sweep,
    what_if.what_if,
    why.why,
    usage.usage,
    routes.routes,
    traces.inspect,
    traces.import_fleet,
    traces.generate,
    packing.pack,
    clouds.train,
    clouds.optimum,
    partitions.partition,
    profiles.profile,
    operations.doctor,
    serving.serve,
    login.login,
    login.logout,
    jobs.submit,
    jobs.status,
    jobs.cancel,
    jobs.logs,
    jobs.saved,
    jobs.progress,
    admin.drain,
    admin.audit,
    admin.backup,
    operations.roll_back,
    admin.release,
    admin.export,
    slurm.hand_back,
):
    app.command(cls=_TAKES_A_COMMAND.get(command))(command)
app.add_typer(admin.token)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("gpufleet"), "(compiled)" if is_compiled() else "(not compiled)")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """A GPU-fleet scheduler. Start with `gpufleet demo`."""


@cache
def _parser() -> Callable[..., object]:
    """Calling `app` would read every command's annotations again."""
    return typer.main.get_command(app)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure
    try:
        with rare_collections(_OBJECTS_BETWEEN_COLLECTIONS):
            _parser()(arguments, prog_name="gpufleet")
    except InputError as error:
        from gpufleet.cli.terminal import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
