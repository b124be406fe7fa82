"""A job in Slurm's queue, with its comments parsed, and whether gpufleet manages it."""

from typing import NamedTuple, Self

from gpufleet.backends.slurm.client.squeue import SqueueRow
from gpufleet.backends.slurm.jobs.comments import LEFT_TO_SLURM, AdminComment, CommentOptions, SubmitTag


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
    def is_left_to_slurm(self) -> bool:
        return self.row.admin_comment.endswith(LEFT_TO_SLURM)

    @property
    def is_offered(self) -> bool:
        """It has its user's hold, which was placed for gpufleet to lift."""
        if not self.row.held or self.row.reason != "JobHeldUser" or self.is_left_to_slurm:
            return False
        return self.admin.offered if self.admin else bool(self.comment_options)

    @property
    def is_held_by_us(self) -> bool:
        """Version 0 of the AdminComment, which has no `until`, goes with an administrator's hold of our own."""
        return bool(self.admin and not self.admin.until and self.row.held)

    @property
    def is_deferred(self) -> bool:
        """Its begin time is the one that gpufleet gave it."""
        return bool(self.admin and self.row.eligible == str(self.admin.until))

    @property
    def is_starting(self) -> bool:
        """It has been released onto its nodes, and Slurm has yet to start it."""
        pin = self.admin and self.admin.pin
        return bool(pin and self.row.pending and not self.has_stale_pin)

    @property
    def has_stale_pin(self) -> bool:
        """It is still pinned, though that start is over: it was taken back, or anyone held or requeued the job."""
        pin, row = self.admin and self.admin.pin, self.row
        return bool(pin and row.pending and (row.held or self.is_deferred or int(row.restarts) != pin.run))

    def eligible(self, now: float) -> int:
        """From when its user's `--begin`, and what else is recorded, let it start. 0 is from its submission."""
        admin, row = self.admin, self.row
        recorded = admin.eligible if admin else 0
        requeued = row.restarts != "0" and (not admin or admin.pin)  # the begin time is then Slurm's own delay
        if self.is_deferred or requeued or (admin and not row.pending):
            return recorded
        begin = int(row.eligible) if row.eligible.isdigit() else 0  # which gpufleet has not set
        return begin if begin > now or not row.pending else min(recorded, int(now))
