"""An MPIJob: its workers, and its launcher unless that is made only once they are ready."""

from gpufleet.translate.kubernetes.gangs.gang import Gang
from gpufleet.translate.kubernetes.gangs.kubeflow import LABEL, least_pods, replicas_by_role
from gpufleet.translate.kubernetes.pods import PodRequest
from gpufleet.translate.kubernetes.related import Kind, Related, controller_of

MPI_JOB = Kind("kubeflow.org", "MPIJob", ("v2beta1", "v1"))


def gang_of(pod: PodRequest, related: Related) -> Gang | None:
    owner, labels = controller_of(pod.raw), pod.annotations
    is_owned = owner.get("kind") == MPI_JOB.name  # the launcher of v2beta1 belongs to a Job
    if not is_owned and labels.get(f"{LABEL}/operator-name") != "mpi-operator":
        return None
    name = owner["name"] if is_owned else labels[f"{LABEL}/job-name"]
    if (job := related.named(MPI_JOB, name)) is None:
        return Gang("mpijob", name, None)
    launches = "launcher" in (labels.get(f"{LABEL}/job-role"), labels.get(f"{LABEL}/replica-type"))
    replicas = replicas_by_role(job["spec"]["mpiReplicaSpecs"], role := "launcher" if launches else "worker")
    size = least_pods(job, replicas)
    workers = size - replicas.get("launcher", 0)
    if job["spec"].get("launcherCreationPolicy") == "WaitForWorkersReady":
        return None if launches else Gang("mpijob", name, max(workers, 1))
    return Gang("mpijob", name, size, role=role, role_size=None if launches else workers)
