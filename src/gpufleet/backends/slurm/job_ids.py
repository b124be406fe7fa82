"""The Slurm id of each of our jobs: a small file for each, from its submission or start until its end is recorded.

Slurm forgets a job minutes after its end. The stored id keeps such a job from being submitted again, and lets us ask
the accounting database how it ended.
"""

from pathlib import Path
from threading import Lock
from typing import NamedTuple

from gpufleet.backends import durable


class SlurmJobId(NamedTuple):
    id: str
    user: str


class JobIdStore:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, Lock()
        self._by_name = {path.stem: SlurmJobId(**durable.read(path)) for path in folder.glob("*.json")}

    def get(self, name: str) -> SlurmJobId | None:
        return self._by_name.get(name)

    def names(self) -> dict[SlurmJobId, str]:
        with self._lock:
            return {slurm_id: name for name, slurm_id in self._by_name.items()}

    def add(self, name: str, slurm_id: SlurmJobId) -> None:
        """It is on disk when this returns."""
        self._folder.mkdir(parents=True, exist_ok=True)
        durable.write(self._folder / f"{name}.json", slurm_id._asdict())
        with self._lock:
            self._by_name[name] = slurm_id

    def remove(self, name: str) -> None:
        with self._lock:
            if self._by_name.pop(name, None):
                (self._folder / f"{name}.json").unlink(missing_ok=True)
