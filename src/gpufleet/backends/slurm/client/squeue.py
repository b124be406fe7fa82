"""The jobs that Slurm knows, as squeue prints them.

Slurm escapes nothing, so a job's name may hold any separator that is known beforehand. Each call therefore makes
up a new one, which no text that is already in the queue can contain.
"""

import secrets
from typing import NamedTuple

from gpufleet.backends.errors import UnreachableError
from gpufleet.backends.slurm.client.commands import Commands

_UNSET = {"(null)", "N/A"}
_SQUEUE = ("squeue", "--all", "--array", "--local", "--noheader", "--states=all")


class SqueueRow(NamedTuple):
    """One job or task of an array. Values are text, which is blank where Slurm has none."""

    id: str
    state: str
    reason: str = ""
    priority: str = ""
    user: str = ""
    account: str = ""
    name: str = ""
    comment: str = ""
    admin_comment: str = ""
    partition: str = ""
    nodes: str = ""
    submitted: str = ""
    eligible: str = ""
    started: str = ""
    ended: str = ""
    time_limit: str = ""
    restarts: str = "0"
    requeue: str = "1"
    batch: str = "1"
    nice: str = "0"
    exit_code: str = "0"
    tres: str = ""
    max_nodes: str = ""
    tasks: str = ""
    cpus_per_node: str = ""
    memory: str = ""
    per_job: str = ""
    per_node: str = ""
    per_socket: str = ""
    per_task: str = ""
    cpus_per_gpu: str = ""
    memory_per_gpu: str = ""
    sharing: str = ""
    required_nodes: str = ""
    constraint: str = ""
    switches: str = ""
    contiguous: str = ""
    dependency: str = ""
    reservation: str = ""
    licenses: str = ""
    burst_buffer: str = ""
    het_job: str = ""

    @property
    def pending(self) -> bool:
        return self.state in ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")

    @property
    def held(self) -> bool:
        return self.pending and self.priority == "0"

    @property
    def can_requeue(self) -> bool:
        return self.requeue != "0" and self.batch != "0"


# In the order of `SqueueRow`. These text fields have stayed the same while the JSON has changed with each release.
_FIELDS = """
    JobArrayID State Reason PriorityLong UserName Account Name Comment admin_comment Partition NodeList
    SubmitTime EligibleTime StartTime EndTime TimeLimit RestartCnt Requeue BatchFlag Nice exit_code
    tres-alloc MaxNodes NumTasks MinCPUs MinMemory tres-per-job tres-per-node tres-per-socket tres-per-task
    cpus-per-tres mem-per-tres OverSubscribe ReqNodes Feature ReqSwitch Contiguous Dependency Reservation Licenses
    BurstBuffer HetJobID
""".split()  # noqa: SIM905


def read_queue(commands: Commands, *filters: str) -> list[SqueueRow]:
    separator = _new_separator()
    fields = ",".join(f"{field}:0{separator}" for field in _FIELDS)
    records = _records(commands.run(*_SQUEUE, *filters, f"--Format={fields}"), separator, len(_FIELDS))
    return [SqueueRow._make(record) for record in records]


def read_exclusions(commands: Commands) -> dict[str, str]:
    """Each job's `--exclude`, which 22.05 prints only in squeue's other kind of format."""
    separator = _new_separator()
    records = _records(commands.run(*_SQUEUE, f"--format=%i{separator}%x{separator}"), separator, 2)
    return {job: nodes for job, nodes in records if nodes}


def _new_separator() -> str:
    return f"|{secrets.token_urlsafe(9)}|"


def _records(text: str, separator: str, width: int) -> list[list[str]]:
    *values, rest = ("" if value in _UNSET else value for value in text.split(separator))
    if len(values) % width or rest.strip():
        raise UnreachableError("squeue's answer was cut short")
    return [[values[first].strip(), *values[first + 1 : first + width]] for first in range(0, len(values), width)]
