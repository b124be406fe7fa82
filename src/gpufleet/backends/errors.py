"""Errors that the backends and the controller raise."""

from gpufleet.model.errors import InputError


class ForbiddenError(InputError):
    """This user may not do that."""


class NoSuchError(InputError):
    """There is no job or node of that name."""


class DiskFullError(InputError):
    """The state cannot be written until space is freed."""


class UnavailableError(Exception):
    """This replica is starting, standing by or stopping. Ask again, or ask the leader."""


class UnreachableError(Exception):
    """The cluster gave no answer, so the request may or may not have taken effect."""


class RefusedError(Exception):
    """The cluster refused the request. `node` is the node that caused that, if one did."""

    def __init__(self, message: str, node: str = "") -> None:
        super().__init__(message)
        self.node = node


class TakenError(RefusedError):
    """Another job has just taken what a start needs. The next report allows for that, so it need not back off."""
