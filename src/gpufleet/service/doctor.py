"""`gpufleet doctor` as a Python call."""

import platform
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from gpufleet.formats.backends.live_fleet import LiveFleet, local_fleet
from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet import read_live_fleet
from gpufleet.model.errors import InputError
from gpufleet.service.checks.findings import Diagnosis, Finding, failure, passed, refusal
from gpufleet.service.checks.site import Site
from gpufleet.service.private import state_folder
from gpufleet.service.serve import DEFAULT_PORT, check_declared_gpus, check_range, require_extra

Checks = Mapping[str, Callable[[], Iterator[Finding]]]
"""By their subjects."""

_ANSWERS_IN_A_CHECK = 3  # a check is given up after this many times the timeout for one answer


def doctor(
    fleet: PathLike | None = None,
    *,
    state: PathLike | None = None,
    shadow: bool = False,
    gpus: int | None = None,
    host: str | None = None,
    port: int | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
    sign_in: PathLike | None = None,
    timeout: float = 10.0,
) -> Diagnosis:
    """Check what `serve` would need with these arguments, as this account, and change nothing."""
    check_range("--timeout", timeout, 0.1, 3600)
    check_range("--port", port or 0, 0, 65535)
    check_declared_gpus(fleet, gpus)
    live = read_live_fleet(fleet) if fleet else local_fleet()
    findings = [replace(each, subject="installation") for each in _check_installation(live)]
    if not Diagnosis(tuple(findings)).ok:  # the other checks need the extras too
        return Diagnosis(tuple(findings))
    from gpufleet.service.checks import network
    from gpufleet.service.checks.nodes import check_selectors
    from gpufleet.service.checks.state import check_state
    from gpufleet.service.server import this_machine

    site, folder = Site(live if fleet else this_machine(gpus, ""), shadow, timeout), state_folder(state)
    checks = {"state folder": partial(check_state, site, folder)}
    if host or port is not None or tls_cert or tls_key:
        files = (Path(each) if each else None for each in (tls_cert, tls_key))
        port = DEFAULT_PORT if port is None else port
        checks["address"] = partial(network.check_listener, folder, host or "127.0.0.1", port, *files)
    if sign_in:
        checks["sign-in"] = partial(network.check_sign_in, Path(sign_in))
    for name, config in site.fleet.backends.items():
        of_kind = import_module(f"gpufleet.service.checks.{config.settings.kind}").check_cluster
        checks[f"cluster {name}"] = partial(_check_cluster, of_kind, site, name)
    for webhook in () if shadow else site.fleet.webhooks:
        checks[f"webhook {webhook.name}"] = partial(network.check_webhook, webhook, timeout)
    findings += _run_together(checks, _ANSWERS_IN_A_CHECK * timeout)
    if site.nodes.keys() == site.fleet.backends.keys():  # or a selector may match in a cluster that did not answer
        nodes = [node for each in site.nodes.values() for node in each]
        findings += (replace(each, subject="fleet file") for each in check_selectors(site.fleet.fleet, nodes))
    return Diagnosis(tuple(findings))


def _check_installation(fleet: LiveFleet) -> Iterator[Finding]:
    yield passed("versions", f"gpufleet is {version('gpufleet')}, on Python {platform.python_version()}.")
    try:
        require_extra()
    except InputError as error:
        yield refusal("versions", error)
    if any(each.settings.kind == "kubernetes" for each in fleet.backends.values()):
        for module in ("kubernetes", "celpy"):
            if not find_spec(module):
                remedy = 'In the project\'s folder, run: pip install ".[kubernetes]"'
                yield failure("versions", f"A Kubernetes backend needs {module}.", remedy)


def _check_cluster(of_kind: Callable[[Site, str], Iterator[Finding]], site: Site, name: str) -> Iterator[Finding]:
    command = site.fleet.backends[name].settings.routes_command
    if command and not site.shadow and not shutil.which(command[0]):
        text = f"{command[0]} cannot be run, so no job that needs routes would start."
        yield failure("settings", text, "Correct the backend's `routes_command`, or make that file executable.")
    yield from of_kind(site, name)


def _run_together(checks: Checks, seconds: float) -> Iterator[Finding]:
    """A thread that hangs, such as on a lost file server or in a credential plugin, is left behind."""
    found = {subject: list[Finding]() for subject in checks}

    def run(subject: str) -> None:
        try:
            for finding in checks[subject]():
                found[subject].append(finding)
        except InputError as error:
            found[subject].append(refusal("settings", error))
        except Exception as error:  # such as from another kind of server at that address; the other checks still count
            remedy = "Check that the settings lead to the right server or folder. If they do, report this as a bug."
            found[subject].append(failure("settings", f"The check ended with {error!r:.200}.", remedy))

    threads = {subject: threading.Thread(target=run, args=(subject,), daemon=True) for subject in checks}
    deadline = time.monotonic() + seconds
    for thread in threads.values():
        thread.start()
    for subject, thread in threads.items():
        thread.join(max(deadline - time.monotonic(), 0))
        remedy = "Check that it answers from this host. If it is only slow, raise --timeout."
        late = [failure("reachability", f"Its checks had not ended after {seconds:g} s.", remedy)] * thread.is_alive()
        yield from (replace(each, subject=subject) for each in (*found[subject], *late))
