"""The service on this machine, through its API and its commands."""

import http.client
import json
import signal
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

import gpufleet
from gpufleet import Client, InputError, ServiceError
from gpufleet.backends.local.account import own_name
from gpufleet.scheduler.snapshot import Snapshot

from support.build import command
from support.manual import follow, text_of
from support.serving import WAIT, Process, backend_of, saved, until
from support.watching import reaches

pytestmark = pytest.mark.usefixtures("no_job_outlives_the_test")

HOSTILE = "<img src=x onerror=alert(1)> $(touch pwned) `touch pwned`; \x1b[31m'\""


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(gpufleet.serve(**{"gpus": 2, "port": 0} | options))


def raw(service, method, path, body=None, token=None):
    with closing(http.client.HTTPConnection(urlsplit(service.address).netloc)) as connection:
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def owners_token():
    return Path("state/token").read_text().strip()


def waiting_job(client, **options):
    return client.submit(["sh", "-c", WAIT], **options)["job"]["id"]


def test_a_machine_without_gpus_is_warned_of_once(serve, caplog, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    serve(gpus=None)
    assert caplog.text.count("only jobs that need none can run") == 1


def test_a_command_runs_on_its_gpus_and_the_next_says_why_it_waits(serve, capsys):
    serve(policy="fifo")
    first = waiting_job(Client(), gpus=2, time_limit="1h")
    trial = command(capsys, "submit --dry-run --gpus 1 true")
    assert trial.out.startswith("Nothing was submitted.")
    assert "too few GPUs are free: it needs 1, and could have 0" in trial.out
    second = command(
        capsys, ["submit", "--json", "--name", HOSTILE, "sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES $0"', HOSTILE]
    )
    second = second.json["job"]["id"]
    assert "too few GPUs" in command(capsys, f"why {second}").out
    listing = command(capsys, "status").out
    assert "onerror" in listing
    assert "\x1b" not in listing

    Path("go").touch()
    assert Client().wait(second, 60)["phase"] == "succeeded"
    assert b"".join(Client().logs(second)).decode() == f"0 {HOSTILE}\n"
    assert command(capsys, f"logs {first}").out == "up\n"
    assert not Path("pwned").exists()
    assert command(capsys, "submit --wait false").code == 1
    assert "can never fit" in command(capsys, "submit --gpus 3 true").err


def test_every_route_but_the_probes_and_the_empty_dashboard_needs_a_token(serve):
    service = serve()
    assert stat.S_IMODE(Path("state/token").stat().st_mode) == 0o600
    routes = json.loads(raw(service, "GET", "/v1/openapi.json", token=owners_token())[1])["paths"]
    asked = [(method.upper(), path) for path, methods in routes.items() for method in methods] + [("GET", "/metrics")]
    assert len(asked) > 15
    asked.remove(("GET", "/v1/sign-in"))
    assert json.loads(raw(service, "GET", "/v1/sign-in")[1]) == {"offered": False, "name": "", "start": ""}
    for method, path in asked:
        for token in (None, "gpufleet_wrong"):
            assert raw(service, method, path.replace("{", "").replace("}", ""), token=token)[0] == 401
    assert [raw(service, "GET", path)[0] for path in ("/", "/healthz", "/readyz")] == [200] * 3


def test_users_act_only_on_their_own_jobs_and_within_their_tokens(serve):
    serve()
    owner = Client()
    issued = owner.create_token("daemon", teams=["vision"])
    user, watcher = Client(token=issued["secret"]), Client(token=owner.create_token("bin", read_only=True)["secret"])
    job = waiting_job(owner, name="secret")
    assert [each["name"] for each in user.jobs(everyone=True)] == [""]
    for refused in (
        lambda: user.cancel(job),
        lambda: user.why(job),
        lambda: list(user.logs(job)),
        lambda: user.drain("any"),
        lambda: user.create_token("root"),
        lambda: user.audit(),
        lambda: user.backup("copy.db"),
        lambda: user.submit(["true"], priority=1),
        lambda: user.submit(["true"], team="speech"),
        lambda: watcher.submit(["true"]),
    ):
        with pytest.raises(ServiceError) as refusal:
            refused()
        assert refusal.value.status == 403
    assert reaches(owner, job, "running")
    owner.revoke_token(issued["token"]["id"])
    with pytest.raises(ServiceError, match="revoked"):
        user.jobs()
    actions = [(entry["action"], entry["user"]) for entry in owner.audit()]
    assert actions.count(("refused", "daemon")) == 9
    assert {"create-token", "submit", "revoke-token"} <= {action for action, _ in actions}
    assert issued["secret"].encode() not in Path("state/gpufleet.db").read_bytes()


def test_requests_are_limited_in_size_and_rate_and_odd_ones_are_named(serve):
    service = serve(rate_limit=1)
    for body, status, words in [
        (json.dumps({"command": ["x" * 2**20]}), 413, "at most"),
        ("{", 400, "cannot be read"),
        ('{"command": ["true"], "gpus": NaN}', 400, "finite"),
        ('{"command": ["a\\u0000"]}', 400, "NUL"),
        ('{"command": ["true"], "env": {"CUDA_VISIBLE_DEVICES": "1"}}', 400, "sets CUDA_VISIBLE_DEVICES itself"),
        ('{"manifest": {}}', 400, "kubernetes cluster"),
    ]:
        answer = raw(service, "POST", "/v1/jobs", body, owners_token())
        assert (answer[0], words in answer[1]) == (status, True)
    until(lambda: raw(service, "GET", "/v1/me", token=owners_token())[0] == 429)


def test_any_address_but_loopback_needs_tls_and_tls_is_verified(serve):
    with pytest.raises(InputError, match="--tls-cert"):
        serve(host="0.0.0.0")
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    issued = authority.issue_cert("localhost")
    issued.cert_chain_pems[0].write_to_path("cert.pem")
    issued.private_key_pem.write_to_path("key.pem")
    address = serve(tls_cert="cert.pem", tls_key="key.pem").address.replace("127.0.0.1", "localhost")
    assert Client().jobs() == Client(address, owners_token(), ca="ca.pem").jobs() == []
    with pytest.raises(ServiceError, match="not trusted"):
        Client(address, owners_token()).jobs()


def test_a_drained_machine_starts_nothing_and_the_metrics_show_it(serve):
    service, client = serve(), Client()
    name = client.fleet()["clusters"][0]["nodes"][0]["name"]
    client.drain(name)
    job = waiting_job(client)
    for view in client.why(job)["job"], *client.jobs():
        assert f"a closed node: {name} of local (drained)" in view["reason"]
        assert view["expected_start_latest"] is None
    families = text_string_to_metric_families(raw(service, "GET", "/metrics", token=owners_token())[1])
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["gpufleet_nodes_closed", "local"] == samples["gpufleet_jobs", "waiting"] == 1
    client.drain(name, undo=True)
    reaches(client, job, "running")
    client.cancel(job)
    assert client.wait(job, 60)["phase"] == "cancelled"


def test_jobs_survive_a_kill_a_backup_restores_and_the_history_replays(serve, capsys):
    with Process("--gpus=1") as service:
        client = service.ready().client
        running = client.submit(["sh", "-c", f"echo run >>runs; {WAIT}"])["job"]["id"]
        reaches(client, running, "running")
        waiting = client.submit(["true"], key="once")["job"]["id"]
        service.kill()
        service.start().ready()
        assert client.submit(["true"], key="once")["job"]["id"] == waiting
        Path("go").touch()
        assert [client.wait(job, 60)["phase"] for job in (running, waiting)] == ["succeeded"] * 2
        assert Path("runs").read_text() == "run\n"
        assert command(capsys, "backup --out copy/gpufleet.db").code == 0
        with pytest.raises(InputError, match="Another service"):
            serve()
        assert service.kill(signal.SIGTERM) == 0
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in service.log.read_text().splitlines())

    assert command(capsys, "export").code == 0
    assert gpufleet.simulate("history/trace.csv", "history/fleet.yaml").summary["jobs"]["finished"] == 2
    with serve(state="copy"):
        assert len(Client(state="copy").jobs()) == 2
    with closing(sqlite3.connect("copy/gpufleet.db")) as database, database:
        database.execute("UPDATE schema SET version = 99")
    with pytest.raises(InputError, match="a later gpufleet"):
        serve(state="copy")


def test_the_guide_for_one_machine(capsys):
    printed = follow(text_of("walkthrough-lab.md"), capsys)
    assert "has a higher priority" in printed
    assert "Under fifo" in printed


def test_a_token_with_no_team_cannot_claim_one(serve):
    serve()
    owner = Client()
    user = Client(token=owner.create_token(own_name())["secret"])
    with pytest.raises(ServiceError, match="not for the team 'vision'") as refusal:
        user.submit(["true"], team="vision")
    assert refusal.value.status == 403
    assert user.submit(["true"], dry_run=True)["job"]["team"] == ""
    assert owner.submit(["true"], team="vision", dry_run=True)["job"]["team"] == "vision"


@pytest.mark.live
def test_a_manifest_cannot_claim_a_team_either(serve, kube):
    cluster = {"name": "k", "backend": backend_of(kube)}
    teams = [{"name": "vision", "quota": 8}, {"name": "default", "quota": 1}]
    serve(fleet=saved({"clusters": [cluster], "teams": teams}), gpus=None)
    user = Client(token=Client().create_token("ada")["secret"])
    pod = {"restartPolicy": "Never", "containers": [{"name": "c", "image": "i"}]}
    job = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": pod}}}
    with pytest.raises(ServiceError, match="can never fit"):  # its granted namespace is a team that it may use
        user.submit(saved(job, "job.yaml"))
    with pytest.raises(ServiceError, match="not for the team 'vision'"):
        user.submit(saved(job | {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "vision"}}}, "job.yaml"))


def test_logs_shows_the_newest_output_of_a_rotated_log_once(serve):
    backend = {"kind": "local", "log_limit": "1Mi"}
    serve(fleet=saved({"clusters": [{"name": "m", "nodes": [{"count": 1, "gpus": 1}], "backend": backend}]}), gpus=None)
    job = Client().submit(["seq", "1000000"])["job"]["id"]
    Client().wait(job, 60)
    _, notice, _, *lines = b"".join(Client().logs(job)).decode().splitlines()
    assert "older output were dropped" in notice
    assert len(lines) > 100_000
    assert lines == [str(number) for number in range(1_000_001 - len(lines), 1_000_001)]


def test_jobs_are_scheduled_while_a_dry_run_is_worked_out(serve, monkeypatch):
    serve()
    client, forecasting, may_go_on, build = Client(), threading.Event(), threading.Event(), Snapshot.scheduler
    gpus = len(client.fleet()["clusters"][0]["nodes"][0]["used"])
    first, second = (client.submit(["sh", "-c", WAIT], gpus=gpus)["job"]["id"] for _ in range(2))
    reaches(client, first, "running")

    def slowly(snapshot):
        forecasting.set()
        assert may_go_on.wait(60)
        return build(snapshot)

    monkeypatch.setattr(Snapshot, "scheduler", slowly)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(client.submit, ["true"], dry_run=True)
        assert forecasting.wait(60)
        client.cancel(first)
        until(lambda: client.job(second)["phase"] == "running")
        assert not answer.done()
        may_go_on.set()
        assert answer.result()["job"]["expected_start"]
