"""Informers for the kinds that only some clusters define. Each starts once the API server lists its version."""

from collections.abc import Callable, Sequence

from gpufleet.backends.kubernetes.client.api import Api
from gpufleet.backends.kubernetes.client.informer import Informer
from gpufleet.translate.kubernetes.related import Kind


class CustomKinds:
    def __init__(self, api: Api, kinds: Sequence[Kind], informer_for: Callable[[str], Informer]) -> None:
        self.informers: dict[Kind, Informer] = {}
        self._api, self._kinds, self._informer_for = api, kinds, informer_for
        self._versions: dict[Kind, str] = {}

    def discover(self, timeout: float) -> None:
        served = {
            each["groupVersion"] for group in self._api.get("/apis", timeout)["groups"] for each in group["versions"]
        }
        for kind in self._kinds:
            version = next((each for each in kind.versions if f"{kind.group}/{each}" in served), None)
            if version is None or version == self._versions.get(kind):
                continue
            self._versions[kind], path = version, f"/apis/{kind.group}/{version}/{kind.plural}"
            if kind in self.informers:  # the cluster or the operator was upgraded
                self.informers[kind].move_to(path)
            else:
                self.informers[kind] = self._informer_for(path)
                self.informers[kind].start()
