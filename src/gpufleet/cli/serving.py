"""The serve command."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from gpufleet.cli import options as o
from gpufleet.cli.client.options import State


def serve(
    fleet: Annotated[
        Path | None, Option(metavar="FILE", help="A fleet file with backends.  [default: this machine]")
    ] = None,
    policy: o.Policy = "auto",
    state: State = None,
    port: Annotated[int, Option(metavar="N", help="The port to listen on, or 0 for any.")] = 8470,
    shadow: Annotated[bool, Option("--shadow", help="Decide and report, but change nothing.")] = False,
    gpus: Annotated[
        int | None, Option(metavar="N", help="Declare this machine's GPUs, real or not.  [default: ask NVML]")
    ] = None,
    gpu_type: Annotated[str, Option(metavar="NAME", help="The type of the declared GPUs.")] = "",
    host: Annotated[str, Option(metavar="ADDRESS", help="Any but loopback needs TLS.")] = "127.0.0.1",
    tls_cert: Annotated[Path | None, Option(metavar="FILE", help="A certificate or its chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's key.")] = None,
    sign_in: Annotated[Path | None, Option(metavar="FILE", help="Let people sign in by OpenID Connect.")] = None,
    rate_limit: Annotated[float, Option(metavar="N", help="Requests a second for each user.")] = 50,
    max_stops: Annotated[int, Option(metavar="N", help="The most jobs being stopped or moved at one time.")] = 8,
    keep_history: Annotated[str, Option(metavar="TIME", help="Until ended jobs are archived.")] = "90d",
    forget_cluster: Annotated[
        list[str] | None, Option(metavar="NAME", help="Give up the jobs of a cluster that is gone for good.")
    ] = None,
    profiles: o.Profiles = None,
    speeds: Annotated[
        str | None, Option(metavar="FILE", help="Throughputs on each type of GPU, or builtin. More are learned.")
    ] = None,
    restart_cost: o.RestartCost = 60,
    delay_budget: o.DelayBudget = 0.05,
    settings: o.Set = None,
    seed: o.Seed = 0,
    json_logs: Annotated[
        bool | None, Option("--json-logs/--text-logs", help="[default: text on a terminal, else JSON]")
    ] = None,
    verbose: Annotated[bool, Option("--verbose", help="Log more.")] = False,
) -> None:
    """Schedule real jobs on this machine, Kubernetes or Slurm."""
    from gpufleet.cli.terminal import printable
    from gpufleet.service.serve import require_extra
    from gpufleet.service.serve import serve as start

    require_extra()
    from gpufleet.service import logs

    logs.configure(not sys.stderr.isatty() if json_logs is None else json_logs, verbose)
    signals, hangups = list[int](), list[int]()

    def note(number: int, _: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)  # a second one does not wait

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, note)
    signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
    service = start(
        fleet,
        policy,
        state=state,
        host=host,
        port=port,
        shadow=shadow,
        gpus=gpus,
        gpu_type=gpu_type,
        tls_cert=tls_cert,
        tls_key=tls_key,
        sign_in=sign_in,
        settings=o.settings_of(settings),
        profiles=profiles or (),
        speeds=speeds,
        restart_cost=restart_cost,
        delay_budget=delay_budget,
        max_stops=max_stops,
        rate_limit=rate_limit,
        seed=seed,
        keep_history=keep_history,
        forget_clusters=forget_cluster or (),
    )
    while not signals and not service.wait(0.2):
        if hangups:
            hangups.clear()
            service.reload()
    service.close()
    if service.failure:
        print(f"Error: {printable(service.failure)}", file=sys.stderr)
        raise Exit(1)
