"""The stage that chooses links."""

from abc import ABC, abstractmethod

from gpufleet.model.job import ISOLATED, ONE_LEAF
from gpufleet.scheduler.placement.context import PlacementContext
from gpufleet.scheduler.plugin import Stage
from gpufleet.scheduler.view import Offer


class NetworkStage(Stage, ABC):
    """In a cluster that has a fabric, chooses leaves, the order of ranks and links. `Place` still chooses nodes."""

    def fit(self, context: PlacementContext) -> Offer | None:
        """What a job requires holds under every stage."""
        required = context.entry.shape.request.network
        if required == ONE_LEAF:
            return context.one_leaf()
        return self.isolate(context) if required == ISOLATED else self.connect(context)

    @abstractmethod
    def connect(self, context: PlacementContext) -> Offer | None:
        """For a job that requires nothing. If this gives None on an idle fleet, the job is rejected."""

    def isolate(self, context: PlacementContext) -> Offer | None:
        return context.one_leaf() or context.isolated()
