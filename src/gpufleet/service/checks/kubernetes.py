"""Checks of a Kubernetes cluster."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress

from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.backends.kubernetes.client.api import Api, StatusError
from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.rights import WATCHED, Purpose, Right
from gpufleet.backends.kubernetes.state.node_cache import NodeCache
from gpufleet.controller.wording import listed
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.service.checks.findings import Finding, failure, logged_warnings, passed, warning
from gpufleet.service.checks.kubernetes_rights import check_rights, granted_namespaces, is_allowed, needed_rights
from gpufleet.service.checks.nodes import check_nodes
from gpufleet.service.checks.site import Site
from gpufleet.translate.kubernetes.gpus import GPU_PRODUCT, gpu_type_of
from gpufleet.translate.kubernetes.nodes import NodeInfo
from gpufleet.translate.kubernetes.objects import Object

_OLDEST = (1, 30)
_SIGNS_OF_A_GPU = ("nvidia.com/gpu.present", "feature.node.kubernetes.io/amd-gpu")  # labels, besides those of types
_TO_ADD_GPUS = (
    "Run the GPU vendor's device plugin or DRA driver there, as NVIDIA's GPU Operator does, and read its log."
)
_TO_ADD_TYPES = f"Run GPU feature discovery, or label each node: kubectl label node NODE {GPU_PRODUCT}=TYPE"
_TO_ADD_LEAVES = "Give every node a label for its leaf switch, and end the backend's `levels` with that label's key."


def check_cluster(site: Site, name: str) -> Iterator[Finding]:
    settings = site.fleet.backends[name].settings
    assert isinstance(settings, KubernetesSection)
    with closing(Api(settings)) as api:
        try:
            yield from _Checks(site, name, settings, api).run()
        except (UnreachableError, RefusedError) as error:
            remedy = "Check the backend's `kubeconfig` and `context`, its credentials, and the route from this host."
            yield failure("reachability", f"The cluster cannot be used: {error}.", remedy)


class _Checks:
    def __init__(self, site: Site, name: str, settings: KubernetesSection, api: Api) -> None:
        self._site, self._name, self._settings, self._api = site, name, settings, api
        self._config = site.fleet.backends[name]

    def run(self) -> Iterator[Finding]:
        version = self._api.get("/version", self._site.timeout)["gitVersion"]
        yield passed("reachability", "The API server answers.")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
            yield failure("versions", f"Kubernetes is {version}.", "Upgrade it to {}.{} or later.".format(*_OLDEST))
        else:
            yield passed("versions", f"Kubernetes is {version}.")
        nodes, faults = NodeCache(self._config.clouds, self._settings.levels, lambda _: False), list[str]()
        if (found := self._list(WATCHED["nodes"])) is not None:
            changes = defaultdict[str, list[Change]](list)
            for kind, items in {"nodes": found, "resourceslices": self._list(WATCHED["resourceslices"])}.items():
                changes[kind] = [Change(raw, False) for raw in items or ()]
            with logged_warnings() as faults:
                nodes.update_nodes(changes, [])
        yield from check_rights(self._api, self._rights(nodes), self._site.timeout)
        if not self._site.shadow:
            yield from self._check_namespaces()
            yield from self._check_lease()
        yield from (warning("labels", fault, _TO_ADD_LEAVES) for fault in faults)
        if found is not None:
            yield from self._check_nodes(nodes)

    def _list(self, path: str) -> list[Object] | None:
        """None if it is not served, or if a right is missing, which has a finding of its own."""
        items, token = list[Object](), ""
        with suppress(StatusError):
            while True:
                page = self._api.get(path, self._site.timeout, limit=500, **{"continue": token})
                items += page["items"]
                if not (token := page["metadata"].get("continue")):
                    return items
        return None

    def _rights(self, nodes: NodeCache) -> list[Right]:
        """Those for kinds that the cluster does not serve are left out."""
        purposes = {Purpose.READ}
        if not self._site.shadow:
            purposes |= {Purpose.SCHEDULE, Purpose.SUBMIT, Purpose.LEAD}
            if self._config.clouds and self._site.fleet.fleet.spending_cap:
                purposes.add(Purpose.DEADLINES)
            if any(plugin.node_lock for host in nodes.hosts.values() for plugin in host.plugins):
                purposes.add(Purpose.HAMI)
        rights, served = list(needed_rights(self._settings, purposes)), set[tuple[str, str]]()
        for group in self._api.get("/apis", self._site.timeout)["groups"]:
            for version in group["versions"] if any(each.group == group["name"] for each in rights) else ():
                kinds = self._api.get(f"/apis/{version['groupVersion']}", self._site.timeout)["resources"]
                served |= {(group["name"], kind["name"]) for kind in kinds}
        return [each for each in rights if not each.group or (each.group, each.resource.partition("/")[0]) in served]

    def _check_namespaces(self) -> Iterator[Finding]:
        if (granted := granted_namespaces(self._settings)) and (found := self._list(WATCHED["namespaces"])):
            for name in sorted(set(granted) - {raw["metadata"]["name"] for raw in found}):
                text = f"The namespace {name}, which the fleet file grants, does not exist."
                command = shlex.join(["kubectl", "create", "namespace", name])
                yield failure("settings", text, "Correct the backend's `namespaces`, or run:", command)

    def _check_lease(self) -> Iterator[Finding]:
        if not self._settings.lease:
            return
        namespace, name = self._settings.lease.split("/")
        try:
            self._api.get(f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}", self._site.timeout)
        except StatusError as error:
            creating = Right(Purpose.LEAD, "create", "coordination.k8s.io", "leases", namespace=namespace)
            if error.status == 404 and not is_allowed(self._api, creating, self._site.timeout):
                text = f"The Lease {namespace}/{name} does not exist, and the account may not create it."
                lease = f"{{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {{name: {name}}}}}"
                command = f"printf '%s\\n' --- '{lease}' | kubectl create --namespace={namespace} -f -"
                yield failure("rights", text, "Correct the backend's `lease`, or run:", command)

    def _check_nodes(self, nodes: NodeCache) -> Iterator[Finding]:
        teams = self._site.fleet.fleet.queues
        reports = nodes.reports(frozenset(key for team in teams for key, _ in team.node_selector))
        self._site.nodes[self._name] = [report.node for report in reports]
        if self._name not in self._config.clouds:
            yield from check_nodes(reports, self._config, _TO_ADD_GPUS, _TO_ADD_TYPES, _TO_ADD_LEAVES)
        if hidden := [name for name, host in nodes.hosts.items() if _hides_its_gpus(host)]:
            yield warning("labels", f"No GPU is advertised by {listed(hidden)}, despite labels of GPUs.", _TO_ADD_GPUS)
        for cloud, hosts in nodes.rented.items():
            if not hosts:
                remedy = (
                    "That is right for a pool at zero. Otherwise correct its `selector`, or its nodes count as owned."
                )
                yield warning("labels", f"No node matches the selector of the cloud {cloud}.", remedy)


def _hides_its_gpus(host: NodeInfo) -> bool:
    is_labelled = gpu_type_of(host.labels) or any(host.labels.get(key) == "true" for key in _SIGNS_OF_A_GPU)
    return bool(is_labelled) and not any(pool.devices for pool in host.pools)
