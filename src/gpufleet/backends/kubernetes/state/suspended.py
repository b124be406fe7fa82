"""Jobs that Kueue keeps suspended. They have no pods yet, but they are the queue that shadow mode compares with."""

from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.jobs import COMPLETION_INDEX, job_ending, size_of
from gpufleet.translate.kubernetes.objects import Object, annotations_of
from gpufleet.translate.kubernetes.pods import KUEUE_QUEUE
from gpufleet.translate.kubernetes.related import Related


def waits_in_kueue(job: Object, related: Related) -> bool:
    queued = any(KUEUE_QUEUE in annotations_of(each) for each in related.with_controllers(job))
    return bool(job["spec"].get("suspend")) and queued and not job_ending(job)


def future_pods(job: Object) -> list[Pod]:
    """Those that the Job will create once it is resumed."""
    template, own = job["spec"]["template"], job["metadata"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": own["name"], "uid": own["uid"], "controller": True}
    shared = {**(template.get("metadata") or {}), "ownerReferences": [owner]}
    shared |= {key: own[key] for key in ("namespace", "creationTimestamp")}
    pods = []
    for index in range(size_of(job)):
        metadata = shared | {"name": f"{own['name']}-{index}", "uid": f"{own['uid']}-{index}"}
        if job["spec"].get("completionMode") == "Indexed":
            metadata["annotations"] = {**(shared.get("annotations") or {}), COMPLETION_INDEX: str(index)}
        pods.append(Pod({"metadata": metadata, "spec": template["spec"], "status": {}}))
    return pods
