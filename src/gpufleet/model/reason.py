"""Why a job waits, was turned away or was stopped: a value with its numbers, and its sentence."""

from enum import StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    # The job can never run.
    NO_SUCH_CLUSTER = "no-such-cluster"
    NO_SUCH_GPU = "no-such-gpu"
    NO_USABLE_GPU = "no-usable-gpu"
    TOO_FEW_OF_ONE_TYPE = "too-few-of-one-type"
    NO_SUCH_NODE = "no-such-node"
    TOO_MANY_GPUS = "too-many-gpus"
    WORKER_TOO_LARGE = "worker-too-large"
    TOO_MANY_CPUS = "too-many-cpus"
    TOO_MUCH_MEMORY = "too-much-memory"
    OVER_TEAM_LIMIT = "over-team-limit"
    OVER_WEIGHTED_LIMIT = "over-weighted-limit"
    OVER_GPU_HOUR_BUDGET = "over-gpu-hour-budget"
    OVER_MONEY_BUDGET = "over-money-budget"
    NO_TIME_LIMIT = "no-time-limit"
    OVER_SITE_LIMIT = "over-site-limit"
    NOT_PERMITTED = "not-permitted"
    NO_SUCH_NETWORK = "no-such-network"
    NO_SUCH_DOMAIN = "no-such-domain"
    NO_SUCH_LEVEL = "no-such-level"
    NO_SUCH_TOPOLOGY = "no-such-topology"
    GOAL_NOT_MET = "goal-not-met"
    # The job waits.
    CAPACITY = "capacity"
    FRAGMENTATION = "fragmentation"
    CPU_OR_MEMORY = "cpu-or-memory"
    NETWORK = "network-fragmentation"
    NETWORK_DOWN = "network-down"
    TOPOLOGY = "topology"
    AFFINITY = "affinity"
    ANTI_AFFINITY = "anti-affinity"
    SPREAD = "spread"
    IN_USE = "in-use"
    NODE_LIMIT = "node-limit"
    BEHIND = "behind"
    RESERVED = "reserved"
    TEAM_LIMIT = "team-limit"
    WEIGHTED_LIMIT = "weighted-limit"
    QOS_LIMIT = "qos-limit"
    ASSOCIATION_LIMIT = "association-limit"
    ARRAY_LIMIT = "array-limit"
    DEPENDENCY = "dependency"
    DRAINING = "draining"
    NEXT_SAVE = "next-save"
    FASTER_GPU = "faster-gpu"
    NEXT_ROUND = "next-round"
    CLOUD_FULL = "cloud-full"
    SPENDING_CAP = "spending-cap"
    GPU_HOUR_BUDGET = "gpu-hour-budget"
    MONEY_BUDGET = "money-budget"
    BUDGET_HELD = "budget-held"
    # The job was stopped or moved.
    OUTRANKED = "outranked"
    PRIORITY = "priority"
    RECLAIMED = "reclaimed"
    MAKING_ROOM = "making-room"
    DEFRAGMENTATION = "defragmentation"
    OWN_GPU = "own-gpu"
    BETTER_GPU = "better-gpu"
    GAINS_MORE = "gains-more"
    ROUND_ENDED = "round-ended"
    NODE_FAILED = "node-failed"
    LINK_FAILED = "link-failed"
    INTERRUPTED = "interrupted"
    LEASE_ENDED = "lease-ended"
    BUDGET_SPENT = "budget-spent"
    TERM_ENDED = "term-ended"
    PROBE_ENDED = "probe-ended"
    CHEAPER_TO_WAIT = "cheaper-to-wait"
    CAME_HOME = "came-home"


BUDGET_WAITS = (Cause.GPU_HOUR_BUDGET, Cause.MONEY_BUDGET, Cause.BUDGET_HELD)

_SENTENCES = {
    Cause.NO_SUCH_CLUSTER: "can never fit: the fleet has no cluster named '{other}'",
    Cause.NO_SUCH_GPU: "can never fit: no cluster that it may use has GPUs of type '{other}'",
    Cause.NO_USABLE_GPU: "can never run: its throughput is 0 on every type of GPU that it may use ({other})",
    Cause.TOO_FEW_OF_ONE_TYPE: "can never fit: a run uses one type of GPU, and no one type has room for its {needs:g}",
    Cause.NO_SUCH_NODE: "can never fit: no node meets its constraints",
    Cause.TOO_MANY_GPUS: "can never fit: it needs {needs:g} GPUs, and no cluster that it may use has room for that "
    "(the largest has {has:g})",
    Cause.WORKER_TOO_LARGE: "can never fit: each worker needs {needs:g} GPUs, and the largest node has {has:g}",
    Cause.TOO_MANY_CPUS: "can never fit: it needs {needs:g} CPUs with its GPUs, and nodes have at most {has:g} each",
    Cause.TOO_MUCH_MEMORY: "can never fit: it needs {needs:g} GiB of memory with its GPUs, and nodes have at most "
    "{has:g} each",
    Cause.OVER_TEAM_LIMIT: "can never fit: it needs {needs:g} GPUs, and team {other} may hold at most {has:g}",
    Cause.OVER_WEIGHTED_LIMIT: "can never fit: by the weight of their type its GPUs count as {needs:g}, and team "
    "{other} may hold at most {has:g}",
    Cause.OVER_GPU_HOUR_BUDGET: "can never start: it must commit {needs:,.2f} GPU-hours in one period, which is more "
    "than {other}",
    Cause.OVER_MONEY_BUDGET: "can never start: it must commit {needs:,.2f} in one period, which is more than {other}",
    Cause.NO_TIME_LIMIT: "can never start: team {other} has a budget, so it needs a time limit, or else must be "
    "checkpointable and able to restart, unless the budget has stop_any_job",
    Cause.OVER_SITE_LIMIT: "can never start: {other} is {has:.10g}, and it asks for {needs:.10g}",
    Cause.NOT_PERMITTED: "can never start: {other}",
    Cause.NO_SUCH_NETWORK: "can never fit: no cluster that it may use can give {needs:g} GPUs {other}",
    Cause.NO_SUCH_DOMAIN: "can never fit: its tasks must be in one {other}, and none has room for them",
    Cause.GOAL_NOT_MET: "can never start: {other}",
    Cause.NO_SUCH_LEVEL: "can never fit: no node that it may use has the topology level '{other}'",
    Cause.NO_SUCH_TOPOLOGY: "can never fit: no cluster that it may use has room for it {other}",
    Cause.CAPACITY: "too few GPUs are free: it needs {needs:g}, and could have {has:g}",
    Cause.FRAGMENTATION: "fragmentation: it needs {needs:g} GPUs and {has:g} are free, but not together",
    Cause.CPU_OR_MEMORY: "GPUs are free, but their nodes lack the CPUs or memory",
    Cause.NETWORK: "network fragmentation: its {needs:g} GPUs are free, but not on one leaf or with free links between",
    Cause.NETWORK_DOWN: "its {needs:g} GPUs are free, but a failed switch or link cuts some of their nodes off",
    Cause.TOPOLOGY: "topology: it needs {needs:g} GPUs and {has:g} are free, but not {other}",
    Cause.AFFINITY: "pod affinity: there is no room in a {other} with the pods that it must be near",
    Cause.ANTI_AFFINITY: "pod anti-affinity: there is no room in a {other} without the pods that it must avoid",
    Cause.SPREAD: "topology spread: there is no room in a {other} that keeps the skew within its limit",
    Cause.IN_USE: "the {other} is in use wherever there is room",
    Cause.NODE_LIMIT: "the nodes with room have run out of {other}",
    Cause.BEHIND: "it is behind job {other}, which cannot start",
    Cause.RESERVED: "the GPUs that it would fit are reserved for job {other}",
    Cause.TEAM_LIMIT: "{needs:g} more GPUs would take team {other} past its limit of {has:g}",
    Cause.WEIGHTED_LIMIT: "by the weight of their type its GPUs count as {needs:g}, which would take team {other} past "
    "its limit of {has:g}",
    Cause.DEPENDENCY: "it depends on job {other}, which has not ended",
    Cause.QOS_LIMIT: "{other} is {has:.10g}, which leaves no room for its {needs:.10g}",
    Cause.ASSOCIATION_LIMIT: "{other} is {has:.10g}, which leaves no room for its {needs:.10g}",
    Cause.ARRAY_LIMIT: "array {other} may run {has:g} tasks at once",
    Cause.DRAINING: "room is held for it while other jobs stop",
    Cause.NEXT_SAVE: "room will be made for it once job {other} has saved its work",
    Cause.FASTER_GPU: "GPUs of type {other} are free, but it does better to wait for another type",
    Cause.NEXT_ROUND: "GPUs are given out in rounds, and it has none in this one",
    Cause.CLOUD_FULL: "it can run only in a cloud, and none has {needs:g} GPUs left",
    Cause.SPENDING_CAP: "it can run only in a cloud, and that would pass the spending cap",
    Cause.GPU_HOUR_BUDGET: "it must commit {needs:,.2f} GPU-hours, and {has:,.2f} are left of {other}",
    Cause.MONEY_BUDGET: "it must commit {needs:,.2f}, and {has:,.2f} is left of {other}",
    Cause.BUDGET_HELD: "the state was restored from a backup, so team {other} may have used more of its budget than "
    "is known. An administrator can run: gpufleet release --budgets",
    Cause.OUTRANKED: "job {other} ranked ahead of it",
    Cause.PRIORITY: "job {other} has a higher priority",
    Cause.RECLAIMED: "its team had borrowed these GPUs, and job {other} was within its quota",
    Cause.MAKING_ROOM: "job {other} could then start",
    Cause.DEFRAGMENTATION: "jobs were packed onto fewer nodes",
    Cause.OWN_GPU: "it had part of a GPU, and a whole one had come free",
    Cause.BETTER_GPU: "it runs faster on {other}",
    Cause.GAINS_MORE: "job {other} gained more from its GPUs",
    Cause.ROUND_ENDED: "its round on these GPUs had ended",
    Cause.NODE_FAILED: "node {other} failed",
    Cause.LINK_FAILED: "no path was left between its nodes without {other}",
    Cause.INTERRUPTED: "{other} took its spot machines back",
    Cause.LEASE_ENDED: "its lease has ended, and could not be renewed under the spending cap",
    Cause.BUDGET_SPENT: "too little was left of {other}",
    Cause.TERM_ENDED: "its lease under the team's budget has ended, and its cluster cannot extend a deadline",
    Cause.PROBE_ENDED: "it outlasted its trial run in the cloud",
    Cause.CHEAPER_TO_WAIT: "it had proved long enough to be worth waiting for owned GPUs",
    Cause.CAME_HOME: "owned GPUs had come free",
}
_TASKS_DO_NOT_FIT = "can never fit: a cluster has its {needs:g} GPUs, but too few nodes that can take its workers"


class Reason(NamedTuple):
    """`needs` and `has` are in GPUs, CPUs or GiB. `other` names the job, team, node, cluster or GPU type concerned."""

    cause: Cause
    needs: float = 0.0
    has: float = 0.0
    other: str = ""

    def __str__(self) -> str:
        if self.cause is Cause.TOO_MANY_GPUS and self.needs <= self.has:
            return _TASKS_DO_NOT_FIT.format(needs=self.needs)
        return _SENTENCES[self.cause].format(needs=self.needs, has=self.has, other=self.other)
