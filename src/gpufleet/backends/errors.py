"""What goes wrong between a user, the driver and a cluster."""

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
    """The cluster gave no answer, so what was asked of it may or may not have happened."""


class RefusedError(Exception):
    """The cluster answered no. `node` is the node that was at fault, if one was."""

    def __init__(self, message: str, node: str = "") -> None:
        super().__init__(message)
        self.node = node
