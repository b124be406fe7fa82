"""A scheduler that is fed events by hand, for scenarios of about ten lines."""

from dataclasses import dataclass, replace

from gpufleet.estimate.clairvoyant import Clairvoyant
from gpufleet.model import decisions
from gpufleet.model.allocation import Allocation
from gpufleet.model.events import (
    Adopted,
    Cancelled,
    Finished,
    FleetChanged,
    NodeChanged,
    Saved,
    Stopped,
    Submitted,
    fleet_changes,
)
from gpufleet.model.job import Job, Request
from gpufleet.model.units import CPU, DAY, GPU
from gpufleet.policy import registry
from gpufleet.scheduler.jobs.shape import JobShape
from gpufleet.scheduler.scheduler import Scheduler
from gpufleet.scheduler.starts.expected import ExpectedStarts
from gpufleet.study.inputs import as_recipes

from support.build import fleet_of
from support.invariants import check_state


@dataclass(frozen=True)
class Start:
    job: str
    on: str


@dataclass(frozen=True)
class Move:
    job: str
    to: str


@dataclass(frozen=True)
class Stop:
    job: str


@dataclass(frozen=True)
class Reject:
    job: str
    why: str


class World:
    """Jobs that are told to stop have done so by the next step, unless `slow_exits` leaves that to `exit`."""

    def __init__(self, nodes, policy, settings=None, teams=(), clairvoyant=False, slow_exits=False, **node_settings):
        (recipe,) = as_recipes([policy], settings)
        self.fleet, self.now = fleet_of(nodes, teams, **node_settings), 0.0
        self._durations, self._events, self._slow_exits = {}, [], slow_exits
        estimator = Clairvoyant(self._durations) if clairvoyant or recipe.clairvoyant else None
        self.scheduler = Scheduler(self.fleet, registry.build(recipe, estimator))
        self.state = self.scheduler.state

    def running(self, jobs=None, /, *, for_seconds=600.0, **more):
        """Each job is `name=(gpus, node)`. Other keywords are those of `submit`, for all of them."""
        jobs = (jobs or {}) | {name: value for name, value in more.items() if isinstance(value, tuple)}
        for name, (gpus, node) in jobs.items():
            job = self._job(name, gpus, -for_seconds, **{key: value for key, value in more.items() if key not in jobs})
            shape = JobShape(job.request, self.state.ledger)
            task = self._node(node).allocate(name, shape.largest.task or shape.largest.part(gpus))
            assert self._tell([Adopted(job, Allocation((task,)), self.now - for_seconds)]) == []

    def submit(self, name, gpus=0, **details):
        self._events.append(Submitted(self._job(name, gpus, self.now, **details)))

    def finish(self, *names):
        self._events += map(Finished, names)

    def cancel(self, *names):
        self._events += map(Cancelled, names)

    def exit(self, *names):
        self._events += (Stopped(name, self.state.entries[name].lost_by_stop(self.now)) for name in names)

    def save(self, name, ago=0.0):
        self._events.append(Saved(name, self.now - ago))

    def set_node(self, node, up):
        self._events.append(NodeChanged(self._node(node).number, up))

    def edit_fleet(self, **parts):
        old, self.fleet = self.fleet, replace(self.fleet, **parts)
        self._events.append(FleetChanged(list(fleet_changes(old, self.fleet))))

    def add_node(self, node):
        (cluster,) = self.fleet.clusters
        self.edit_fleet(clusters=(replace(cluster, nodes=(*cluster.nodes, node)),))

    def remove_node(self, name):
        (cluster,) = self.fleet.clusters
        self.edit_fleet(clusters=(replace(cluster, nodes=tuple(each for each in cluster.nodes if each.name != name)),))

    def step(self, after=0.0):
        self.now += after
        events, self._events = self._events, []
        return self._tell(events)

    def cause(self, job):
        return self.scheduler.reason(job).cause

    def expected(self, job):
        """The range that a new service would give, or None."""
        return ExpectedStarts(self.state).ranges([job], self.now).get(job)

    def assert_settled(self):
        """Nothing oscillates: five more rounds, each looking at every job afresh, change nothing."""
        for _ in range(5):
            self.scheduler.queues.retry_all()
            assert self.step(after=31) == []

    def _job(self, name, gpus, time, cpus=0, gpu_type=None, clusters=(), duration=DAY, groups=(), **labels):
        self._durations[name] = duration
        asked = {key: labels.pop(key) for key in ("workers", "network", "collective") if key in labels}
        types = (gpu_type,) if gpu_type else ()
        request = Request.simple(round(gpus * GPU), cpus * CPU, gpu_types=types, clusters=tuple(clusters), **asked)
        return Job(name, time, request._replace(groups=tuple(groups) or request.groups), **labels)

    def _tell(self, events):
        told = []
        for decision in self.scheduler.step(self.now, events):
            match decision:
                case decisions.Start(job, allocation):
                    told.append(Start(job, self._where(allocation)))
                case decisions.Move(job, allocation):
                    told.append(Move(job, self._where(allocation)))
                case decisions.Preempt(job):
                    told.append(Stop(job))
                case decisions.Reject(job, reason):
                    told.append(Reject(job, str(reason)))
        if not self._slow_exits:
            self.exit(*(each.job for each in told if isinstance(each, Move | Stop)))
        check_state(self.scheduler)
        return told

    def _node(self, name):
        return next(node for (_, its_name), node in self.state.ledger.named.items() if its_name == name)

    def _where(self, allocation):
        return " ".join(self.state.ledger.nodes[task.node].spec.name for task in allocation.tasks)
