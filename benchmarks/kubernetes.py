"""gpufleet beside kube-scheduler on a real API server. `make test-live` installs the servers."""

import json
import logging
import random
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import gpufleet
from benchmarks.output import CannotRunError, table, target
from tests.support.kubernetes import PROGRAMS, Kube, node, pod

NODES, PODS, REPLICAS = 1000, 3000, 100
_PACKING = {
    "name": "NodeResourcesFit",
    "args": {"scoringStrategy": {"type": "MostAllocated", "resources": [{"name": "nvidia.com/gpu", "weight": 1}]}},
}


@contextmanager
def _scheduler(kube, name):
    """Each has an administrator's rights, and is `default-scheduler`."""
    with TemporaryDirectory() as scratch:
        if name == "gpufleet":
            backend = {
                "kind": "kubernetes",
                "kubeconfig": str(kube.admin_config),
                "scheduler_name": "default-scheduler",
            }
            Path(scratch, "fleet.yaml").write_text(json.dumps({"clusters": [{"name": "k", "backend": backend}]}))
            logging.getLogger("gpufleet").setLevel(logging.WARNING)
            with gpufleet.serve(Path(scratch, "fleet.yaml"), state=Path(scratch, "state"), port=0):
                yield
            return
        with kube.stock_scheduler([_PACKING] * ("packing" in name)):
            yield


def _require_servers():
    if not all(map(shutil.which, PROGRAMS)):
        raise CannotRunError("There are no Kubernetes servers. Run make test-live first.")


def _create(kube, things):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(kube.create, things))


def _count(kube, path):
    page = kube.call("GET", f"{path}?limit=1")
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


def _waiting_pod(number, apart):
    """With `apart`, it is one of `REPLICAS` of which no two may share a node."""
    made = pod(f"p{number}", (1, 2, 4)[number % 3], 1, schedulerName="default-scheduler")
    if apart:
        made["metadata"]["labels"] = labels = {"app": f"a{number % (PODS // REPLICAS)}"}
        term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
        made["spec"]["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return made


def _bind_times(kube, version):
    """The API server ends a watch that falls behind, so it is taken up again where it ended."""
    times, deadline = [], time.monotonic() + 600
    while time.monotonic() < deadline:
        path, line = f"/api/v1/pods?watch=true&timeoutSeconds=60&resourceVersion={version}", None
        with kube.request("GET", path, preload_content=False) as watch:
            for line in watch:
                if b'"nodeName"' in line:
                    times.append(time.monotonic())
                if len(times) == PODS:
                    return times
        if line:
            event = json.loads(line)
            assert event["type"] != "ERROR", event
            version = event["object"]["metadata"]["resourceVersion"]
    raise TimeoutError(f"only {len(times):,} pods were bound")


def _bind_all(name, apart=False):
    """Seconds from the first bind to the last, and to the last Event. The pods wait before the scheduler starts."""
    with Kube(controllers="") as kube:
        _create(kube, [node(f"n{number}") for number in range(NODES)])
        _create(kube, [_waiting_pod(number, apart) for number in range(PODS)])
        version = kube.call("GET", "/api/v1/pods?limit=1")["metadata"]["resourceVersion"]
        with ThreadPoolExecutor(1) as thread:
            times = thread.submit(_bind_times, kube, version)
            with _scheduler(kube, name):
                first, *_, last = times.result()
                while _count(kube, "/api/v1/events") < PODS and time.monotonic() < last + 60:
                    time.sleep(0.5)
                found = last - first, time.monotonic() - first, _count(kube, "/api/v1/events")
        if apart:
            places = {(each["metadata"]["labels"]["app"], each["spec"]["nodeName"]) for each in kube.pods().values()}
            assert len(places) == PODS, f"{name} put two replicas on one node"
        return found


def _compare(apart, least):
    _require_servers()
    found = {name: _bind_all(name, apart) for name in ("kube-scheduler", "gpufleet")}
    sort = " with anti-affinity" * apart
    table(
        f"{PODS:,} pods{sort} on {NODES:,} nodes",
        ["Scheduler", "Pods bound a second", "The same, until the last Event is written", "Events"],
        [[name, PODS / binds, PODS / with_events, events] for name, (binds, with_events, events) in found.items()],
    )
    for column, what in enumerate((f"Pods{sort} bound a second", f"Pods{sort} with their Events")):
        ratio = found["kube-scheduler"][column] / found["gpufleet"][column]
        target(f"{what}, over kube-scheduler's", ratio, ">=", least)


def throughput(data, pool):
    _compare(apart=False, least=2)


def anti_affinity(data, pool):
    _compare(apart=True, least=1)


def agreement(data, pool, cases=2000, at_once=100):
    """The differential test of tests/kube, with more seeds."""
    _require_servers()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))  # its modules import each other from there
    from support.differential import compare

    found = []
    with Kube() as kube:
        for first in range(0, cases, at_once):
            found += compare(kube, range(first, first + at_once))
            kube.clear()
    groups = {"all": found} | {
        feature: [each for each in found if feature in each.features]
        for feature in sorted({feature for each in found for feature in each.features})
    }
    rows = [
        [name, len(some), sum(each.ours.node is not None for each in some), sum(not each.agrees for each in some)]
        for name, some in groups.items()
    ]
    table("Single pods, given to both schedulers", ["With", "Cases", "Placed", "Disagreements"], rows)
    for each in found:
        if not each.agrees:
            print(each)
    target("Pods on which kube-scheduler disagrees", rows[0][-1], "<=", 0)


def _pack(name, nodes=100):
    """Pods come one at a time, each when the last has been placed or refused, until they ask for every GPU."""
    draw, asked = random.Random(0), 0
    with Kube(controllers="") as kube:
        _create(kube, [node(f"n{number}") for number in range(nodes)])
        with _scheduler(kube, name):
            while asked < 8 * nodes:
                (gpus,) = draw.choices((1, 2, 4, 8), (50, 20, 15, 15))
                cpus = gpus * draw.choice((2, 4, 8, 8))
                (made,) = kube.create(pod(f"p{asked}", gpus, cpus, schedulerName="default-scheduler"))
                asked += gpus
                while (
                    "conditions"
                    not in kube.call("GET", f"/api/v1/namespaces/default/pods/{made['metadata']['name']}")["status"]
                ):
                    time.sleep(0.01)
        held, left = Counter(), 0
        for each in kube.pods().values():
            gpus = int(each["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
            held[each["spec"].get("nodeName")] += gpus
            left += "nodeName" not in each["spec"]
        held.pop(None, None)
        return [name, 8 * nodes - held.total(), left]


def packing(data, pool):
    _require_servers()
    rows = [_pack(name) for name in ("kube-scheduler", "kube-scheduler, packing", "gpufleet")]
    table("A mixed workload on 800 GPUs", ["Scheduler", "GPUs unused", "Pods left waiting"], rows)
