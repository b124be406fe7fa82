"""A job that cannot be moved later chooses between waiting for a better type of GPU and starting on a worse one."""

import math
from itertools import islice

from gpufleet.model.units import DAY, GPU
from gpufleet.policy.auto.types.reviews import Reviews
from gpufleet.scheduler.jobs.gpu_types import idle_of_type
from gpufleet.scheduler.jobs.queue import Entry, RequestClass, WaitQueue
from gpufleet.scheduler.view import SchedulerView

_LONGEST_RUN = DAY  # beyond which a heavy tail makes the mean all noise
_LATER = 4.0  # on a crowded type, the jobs still to come that each waiting job stands for
_SAMPLE = 48  # running jobs, from which the rate at which GPUs come free is estimated
_MEMORY = DAY  # of the mean use
_STEEPNESS = 8  # a type that is 70% used is hardly crowded, and one that is 95% used is


class TypeQueues:
    def __init__(self, state: SchedulerView, crowding: float, reviews: Reviews) -> None:
        self._state, self._crowding, self._reviews = state, crowding, reviews
        self._queues: dict[tuple[WaitQueue, str], _TypeQueue] = {}
        self._queue_of: dict[Entry, _TypeQueue] = {}

    def add(self, entry: Entry, gpu_type: str) -> None:
        """The job runs on this type, or would like to."""
        queue = self._queue_of[entry] = self._queue(entry, gpu_type)
        queue.add(entry)

    def remove(self, entry: Entry) -> None:
        if queue := self._queue_of.pop(entry, None):
            queue.remove(entry)

    def cost(self, entry: Entry, gpu_type: str) -> float:
        """For each second of its work: the time that it takes there, and the delay to others."""
        price = self._queue(entry, gpu_type).price(entry, self._crowding)
        return (1 + entry.shape.gpus / GPU * price) / (self._state.speed(entry.job, gpu_type) or 1.0)

    def choose(self, entry: Entry) -> tuple[str, ...]:
        """The types that this waiting job should accept. It is added to the queue of the best."""
        state, costs, waits = self._state, dict[str, float](), dict[str, float]()
        whole = state.classifier.class_for(entry.job)
        shapes = whole.shape.by_type if isinstance(whole, RequestClass) else {}
        work = state.estimator.forecast(entry.job).mean_remaining(entry.ran(state.now), _LONGEST_RUN)
        for name, shape in shapes.items():
            if shape.options:
                idle = sum([idle_of_type(cluster, name, nodes) for cluster, nodes in shape.options.items()])
                waits[name] = self._queue(entry, name).wait(entry, idle)
                costs[name] = work * self.cost(entry, name)
        if not costs:
            return ()
        best = min(costs, key=lambda name: costs[name] + waits[name])
        self.add(entry, best)
        # However wrong the estimates, it waits no longer than a worse type would have cost.
        most = costs[best] + waits[best] + state.now - entry.since
        if max(costs.values()) > most:
            self._reviews.later(entry, 0.0)
        return tuple([name for name in shapes if costs.get(name, 0.0) <= most])

    def _queue(self, entry: Entry, gpu_type: str) -> "_TypeQueue":
        key = entry.request_class.queue, gpu_type
        if key not in self._queues:
            self._queues[key] = _TypeQueue(self._state)
        return self._queues[key]


class _TypeQueue:
    """`waiting` are the jobs whose first choice this type is. Both have each job's GPUs."""

    def __init__(self, state: SchedulerView) -> None:
        self._state = state
        self.running: dict[Entry, float] = {}
        self.waiting: dict[Entry, float] = {}
        self.held = self.wanted = 0.0
        self.gpus = 1.0  # as last seen
        self._mean_held, self._counted_at = 0.0, state.now
        self._rate, self._rate_at = 0.0, -math.inf

    def add(self, entry: Entry) -> None:
        self._count_use()
        if entry.attempt:
            self.running[entry] = entry.shape.gpus / GPU
            self.held += self.running[entry]
            self._rate_at = -math.inf
        else:
            self.waiting[entry] = entry.shape.gpus / GPU
            self.wanted += self.waiting[entry]

    def remove(self, entry: Entry) -> None:
        self._count_use()
        self.held -= self.running.pop(entry, 0.0)
        self.wanted -= self.waiting.pop(entry, 0.0)

    def wait(self, entry: Entry, idle: int) -> float:
        """The seconds until GPUs have come free for this job, which is not among those `waiting`, and for those."""
        self.gpus = max(1.0, self.held + idle)
        short = self.wanted + entry.shape.gpus / GPU - idle
        if short <= 0:
            return 0.0
        return short / rate if (rate := self._freed_each_second()) else math.inf

    def price(self, entry: Entry, crowding: float) -> float:
        """The seconds by which a second on one of its GPUs delays others: those that wait, and those still to come."""
        self._count_use()
        waiting = (len(self.waiting) - (entry in self.waiting)) / self.gpus
        return waiting + crowding * min(1.0, self._mean_held / self.gpus) ** _STEEPNESS * (1 + _LATER * waiting)

    def _count_use(self) -> None:
        kept, self._counted_at = math.exp((self._counted_at - self._state.now) / _MEMORY), self._state.now
        self._mean_held = kept * self._mean_held + (1 - kept) * self.held

    def _freed_each_second(self) -> float:
        state = self._state
        if self._rate_at != state.now:
            sample = list(islice(self.running, 0, None, len(self.running) // _SAMPLE + 1))
            rate = sum([self.running[entry] / self._ends_in(entry) for entry in sample])
            self._rate, self._rate_at = rate * len(self.running) / max(len(sample), 1), state.now
        return self._rate

    def _ends_in(self, entry: Entry) -> float:
        state, notes = self._state, self._state.notes(entry)
        if notes.get("ends_at", -math.inf) <= state.now:
            work = state.estimator.forecast(entry.job).time_per_finish(entry.ran(state.now), 1.0)
            notes["ends_at"] = state.now + work / entry.speed
        return notes["ends_at"] - state.now
