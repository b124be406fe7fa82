"""Whose a job in the queue is."""

from typing import NamedTuple, Self

from gpufleet.backends.slurm.marks import Delivery, Mark, Wishes
from gpufleet.backends.slurm.queue import Row


class Standing(NamedTuple):
    """`name` is the one that the driver knows it by. With a `mark` it has been taken over."""

    name: str
    row: Row
    mark: Mark | None
    wishes: Wishes | None
    delivery: Delivery | None

    @classmethod
    def of(cls, row: Row, name: str = "") -> Self:
        return cls(name or row.id, row, Mark.of(row.admin_comment), Wishes.of(row.comment), Delivery.of(row.comment))

    @property
    def partitions(self) -> str:
        """Those that its user named."""
        return self.mark.pin.partition if self.mark and self.mark.pin else self.row.partition

    @property
    def is_offered(self) -> bool:
        """Its user has held it for us. A hold that an administrator set is not ours to lift."""
        return bool(self.wishes and not self.mark and self.row.held and self.row.reason == "JobHeldUser")

    @property
    def is_adrift(self) -> bool:
        """It is still pinned, though that start is over: it failed, or the job was requeued by anyone."""
        pin = self.mark and self.mark.pin
        return bool(pin and self.row.pending and (self.row.held or int(self.row.restarts) != pin.run))

    @property
    def is_loose(self) -> bool:
        """It is ours, but its owner could release it, or Slurm could start it where it likes."""
        if not self.mark or self.mark.pin or not self.row.pending:
            return False
        return not self.row.held or self.row.reason == "JobHeldUser"
