"""A real service sends to a real receiver."""

import base64
import json
import logging
import re
import threading
from pathlib import Path

import pytest
import standardwebhooks
import trustme

import gpufleet
from gpufleet import Client, InputError
from gpufleet.controller.webhooks import sender
from gpufleet.controller.webhooks.backlog import Message
from gpufleet.formats.backends.webhooks import Webhook
from gpufleet.formats.fleet import read_live_fleet

from support.manual import text_of
from support.receiver import TOKEN, Receiver
from support.serving import saved, until

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")

SECRETS = ["whsec_" + base64.b64encode(b"a" * 32).decode(), base64.b64encode(b"b" * 24).decode()]


def fleet(webhooks):
    cluster = {"name": "m", "nodes": [{"names": ["n"], "gpus": 1}], "backend": {"kind": "local"}}
    return saved({"clusters": [cluster], "webhooks": webhooks})


def run(*command, **options):
    return Client().wait(Client().submit(list(command), **options)["job"]["id"], 60)


def hook():
    return Client().fleet()["webhooks"][0]


def test_messages_are_signed_kept_over_a_restart_and_sent_in_order(caplog):
    caplog.set_level(logging.DEBUG)
    Path("secret").write_text("\r\n".join(SECRETS), encoding="utf-8-sig")
    with Receiver() as receiver:
        Path("url").write_text(f"{receiver.url}\n")
        receiver.answer = lambda body: (307, {"location": "/elsewhere"})
        with gpufleet.serve(fleet([{"name": "chat", "url_file": "url", "secret_file": "secret"}]), port=0):
            run("false", name="<!channel>")
            failing = until(lambda: (view := hook())["failed"] and view)
            assert failing["waiting"] == 2
            assert failing["error"] == "it answered 307 Temporary Redirect, and redirects are not followed"
        receiver.answer = lambda body: (200, {})
        with gpufleet.serve("fleet.yaml", port=0):
            started, ended = receiver.accepted(2)
            until(lambda: hook()["delivered"] == 2)
        with gpufleet.serve("fleet.yaml", port=0):
            assert hook()["waiting"] == hook()["delivered"] == 0

    assert [(each["type"], each["data"]["phase"]) for each in (started, ended)] == [
        ("job.started", "running"),
        ("job.ended", "failed"),
    ]
    assert (ended["data"]["name"], ended["data"]["nodes"]) == ("<!channel>", ["n"])
    assert "<" not in started["text"] + ended["text"]
    ids = [call.headers["webhook-id"] for call in receiver.calls]
    assert ids[0] == ids[-2] != ids[-1]
    for call in receiver.calls:
        assert (call.method, call.path) == ("POST", f"/hook/{TOKEN}")
        for secret in SECRETS:
            standardwebhooks.Webhook(secret).verify(call.body, call.headers)
    assert "the webhook chat fails" in caplog.text
    stored = caplog.text + "".join(path.read_text("latin-1") for path in Path("state").glob("*.db"))
    assert not [each for each in (TOKEN, *SECRETS) if each in stored]
    documented = json.loads(re.search(r"(?s)```json\n(.*?)```", text_of("webhooks.md"))[1])
    assert (documented.keys(), documented["data"].keys()) == (ended.keys(), ended["data"].keys())


def test_a_receiver_that_hangs_holds_up_neither_jobs_nor_another_webhook():
    go = threading.Event()
    with Receiver() as slow, Receiver() as quick, gpufleet.serve(fleet([]), port=0) as service:
        slow.answer = lambda body: (go.wait(60) and 200, {})
        fleet([{"name": "slow", "url": slow.url}, {"name": "quick", "url": quick.url, "events": "ended"}])
        service.reload()
        run("true")
        run("true")
        assert [(each["type"], each["data"]["id"]) for each in quick.accepted(2)] == [
            ("job.ended", "1"),
            ("job.ended", "2"),
        ]
        assert (slow.calls, hook()["waiting"]) == ([], 4)
        go.set()
        slow.accepted(4)


def test_tls_is_verified_and_a_pause_is_read():
    authority, message = trustme.CA(), Message("msg_1", "1", 0.0, "{}")
    authority.cert_pem.write_to_path("ca.pem")
    with Receiver(authority.issue_cert("127.0.0.1")) as receiver:
        receiver.answer = lambda body: (429, {"retry-after": "40"})
        [trusting] = read_live_fleet(fleet([{"name": "a", "url": receiver.url, "ca_file": "ca.pem"}])).webhooks
        for webhook, words, pause in ((Webhook("a", receiver.url), "CERTIFICATE_VERIFY", 0), (trusting, "429", 40)):
            connection = sender.Receiver(webhook)
            with pytest.raises(sender.DeliveryError, match=words) as failure:
                connection.send(message)
            connection.close()
            assert failure.value.retry_after == pause
        assert len(receiver.calls) == 1


URL = f"https://127.0.0.1/{TOKEN}"


@pytest.mark.parametrize(
    ("webhooks", "words"),
    [
        (URL, "expected a list"),
        ([URL], "expected a list"),
        ([{"name": "a"}], "give either url"),
        ([{"name": "a", "url": [URL]}], "no address"),
        ([{"name": "a", "url": f"ftp://127.0.0.1/{TOKEN}"}], "no address"),
        ([{"name": "a", "url": f"https://127.0.0.1:{TOKEN}"}], "no address"),
        ([{"name": "a", "url": f"http://hooks.invalid/{TOKEN}"}], "unencrypted"),
        ([{"name": "a", "url_file": URL}], "url_file: cannot read it"),
        ([{"name": "a", "url": URL, "secret_file": TOKEN}], "secret_file: cannot read it"),
        ([{"name": "a", "url": URL, "secret": TOKEN}], "secret_file"),
        ([{"name": "a", "url": URL, "secret_file": "fleet.yaml"}], "openssl rand"),
        ([{"name": "a", "url": URL, "ca_file": "fleet.yaml"}], "no certificate"),
        ([{"name": "a", "url": URL, "events": ["begun"]}], "'started', 'stopped' or 'ended'"),
        ([{"name": "a", "url": URL}, {"name": "a", "url": URL}], "another webhook"),
    ],
)
def test_bad_settings_are_refused_without_repeating_a_secret(webhooks, words):
    with pytest.raises(InputError, match=rf"fleet.yaml, line \d+: webhooks.*{words}") as error:
        read_live_fleet(fleet(webhooks))
    assert TOKEN not in str(error.value)
