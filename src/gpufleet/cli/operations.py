"""The doctor and roll-back commands."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from gpufleet.cli import options as o
from gpufleet.cli.client.options import State

if TYPE_CHECKING:
    from gpufleet.service.checks.findings import Diagnosis


def doctor(
    fleet: Annotated[
        Path | None, Option(metavar="FILE", help="A fleet file with backends.  [default: this machine]")
    ] = None,
    state: State = None,
    shadow: Annotated[bool, Option("--shadow", help="Check only what a shadow needs.")] = False,
    gpus: Annotated[int | None, Option(metavar="N", help="Declare this machine's GPUs, as for serve.")] = None,
    host: Annotated[str | None, Option(metavar="ADDRESS", help="Check that the service can listen there.")] = None,
    port: Annotated[int | None, Option(metavar="N", help="Check that this port is free.")] = None,
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="Check this certificate.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.")] = None,
    sign_in: Annotated[Path | None, Option(metavar="FILE", help="Check these settings, and their provider.")] = None,
    timeout: Annotated[float, Option(metavar="S", help="Seconds to wait for each answer.")] = 10,
    json: o.Json = False,
) -> None:
    """Check a site before serve, and say how to mend what is wrong. It changes nothing."""
    import gpufleet
    from gpufleet.cli.terminal import print_json

    diagnosis = gpufleet.doctor(
        fleet,
        state=state,
        shadow=shadow,
        gpus=gpus,
        host=host,
        port=port,
        tls_cert=tls_cert,
        tls_key=tls_key,
        sign_in=sign_in,
        timeout=timeout,
    )
    print_json(diagnosis.as_json()) if json else _print_diagnosis(diagnosis)
    if not diagnosis.ok:
        raise Exit(1)


def _print_diagnosis(diagnosis: "Diagnosis") -> None:
    from gpufleet.cli.terminal import say
    from gpufleet.report.wording import counted

    for subject, findings in groupby(diagnosis.findings, lambda finding: finding.subject):
        say(subject)
        for each in findings:
            say(f"  {'FAILED' if each.status == 'failed' else each.status:<8} {each.check:<13} {each.text}")
            say(*(f"{'':<25}{line}" for line in (each.remedy, *(f"  {line}" for line in each.commands)) if line))
    failed, warnings = len(diagnosis.having("failed")), len(diagnosis.having("warning"))
    verdict = f"{counted(failed, 'check')} failed" if failed else "Nothing failed"
    say("", f"{verdict}, with {counted(warnings, 'warning')}." if warnings else f"{verdict}.")


def roll_back(state: State = None, json: o.Json = False) -> None:
    """Undo the migration of a stopped service's database, so that the earlier release can start."""
    import gpufleet
    from gpufleet.cli.terminal import print_json, say

    done = gpufleet.roll_back(state)
    if json:
        print_json(asdict(done))
    else:
        say(f"The database is back at {done.restored}, and the newer one is kept as {done.kept}.")
        say("Install the earlier release before you start the service, or it is migrated again.")
