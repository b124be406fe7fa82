"""The reader of pods finds the gangs and the queues that the backend would."""

import json
from pathlib import Path

import pytest
import yaml

from gpufleet import InputError, read_trace, simulate
from gpufleet.model.units import GPU

from support import operators as make
from support.kubernetes import job, pod
from support.serving import saved


def at(minute):
    return f"2026-03-01T10:{minute:02}:00Z"


def ran(thing, created, start, end):
    thing["metadata"]["creationTimestamp"], thing["spec"]["nodeName"] = at(created), "n"
    ended = [{"state": {"terminated": {"finishedAt": at(end)}}}]
    return thing | {"status": {"phase": "Succeeded", "startTime": at(start), "containerStatuses": ended}}


def read(*items, dump=json.dumps):
    Path("pods").write_text(dump({"apiVersion": "v1", "kind": "List", "items": list(items)}))
    return read_trace("pods").jobs


def sizes(*items, **options):
    return {name: gpus // GPU for name, gpus in read(*items, **options)["job_id", "gpus"].rows()}


@pytest.mark.parametrize("with_jobs", [False, True])
def test_an_indexed_job_is_one_job_if_its_pods_ran_together(with_jobs):
    whole, sweep = job("whole", pods=2), job("sweep", pods=2)
    pods = [ran(make.pod_of(whole, n), 0, n, 9) for n in range(2)]
    pods += [ran(make.pod_of(sweep, n), 0, 5 * n, 5 * n + 5) for n in range(2)]
    found = sizes(*[whole, sweep] * with_jobs, *pods)
    assert found == {"default/whole": 16, "default/sweep-0": 8, "default/sweep-1": 8}


def test_operators_pods_are_gangs_without_their_objects():
    torch, lws, mpi = make.pytorch_job("t", 1), make.leader_worker_set("l", 2), make.mpi_job("m", 2)
    pods = [make.pytorch_pod(torch, role, 0, PET_NNODES="2") for role in ("master", "worker")]
    pods += [make.lws_pod(lws, 0, n) for n in range(2)] + [make.mpi_pod(mpi, "worker", n) for n in range(2)]
    pods += map(make.pod_of, make.jobs_of(make.jobset("s", make.part("a", 2)), "a"))
    assert sizes(*(ran(each, 0, 0, 9) for each in pods)) == {f"default/{name}": 16 for name in ("t", "l-0", "m", "s")}


@pytest.mark.parametrize("listed", [False, True])
def test_an_autoscaled_ray_worker_is_a_job_of_its_own(listed):
    ray = make.ray_cluster("r", autoscaled=True, gpu={"minReplicas": 1, "replicas": 2})
    pods = ran(make.ray_pod(ray), 0, 0, 50), ran(make.ray_pod(ray, "gpu"), 0, 0, 50)
    later = ran(make.ray_pod(ray, "gpu", 1), 20, 20, 30)
    assert sizes(*pods, later, *[ray] * listed, dump=yaml.safe_dump) == {"default/r": 8, "default/r-gpu-1": 8}


def test_a_job_that_kueue_held_has_its_queue_and_its_whole_wait():
    owner = job("j", pods=2) | {"status": {"startTime": at(30)}}
    owner["metadata"] |= {"creationTimestamp": at(0), "labels": {make.QUEUE: "vision"}}
    owner["spec"]["activeDeadlineSeconds"] = 900
    jobs = read(*(ran(make.pod_of(owner, n), 30, 30, 40) for n in range(2)), owner)
    assert jobs["team", "recorded_delay", "duration", "time_limit"].rows() == [("vision", 1800, 600, 900)]


def test_in_a_replay_too_a_queue_that_is_no_team_keeps_to_the_namespaces_limit():
    read(ran(pod("plain", 8), 0, 0, 10), ran(pod("renamed", 8, labels={make.QUEUE: "unlisted"}), 0, 0, 10))
    fleet = {
        "clusters": [{"name": "k", "nodes": [{"count": 2, "gpus": 8}]}],
        "teams": [{"name": "default", "limit": 8}],
    }
    assert simulate("pods", saved(fleet), "fifo").jobs["team", "delay"].rows() == [("default", 0), ("default", 600)]


def test_a_list_of_jobs_alone_is_refused():
    with pytest.raises(InputError, match="has no pods"):
        read(job("j"))
