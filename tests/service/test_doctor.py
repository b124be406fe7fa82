"""`doctor` on this machine, and on servers that do not answer."""

import fcntl
import json
import shutil
import socket
import sqlite3
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme

import gpufleet
from gpufleet import Client

from support.build import command
from support.doctor import assert_finds, diagnose, problems
from support.nvidia import Nvml, stand_in_for_mps
from support.receiver import TOKEN, Receiver
from support.serving import WAIT, saved
from support.watching import reaches

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")

DECLARED = ("warning", "NVML does not find the declared GPUs")


def fleet(name="m", **keys):
    cluster = {"name": name, "nodes": [{"names": ["n"], "gpus": 1}], "backend": {"kind": "local", "devices": ["77"]}}
    return saved({"clusters": [cluster], **keys})


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_exit_codes_and_json(capsys):
    before, result = fleet() and files(), command(capsys, "doctor --fleet fleet.yaml")
    assert (result.code, files()) == (0, before)
    assert "Nothing failed" in result.out
    result = command(capsys, "doctor --fleet fleet.yaml --state fleet.yaml/state --json")
    answer = json.loads(result.out)
    assert (result.code, answer["ok"], answer["failed"]) == (1, False, 1)
    assert all(each["remedy"] for each in answer["findings"] if each["status"] != "ok")
    assert "declared GPUs 0, 1." in command(capsys, "doctor --gpus 2").out
    for bad in ("--fleet absent.yaml", "--timeout 0", "--port 70000", "--gpus -1", "--gpus 1 --fleet fleet.yaml"):
        result = command(capsys, f"doctor {bad} --json")
        assert (result.code, result.out) == (2, "")


def test_beside_a_running_service_and_after_it():
    with gpufleet.serve(fleet(), port=0) as service:
        port = urlsplit(service.address).port
        reaches(Client(), Client().submit(["sh", "-c", WAIT])["job"]["id"], "running")
        assert_finds(gpufleet.doctor("fleet.yaml", port=port, timeout=60), DECLARED)
        assert_finds(gpufleet.doctor("fleet.yaml", state="other", port=port), ("failed", "Cannot listen"), DECLARED)
    before = fleet("renamed") and files()
    assert_finds(gpufleet.doctor("fleet.yaml", timeout=60), ("failed", "commands still run"), DECLARED)
    assert files() == before
    with closing(sqlite3.connect("state/gpufleet.db")) as db, db:
        db.execute("UPDATE schema SET version = 99")
    assert_finds(gpufleet.doctor(fleet(), timeout=60), ("failed", "a later gpufleet"), DECLARED)
    Path("state/gpufleet.db").write_text("damaged" * 99)
    assert_finds(gpufleet.doctor(fleet(), timeout=60), ("failed", "cannot be read"), DECLARED)


def test_beside_the_first_release_its_port_counts_as_free_and_no_file_is_made():
    Path("state").mkdir()
    Path("state/gpufleet.db").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken, Path("state/service.json").open("w") as file:
        port = taken.getsockname()[1]
        print(
            json.dumps({"version": 1, "address": f"http://127.0.0.1:{port}", "certificate": ""}), file=file, flush=True
        )
        before = fleet() and files()
        assert_finds(gpufleet.doctor("fleet.yaml", port=port, timeout=60), ("failed", "Cannot listen"), DECLARED)
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_finds(gpufleet.doctor("fleet.yaml", port=port, timeout=60), DECLARED)
    assert files() == before


def test_a_host_alone_is_checked_with_the_port_that_serve_would_take(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(import_module("gpufleet.service.doctor"), "DEFAULT_PORT", taken.getsockname()[1])
        assert_finds(gpufleet.doctor(fleet(), host="127.0.0.1", timeout=60), ("failed", "Cannot listen"), DECLARED)


@pytest.mark.parametrize(("days", "expected"), [(99, []), (3, [("warning", "valid")]), (-1, [("failed", "valid")])])
def test_the_certificates_dates_and_key(days, expected):
    certificate = trustme.CA().issue_cert("127.0.0.1", not_after=datetime.now(UTC) + timedelta(days))
    certificate.private_key_and_cert_chain_pem.write_to_path("tls.pem")
    assert_finds(gpufleet.doctor(fleet(), port=0, tls_cert="tls.pem", tls_key="tls.pem"), *expected, DECLARED)
    assert_finds(gpufleet.doctor(fleet(), tls_cert="tls.pem", tls_key=fleet()), ("failed", "cannot be used"), DECLARED)


def test_a_webhook_gets_no_message_and_its_token_is_not_shown():
    with Receiver() as receiver:
        assert_finds(gpufleet.doctor(fleet(webhooks=[{"name": "a", "url": receiver.url}]), timeout=60), DECLARED)
    assert [(call.method, call.path) for call in receiver.calls] == [("HEAD", "/")]
    with Receiver(trustme.CA().issue_cert("127.0.0.1")) as receiver:
        diagnosis = gpufleet.doctor(fleet(webhooks=[{"name": "a", "url": receiver.url}]), timeout=60)
    assert_finds(diagnosis, DECLARED, ("failed", "CERTIFICATE_VERIFY_FAILED"))
    assert TOKEN not in str(diagnosis)


@pytest.mark.parametrize(("free", "status"), [(2**20, "failed"), (2**29, "warning"), (2**31, "ok")])
def test_free_space(monkeypatch, free, status):
    usage = shutil.disk_usage(".")._replace(total=2**40, free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert [each.status for each in gpufleet.doctor(fleet(), timeout=60).findings if each.check == "disk"] == [status]


def test_gpus_that_nvml_finds(monkeypatch):
    Nvml(monkeypatch)
    monkeypatch.setenv("PATH", "absent")
    assert_finds(gpufleet.doctor(timeout=60), ("warning", "part of a GPU by MPS"))
    stand_in_for_mps(monkeypatch)
    assert_finds(gpufleet.doctor(timeout=60))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_finds(gpufleet.doctor(timeout=60), ("warning", "allows no GPU"))


def test_a_sign_in_provider_that_is_none():
    with Receiver() as receiver:
        settings = {"url": "http://127.0.0.1", "issuer": receiver.url, "client_id": "a", "groups": {"staff": {}}}
        diagnosis = gpufleet.doctor(fleet(), sign_in=saved(settings, "sign-in.yaml"), timeout=60)
    assert_finds(diagnosis, ("failed", "The sign-in provider"), DECLARED)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(import_module("gpufleet.service.doctor"), "find_spec", lambda name: name != "celpy")
    [finding] = assert_finds(diagnose({"kind": "kubernetes", "kubeconfig": "absent"}), ("failed", "needs celpy"))
    assert ".[kubernetes]" in finding.remedy


def test_no_cluster_can_hang_it():
    def cluster(name, user):
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{silent.getsockname()[1]}"}}],
            "users": [{"name": "u", "user": user}],
        }
        return {"name": name, "backend": {"kind": "kubernetes", "kubeconfig": saved(config, name)}}

    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", WAIT]}
    absent = {"name": "absent", "backend": {"kind": "slurm", "conf": "absent.conf", "routes_command": ["./absent"]}}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        clusters = [cluster("plugin", {"exec": plugin}), cluster("silent", {"token": "t"}), absent]
        before = set(threading.enumerate())
        try:
            found = problems(gpufleet.doctor(saved({"clusters": clusters}), timeout=0.7))
        finally:
            Path("go").touch()
            for thread in set(threading.enumerate()) - before:
                thread.join(60)
    assert [(each.subject, each.check) for each in found if each.subject != "state folder"] == [
        ("cluster plugin", "reachability"),
        ("cluster silent", "reachability"),
        *[("cluster absent", "settings")] * 2,
    ]
