"""Who may act on a state folder."""

import fcntl
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO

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
        self._file: IO[str] | None = None

    def win(self, closing: threading.Event) -> bool:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            file = (self._folder / "lock").open("a")
        except OSError as error:
            raise InputError(
                f"{self._folder} cannot be used: {error.strerror}. Choose another --state folder."
            ) from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            file.close()
            raise InputError(
                f"Another service is using {self._folder}. Stop it, or choose another --state folder."
            ) from None
        self._file = file
        return True

    def leading(self) -> bool:
        return self._file is not None

    def resign(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
