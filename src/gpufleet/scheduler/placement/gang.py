"""Fits a whole gang into one cluster. The `place` stage chooses among nodes; the rules of a gang are here."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import permutations

from gpufleet.ledger.ledger import Ledger
from gpufleet.ledger.nodes import ClusterState, NodeSet
from gpufleet.model.allocation import Allocation, TaskAllocation, TaskRequest
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.shape import GroupShape, JobShape, size_of_task
from gpufleet.scheduler.placement import domains
from gpufleet.scheduler.placement.rules import GroupNodes, affinity_domains, pick_by_rules, waits_for_others
from gpufleet.scheduler.placement.stages import Place, TightestFit
from gpufleet.scheduler.view import Offer

_EVERY_ORDER_UP_TO = 3  # task groups


def fit_gang(entry: Entry, cluster: ClusterState, nodes: NodeSet, place: Place, ledger: Ledger) -> Offer | None:
    """Where the job would go among `nodes`, and the score of that. The ledger is left as it was."""
    if entry.shape.whole_gpus > cluster.idle:
        return None
    offer = _fit_among(entry, cluster, nodes, place, ledger)
    if offer and place.pack and _is_packed(entry.shape, cluster, place):
        return _fit_packed(entry, cluster, nodes, place, ledger, offer[1]) or offer
    return offer


def nearest_domain(entry: Entry, cluster: ClusterState, nodes: NodeSet, place: Place, ledger: Ledger) -> NodeSet:
    """The one domain that the job would go to, of the level that it prefers or is packed by. 0 if there is none."""
    shape, spec = entry.shape, entry.shape.largest.spec
    level = spec.topology if spec.topology and not spec.topology_required else ""
    level = level or (place.pack if place.pack and _is_packed(shape, cluster, place) else "")
    if not level or not (offer := fit_gang(entry, cluster, nodes, place, ledger)):
        return 0
    used = _nodes_of(offer[1].tasks, ledger)
    return next((domain for domain in domains.domains_among(cluster, level, nodes) if not used & ~domain), 0)


def _is_packed(shape: JobShape, cluster: ClusterState, place: Place) -> bool:
    """What a job prefers comes first, and segments are packed anyway."""
    if not shape.gpus or not cluster.listed_domains(place.pack):
        return False
    specs = shape.request.groups
    return not any(spec.segment or (spec.topology and not spec.topology_required) for spec in specs)


def _fit_packed(
    entry: Entry, cluster: ClusterState, nodes: NodeSet, place: Place, ledger: Ledger, unpacked: Allocation
) -> Offer | None:
    if len(unpacked.tasks) > 1:
        sets: Iterable[NodeSet] = domains.packed(entry.shape, cluster, place.pack, nodes)
    elif (node := ledger.nodes[unpacked.tasks[0].node]).idle == node.size:
        # The stage has chosen an empty node, so one like it in a fuller domain will do as well.
        alike = cluster.by_idle[node.size] & dict(cluster.by_size)[node.size]
        alike &= cluster.by_type[gpu_type_key(node.spec.devices[0].type)] & nodes
        with_one = [each.nodes for each in cluster.domains(place.pack) if each.nodes & alike]
        sets = [each & alike for each in sorted(with_one, key=cluster.idle_among)]
    else:
        return None
    for each in sets:
        if offer := _fit_among(entry, cluster, each, place, ledger):
            return offer
    return None


def _fit_among(entry: Entry, cluster: ClusterState, nodes: NodeSet, place: Place, ledger: Ledger) -> Offer | None:
    shape = entry.shape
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
        for near in affinity_domains(shape, cluster, nodes):
            for within in domains.within_limits(shape, cluster, nodes, near, partial(domains.with_room_now, cluster)):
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
            usable = (unused if group.spec.spread else nodes) & within.get(group, nodes) & group.nodes.get(cluster, 0)
            sets = domains.to_try(group, cluster, usable, _nodes_of(tasks, ledger)) if group.spec.topology else [usable]
            for each in sets:
                if offer := _fit_group(entry, group, cluster, each, place, ledger):
                    break
            else:
                return None
            ledger.book(offer[1])
            total += offer[0]
            tasks += offer[1].tasks
            for task in offer[1].tasks if group.spec.spread else ():
                unused &= ~ledger.nodes[task.node].bit
    return total, Allocation(tuple(sorted(tasks, key=lambda task: task.group)))


def _nodes_of(tasks: Iterable[TaskAllocation], ledger: Ledger) -> NodeSet:
    return sum({ledger.nodes[task.node].bit for task in tasks})


def _fit_group(
    entry: Entry, group: GroupShape, cluster: ClusterState, nodes: NodeSet, place: Place, ledger: Ledger
) -> Offer | None:
    if group.task is None:
        return _fill_nodes(entry, group, cluster, nodes, place)
    if group.spec.segment:
        return _fit_segments(entry, group, group.task, cluster, nodes, place, ledger)
    return _place_copies(entry, group, group.task, group.count, cluster, nodes, place, ledger)


def _fit_segments(
    entry: Entry,
    group: GroupShape,
    task: TaskRequest,
    cluster: ClusterState,
    nodes: NodeSet,
    place: Place,
    ledger: Ledger,
) -> Offer | None:
    """Each domain in turn takes as many segments as it can. A last, smaller one may go to any that has room left."""
    whole, rest = divmod(group.count, group.spec.segment)
    total, tasks, in_turn = 0.0, list[TaskAllocation](), domains.for_segments(group, cluster, nodes)
    with ledger.trial():
        for size, left in ((group.spec.segment, whole), (rest, int(rest > 0))):
            for domain in in_turn:
                while left and (
                    offer := _place_copies(entry, group, task, size, cluster, domain & nodes, place, ledger)
                ):
                    ledger.book(offer[1])
                    total, left = total + offer[0], left - 1
                    tasks += offer[1].tasks
                    nodes &= ~(_nodes_of(offer[1].tasks, ledger) * group.spec.spread)
            if left:
                return None
    return total, Allocation(tuple(tasks))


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
    count: int,
    cluster: ClusterState,
    nodes: NodeSet,
    place: Place,
    ledger: Ledger,
) -> Offer | None:
    """One task after another, each seeing those before it. The score is their sum."""
    total, tasks, rules = 0.0, list[TaskAllocation](), group.spec.rules
    if group.spec.spread and not rules:
        nodes = place.narrow(cluster, nodes, task, count)
    with ledger.trial():
        for _ in range(count):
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
