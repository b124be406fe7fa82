"""Checks of the address that the service listens on, and of the servers that it calls besides its clusters."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509

from gpufleet.controller.webhooks.sender import DeliveryError, Receiver
from gpufleet.formats.backends.webhooks import Webhook
from gpufleet.service.access.sign_in.provider import Provider, ProviderError
from gpufleet.service.access.sign_in.settings import read_sign_in
from gpufleet.service.address import published_by_first_release, published_in
from gpufleet.service.checks.findings import Finding, failure, passed, warning
from gpufleet.service.listener import Listener

_RENEW_WITHIN = timedelta(days=14)


def check_listener(folder: Path, host: str, port: int, certificate: Path | None, key: Path | None) -> Iterator[Finding]:
    running = published_in(folder) or published_by_first_release(folder)
    is_its_port = running is not None and urlsplit(running.url).port == port
    listener = Listener(host, 0 if is_its_port else port, certificate, key)
    listener.socket.close()
    if is_its_port:
        yield passed("reachability", f"The service of this state folder is running, and has port {port}.")
    else:
        yield passed("reachability", f"The service can listen on {host}{f', port {port}' if port else ''}.")
    if listener.address.certificate:
        yield _check_dates(x509.load_pem_x509_certificate(listener.address.certificate.encode()))


def _check_dates(certificate: x509.Certificate) -> Finding:
    start, end, now = certificate.not_valid_before_utc, certificate.not_valid_after_utc, datetime.now(UTC)
    text, remedy = f"The certificate is valid from {start:%F} to {end:%F}.", "Renew it, and restart the service."
    if not start <= now <= end:
        return failure("settings", text, remedy)
    return warning("settings", text, remedy) if end - now < _RENEW_WITHIN else passed("settings", text)


def check_webhook(webhook: Webhook, timeout: float) -> Iterator[Finding]:
    with closing(Receiver(webhook, timeout)) as receiver:
        try:
            receiver.probe()
        except DeliveryError as error:
            remedy = "Check its address, its `ca_file`, HTTPS_PROXY, and the route from this host."
            yield failure("reachability", f"No message would arrive: {error}.", remedy)
        else:
            yield passed("reachability", f"Its host answers. Messages are {'' if webhook.secrets else 'not '}signed.")


def check_sign_in(path: Path) -> Iterator[Finding]:
    settings = read_sign_in(path)
    try:
        asyncio.run(Provider(settings).discover())
    except ProviderError as error:
        yield failure(
            "reachability", str(error), f"Check `issuer` and `ca_file` in {path}, and the route from this host."
        )
    else:
        yield passed("reachability", f"The provider answers. It must allow the redirect to {settings.redirect_uri}.")
