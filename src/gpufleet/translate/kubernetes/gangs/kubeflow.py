"""What the jobs of Kubeflow's training operator and of its MPI operator have in common."""

from gpufleet.translate.kubernetes.gangs.gang import count, with_same_scheduler
from gpufleet.translate.kubernetes.objects import Object

LABEL = "training.kubeflow.org"


def replicas_by_role(replica_specs: Object, own: str) -> dict[str, int]:
    """For the roles that have the scheduler of the role `own`. Labels have roles in lower case."""
    specs = {role.lower(): spec for role, spec in replica_specs.items()}
    roles = with_same_scheduler({role: spec.get("template") or {} for role, spec in specs.items()}, own)
    return {role: count(specs[role], "replicas", 1) for role in roles}


def least_pods(job: Object, replicas: dict[str, int]) -> int:
    """All, unless the job says that it can start with fewer."""
    policy, total = (job["spec"].get("runPolicy") or {}).get("schedulingPolicy") or {}, sum(replicas.values())
    return min(count(policy, "minAvailable", total) or total, total)
