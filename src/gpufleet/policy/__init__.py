"""The scheduling pass and its stages. The names here are all that a stage in another package needs."""

from gpufleet.model.ledger import ClusterState, NodeSet, NodeState
from gpufleet.model.placement import Piece
from gpufleet.policy.queue import Entry
from gpufleet.policy.stage import ChooseCluster, Order, Place, Spot

__all__ = ["ChooseCluster", "ClusterState", "Entry", "NodeSet", "NodeState", "Order", "Piece", "Place", "Spot"]
