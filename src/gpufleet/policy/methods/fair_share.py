"""Fair share by recent use."""

import math
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt

from gpufleet.model.units import DAY, GPU, HOUR
from gpufleet.policy.queue import Entry
from gpufleet.policy.stage import Share
from gpufleet.policy.state import State


@dataclass(slots=True)
class _Account:
    gpu_hours: float = 0.0
    gpus: float = 0.0
    as_of: float = 0.0


@dataclass
class RecentUse(Share):
    """Teams that have used least, for their weight, go first. Use fades by half every `half_life` seconds.

    Teams whose use differs by less than the factor `tolerance` may stand level, and then the order decides.
    """

    half_life: Annotated[float, Gt(0)] = DAY
    tolerance: Annotated[float, Gt(1)] = 1.25

    def attach(self, state: State) -> None:
        super().attach(state)
        self._weights = {team.name: team.weight for team in state.fleet.teams}
        self._accounts: dict[str, _Account] = {}

    def standing(self, entry: Entry) -> float:
        used = self._settled(entry).gpu_hours / self._weights.get(entry.job.owner, 1.0)
        return math.floor(math.log1p(used) / math.log(self.tolerance))

    def on_start(self, entry: Entry) -> None:
        self._settled(entry).gpus += entry.job.request.gpus / GPU

    def on_leave(self, entry: Entry) -> None:
        account = self._settled(entry)
        account.gpus = max(0.0, account.gpus - entry.job.request.gpus / GPU)

    def _settled(self, entry: Entry) -> _Account:
        account, now = self._accounts.setdefault(entry.job.owner, _Account(as_of=self.state.now)), self.state.now
        if account.as_of < now:
            kept = 0.5 ** ((now - account.as_of) / self.half_life)
            steady = account.gpus * self.half_life / math.log(2) / HOUR  # where use settles if it goes on for ever
            account.gpu_hours, account.as_of = account.gpu_hours * kept + steady * (1 - kept), now
        return account
