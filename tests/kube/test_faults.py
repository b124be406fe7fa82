"""The service is killed, replaced and cut off. `GPUFLEET_FULL_FAULT_RUN=1` makes the first test full size."""

import itertools
import os
import random
import shutil
import signal
import threading
import time
from collections import Counter, defaultdict

import pytest

from gpufleet import ServiceError
from gpufleet.backends.kubernetes.lease import RENEWAL_DEADLINE

from support.devices import CLAIMS, claim_template, claiming, device_class, devices_of, request, resource_slice
from support.kubernetes import ApiError, gang, job, node, own_path, pod
from support.needs import control_plane
from support.serving import Process, backend_of, saved, until
from support.watching import placed, pods_of, reaches, told

pytestmark = pytest.mark.live

JOBS, KILLS = (2000, 50) if os.environ.get("GPUFLEET_FULL_FAULT_RUN") else (120, 4)
ZONE, SIZE = "topology.kubernetes.io/zone", {"storage": "1Gi"}
VOLUME_CLAIMS = "/api/v1/persistentvolumeclaims"
NAMESPACED_CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
DISK = {"storageClassName": "disks", "accessModes": ["ReadWriteOnce"]}


def job_of(each):
    return each["metadata"]["labels"]["job"]


def version_of(thing):
    """Versions come from one counter in etcd, so they order the changes of all objects."""
    return int(thing["metadata"]["resourceVersion"])


def needs_of(number, gpus):
    """Of each twelve jobs, four claim their GPUs, and two mount a new volume in each pod: one of those claims too."""
    options = {"gpus": 0, **claiming(f"gpus-{gpus}")} if number % 12 in (0, 1, 6, 7) else {"gpus": gpus}
    scratch = {
        "name": "data",
        "ephemeral": {"volumeClaimTemplate": {"spec": {**DISK, "resources": {"requests": SIZE}}}},
    }
    return options | ({"volumes": [scratch]} if number % 12 in (0, 3) else {})


def create_fleet(kube):
    """Six of sixteen nodes have their GPUs in DRA. Each of two zones has half the nodes, and a volume for every pod."""
    for number in range(16):
        kube.create(node(f"n{number}", 0 if number < 6 else 8, labels={ZONE: f"z{number % 2}"}))
    kube.create(device_class(), *(resource_slice(f"n{number}", 8) for number in range(6)))
    kube.create(*(claim_template(f"gpus-{gpus}", request(gpus)) for gpus in (1, 2, 4, 8)))
    waiting = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    kube.create({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "disks"}, **waiting})
    for zone, number in itertools.product(("z0", "z1"), range(JOBS // 3)):
        terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
        spec = {**DISK, "capacity": SIZE, "local": {"path": "/disk"}}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
        kube.create(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": f"{zone}-{number}"}, "spec": spec}
        )


class Workload(threading.Thread):
    """Half the jobs are submitted and half are created as pods. A job ends a moment after all its pods are bound."""

    def __init__(self, kube, client, draw):
        super().__init__(daemon=True)
        self.kube, self.client, self.allowed = kube, client, 0
        self.shapes = {
            f"j{number}": (draw.choice([1, 1, 1, 2, 4]), draw.choice([1, 2, 4, 8])) for number in range(JOBS)
        }
        self.ids, self.finished, self.over = {}, set(), threading.Event()
        self.uses, self.faults = defaultdict(list), []  # for each device, the versions at which pods took and left it
        self._ending = threading.Thread(target=self._end_jobs, daemon=True)

    def run(self):
        self._ending.start()
        for number, (name, (pods, gpus)) in enumerate(self.shapes.items()):
            until(lambda number=number: number < self.allowed, 600)
            if number % 2:
                manifest = saved(job(name, pods=pods, labels={"job": name}, **needs_of(number, gpus)), "job.yaml")
                self.ids[name] = self._insist(self.client.submit, manifest, key=name)["job"]["id"]
            else:
                for each in gang(name, pods, labels={"job": name}, **needs_of(number, gpus)):
                    self._insist(self.kube.create, each)
                self.ids[name] = f"k/default/gang/{name}"

    def _end_jobs(self):
        while not self.over.wait(0.5):
            running = defaultdict(list)
            for each in self.kube.kubelet.running():
                running[job_of(each)].append(each)
            for name, pods in running.items():
                if len(pods) == self.shapes[name][0] and name not in self.finished:
                    for each in pods:
                        self._insist(self._finish, each)
                    self.finished.add(name)

    def _finish(self, each):
        uid, host, devices = each["metadata"]["uid"], each["spec"]["nodeName"], []
        if self.kube.call("GET", own_path(each))["status"]["phase"] == "Succeeded":  # the answer was lost
            return
        for made in each["status"].get("resourceClaimStatuses", ()):
            claim = self.kube.call("GET", f"{NAMESPACED_CLAIMS}/{made['resourceClaimName']}")
            devices, consumers = devices_of(claim), [one["uid"] for one in claim["status"].get("reservedFor", ())]
            if (
                consumers != [uid]
                or [one.partition("/")[0] for one in devices] != [host] * self.shapes[job_of(each)][1]
            ):
                self.faults.append((each["metadata"]["name"], host, claim["status"]))
        ended = self.kube.call("PATCH", f"{own_path(each)}/status", {"status": {"phase": "Succeeded"}})
        for device in devices:
            self.uses[device].append((version_of(self.kube.kubelet.bound[uid][0]), version_of(ended)))

    def _insist(self, call, *arguments, **options):
        while not self.over.is_set():
            try:
                return call(*arguments, **options)
            except (ApiError, ServiceError) as error:
                if "AlreadyExists" in str(error):
                    break
                time.sleep(0.2)
        return None


# The service is another process, so this can only be the test's own connection, reset as the API server stops.
@pytest.mark.filterwarnings("ignore:Exception ignored in. <ssl.SSLSocket:pytest.PytestUnraisableExceptionWarning")
def test_no_job_is_lost_or_started_twice_when_the_service_is_killed_and_the_api_server_restarted(kube):
    create_fleet(kube)
    draw, fleet = random.Random(8), saved({"clusters": [{"name": "k", "backend": backend_of(kube)}]})
    with Process(f"--fleet={fleet}", "--rate-limit=1000") as service:
        work = Workload(kube, service.client, draw)
        work.start()
        try:
            for kill in range(KILLS):
                service.ready()
                work.allowed = JOBS * (kill + 1) // KILLS
                time.sleep(draw.uniform(0, 2))
                if kill == KILLS // 2:
                    kube.stop()
                    kube.start_api_server()
                    done = len(work.finished)
                    until(lambda done=done: len(work.finished) > done, 120)
                service.kill()
                service.start()
            until(lambda: len(work.finished) == JOBS, 60 + JOBS / 4)
            until(lambda: not service.ready().client.fleet()["jobs"], 120)
        finally:
            work.over.set()
        ended = service.client.jobs(everyone=True, ended=10_000)

    assert Counter(each["id"] for each in ended) == Counter(work.ids.values())
    assert len(kube.items("/apis/batch/v1/jobs")) == JOBS // 2
    sizes = {name: pods for name, (pods, _) in work.shapes.items()}
    assert Counter(job_of(each) for each, _ in kube.kubelet.bound.values()) == sizes
    assert Counter(map(job_of, kube.pods().values())) == sizes
    assert work.uses
    assert not work.faults
    for device, uses in work.uses.items():
        assert all(left < taken for (_, left), (taken, _) in itertools.pairwise(sorted(uses))), device
    until(lambda: not any(map(devices_of, kube.items(CLAIMS))))
    volume_of = {each["metadata"]["name"]: each["spec"].get("volumeName") for each in kube.items(VOLUME_CLAIMS)}
    mounts = [(volume_of[f"{name}-data"], each) for name, each in kube.pods().items() if "volumes" in each["spec"]]
    assert len({volume for volume, _ in mounts}) == len(mounts) > 0
    assert all(volume.startswith(f"z{int(each['spec']['nodeName'][1:]) % 2}") for volume, each in mounts)
    assert "Traceback" not in service.log.read_text()
    assert {(each["phase"], each["restarts"]) for each in ended} == {("succeeded", 0)}


def test_a_standby_takes_over_with_every_job_and_the_money_and_the_old_leader_binds_nothing(kube):
    """The leader is frozen with a bind due, and thawed after its deadline."""
    kube.create(node("a"), node("sky-1", labels={"pool": "sky"}), pod("first", 8, nodeName="a"))
    cloud = {"name": "sky", "price_per_gpu_hour": 2.0, "backend": {"cluster": "k", "selector": {"pool": "sky"}}}
    cluster = {"name": "k", "backend": backend_of(kube, lease="gpufleet/gpufleet")}
    fleet = saved({"clusters": [cluster], "clouds": [cloud], "spending_cap": {"amount": 20}})
    options = f"--fleet={fleet}", "--policy=no-wait"
    with Process(*options, log="old.log") as old, Process(*options, log="new.log", after=old) as new:
        client = old.client
        rented, waiting = (
            client.submit(saved(job("j", 8), "job.yaml"), time_limit="1h")["job"]["id"] for _ in range(2)
        )
        reaches(client, rented, "running")
        until(lambda: "standing by" in new.log.read_text())
        before = client.fleet()

        old.signal(signal.SIGSTOP)
        frozen_at = time.monotonic()
        until(lambda: '"ready"' in new.log.read_text())
        assert RENEWAL_DEADLINE < time.monotonic() - frozen_at < 20
        after = client.fleet()
        assert [(each["id"], each["phase"]) for each in after["jobs"]] == [
            (each["id"], each["phase"]) for each in before["jobs"]
        ]
        assert after["cap"]["charged"] == pytest.approx(before["cap"]["charged"])
        assert after["clouds"][0]["spent"] > before["clouds"][0]["spent"]
        assert client.job(waiting)["phase"] == "waiting"

        client.cancel(waiting)
        kube.create(pod("bait", 8, marks={"gpufleet/may-burst": "false"}))
        told(kube, "bait", "too few GPUs")
        new.signal(signal.SIGSTOP)
        kube.finish("first")
        old.signal(signal.SIGCONT)
        assert old.wait() == 1
        assert "lost its Lease" in old.log.read_text()
        assert "bait" not in kube.placed()
        new.signal(signal.SIGCONT)
        placed(kube, "bait")
        assert new.kill(signal.SIGTERM) == 0
    lease = kube.call("GET", "/apis/coordination.k8s.io/v1/namespaces/gpufleet/leases/gpufleet")
    assert not lease["spec"].get("holderIdentity")


def test_jobs_are_kept_while_the_kubeconfig_leads_to_another_cluster(kube):
    kube.create(node("n1"))
    shutil.copy(kube.kubeconfig, "config")
    fleet = saved({"clusters": [{"name": "k", "backend": backend_of(kube, kubeconfig="config")}]})
    with Process(f"--fleet={fleet}") as service, control_plane() as other:
        client = service.ready().client
        reaches(client, number := client.submit(saved(job("train"), "job.yaml"))["job"]["id"], "running")

        def restart_on(cluster):
            service.kill(signal.SIGTERM)
            shutil.copy(cluster.kubeconfig, "config")
            service.start().ready()

        restart_on(other)
        assert "leads to another cluster" in str(client.fleet()["clusters"])
        restart_on(kube)
        assert reaches(client, number, "running")["restarts"] == 0
        kube.finish(*pods_of(kube, client.job(number)["local_name"]))
        reaches(client, number, "succeeded")
        restart_on(other)
        assert "leads to another cluster" not in str(client.fleet()["clusters"])
