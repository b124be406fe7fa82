"""Each grouper, on pods as their operators label them."""

import pytest

from gpufleet.translate.kubernetes.gangs import gang_of
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.queues import queue_of, team_of
from gpufleet.translate.kubernetes.related import ObjectIndex, Related, api_group

from support import operators as make
from support.kubernetes import gang, job, pod
from support.operators import QUEUE, jobs_of, jobset, owned, part, pod_of, resource


def related(*objects):
    index = ObjectIndex()
    for each in objects:
        index.update(api_group(each), each["kind"], each)
    return Related(index, "default")


def found(raw, *objects):
    """The name and the size of the pod's gang."""
    return (each := gang_of(PodRequest(raw), related(*objects))) and (each.name, each.size)


def places_for(raw, *objects):
    return gang_of(PodRequest(raw), related(*objects)).role_size


def test_named_groups_take_their_size_from_the_object_of_their_own_api_group():
    groups = [("scheduling.x-k8s.io/v1alpha1", 2), ("scheduling.volcano.sh/v1beta1", 3)]
    groups = [resource(version, "PodGroup", "g", {"minMember": size}) for version, size in groups]
    native = resource("scheduling.k8s.io/v1alpha2", "PodGroup", "g", {"schedulingPolicy": {"gang": {"minCount": 5}}})
    assert found(pod("p", labels={"scheduling.x-k8s.io/pod-group": "g"}), *groups, native) == ("g", 2)
    assert found(pod("p", marks={"scheduling.k8s.io/group-name": "g"}), *groups, native) == ("g", 3)
    assert found(gang("g", 4)[0], *groups, native) == ("g", 4)
    assert found(pod("p", schedulingGroup={"podGroupName": "g"}), *groups, native) == ("g", 5)
    assert found(pod("p", schedulingGroup={"podGroupName": "g"}), *groups) == ("g", None)
    assert found(pod("p", labels={"job-name": "g"}), *groups) is None


def test_each_replica_of_a_workloads_group_is_a_gang_unless_its_policy_is_basic():
    groups = [{"name": "many", "policy": {"gang": {"minCount": 4}}}, {"name": "one", "policy": {"basic": {}}}]
    workload = resource("scheduling.k8s.io/v1alpha1", "Workload", "w", {"podGroups": groups})
    member = pod("p", workloadRef={"name": "w", "podGroup": "many", "podGroupReplicaKey": "7"})
    assert (found(member, workload), found(member)) == (("w.many.7", 4), ("w.many.7", None))
    assert found(pod("p", workloadRef={"name": "w", "podGroup": "one"}), workload) is None


@pytest.mark.parametrize(
    ("spec", "marks", "size"),
    [
        ({}, {}, 4),
        ({"parallelism": 9}, {}, 4),
        ({"completions": 40}, {}, None),
        ({"completionMode": "NonIndexed"}, {}, None),
        ({}, {"gpufleet/gang": "False"}, None),
    ],
)
def test_a_job_is_a_gang_if_it_runs_all_its_indexes_at_once(spec, marks, size):
    owner = job("j", pods=4)
    owner["spec"] |= spec
    owner["metadata"]["annotations"] = marks
    assert found(pod_of(owner), owner) == (size and ("j", size))


def test_a_misspelt_opt_out_is_an_error():
    owner = job("j", pods=4, marks={"gpufleet/gang": "nope"})
    with pytest.raises(ValueError, match="Write true or false"):
        found(pod_of(owner), owner)


def test_indexes_that_have_ended_need_no_pod():
    owner = job("j", pods=9) | {"status": {"succeeded": 2, "failedIndexes": "1,4-6"}}
    assert gang_of(PodRequest(pod_of(owner)), related(owner)).ended == 6


@pytest.mark.parametrize(
    ("hard", "size"),
    [({"requests.nvidia.com/gpu": "32"}, 4), ({"requests.nvidia.com/gpu": "31"}, None), ({"pods": "3"}, None)],
)
def test_a_job_whose_pods_a_resource_quota_never_admits_together_is_a_sweep(hard, size):
    owner = job("j", pods=4)
    assert found(pod_of(owner), owner, resource("v1", "ResourceQuota", "q", {"hard": hard})) == (size and ("j", size))


def by_class(operator, *values):
    return {
        "scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": values}]}
    }


@pytest.mark.parametrize(
    ("hard", "scope", "is_gang"),
    [
        ({"limits.memory": "8Gi"}, {}, True),
        ({"limits.memory": "7Gi"}, {}, False),
        ({"memory": "4Gi"}, {}, True),
        ({"nvidia.com/gpu": "1", "limits.nvidia.com/gpu": "1"}, {}, True),  # the API server enforces neither
        ({"pods": "3"}, by_class("In", "low"), False),
        ({"pods": "3"}, by_class("NotIn", "low"), True),
        ({"pods": "3"}, {"scopes": ["NotTerminating", "NotBestEffort"]}, False),
        ({"pods": "3"}, {"scopes": ["Terminating"]}, True),
    ],
)
def test_a_resource_quota_counts_limits_and_only_the_pods_in_its_scope(hard, scope, is_gang):
    raw = pod_of(owner := job("j", pods=4))
    raw["spec"]["priorityClassName"] = "low"
    raw["spec"]["containers"][0]["resources"] = {
        "requests": {"memory": "1Gi"},
        "limits": {"memory": "2Gi", "nvidia.com/gpu": "1"},
    }
    assert bool(found(raw, owner, resource("v1", "ResourceQuota", "q", {"hard": hard} | scope))) == is_gang


def of_jobset(owner, name, index=0):
    first = jobs_of(owner, name)[0]
    return found(pod_of(first, index), owner, first)


def test_a_jobset_is_one_gang_with_or_without_its_object():
    owner = jobset("s", part("driver"), part("workers", 3, 2))
    jobs = jobs_of(owner, "driver") + jobs_of(owner, "workers")
    assert of_jobset(owner, "driver") == of_jobset(owner, "workers") == found(pod_of(jobs[0]), *jobs) == ("s", 7)
    assert found(pod_of(jobs[0]), jobs[0]) == ("s", 4)  # which its one pod cannot fill


def test_jobs_that_start_one_after_another_are_gangs_one_after_another():
    after = [{"name": name, "status": "Complete"} for name in ("dataset", "model")]
    train = jobset("t", part("dataset"), part("model"), part("node", 1, 4, dependsOn=after))
    assert [of_jobset(train, name) for name in ("dataset", "model", "node")] == [("t.dataset", 2)] * 2 + [("t.node", 4)]
    ordered = jobset("s", part("driver"), part("workers", 2, 2), startupPolicy={"startupPolicyOrder": "InOrder"})
    assert (of_jobset(ordered, "driver"), of_jobset(ordered, "workers")) == (("s.driver", 1), ("s.workers", 4))


def test_with_exclusive_placement_each_jobs_first_pod_goes_ahead():
    owner = jobset("s", part("workers", 2, 4))
    owner["metadata"]["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
    assert (of_jobset(owner, "workers", 0), of_jobset(owner, "workers", 1)) == (("s", 2), ("s.followers", 6))


def test_a_pytorch_job_counts_nodes_and_not_processes():
    owner = make.pytorch_job("t", 3)
    worker = make.pytorch_pod(owner, "worker", 2, PET_NNODES="4", WORLD_SIZE="32")
    assert found(worker) == found(worker, owner) == found(make.pytorch_pod(owner, "master", 0), owner) == ("t", 4)
    assert found(make.pytorch_pod(owner, "worker", 0, WORLD_SIZE="4")) == ("t", 4)


def test_an_elastic_pytorch_job_starts_with_its_lowest_ranks():
    owner = make.pytorch_job("t", 4, master=0)
    workers = [make.pytorch_pod(owner, "worker", index, PET_NNODES="2:8") for index in range(4)]
    assert found(workers[0], owner) == ("t", 2)
    assert [places_for(each, owner) for each in workers] == [None, None, 0, 0]


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 5),
        ({"launcherCreationPolicy": "WaitForWorkersReady"}, 4),
        ({"launcher_scheduler": ""}, 4),
        ({"runPolicy": {"schedulingPolicy": {"minAvailable": 3}}}, 3),
    ],
)
def test_an_mpi_job_waits_only_for_a_launcher_that_will_come(options, size):
    owner = make.mpi_job("m", 4, **options)
    assert found(make.mpi_pod(owner, "worker"), owner) == ("m", size)
    assert (found(make.mpi_pod(owner, "launcher"), owner) == ("m", size)) == (size != 4)


@pytest.mark.parametrize(("options", "size"), [({}, 9), ({"autoscaled": True}, 3), ({"head_scheduler": ""}, 8)])
def test_a_ray_cluster_has_the_workers_that_no_autoscaler_decides_on(options, size):
    groups = {"a": {"replicas": 3, "minReplicas": 1, "numOfHosts": 2}, "b": {"replicas": 5, "maxReplicas": 2}}
    owner = make.ray_cluster("r", **options, **groups, c={"replicas": 4, "suspend": True})
    assert found(make.ray_pod(owner, "a"), owner) == ("r", size)
    assert places_for(make.ray_pod(owner, "b"), owner) == (0 if "autoscaled" in options else 2)


def test_a_leader_that_its_workers_wait_for_goes_alone():
    plain, waits = make.leader_worker_set("l", 4), make.leader_worker_set("l", 4, startupPolicy="LeaderReady")
    leader, worker = make.lws_pod(plain, 1, 0), make.lws_pod(plain, 1, 2)
    assert found(leader, plain) == found(worker) == ("l-1", 4)
    assert (found(leader, waits), found(worker, waits)) == (None, ("l-1", 3))
    leader["metadata"]["annotations"][f"{make.LWS}/exclusive-topology"] = "rack"
    assert found(leader) is None


def test_a_resource_of_an_unexpected_shape_makes_no_gang():
    owner = make.ray_cluster("r")
    assert found(make.ray_pod(owner), owner | {"spec": {"workerGroupSpecs": 3}}) is None


def test_a_queue_is_named_on_the_pod_or_on_any_of_its_objects():
    train = resource("trainer.kubeflow.org/v1alpha1", "TrainJob", "t", {}, {QUEUE: "outer"})
    owner = owned(jobset("t", part("node")), train)
    (inner,) = jobs_of(owner, "node")
    assert queue_of(PodRequest(pod_of(inner)), related(train, owner, inner)) == "outer"
    inner["metadata"]["labels"] = {QUEUE: "inner"}
    assert queue_of(PodRequest(pod_of(inner)), related(train, owner, inner)) == "inner"
    member = PodRequest(pod("p", marks={"scheduling.k8s.io/group-name": "g"}))
    groups = (resource("scheduling.volcano.sh/v1beta1", "PodGroup", "g", {"queue": name}) for name in ("q", "default"))
    assert [queue_of(member, related(group)) for group in groups] == ["q", ""]


def test_a_queue_that_is_no_team_counts_against_its_namespace():
    assert [team_of(queue, "a", {"a", "b"}) for queue in ("", "b", "c")] == ["a", "b", "a"]
    assert team_of("c", "a", {"b"}) == "c"
