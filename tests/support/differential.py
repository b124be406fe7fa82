"""Gives the same cases to gpufleet and to the real kube-scheduler, each on its own copy of the case's nodes.

gpufleet goes first. Where it has placed the pod, kube-scheduler's copy is pinned to that node, and must be placed too.
Where it has not, kube-scheduler may use any node, and must find none.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import gpufleet

from support.kubernetes import own_path
from support.random_pods import Case
from support.serving import backend_of, until

_SELECTED_NODE = "volume.kubernetes.io/selected-node"


class Outcome(NamedTuple):
    """The number of the pod's node, or why it has none."""

    node: int | None
    why: str = ""


class Comparison(NamedTuple):
    seed: int
    features: set[str]
    ours: Outcome
    theirs: Outcome

    @property
    def agrees(self):
        return self.ours.node == self.theirs.node


def compare(kube, seeds):
    """On an empty cluster, in which nothing ends the pods that are being deleted."""
    ours = [Case(seed, f"g{seed}", "gpufleet") for seed in seeds]
    theirs = [Case(seed, f"k{seed}", "default-scheduler") for seed in seeds]
    with TemporaryDirectory() as scratch:
        _set_up(kube, ours)
        fleet = Path(scratch, "fleet.yaml")
        fleet.write_text(json.dumps({"clusters": [{"name": "k", "backend": backend_of(kube)}]}))
        with gpufleet.serve(fleet, state=Path(scratch, "state"), port=0):
            our_outcomes = _until(lambda: _outcomes(kube, ours))
        for case, outcome in zip(theirs, our_outcomes, strict=True):
            if outcome.node is not None:
                case.pin(outcome.node)
        _set_up(kube, theirs)
        with kube.stock_scheduler():
            their_outcomes = _until(lambda: _outcomes(kube, theirs))
    rows = zip(seeds, ours, our_outcomes, their_outcomes, strict=True)
    return [Comparison(seed, case.features, *outcomes) for seed, case, *outcomes in rows]


def _until(condition):
    """It asks seldom, since each time lists many objects."""
    return until(lambda: condition() or time.sleep(0.5), deadline=300)


def _set_up(kube, cases):
    def create(case):
        kube.create(*case.nodes, *case.objects, *case.neighbours, case.probe)
        for pod in case.leaving:
            kube.call("DELETE", own_path(pod), {"gracePeriodSeconds": 3600})
        for (namespace, name), status in case.resized.items():
            kube.call("PATCH", f"/api/v1/namespaces/{namespace}/pods/{name}/status", {"status": status})

    def is_settled():
        """The controllers have seen every volume, and have made the claims of the ephemeral ones."""
        claims = {each["metadata"]["name"]: each for each in kube.items("/api/v1/persistentvolumeclaims")}
        volumes = [volume for case in cases for volume in case.probe["spec"].get("volumes", ())]
        ephemeral = {f"{case.prefix}-probe-scratch" for case in cases if "ephemeral volume" in case.features}
        return not volumes or (
            ephemeral <= claims.keys()
            and all(each["status"]["phase"] == "Bound" for each in claims.values() if "volumeName" in each["spec"])
            and all(each["status"]["phase"] != "Pending" for each in kube.items("/api/v1/persistentvolumes"))
        )

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(create, cases))
    _until(is_settled)


def _outcomes(kube, cases):
    """None until every pod has one. No provisioner runs, so a claim's selected node stands for its pod's."""
    pods = {each["metadata"]["name"]: each for each in kube.items("/api/v1/pods?labelSelector=probe")}
    selected = {
        each["metadata"]["name"].partition("-")[0]: node
        for each in kube.items("/api/v1/persistentvolumeclaims")
        if (node := each["metadata"].get("annotations", {}).get(_SELECTED_NODE))
    }
    outcomes = []
    for case in cases:
        pod = pods[case.probe["metadata"]["name"]]
        if node := pod["spec"].get("nodeName") or selected.get(case.prefix):
            outcomes.append(Outcome(int(node.rpartition("-n")[2])))
        elif conditions := pod["status"].get("conditions"):
            outcomes.append(Outcome(None, conditions[0]["message"]))
        else:
            return None
    return outcomes
