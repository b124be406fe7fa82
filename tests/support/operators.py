"""Resources of the operators that run gangs, and pods as those operators label them."""

from support.kubernetes import job, pod

JOBSET, LWS, KUBEFLOW = "jobset.sigs.k8s.io", "leaderworkerset.sigs.k8s.io", "training.kubeflow.org"
INDEX = "batch.kubernetes.io/job-completion-index"
QUEUE = "kueue.x-k8s.io/queue-name"


def resource(version, kind, name, spec, labels=()):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": dict(labels)}, "spec": spec}


def template(scheduler="gpufleet"):
    return {"spec": {"schedulerName": scheduler}}


def owned(thing, owner):
    uid = owner["metadata"].setdefault("uid", f"{owner['kind']}-{owner['metadata']['name']}")
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"name": owner["metadata"]["name"], "uid": uid}
    thing["metadata"]["ownerReferences"] = [reference | {"controller": True}]
    return thing


def pod_of(owner, index=0, gpus=8):
    """Of a Job."""
    given = owner["spec"]["template"]["metadata"]
    marks = given["annotations"] | ({INDEX: str(index)} if owner["spec"].get("completionMode") == "Indexed" else {})
    return owned(pod(f"{owner['metadata']['name']}-{index}", gpus, marks=marks, labels=given["labels"]), owner)


def part(name, replicas=1, pods=1, **more):
    return {"name": name, "replicas": replicas, "template": {"spec": job("", pods=pods)["spec"]}, **more}


def jobset(name, *parts, **spec):
    return resource("jobset.x-k8s.io/v1alpha2", "JobSet", name, {"replicatedJobs": list(parts), **spec})


def jobs_of(owner, part_name, gpus=8):
    name, parts = owner["metadata"]["name"], owner["spec"]["replicatedJobs"]
    (own,) = (each for each in parts if each["name"] == part_name)
    labels = {"jobset-name": name, "replicatedjob-name": part_name, "replicatedjob-replicas": own["replicas"]}
    labels["global-replicas"] = sum(each["replicas"] for each in parts)
    labels, pods = (
        {f"{JOBSET}/{key}": str(each) for key, each in labels.items()},
        own["template"]["spec"]["parallelism"],
    )
    return [owned(job(f"{name}-{part_name}-{n}", gpus, pods, labels=labels), owner) for n in range(own["replicas"])]


def pytorch_job(name, workers, master=1, **spec):
    specs = {
        role: {"replicas": n, "template": template()} for role, n in (("Master", master), ("Worker", workers)) if n
    }
    return resource("kubeflow.org/v1", "PyTorchJob", name, {"pytorchReplicaSpecs": specs, **spec})


def pytorch_pod(owner, role, index, **env):
    labels = {f"{KUBEFLOW}/replica-type": role, f"{KUBEFLOW}/replica-index": str(index)}
    made = pod(f"{owner['metadata']['name']}-{role}-{index}", 8, labels=labels)
    made["spec"]["containers"][0]["env"] = [{"name": name, "value": value} for name, value in env.items()]
    return owned(made, owner)


def mpi_job(name, workers, launcher_scheduler="gpufleet", **spec):
    specs = {"Launcher": {"template": template(launcher_scheduler)}}
    specs["Worker"] = {"replicas": workers, "template": template()}
    return resource("kubeflow.org/v2beta1", "MPIJob", name, {"mpiReplicaSpecs": specs, **spec})


def mpi_pod(owner, role, index=0):
    name = owner["metadata"]["name"]
    labels = {"operator-name": "mpi-operator", "job-name": name, "job-role": role}
    labels = {f"{KUBEFLOW}/{key}": value for key, value in labels.items()}
    made = pod(f"{name}-{role}-{index}", 8 * (role == "worker"), labels=labels)
    return owned(made, owner) if role == "worker" else made


def ray_cluster(name, autoscaled=False, head_scheduler="gpufleet", **groups):
    spec = {"headGroupSpec": {"template": template(head_scheduler)}, "enableInTreeAutoscaling": autoscaled}
    spec["workerGroupSpecs"] = [{"groupName": key, "template": template(), **group} for key, group in groups.items()]
    return resource("ray.io/v1", "RayCluster", name, spec)


def ray_pod(owner, group="headgroup", index=0):
    name, kind = owner["metadata"]["name"], "head" if group == "headgroup" else "worker"
    labels = {"ray.io/cluster": name, "ray.io/group": group, "ray.io/node-type": kind}
    return owned(pod(f"{name}-{group}-{index}", 8 * (kind == "worker"), labels=labels), owner)


def leader_worker_set(name, size, **spec):
    spec["leaderWorkerTemplate"] = {"size": size, "workerTemplate": template()}
    return resource("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", name, spec)


def lws_pod(owner, group, index):
    name, size = owner["metadata"]["name"], owner["spec"]["leaderWorkerTemplate"]["size"]
    labels = {f"{LWS}/name": name, f"{LWS}/group-index": str(group), f"{LWS}/worker-index": str(index)}
    return pod(f"{name}-{group}-{index}", 8, marks={f"{LWS}/size": str(size)}, labels=labels)
