"""Fits a whole gang into one cluster. The `place` stage chooses among nodes; the rules of a gang are here."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations

from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, Domain, NodeSet
from gpufleet.model.allocation import Allocation, TaskAllocation, TaskRequest
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import GroupShape, JobShape, size_of_task
from gpufleet.scheduler.placement.rules import GroupNodes, affinity_domains, pick_by_rules, waits_for_others
from gpufleet.scheduler.placement.stages import Place, TightestFit
from gpufleet.scheduler.view import Offer

_EVERY_ORDER_UP_TO = 3  # task groups


def fit_gang(entry: Entry, cluster: ClusterState, nodes: NodeSet, place: Place, ledger: Ledger) -> Offer | None:
    """Where the job would go among `nodes`, and the score of that. The ledger is left as it was."""
    shape = entry.shape
    if shape.whole_gpus > cluster.idle:
        return None
    task = shape.only_task
    if task and not cluster.mixed and (shape.largest.task or task.gpus <= cluster.by_size[-1][0]):
        # Most jobs are one task that any node could hold.
        choice = place.pick(entry, cluster, nodes, task)
        return choice and (choice[0], Allocation((choice[1].allocate(entry.job.id, task, choice[2]),)))
    if shape.simple:
        return _fit_group(entry, shape.largest, cluster, nodes, place, ledger)
    # One group can take a node that only another could have used. Best fit is tried last, because it is what
    # decided that the job can run at all.
    for stage in (place, TightestFit()) if len(shape.groups) > 1 and type(place) is not TightestFit else (place,):
        for within in affinity_domains(shape, cluster, nodes):
            for groups in group_orders(shape, cluster):
                if offer := _fit_groups(entry, groups, cluster, nodes, within, stage, ledger):
                    return offer
    return None


def group_orders(shape: JobShape, cluster: ClusterState) -> Iterable[Sequence[GroupShape]]:
    """The orders in which to try a job's groups, beginning with the largest tasks first."""
    by_size = sorted(shape.groups, key=size_of_task, reverse=True)
    if len(by_size) <= _EVERY_ORDER_UP_TO:
        return permutations(by_size)
    by_size.sort(key=waits_for_others)
    fewest_nodes = sorted(by_size, key=lambda group: group.nodes[cluster].bit_count())
    return by_size, fewest_nodes, sorted(by_size, key=lambda group: not group.spec.topology_required)


def _fit_groups(
    entry: Entry,
    groups: Sequence[GroupShape],
    cluster: ClusterState,
    nodes: NodeSet,
    within: GroupNodes,
    place: Place,
    ledger: Ledger,
) -> Offer | None:
    """Each group sees those before it. The score is their sum."""
    total, tasks, unused = 0.0, list[TaskAllocation](), nodes  # by the groups that are spread
    with ledger.trial():
        for group in groups:
            usable = (unused if group.spec.spread else nodes) & within.get(group, nodes)
            domains = _domains_to_try(group, cluster, usable & group.nodes.get(cluster, 0))
            offer = next(
                filter(None, (_fit_group(entry, group, cluster, each, place, ledger) for each in domains)), None
            )
            if offer is None:
                return None
            ledger.book(offer[1])
            total += offer[0]
            tasks += offer[1].tasks
            for task in offer[1].tasks if group.spec.spread else ():
                unused &= ~ledger.nodes[task.node].bit
    return total, Allocation(tuple(sorted(tasks, key=lambda task: task.group)))


def _domains_to_try(group: GroupShape, cluster: ClusterState, nodes: NodeSet) -> Iterator[NodeSet]:
    """The fullest domain of its level first. A group that only prefers the level then tries each level above."""
    domains: Iterable[Domain] = cluster.domains(group.spec.topology) if group.spec.topology else ()
    while domains:
        roomy = [each for domain in domains if cluster.idle_among(each := domain.nodes & nodes) >= group.whole_gpus]
        yield from sorted(filter(None, roomy), key=cluster.idle_among)
        domains = () if group.spec.topology_required else {each.parent: None for each in domains if each.parent}
    if not group.spec.topology_required:
        yield nodes


def _fit_group(
    entry: Entry, group: GroupShape, cluster: ClusterState, nodes: NodeSet, place: Place, ledger: Ledger
) -> Offer | None:
    if group.task is None:
        return _fill_nodes(entry, group, cluster, nodes, place)
    return _place_copies(entry, group, group.task, cluster, nodes, place, ledger)


def _fill_nodes(entry: Entry, group: GroupShape, cluster: ClusterState, nodes: NodeSet, place: Place) -> Offer | None:
    """Fill empty nodes, the largest first, until one node takes the rest. The score is that node's."""
    job, left, tried = entry.job.id, group.whole_gpus, 0
    tasks: list[TaskAllocation] = []
    for size, of_size in cluster.by_size:
        if left > size:
            part = group.part(size)
            empty = cluster.by_idle[size] & of_size & nodes
            if part.cpus or part.memory or cluster.mixed:
                empty = sum(node.bit for node in cluster.members(empty) if node.fits(part))
            for node in place.pick_whole(entry, cluster, empty, (left - 1) // size):
                tasks.append(node.allocate(job, part))
                nodes ^= node.bit
                left -= size
        if left != tried and left < len(cluster.by_idle):
            tried, part = left, group.part(left)
            if choice := place.pick(
                entry, cluster, _right_devices(cluster, nodes, part) if cluster.mixed else nodes, part
            ):
                return choice[0], Allocation((*tasks, choice[1].allocate(job, part)))
    return None


def _place_copies(
    entry: Entry,
    group: GroupShape,
    task: TaskRequest,
    cluster: ClusterState,
    nodes: NodeSet,
    place: Place,
    ledger: Ledger,
) -> Offer | None:
    """One task after another, each seeing those before it. The score is their sum."""
    total, tasks, rules = 0.0, list[TaskAllocation](), group.spec.rules
    if group.spec.spread and not rules:
        nodes = place.narrow(cluster, nodes, task, group.count)
    with ledger.trial():
        for _ in range(group.count):
            usable = _right_devices(cluster, nodes, task) if cluster.mixed else nodes
            if rules:
                choice = pick_by_rules(entry, cluster, usable, task, rules, place)
            else:
                choice = place.pick(entry, cluster, usable, task)
            if choice is None:
                return None
            score, node, device = choice
            total += score
            tasks.append(node.allocate(entry.job.id, task, device))
            ledger.book(Allocation((tasks[-1],)))
            if group.spec.spread:
                nodes ^= node.bit
    return total, Allocation(tuple(tasks))


def _right_devices(cluster: ClusterState, nodes: NodeSet, task: TaskRequest) -> NodeSet:
    """Stages count idle GPUs whatever their type, so they are not shown a node whose idle ones are the wrong ones."""
    return nodes - sum(node.bit for node in cluster.members(nodes & cluster.mixed) if not node.fits(task))
