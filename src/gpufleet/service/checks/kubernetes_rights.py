"""Asks the API server which of the backend's rights the account lacks. An access review stores nothing."""

import hashlib
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gpufleet.backends.kubernetes.client.api import Api, StatusError
from gpufleet.backends.kubernetes.rights import Purpose, Right, all_rights
from gpufleet.formats.backends.kubernetes import KubernetesSection
from gpufleet.service.checks.findings import Finding, failure, passed

_REVIEWS_AT_ONCE = 8
_WITHOUT = {
    Purpose.READ: "the cluster counts as not answering",
    Purpose.SCHEDULE: "pods cannot be started or stopped",
    Purpose.DEADLINES: "rented pods get no deadline, and the cap does not hold while the service is down",
    Purpose.HAMI: "no share can be placed on HAMi's nodes",
    Purpose.SUBMIT: "`gpufleet submit` is refused",
    Purpose.LEAD: "no replica can lead",
}
# These rights are too wide without the admission policies that come with them, so no command grants them alone.
_CHART_VALUES = {Purpose.DEADLINES: "rbac.deadlines", Purpose.HAMI: "rbac.hami"}


def needed_rights(settings: KubernetesSection, purposes: Collection[Purpose]) -> Iterator[Right]:
    for right in (each for each in all_rights() if each.purpose in purposes):
        if right.purpose is Purpose.SUBMIT:
            yield from (right._replace(namespace=name) for name in granted_namespaces(settings))
        elif right.purpose is not Purpose.LEAD:
            yield right
        elif settings.lease:
            namespace, name = settings.lease.split("/")
            yield right._replace(name=name, namespace=namespace)


def granted_namespaces(settings: KubernetesSection) -> list[str]:
    return sorted({name for names in settings.namespaces.values() for name in names})


def check_rights(api: Api, rights: Sequence[Right], timeout: float) -> Iterator[Finding]:
    user, missing = _user_of(api, timeout), defaultdict[Purpose, list[Right]](list)
    with ThreadPoolExecutor(_REVIEWS_AT_ONCE) as pool:
        for right, allowed in zip(rights, pool.map(lambda each: is_allowed(api, each, timeout), rights), strict=True):
            if not allowed:
                missing[right.purpose].append(right)
    if not missing:
        yield passed("rights", f"{user} has all {len(rights)} rights that the service needs here.")
    for purpose, lacking in missing.items():
        rules = _rules(lacking)
        what = "; ".join(
            f"{', '.join(verbs)} {', '.join(resources)}{name and f' named {name}'}{namespace and f' in {namespace}'}"
            for (verbs, name, namespace), resources in rules.items()
        )
        text = f"{user} may not {what}. So {_WITHOUT[purpose]}."
        if value := _CHART_VALUES.get(purpose):
            yield failure("rights", text, f"Upgrade the chart with --set {value}=true, or apply deploy/rbac.yaml.")
        else:
            commands = (each for rule, resources in rules.items() for each in _granting(user, resources, *rule))
            remedy = "Upgrade the chart in deploy/chart, or as an administrator of the cluster run:"
            yield failure("rights", text, remedy, *commands)


def is_allowed(api: Api, right: Right, timeout: float) -> bool:
    resource, _, subresource = right.resource.partition("/")
    attributes = {"verb": right.verb, "group": right.group, "resource": resource, "subresource": subresource}
    review = {"spec": {"resourceAttributes": attributes | {"name": right.name, "namespace": right.namespace}}}
    answer = api.change("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review, timeout)
    return bool(answer["status"]["allowed"])


def _user_of(api: Api, timeout: float) -> str:
    with suppress(StatusError):  # before Kubernetes 1.28
        answer = api.change("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}, timeout)
        return str(answer["status"]["userInfo"]["username"])
    return "USER"


def _rules(rights: Sequence[Right]) -> dict[tuple[tuple[str, ...], str, str], list[str]]:
    """The resources, as kubectl names them, that have the same verbs, name and namespace."""
    verbs, rules = defaultdict(list), defaultdict(list)
    for right in rights:
        resource, slash, subresource = right.resource.partition("/")
        qualified = f"{resource}{right.group and '.'}{right.group}{slash}{subresource}"
        verbs[qualified, right.name, right.namespace].append(right.verb)
    for (qualified, name, namespace), its in verbs.items():
        rules[tuple(its), name, namespace].append(qualified)
    return rules


def _granting(user: str, resources: Sequence[str], verbs: Sequence[str], name: str, namespace: str) -> Iterator[str]:
    """Each grant gets a role of its own, so that it never meets one that exists."""
    rule = [f"--verb={','.join(verbs)}", f"--resource={','.join(resources)}", *[f"--resource-name={name}"] * bool(name)]
    role = f"gpufleet-{hashlib.sha256(repr((user, rule)).encode()).hexdigest()[:8]}"
    kind, scope = ("role", [f"--namespace={namespace}"]) if namespace else ("clusterrole", [])
    yield shlex.join(["kubectl", "create", kind, role, *scope, *rule])
    yield shlex.join(["kubectl", "create", f"{kind}binding", role, *scope, f"--{kind}={role}", f"--user={user}"])
