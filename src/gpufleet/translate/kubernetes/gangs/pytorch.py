"""A PyTorchJob. An elastic one is a gang of the fewest nodes with which it trains."""

import re

from gpufleet.translate.kubernetes.gangs.gang import Gang
from gpufleet.translate.kubernetes.gangs.kubeflow import LABEL, least_pods, replicas_by_role
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import Kind, Related, controller_of

PYTORCH_JOB = Kind("kubeflow.org", "PyTorchJob", ("v1",))
_NODES = re.compile(r"([1-9][0-9]{0,8})(:[0-9]+)?")  # torchrun's --nnodes: a number, or the least and the most


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    owner, labels = controller_of(pod.raw), pod.annotations
    if owner.get("kind") != PYTORCH_JOB.name and labels.get(f"{LABEL}/operator-name") != "pytorchjob-controller":
        return None
    name, role = owner.get("name") or labels[f"{LABEL}/job-name"], labels.get(f"{LABEL}/replica-type", "").lower()
    env = {each["name"]: str(each.get("value")) for c in pod.spec["containers"] for each in c.get("env") or ()}
    job = related.controller(pod.raw)
    # WORLD_SIZE counts pods only in the operator's releases that set no PET_NNODES.
    nodes = _NODES.fullmatch(env.get("PET_NNODES") or ("" if job else env.get("WORLD_SIZE", "")))
    sizes = [int(nodes[1])] if nodes else []
    if job:
        sizes.append(least_pods(job, replicas := replicas_by_role(job["spec"]["pytorchReplicaSpecs"], role)))
    if not sizes:
        return None
    # The others meet at the master or the first worker, so the lowest ranks are the members.
    has_master = "master" in replicas if job else "MASTER_ADDR" in env
    rank = int(labels.get(f"{LABEL}/replica-index", 0)) + (has_master and role == "worker")
    gang = Gang("pytorchjob", name, min(sizes))
    return gang if rank < min(sizes) else gang._replace(role="extra", role_size=0)
