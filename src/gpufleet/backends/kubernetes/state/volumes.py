"""The nodes that a pod's volumes allow."""

from collections.abc import Iterable

from gpufleet.backends.kubernetes.client.informer import Change
from gpufleet.backends.kubernetes.state.pod import Pod
from gpufleet.translate.kubernetes.objects import Object

_PLACES = ("topology.kubernetes.io/zone", "topology.kubernetes.io/region")


class Volumes:
    def __init__(self) -> None:
        self._objects: dict[tuple[str, str], Object] = {}  # claims by namespace and name; volumes have no namespace

    def update(self, changes: Iterable[Change]) -> bool:
        ordered = sorted(changes, key=lambda change: not change.gone)
        for raw, gone in ordered:
            key = raw["metadata"].get("namespace", ""), raw["metadata"]["name"]
            self._objects.pop(key, None)
            if not gone:
                self._objects[key] = raw
        return bool(ordered)

    def selectors_of(self, pod: Pod) -> list[list[Object]]:
        """Node selectors, of each of which a node must meet a term. `ValueError` says why no node will do."""
        selectors = []
        for name in pod.claims if pod.uid else _existing_claims(pod):
            claim = self._objects.get((pod.namespace, name))
            if claim is None or "deletionTimestamp" in claim["metadata"]:
                raise ValueError(f"there is no volume claim {name}")
            if "ReadWriteOncePod" in (claim["spec"].get("accessModes") or ()):
                raise ValueError(f"gpufleet does not implement ReadWriteOncePod, which the claim {name} has")
            volume = self._objects.get(("", claim["spec"].get("volumeName", "")))
            if volume is None or (claim.get("status") or {}).get("phase") != "Bound":
                raise ValueError(
                    f"the claim {name} has no volume, and gpufleet does not implement WaitForFirstConsumer"
                )
            if required := (volume["spec"].get("nodeAffinity") or {}).get("required"):
                selectors.append(required["nodeSelectorTerms"])
            labels = volume["metadata"].get("labels") or {}
            for key in labels.keys() & _PLACES:  # legacy labels, which restrict only the nodes that have them
                rules = [{"operator": "In", "values": labels[key].split("__")}, {"operator": "DoesNotExist"}]
                selectors.append([{"matchExpressions": [{"key": key, **rule}]} for rule in rules])
        return selectors


def _existing_claims(template: Pod) -> list[str]:
    """An ephemeral volume's claim is made along with its pod."""
    return [name for name in template.claims if not name.startswith("-")]
