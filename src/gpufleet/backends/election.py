"""Who may act on a state folder."""

import threading
from abc import ABC, abstractmethod
from pathlib import Path

from filelock import FileLock, Timeout

from gpufleet.model.errors import InputError


class Election(ABC):
    contested = True
    """Whether `win` may take long."""

    @abstractmethod
    def win(self, closing: threading.Event) -> bool:
        """Wait to lead. False if `closing` came first."""

    @abstractmethod
    def leading(self) -> bool:
        """Cheap, and for any thread. Once lost, the lead never comes back to this process."""

    @abstractmethod
    def resign(self) -> None: ...


class FolderLock(Election):
    """For a service with no standby. The kernel lets go of the lock when the process dies, however it does."""

    contested = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = FileLock(folder / "lock", timeout=0, mode=0o600, thread_local=False, fallback_to_soft=False)

    def win(self, closing: threading.Event) -> bool:
        advice = "choose another --state folder."
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"Another service is using {self._folder}. Stop it, or {advice}") from None
        except OSError as error:
            raise InputError(f"{self._folder} cannot be used: {error.strerror}. {advice.capitalize()}") from None
        return True

    def leading(self) -> bool:
        return self._lock.is_locked

    def resign(self) -> None:
        self._lock.release()
