"""Situations in which other schedulers failed their users, against the real API server."""

import itertools
import random
import time
from contextlib import closing
from pathlib import Path

import pytest

import gpufleet
from gpufleet.backends.base import Setup
from gpufleet.backends.errors import UnreachableError
from gpufleet.backends.kubernetes import KubernetesBackend
from gpufleet.backends.kubernetes.client.api import Api, Stream
from gpufleet.formats.backends.kubernetes import KubernetesSection

from support.build import trace_of
from support.kubernetes import container, gang, job, node, own_path, pod
from support.live import REPLAY_START, Bench
from support.scripted import assert_placed_as_in
from support.serving import backend_of, saved, until
from support.watching import held, placed, pods_of, reaches, told
from support.webhook import refusing_binds

pytestmark = pytest.mark.live

CHECKPOINTS = {"gpufleet/checkpointable": "true"}


@pytest.fixture(autouse=True)
def _priorities(kube):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 10}
    kube.create(kind | {"metadata": {"name": "urgent"}})
    kube.create(kind | {"metadata": {"name": "polite"}, "preemptionPolicy": "Never"})


def test_sixty_gangs_on_two_nodes_all_finish(kube, serve):
    kube.create(node("a"), node("b"))
    client, draw = serve(), random.Random(6)
    gangs = [gang(f"g{number}", draw.randint(1, 8)) for number in range(60)]
    pods = list(itertools.chain(*gangs))
    kube.create(*draw.sample(pods, len(pods)))

    def finish_whole_gangs():
        found = {each["metadata"]["name"] for each in kube.kubelet.running()}
        for members in [each for each in gangs if all(one["metadata"]["name"] in found for one in each)]:
            gangs.remove(members)
            for one in members:
                kube.finish(one)
        return not gangs

    until(finish_whole_gangs, 120)
    until(lambda: [each["phase"] for each in client.jobs(everyone=True, ended=99)] == ["succeeded"] * 60)


def test_sixteen_halves_fill_eight_time_sliced_gpus_and_no_more(kube, serve):
    kube.create(*(node(name, 8, labels={"nvidia.com/gpu.replicas": "2"}) for name in "ab"))
    kube.create(*(pod(f"half{number:02}") for number in range(17)))
    client = serve("fifo")
    told(kube, "half16", "too few GPUs are free: it needs 0.5")
    assert sorted(placed(kube, *(f"half{number:02}" for number in range(16))).values()) == ["a"] * 8 + ["b"] * 8
    assert [node["used"] for node in client.fleet()["clusters"][0]["nodes"]] == [[1.0] * 4] * 2


def test_a_gang_whose_bind_a_webhook_refuses_backs_off_and_holds_nothing(kube, serve):
    kube.create(node("a"), *gang("cursed", 2, 4))
    with refusing_binds(kube, lambda name, dry_run: name == "cursed-1") as asked:
        client = serve("fifo")
        told(kube, "cursed-0", "backing off: admission webhook")
        kube.create(pod("other", 8))
        assert placed(kube, "other") == {"other": "a"}
        assert client.why("k/default/gang/cursed")["job"]["restarts"] == 0
        assert asked.count("cursed-1") < 6
    assert [each["metadata"]["name"] for each, _ in until(lambda: kube.kubelet.bound).values()] == ["other"]


def test_a_gang_that_is_refused_halfway_is_undone_if_its_pods_will_be_made_again(kube, serve):
    kube.create(node("a"), job("cursed", 4, pods=2))
    with refusing_binds(kube, lambda name, dry_run: name.startswith("cursed-1") and not dry_run):
        client = serve("fifo")
        until(lambda: kube.kubelet.bound)
        until(lambda: held(client) == {"a": 0} and not kube.placed())


def test_bare_pods_that_are_refused_halfway_are_not_lost(kube, serve, monkeypatch):
    monkeypatch.setattr(KubernetesBackend, "start_timeout", 1.0)
    kube.create(node("a"), *gang("cursed", 2, 4))
    with refusing_binds(kube, lambda name, dry_run: name == "cursed-1" and not dry_run) as asked:
        client = serve("fifo")
        told(kube, "cursed-1", "admission webhook")
        timed_out = time.monotonic() + 1.5
        until(lambda: time.monotonic() > timed_out and asked.count("cursed-1") > 3)
        assert kube.placed() == {"cursed-0": "a"}
    assert reaches(client, "k/default/gang/cursed", "running")["restarts"] == 0


def test_a_gang_that_lacks_a_pod_holds_nothing_and_says_so(kube, serve):
    *most, last = gang("g", 4, 2)
    kube.create(node("a"), *most, pod("other", 8))
    serve("fifo")
    told(kube, "g-0", "its gang needs 4 pods, and only 3 exist")
    assert placed(kube, "other") == {"other": "a"}
    kube.finish("other")
    kube.create(last)
    placed(kube, "g-0", "g-1", "g-2", "g-3")


def test_a_disruption_budget_turns_the_plan_to_another_victim_and_the_room_is_held_until_that_is_gone(kube, serve):
    kube.create(node("a"), node("b"), job("guarded", 8, marks=CHECKPOINTS, labels={"guard": "yes"}))
    budget = {"selector": {"matchLabels": {"guard": "yes"}}, "minAvailable": 1}
    kube.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": budget})
    client = serve()
    (guarded,) = until(lambda: pods_of(kube, "guarded"))
    kube.finish(guarded, "Running")
    kube.create(pod("bare", 8, priorityClassName="urgent"))
    placed(kube, "bare")
    kube.create(pod("urgent", 8, priorityClassName="urgent"))
    name = guarded["metadata"]["name"]
    until(lambda: any("disruption budget" in each["text"] for each in client.why(f"k/default/{name}")["story"]))
    told(kube, "urgent", "too few GPUs")
    assert not any("deletionTimestamp" in each["metadata"] for each in kube.pods().values())

    kube.remove("urgent")
    kube.finish("bare")
    kube.create(job("victim", 8, marks=CHECKPOINTS))
    (victim,) = until(lambda: pods_of(kube, "victim"))
    kube.create(pod("polite", 8, priorityClassName="polite"))
    told(kube, "polite", "too few GPUs")
    kube.remove("polite")
    kube.kubelet.prompt = False
    kube.create(pod("urgent", 8, priorityClassName="urgent"))
    told(kube, "urgent", "room is held for it")
    until(lambda: "deletionTimestamp" in kube.call("GET", own_path(victim))["metadata"])
    kube.kubelet.prompt = True
    assert placed(kube, "urgent") == {name: guarded["spec"]["nodeName"], "urgent": victim["spec"]["nodeName"]}


def test_only_so_many_jobs_are_evicted_at_one_time(kube, serve):
    kube.create(node("a", 4), job("small", 1, pods=4, marks=CHECKPOINTS | {"gpufleet/gang": "false"}))
    serve(max_stops=2)
    until(lambda: len(kube.placed()) == 4)
    kube.kubelet.prompt = False
    kube.create(pod("urgent", 4, priorityClassName="urgent"))

    def leaving():
        return sum("deletionTimestamp" in each["metadata"] for each in kube.pods().values())

    until(lambda: leaving() >= 2)
    told(kube, "urgent", "room is held for it")
    assert leaving() == 2
    kube.kubelet.prompt = True
    assert placed(kube, "urgent") == {"urgent": "a"}


def test_a_moved_pod_is_the_same_job_when_its_controller_makes_it_again(kube, serve):
    kube.create(node("a"), node("b"), pod("six", 6, nodeName="a"), pod("filler", 2, nodeName="a"))
    kube.create(job("two", 2, marks=CHECKPOINTS))
    client = serve(restart_cost=0, settings={"room.rest": 0})
    (first,) = until(lambda: pods_of(kube, "two"))
    name = f"k/default/{first['metadata']['name']}"
    reaches(client, name, "running")
    kube.finish("filler")
    kube.create(pod("big", 8))
    assert placed(kube, "big")["big"] == "b"
    (second,) = until(lambda: pods_of(kube, "two"))
    assert second["spec"]["nodeName"] == "a"
    assert reaches(client, name, "running")["restarts"] == 1
    serve.service.close()
    assert reaches(serve(), name, "running")["seats"][0]["node"] == "a"


def test_a_scheduler_that_dies_after_any_bind_and_lists_in_any_order_has_the_same_ledger(kube, serve, monkeypatch):
    kube.create(node("a"), node("b"), node("c"), *gang("g", 3, 4), pod("one", 3), pod("two", 5), pod("vast", 24))
    change, get, draw, writes = Api.change, Api.get, random.Random(16), []

    def dying(api, method, path, *arguments, **query):
        if not path.endswith("/binding") or query["dryRun"]:
            return change(api, method, path, *arguments, **query)
        if next(lives) == 0:
            change(api, method, path, *arguments, **query)
            writes.append(path)
        raise UnreachableError("killed before it heard the answer")

    def shuffled(*arguments, **query):
        draw.shuffle((answer := get(*arguments, **query)).get("items", []))
        return answer

    monkeypatch.setattr(Api, "change", dying)
    monkeypatch.setattr(Api, "get", shuffled)
    ledgers = []
    for step in range(1, 6):
        lives = itertools.count()
        client = serve("greedy")
        until(lambda step=step: len(writes) == step)
        ledgers.append([node["jobs"] for node in client.fleet()["clusters"][0]["nodes"]])
        serve.service.close()
    assert ledgers == ledgers[:1] * 5
    assert len(set(writes)) == len(kube.placed()) == 5
    assert [each["restarts"] for each in serve("greedy").jobs(everyone=True)] == [0] * 4


def test_a_deletion_that_the_watch_missed_is_found_by_a_later_list(kube, serve, monkeypatch):
    events = Stream.__iter__
    monkeypatch.setattr(Stream, "__iter__", lambda stream: (e for e in events(stream) if e["type"] != "DELETED"))
    kube.create(node("a"), pod("first", 8, nodeName="a"), pod("second", 8))
    serve(backend={"resync": 2})
    told(kube, "second", "too few GPUs")
    kube.remove("first")
    placed(kube, "second")


def test_nothing_more_goes_to_a_node_whose_gpus_have_fallen_below_what_it_holds(kube, serve):
    kube.create(node("a"), pod("big", 8))
    client = serve()
    until(lambda: kube.kubelet.bound)
    kube.call("PATCH", "/api/v1/nodes/a/status", {"status": {"allocatable": {"nvidia.com/gpu": "6"}}})
    until(lambda: len(client.fleet()["clusters"][0]["nodes"][0]["used"]) == 6)
    kube.create(pod("small", 1))
    told(kube, "small", "too few GPUs")
    assert held(client) == {"a": 8}
    kube.finish("big")
    placed(kube, "small")


def test_sidecars_init_containers_and_overhead_count_as_the_kubelet_counts_them(kube, serve):
    runtime = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "heavy"},
        "handler": "heavy",
    }
    kube.create(runtime | {"overhead": {"podFixed": {"cpu": "250m"}}})
    first = [container("a", cpu=4), container("b", cpu=1) | {"restartPolicy": "Always"}, container("c", cpu=4)]
    kube.create(node("short", cpus="5249m"), pod("p", cpus=2, initContainers=first, runtimeClassName="heavy"))
    serve()
    told(kube, "p", "it needs 5.25 CPUs")
    kube.create(node("exact", cpus="5250m"))
    assert placed(kube, "p") == {"p": "exact"}


def test_why_and_a_dry_run_agree_and_the_dry_run_changes_nothing(kube, serve):
    kube.create(node("a"), pod("busy", 6, activeDeadlineSeconds=3600, nodeName="a"), pod("ahead", 4))
    client, manifest = serve("fifo"), saved(job("mine", 4), "job.yaml")
    told(kube, "ahead", "too few GPUs")
    trial = client.submit(manifest, dry_run=True)
    assert (kube.items("/apis/batch/v1/jobs"), len(client.jobs(everyone=True))) == ([], 2)
    real = client.why(client.submit(manifest)["job"]["id"])
    assert trial["job"]["reason"] == real["job"]["reason"] == "too few GPUs are free: it needs 4, and could have 2"
    assert trial["ahead"] == real["ahead"] == ["k/default/ahead"]
    assert time.time() < real["job"]["expected_start"] < time.time() + 3600
    assert trial["job"]["expected_start"] == pytest.approx(real["job"]["expected_start"], abs=60)


@pytest.mark.parametrize("policy", ["fifo", "fgd", "auto"])
def test_a_scripted_workload_is_placed_live_as_in_a_replay(kube, policy):
    """The control loop is given the replay's clock. That lies in the past, so the server's later times yield to it."""
    draw, sizes = random.Random(8), {"a": 8, "b": 8, "c": 4}
    shapes = {f"j{number:02}": (draw.choice([1, 1, 2, 3]), draw.choice([1, 2, 4])) for number in range(20)}
    rows = [
        (name, 100 * n, draw.randrange(200, 900, 100) + 1.01**n, workers * gpus, {"workers": workers})
        for n, (name, (workers, gpus)) in enumerate(shapes.items())
    ]
    fleet = {"clusters": [{"name": "k", "nodes": [{"names": [n], "gpus": gpus} for n, gpus in sizes.items()]}]}
    run = gpufleet.simulate(trace_of(rows), saved(fleet, "replayed.yaml"), policy)
    assert run.summary["mean_delay"] > 0

    kube.create(*(node(name, gpus) for name, gpus in sizes.items()))
    pods = {name: gang(name, *shape) for name, shape in shapes.items()}
    backend = KubernetesBackend(Setup("k", KubernetesSection(**backend_of(kube)), Path("state/k")))
    with closing(backend):
        bench = Bench(backend, policy=policy, now=REPLAY_START)
        assert_placed_as_in(run, rows, pods, kube, backend, bench, gpus=sum(sizes.values()))


def test_a_backends_new_settings_are_taken_up_around_running_pods(kube, serve):
    kube.create(node("a"), pod("first", 8), pod("second", 8))
    client = serve("fifo")
    until(lambda: kube.placed() == {"first": "a"})
    saved({"clusters": [{"name": "k", "backend": backend_of(kube, namespaces={"*": "other"})}]})
    serve.service.reload()
    kube.create(node("b"))
    until(lambda: kube.placed() == {"first": "a", "second": "b"})
    assert (client.fleet()["reload_error"], client.job("k/default/first")["restarts"]) == ("", 0)
    manifest = saved(job("mine", 1) | {"metadata": {"name": "mine", "namespace": "default"}}, "job.yaml")
    with pytest.raises(gpufleet.ServiceError, match="default"):
        client.submit(manifest, dry_run=True)
