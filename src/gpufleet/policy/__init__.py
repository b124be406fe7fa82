"""The policies: presets, the published methods and `auto`. The names here are all that a stage elsewhere needs."""

from gpufleet.ledger.nodes import ClusterState, NodeSet, NodeState
from gpufleet.model.allocation import TaskRequest
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.placement.stages import ChooseCluster, Place
from gpufleet.scheduler.stages import Order
from gpufleet.scheduler.view import NodeChoice

__all__ = [
    "ChooseCluster",
    "ClusterState",
    "Entry",
    "NodeChoice",
    "NodeSet",
    "NodeState",
    "Order",
    "Place",
    "TaskRequest",
]
