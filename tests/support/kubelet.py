"""Stands in for every node's kubelet, and is the referee: it sees each bind in order, and counts what nodes hold."""

import json
import re
import threading
import time
from collections import Counter
from contextlib import suppress

import urllib3

from support.kubernetes import ApiError, holds_a_node


def _is_counted(resource):
    """The memory and cores of a shared GPU are the device plugin's business."""
    return "/" in resource and not re.search("gpumem|gpucores|vgpu-memory|vgpu-cores", resource)


class Kubelet:
    """While `prompt`, it ends pods that are being deleted. `bound` has each pod as it was bound, and when."""

    def __init__(self, kube):
        self.kube, self.prompt = kube, True
        self.pods, self.bound, self.overbooked = {}, {}, []
        self._room, self._closing = {}, threading.Event()
        self._threads = [threading.Thread(target=job) for job in (self._follow, self._end_pods)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        self._closing.set()
        for thread in self._threads:
            thread.join()
        assert kind or not self.overbooked

    def running(self):
        return [pod for pod in list(self.pods.values()) if holds_a_node(pod)]

    def _follow(self):
        version = None
        while not self._closing.is_set():
            try:
                version = self._watch(version or self._list())
            except (ApiError, urllib3.exceptions.HTTPError):
                version = None
                time.sleep(0.2)

    def _list(self):
        listing = self.kube.call("GET", "/api/v1/pods")
        self.pods = {pod["metadata"]["uid"]: pod for pod in listing["items"]}
        for pod in listing["items"]:
            self._see(pod)
        return listing["metadata"]["resourceVersion"]

    def _watch(self, version):
        path = f"/api/v1/pods?watch=true&timeoutSeconds=1&resourceVersion={version}"
        with self.kube.request("GET", path, preload_content=False, timeout=5) as response:
            for event in map(json.loads, response):
                if event["type"] == "ERROR":
                    return None
                pod = event["object"]
                self.pods[pod["metadata"]["uid"]], version = pod, pod["metadata"]["resourceVersion"]
                self._see(pod)
                if event["type"] == "DELETED":
                    del self.pods[pod["metadata"]["uid"]]
        return version

    def _see(self, pod):
        node, uid = pod["spec"].get("nodeName"), pod["metadata"]["uid"]
        if not node or uid in self.bound:
            return
        held = Counter()
        for other in self.running():
            if other["spec"]["nodeName"] == node:
                limits = other["spec"]["containers"][0]["resources"].get("limits", {})
                held.update({name: int(amount) for name, amount in limits.items() if _is_counted(name)})
        if node not in self._room:
            self._room[node] = self.kube.call("GET", f"/api/v1/nodes/{node}")["status"]["allocatable"]
        self.overbooked += [(node, name) for name in held if held[name] > int(self._room[node].get(name, 0))]
        self.bound[uid] = pod, time.monotonic()

    def _end_pods(self):
        while not self._closing.wait(0.05):
            for pod in list(self.pods.values()):
                if self.prompt and pod["metadata"].get("deletionGracePeriodSeconds"):
                    with suppress(ApiError):
                        self.kube.finish(pod, "Failed")
                        self.kube.remove(pod)
