"""Checks that a set of pods can all be evicted. A dry run judges each pod as if it were the only one."""

from collections.abc import Mapping, Sequence

from gpufleet.backends.errors import RefusedError
from gpufleet.backends.kubernetes.client.api import Api
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.backends.kubernetes.state.restarts import job_survives
from gpufleet.translate.kubernetes.objects import Object
from gpufleet.translate.kubernetes.selectors import selects


def check_budgets(api: Api, pods: Sequence[Pod], others: Sequence[Pod] = ()) -> None:
    """Raise `RefusedError` if a disruption budget of `pods` does not cover them together with the `others`."""
    ready = [pod for pod in (*pods, *others) if pod.is_ready]  # only these use up a budget
    if len(ready) < 2:
        return
    for namespace in {pod.namespace for pod in pods}:
        for budget in api.get(f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets")["items"]:
            selector, allowed = budget["spec"].get("selector"), budget["status"]["disruptionsAllowed"]
            covered = [pod for pod in ready if pod.namespace == namespace and selects(selector, pod.labels)]
            if len(covered) > allowed and covered[0] in pods:
                name = f"{namespace}/{budget['metadata']['name']}"
                raise RefusedError(f"the disruption budget {name} lets {allowed} pods go, and {len(covered)} must")


def check_retries(jobs: Mapping[str, Object], pods: Sequence[Pod], others: Sequence[Pod] = ()) -> None:
    """Raise `RefusedError` if evicting `pods` together with the `others` would fail a Job. `jobs` are by uid."""
    for uid in jobs.keys() & {pod.controller.get("uid") for pod in pods}:
        evicted = [pod for pod in (*pods, *others) if pod.controller.get("uid") == uid]
        if not job_survives(jobs[uid], evicted, evicted=True):
            raise RefusedError(
                f"an eviction would fail the Job {jobs[uid]['metadata']['name']}. "
                "Give it a podFailurePolicy that ignores DisruptionTarget, or a higher backoffLimit"
            )
