"""A job in Slurm's queue, with its comments parsed, and whether gpufleet manages it."""

from typing import NamedTuple, Self

from gpufleet.backends.slurm.client.squeue import SqueueRow
from gpufleet.backends.slurm.jobs.comments import AdminComment, CommentOptions, SubmitTag


class QueuedJob(NamedTuple):
    """`name` is the controller's name for it. A job that has `admin` has been taken over."""

    name: str
    row: SqueueRow
    admin: AdminComment | None
    comment_options: CommentOptions | None
    submit_tag: SubmitTag | None

    @classmethod
    def of(cls, row: SqueueRow, name: str = "") -> Self:
        return cls(
            name or row.id,
            row,
            AdminComment.of(row.admin_comment),
            CommentOptions.of(row.comment),
            SubmitTag.of(row.comment),
        )

    @property
    def partitions(self) -> str:
        """The partitions that its user named."""
        return self.admin.pin.partition if self.admin and self.admin.pin else self.row.partition

    @property
    def is_held_for_us(self) -> bool:
        """Its user has held it for gpufleet. An administrator's hold must not be released."""
        return bool(self.comment_options and not self.admin and self.row.held and self.row.reason == "JobHeldUser")

    @property
    def has_stale_pin(self) -> bool:
        """It is still pinned, though that start is over: it failed, or the job was requeued by anyone."""
        pin = self.admin and self.admin.pin
        return bool(pin and self.row.pending and (self.row.held or int(self.row.restarts) != pin.run))

    @property
    def needs_admin_hold(self) -> bool:
        """It is ours, but its owner could release it, or Slurm could start it where it likes."""
        if not self.admin or self.admin.pin or not self.row.pending:
            return False
        return not self.row.held or self.row.reason == "JobHeldUser"
