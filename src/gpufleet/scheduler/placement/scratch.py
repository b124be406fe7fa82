"""A copy of what one node has left, for searches that try more than a ledger trial could afford."""

from gpufleet.ledger.nodes import NodeState
from gpufleet.ledger.rules import allowed_nodes
from gpufleet.model.allocation import TaskAllocation, TaskRequest
from gpufleet.model.rules import TaskRules
from gpufleet.model.units import GPU


class ScratchNode:
    __slots__ = ("cpus", "memory", "node", "tasks", "used")

    def __init__(self, source: "NodeState | ScratchNode") -> None:
        self.node: NodeState = source if isinstance(source, NodeState) else source.node
        self.used: list[int] = source.used.copy()
        self.cpus: int = source.cpus
        self.memory: int = source.memory
        self.tasks: list[TaskAllocation] = source.tasks  # only `replace` changes this

    def post(self, task: TaskAllocation, sign: int) -> None:
        change = sign * task.share
        for device in task.devices:
            self.used[device] += change
        self.cpus -= sign * task.cpus
        self.memory -= sign * task.memory

    def count(self, task: TaskRequest, most: int) -> int:
        """How many copies fit, up to `most`."""
        return next((copies for copies in range(most) if not self.holds(task, copies + 1)), most)

    def holds(self, task: TaskRequest, copies: int) -> bool:
        if task.cpus * copies > self.cpus or task.memory * copies > self.memory:
            return False
        used = self.node.usable(task, self.used) if self.node.mixed else self.used
        if task.share == GPU:
            return used.count(0) >= task.gpus * copies
        return sum(max(GPU - held, 0) // task.share for held in used) >= copies

    def replace(self, victims: list[TaskAllocation], task: TaskRequest, copies: int) -> None:
        """Take the victims off for good, and use their room for copies of a task that then fit."""
        for victim in victims:
            self.post(victim, -1)
        self.tasks = [each for each in self.tasks if each not in victims]
        self.cpus -= task.cpus * copies
        self.memory -= task.memory * copies
        for _ in range(task.gpus * copies):
            used = self.node.usable(task, self.used)
            self.used[used.index(max(held for held in used if held + task.share <= GPU))] += task.share


class ScratchNodeWithRules(ScratchNode):
    """It holds a task only if these rules allow it, without the tasks that have been taken off."""

    __slots__ = ("_gone", "_rules")

    def __init__(self, source: NodeState | ScratchNode, rules: TaskRules) -> None:
        super().__init__(source)
        self._rules, self._gone = rules, list[TaskAllocation]()

    def post(self, task: TaskAllocation, sign: int) -> None:
        super().post(task, sign)
        (self._gone.append if sign < 0 else self._gone.remove)(task)

    def holds(self, task: TaskRequest, copies: int) -> bool:
        if not super().holds(task, copies):
            return False
        node, occupancy = self.node, self.node.cluster.occupancy
        with occupancy.supposing(node.spec.name, [tag for each in self._gone for tag in occupancy.tags_of(each)], -1):
            return bool(allowed_nodes(occupancy, self._rules, node.bit))
