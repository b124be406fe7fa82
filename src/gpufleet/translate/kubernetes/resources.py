"""How much of each resource a pod holds, as kube-scheduler counts it."""

from collections import Counter
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from gpufleet.translate.kubernetes.objects import Object, parse_quantity

_RESIZABLE = ("cpu", "memory")

_Quantities = tuple[tuple[str, str], ...]


class _Container(NamedTuple):
    """It holds the most of its `amounts`: what it asks for and, while it is resized, what it was granted and has."""

    amounts: tuple[_Quantities, ...]
    is_sidecar: bool


def resources_of(pod: Object) -> Mapping[str, Fraction]:
    """Zeros are left out."""
    spec, status = pod.get("spec") or {}, pod.get("status") or {}
    every = (*(status.get("containerStatuses") or ()), *(status.get("initContainerStatuses") or ()))
    statuses = {each.get("name"): each for each in every if each.get("resources")}
    conditions = (status.get("conditions") or ()) if statuses else ()
    is_refused = any(each["type"] == "PodResizePending" and each.get("reason") == "Infeasible" for each in conditions)
    init, main = (
        tuple([_container(each, statuses.get(each.get("name")), is_refused) for each in spec.get(key) or ()])
        for key in ("initContainers", "containers")
    )
    return _total(init, main, _items((spec.get("resources") or {}).get("requests")), _items(spec.get("overhead")))


def _container(container: Object, status: Object | None, resize_is_refused: bool) -> _Container:
    """A limit with no request is the request. The API server fills that in for pods, but not for templates."""
    resources = container.get("resources") or {}
    asked = (resources.get("limits") or {}) | (resources.get("requests") or {})
    if status and resize_is_refused:
        asked = {name: amount for name, amount in asked.items() if name not in _RESIZABLE}
    amounts = (asked, status["resources"].get("requests"), status.get("allocatedResources")) if status else (asked,)
    return _Container(tuple(map(_items, amounts)), container.get("restartPolicy") == "Always")


@lru_cache(maxsize=4096)  # exact sums are slow, and most pods are like many others
def _total(
    init: tuple[_Container, ...], main: tuple[_Container, ...], whole_pod: _Quantities, overhead: _Quantities
) -> Mapping[str, Fraction]:
    sidecars: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in init:
        starting |= sidecars + _held_by(container)
        if container.is_sidecar:
            sidecars += _held_by(container)
    total = starting | sum(map(_held_by, main), sidecars)
    for name, amount in _parsed(whole_pod).items():
        total[name] = amount  # only CPU, memory and huge pages can be set for the whole pod
    return {name: Fraction(amount) for name, amount in (total + _parsed(overhead)).items()}


def _held_by(container: _Container) -> Counter[str]:
    held: Counter[str] = Counter()
    for each in container.amounts:
        held |= _parsed(each)
    return held


def _items(quantities: Object | None) -> _Quantities:
    return tuple(quantities.items()) if quantities else ()


def _parsed(quantities: _Quantities) -> Counter[str]:
    amounts: dict[str, Any] = {name: parse_quantity(value) for name, value in quantities}
    return Counter(amounts)
