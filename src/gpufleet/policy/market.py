"""The ways in which the fleet's clouds could run a job."""

from collections.abc import Iterator

from gpufleet.model.cloud import START_TIMEOUT, Cloud, Instance, Quote
from gpufleet.model.fleet import Fleet
from gpufleet.model.job import Job, Request
from gpufleet.model.reason import Cause, Reason
from gpufleet.model.units import GIB, GPU


class Market:
    def __init__(self, fleet: Fleet) -> None:
        self._clouds, self._cap = fleet.clouds, fleet.spending_cap
        self._known: dict[Request, list[Quote]] = {}

    def quotes(self, job: Job) -> list[Quote]:
        """Whether or not the clouds have room and there is money left."""
        if not job.may_burst or (self._cap and not job.restartable and not job.time_limit):
            return []
        request = job.request
        if request not in self._known:
            clouds = (cloud for cloud in self._clouds if not request.clusters or cloud.name in request.clusters)
            self._known[request] = [quote for cloud in clouds for quote in _quotes(cloud, request)]
        quotes = self._known[request]
        if job.data:
            return [q._replace(transfer=q.transfer + q.cloud.transfer_cost_per_gib * job.data / GIB) for q in quotes]
        return quotes

    def commitment(self, job: Job, quote: Quote, done: float, restart_cost: float) -> float:
        """The seconds to pay for in advance: until the job's time limit, or else for one lease, and then its stop."""
        left = (job.time_limit or 0.0) - done
        start = quote.cloud.startup_time + restart_cost + (0.0 if job.restartable else START_TIMEOUT)
        return start + (left if left > 0 or not self._cap else self._cap.lease) + job.grace

    def can_finish(self, job: Job, refusal: Reason, restart_cost: float) -> bool:
        """Whether a job that no owned cluster can take is sure to finish in a cloud, in time."""
        if refusal.cause is Cause.NO_SUCH_CLUSTER and not job.request.clusters:
            return False  # its home is unknown, which is a mistake that renting would hide
        quotes, cap = [quote for quote in self.quotes(job) if not quote.spot], self._cap
        if cap is None:
            return bool(quotes)
        # Stopped at the cap, any other job would begin anew in every period, for ever.
        return (job.checkpointable or not job.restartable) and any(
            quote.cost(max(self.commitment(job, quote, done, restart_cost) for done in (0, job.time_limit or 0)))
            <= cap.amount
            for quote in quotes
        )


def _quotes(cloud: Cloud, request: Request) -> Iterator[Quote]:
    for instance, machines in _machines(cloud, request):
        gpus = instance.gpus * machines * GPU if cloud.instances else request.gpus
        units = machines if cloud.instances else gpus / GPU
        if cloud.capacity is None or gpus <= cloud.capacity * GPU:
            for spot, price in ((False, instance.price), (True, instance.spot_price)):
                if price is not None:
                    yield Quote(cloud, instance.name, machines, gpus, spot, price * units, cloud.transfer_cost)


def _machines(cloud: Cloud, request: Request) -> list[tuple[Instance, int]]:
    """The instances of which the job needs fewest: a gang on many small machines would not run as it did."""
    wanted = {name.casefold() for name in request.gpu_types}
    if not cloud.instances:
        offered = not wanted or not cloud.gpu_types or wanted & {name.casefold() for name in cloud.gpu_types}
        by_the_gpu = Instance("", 1, cloud.price_per_gpu_hour, cloud.spot_price_per_gpu_hour)
        return [(by_the_gpu, 0)] if offered and request.gpus else []
    suitable = (
        each for each in cloud.instances if not wanted or not request.gpus or each.gpu_type.casefold() in wanted
    )
    counts = [(each, count) for each in suitable if (count := _count(each, request))]
    fewest = min((count for _, count in counts), default=0)
    return [(each, count) for each, count in counts if count == fewest]


def _count(instance: Instance, request: Request) -> int:
    """How many of this machine the job needs, or 0 if no number will do."""
    needs = request.gpus, request.cpus, request.memory
    has = instance.gpus * GPU, instance.cpus, instance.memory
    if request.workers or request.gpus <= GPU:
        workers = request.workers or 1
        each = min((have * workers // need for need, have in zip(needs, has, strict=True) if need), default=workers)
        if 0 < request.gpus < workers * GPU:
            each = min(each, instance.gpus * (GPU * workers // request.gpus))
        return -(-workers // each) if each else 0
    count = max(-(-need // have) for need, have in zip(needs, has, strict=True)) if instance.gpus else 0
    return count if count * GPU <= request.gpus else 0
