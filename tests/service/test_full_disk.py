"""The service with its state on a real file system of 16 MB."""

import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from gpufleet import Client, ServiceError

from support.needs import missing
from support.serving import WAIT, ForkedProcess, until
from support.watching import reaches

pytestmark = pytest.mark.usefixtures("small_disk", "no_job_outlives_the_test")


@pytest.fixture
def small_disk(tmp_path):
    (state := tmp_path / "state").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m,mode=700", "tmpfs", state], check=False).returncode:
        missing("a tmpfs cannot be mounted; that needs root")
    yield
    subprocess.run(["umount", "--lazy", state], check=True)


def fill():
    with suppress(OSError), Path("state/filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def submit(client, script, **options):
    return client.submit(["sh", "-c", script], **options)["job"]["id"]


def refusal(call):
    with pytest.raises(ServiceError, match="disk") as caught:
        call()
    return caught.value.status


def test_a_job_that_prints_without_end_does_not_fill_the_disk_even_while_the_service_is_down():
    with ForkedProcess("--gpus=2") as service:
        client = service.ready().client
        noisy = submit(client, f"{WAIT}; seq 5000000; touch printed; yes")
        reaches(client, noisy, "running")
        service.kill()
        Path("go").touch()
        until(Path("printed").exists)
        assert shutil.disk_usage("state").used < 4 * 2**20
        service.start().ready()
        assert client.wait(submit(client, "true"), 60)["phase"] == "succeeded"
        client.cancel(noisy)
        client.wait(noisy, 60)
        assert b"y\ny\n" in b"".join(client.logs(noisy))


def test_logs_of_ended_jobs_make_way():
    with ForkedProcess("--gpus=1") as service:
        client = service.ready().client
        for _ in range(10):
            job = submit(client, "head -c 3000000 /dev/zero; echo last")
            assert client.wait(job, 60)["phase"] == "succeeded"
        assert b"".join(client.logs(job)).endswith(b"last\n")


def test_jobs_are_accepted_until_the_disk_is_full_and_each_runs_once():
    with ForkedProcess("--gpus=1") as service:
        client, accepted = service.ready().client, []
        reaches(client, submit(client, WAIT), "running")

        def submit_until_refused():
            while True:
                accepted.append(submit(client, "echo $GPUFLEET_JOB >> runs", env=dict.fromkeys("ABCD", "x" * 100_000)))

        assert refusal(submit_until_refused) == 507
        assert shutil.disk_usage("state").free < 2 * 2**20
        subprocess.run(["mount", "-o", "remount,size=64m", "state"], check=True)
        Path("go").touch()
        assert {client.wait(job, 60)["phase"] for job in accepted} == {"succeeded"}
        assert sorted(name.split("-")[1] for name in Path("runs").read_text().split()) == sorted(accepted)
        assert int(submit(client, "true")) == int(accepted[-1]) + 1


@pytest.mark.parametrize("restart", [False, True])
def test_on_a_full_disk_the_service_runs_on_and_records_each_ending_later(restart):
    with ForkedProcess("--gpus=3") as service:
        client = service.ready().client
        token = client.create_token("ada")
        ending = [submit(client, f"echo {n} >> runs; {WAIT}", checkpointable=bool(n)) for n in (0, 1)]
        unwanted, queued = submit(client, "sleep 600"), submit(client, "echo 2 >> runs")
        for job in (*ending, unwanted):
            reaches(client, job, "running")
        until(lambda: Path("runs").exists() and len(Path("runs").read_text().split()) == 2)
        fill()
        assert refusal(lambda: submit(client, "echo refused >> runs")) == 507
        Path("go").touch()
        assert [client.wait(job, 60)["phase"] for job in ending] == ["succeeded"] * 2
        until(lambda: "disk is full" in client.job(queued)["reason"])
        client.cancel(unwanted)
        assert client.wait(unwanted, 60)["phase"] == "cancelled"
        if restart:
            service.kill()
            service.start().ready()
            fill()
        assert refusal(lambda: client.revoke_token(token["token"]["id"])) == 507
        Path("state/filler").unlink()
        client.wait(queued, 60)
        assert service.kill(signal.SIGTERM) == 0
        service.start().ready()
        phases = [client.job(job)["phase"] for job in (*ending, queued, unwanted)]
        assert phases == ["succeeded", "succeeded", "succeeded", "cancelled"]
        with pytest.raises(ServiceError, match="revoked"):
            Client(token=token["secret"]).jobs()
    assert sorted(Path("runs").read_text().split()) == ["0", "1", "2"]
    assert "Traceback" not in service.log.read_text()


def test_a_full_disk_can_be_read():
    with ForkedProcess("--gpus=1") as service:
        client = service.ready().client
        client.wait(job := submit(client, "echo out"), 60)
        fill()
        assert [each["phase"] for each in client.jobs()] == ["succeeded"]
        assert client.why(job)["story"][0]["kind"] == "submitted"
        assert "submit" in [entry["action"] for entry in client.audit()]
        assert b"".join(client.logs(job)) == b"out\n"
        assert len(client.export("history")[0].read_text().splitlines()) == 2
    assert len(client.export("history")[0].read_text().splitlines()) == 2


def test_the_service_starts_again_and_again_on_a_disk_that_keeps_filling():
    with ForkedProcess("--gpus=1") as service:
        client = service.ready().client
        client.wait(job := submit(client, "true"), 60)
        for _ in range(3):
            fill()
            service.kill()
            assert service.start().ready().client.job(job)["phase"] == "succeeded"


@pytest.mark.parametrize("cancel", [False, True])
def test_last_output_that_is_lost_is_counted_in_the_ending(cancel):
    with ForkedProcess("--gpus=1") as service:
        client = service.ready().client
        job = submit(
            client,
            "touch began; until [ -e go ]; do sleep 0.05; done; printf 12345; touch printed" + cancel * "; sleep 600",
        )
        reaches(client, job, "running")
        until(Path("began").exists)
        fill()
        Path("go").touch()
        until(Path("printed").exists)
        if cancel:  # which adds a line of 49 bytes
            client.cancel(job)
        assert f" {5 + 49 * cancel} bytes of its output were lost" in client.wait(job, 60)["reason"]
