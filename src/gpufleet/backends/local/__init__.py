"""The local backend: real commands on the GPUs of the machine that the service runs on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpufleet.backends.local.backend import LocalBackend
else:

    def __getattr__(name: str) -> object:
        """Imported on first use, so that each job's supervisor stays small."""
        if name != "LocalBackend":
            raise AttributeError(name)
        from gpufleet.backends.local.backend import LocalBackend

        return LocalBackend


__all__ = ["LocalBackend"]
