"""How crowded a job's links are, and how fast it then runs.

A step counts its own flows on a link exactly. Other jobs are not in step with it, so each counts with
its mean over its own steps, weighted by volume, as if all were sending at once.
"""

import numpy as np

from gpufleet.fabric.links import Links
from gpufleet.fabric.routing import Paths
from gpufleet.fabric.traffic import Traffic
from gpufleet.model.fleet import Fabric
from gpufleet.model.wiring import FLOW, Flows


def flows_of(fabric: Fabric, leaves: tuple[int, ...], traffic: Traffic, paths: Paths) -> Flows:
    one_way, leaf = len(fabric.leaves) * fabric.uplinks, np.array(leaves)[traffic.leaf]
    taken = np.concatenate(
        [leaf[traffic.source] * fabric.uplinks + paths[0], one_way + leaf[traffic.target] * fabric.uplinks + paths[1]]
    )
    pairs, counts = np.unique(np.tile(traffic.step, 2) * (2 * one_way) + taken, return_counts=True)
    step, link = np.divmod(pairs, 2 * one_way)
    load = np.bincount(link, counts * traffic.volumes[step], minlength=2 * one_way)
    used, firsts = load > 0, np.flatnonzero(np.diff(step, prepend=-1))
    return Flows(
        *paths,
        links=np.flatnonzero(used),
        load=np.rint(load[used] * FLOW).astype(np.int64).clip(1),
        mask=int.from_bytes(np.packbits(used, bitorder="little").tobytes(), "little"),
        uses=(np.cumsum(used) - 1)[link],
        counts=counts,
        firsts=firsts,
        volumes=traffic.volumes[step[firsts]],
    )


def crowding(flows: Flows, links: Links | None) -> float:
    """The flows on a step's most crowded link, as a mean over steps. 1 means no contention at all.

    The job is booked in `links`, or has the network to itself.
    """
    others = (links.sent.ravel()[flows.links] - flows.load)[flows.uses] / FLOW if links else 0
    worst = np.maximum.reduceat(others + flows.counts, flows.firsts)
    return 1 + float(flows.volumes @ (worst - 1))


def speed(comm_share: float, crowding: float) -> float:
    return 1 / (1 + comm_share * (crowding - 1))
