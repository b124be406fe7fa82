"""The fleet file."""

from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field

from gpufleet.chip.model.gpu import PRESETS, preset_for
from gpufleet.formats.backends.fabric import DeclaredFabric, check_routes_format
from gpufleet.formats.backends.live_fleet import BackendConfig, LiveFleet, add_cloud, settings_from
from gpufleet.formats.backends.webhooks import webhooks_from
from gpufleet.formats.clouds.section import (
    CapSection,
    CloudSection,
    Currency,
    cloud_as_content,
    cloud_from,
    machine_as_content,
)
from gpufleet.formats.document import Cpus, Document, Memory, Name, Names, Section, Where, document_in, read_document
from gpufleet.formats.files import PathLike
from gpufleet.formats.fleet.budgets import BudgetSection, budget_as_content, budget_from
from gpufleet.formats.fleet.gpu_prices import Prices, check_priced_types, prices_as_content
from gpufleet.formats.fleet.gpu_weights import Weight, check_weighted_types, weights_as_content, weights_from
from gpufleet.formats.fleet.slurm_section import (
    SlurmSection,
    section_as_content,
    section_of,
    with_rules,
    without_partitions,
)
from gpufleet.formats.limits import MOST_GPUS_IN_A_NODE, MOST_NODES
from gpufleet.formats.topology.fabric import FabricSection, fabric_as_content, fabric_from
from gpufleet.formats.topology.levels import LevelsSection, with_levels
from gpufleet.model.cloud import Cloud, SpendingCap
from gpufleet.model.errors import suggest
from gpufleet.model.fleet import DEFAULT_CURRENCY, Cluster, Device, Fleet, Node, Queue
from gpufleet.model.sharing import Sharing
from gpufleet.model.units import CPU, GPU, UNLIMITED

VERSION = 1
_DEEPEST_TEAM = 32

Gpus = Annotated[float, Field(ge=0, le=1e9)]


def _in_lower_case(words: object) -> list[str]:
    return [str(word).casefold() for word in (words if isinstance(words, list) else [words])]


class _Pool(Section):
    count: Annotated[int, Field(ge=0, le=MOST_NODES)] | None = None
    names: Names | None = None
    gpus: Annotated[int, Field(ge=0, le=MOST_GPUS_IN_A_NODE)]
    gpu_type: str | list[str] = ""
    sharing: Annotated[list[Sharing], BeforeValidator(_in_lower_case)] = Field([Sharing.IDEAL])
    cpus: Cpus | None = None
    memory: Memory | None = None
    labels: dict[Name, str] = Field(default_factory=dict)
    domains: dict[Name, Name] = Field(default_factory=dict)


class _Cluster(LevelsSection):
    name: Name
    nodes: list[_Pool] = Field(default_factory=list)
    fabric: FabricSection | None = None
    slurm: SlurmSection | None = None
    backend: dict[str, Any] | None = None


class _Team(Section):
    name: Name
    quota: Gpus = 0.0
    limit: Gpus | None = None
    weight: Annotated[float, Field(gt=0)] = 1.0
    parent: str = ""
    node_selector: dict[Name, str] = Field(default_factory=dict)
    budget: BudgetSection | None = None


class _Fleet(Section):
    version: int = VERSION
    clusters: Annotated[list[_Cluster], Field(min_length=1)]
    teams: list[_Team] = Field(default_factory=list)
    clouds: list[CloudSection] = Field(default_factory=list)
    spending_cap: CapSection | None = None
    gpu_prices: Prices = Field(default_factory=dict)
    currency: Currency = DEFAULT_CURRENCY
    gpu_weights: dict[Name, Weight] = Field(default_factory=dict)
    webhooks: Any = ()  # only the service reads them


def fleet_in(path: Path, text: str) -> Fleet:
    """The fleet to replay on, from the text of a fleet file."""
    document = document_in(path, text)
    content = document.as_model(_Fleet, VERSION)
    for index, spec in enumerate(content.clusters):
        if "nodes" not in spec.model_fields_set:
            live = (
                "a replay cannot discover them. List them, or use the fleet file that comes with a service's history."
            )
            document.fail(("clusters", index, "nodes"), live if spec.backend else "this key is required. Add it.")
    fleet = _fleet(content, document)
    if not fleet.gpus:
        document.fail(("clusters",), "the fleet has no GPUs. Add a pool such as {count: 16, gpus: 8}.")
    check_weighted_types(fleet, document)
    check_priced_types(fleet, document)
    return fleet


def read_live_fleet(path: PathLike) -> LiveFleet:
    """Read a fleet file in which every cluster and cloud has a backend."""
    document = read_document(Path(path))
    content = document.as_model(_Fleet, VERSION)
    fleet, backends = _fleet(content, document), dict[str, BackendConfig]()
    for index, spec in enumerate(content.clusters):
        where = ("clusters", index, "backend")
        if spec.backend is None:
            document.fail(where, "say how to reach this cluster, such as {kind: kubernetes}, slurm or local.")
        if not spec.nodes and (keys := sorted(spec.model_fields_set & LevelsSection.model_fields.keys())):
            advice = "a live cluster reports its own levels. Label its nodes, or give Slurm a topology."
            document.fail(("clusters", index, keys[0]), advice)
        backends[spec.name] = config = BackendConfig(settings_from(spec.backend, document, where))
        if spec.fabric:
            config.fabric_for = DeclaredFabric.read(spec.fabric, document, ("clusters", index, "fabric"))
        check_routes_format(config.settings.routes_format, config.fabric_for, document, (*where, "routes_format"))
    for index, cloud in enumerate(content.clouds):
        where = ("clouds", index, "backend")
        if cloud.backend is None:
            document.fail(where, "say where this cloud's machines appear, such as {cluster: NAME, partition: cloud}.")
        add_cloud(cloud.name, cloud.backend, backends, document, where)
    return LiveFleet(fleet, backends, webhooks_from(content.webhooks or [], document))


def _fleet(content: _Fleet, document: Document) -> Fleet:
    clusters: dict[str, Cluster] = {}
    for index, spec in enumerate(content.clusters):
        if spec.name in clusters:
            document.fail(("clusters", index, "name"), f"another cluster is named '{spec.name}'. Rename one.")
        room = MOST_NODES - sum(len(cluster.nodes) for cluster in clusters.values())
        clusters[spec.name] = _cluster(spec, document, ("clusters", index), room)
    clouds: dict[str, Cloud] = {}
    for index, cloud in enumerate(content.clouds):
        if cloud.name in clusters or cloud.name in clouds:
            document.fail(("clouds", index, "name"), f"a cluster or another cloud is named '{cloud.name}'. Rename one.")
        clouds[cloud.name] = cloud_from(cloud, document, ("clouds", index))
    cap = SpendingCap(**content.spending_cap.model_dump()) if content.spending_cap else None
    teams, weights = _teams(content, document), weights_from(content.gpu_weights, document)
    return Fleet(
        tuple(clusters.values()),
        teams,
        tuple(clouds.values()),
        cap,
        gpu_weights=weights,
        currency=content.currency,
        gpu_prices=tuple(content.gpu_prices.items()),
    )


def _teams(content: _Fleet, document: Document) -> tuple[Queue, ...]:
    teams: dict[str, Queue] = {}
    has_prices = bool(content.gpu_prices or content.clouds)
    for index, spec in enumerate(content.teams):
        if spec.name in teams:
            document.fail(("teams", index, "name"), f"another team is named '{spec.name}'. Rename one.")
        if spec.limit is not None and spec.limit < spec.quota:
            document.fail(
                ("teams", index, "limit"), f"it is below the quota of {spec.quota:g}. Raise it or leave it out."
            )
        limit = None if spec.limit is None else round(spec.limit * GPU)
        selector = tuple(sorted(spec.node_selector.items()))
        where = ("teams", index, "budget")
        budget = budget_from(spec.budget, content.currency, has_prices, document, where) if spec.budget else None
        teams[spec.name] = Queue(spec.name, round(spec.quota * GPU), limit, spec.weight, spec.parent, selector, budget)
    for index, team in enumerate(teams.values()):
        _check_ancestors(team, teams, document, ("teams", index, "parent"))
    return tuple(teams.values())


def _check_ancestors(team: Queue, teams: dict[str, Queue], document: Document, where: Where) -> None:
    path = [team.name]
    while team.parent:
        if team.parent not in teams:
            document.fail(where, f"no team is named '{team.parent}'. {suggest(team.parent, teams)}")
        if team.parent in path:
            document.fail(where, f"the parents form a loop: {', '.join([*path, team.parent])}. Remove one.")
        if len(path) == _DEEPEST_TEAM:
            document.fail(where, f"teams can be nested at most {_DEEPEST_TEAM} deep.")
        team = teams[team.parent]
        path.append(team.name)


def _cluster(spec: _Cluster, document: Document, where: Where, room: int) -> Cluster:
    nodes: dict[str, Node] = {}
    for index, pool in enumerate(spec.nodes):
        at = (*where, "nodes", index)
        if pool.names is None and pool.count is None:
            document.fail(at, "give the pool a count, or names.")
        names = pool.names or [f"{spec.name}-{len(nodes) + offset}" for offset in range(pool.count or 0)]
        if pool.count not in (None, len(names)):
            document.fail((*at, "count"), f"there are {len(names)} names. Correct it, or leave it out.")
        if len(nodes) + len(names) > room:
            document.fail(at, f"a fleet can have at most {MOST_NODES:,} nodes. Check the counts.")
        cpus = round(pool.cpus * CPU) if pool.cpus else UNLIMITED
        types = [pool.gpu_type] * pool.gpus if isinstance(pool.gpu_type, str) else pool.gpu_type
        if len(types) != pool.gpus:
            document.fail(
                (*at, "gpu_type"), f"{len(types)} types are listed. Give one, or one for each of {pool.gpus} GPUs."
            )
        ways = pool.sharing * pool.gpus if len(pool.sharing) == 1 else pool.sharing
        if len(ways) != pool.gpus:
            document.fail((*at, "sharing"), f"{len(ways)} are listed. Give one, or one for each of {pool.gpus} GPUs.")
        for gpu_type, way in zip(types, ways, strict=True):
            if way is Sharing.MIG and not ((known := preset_for(gpu_type)) and known.mig_sms):
                cards = ", ".join(name for name, gpu in PRESETS.items() if gpu.mig_sms)
                document.fail((*at, "sharing"), f"MIG layouts are known only for {cards}. Name one as gpu_type.")
        devices, memory = tuple(map(Device, types, ways)), round(pool.memory or UNLIMITED)
        labels, domains = tuple(sorted(pool.labels.items())), tuple(pool.domains.items())
        for name in names:
            if name in nodes:
                document.fail(at, f"two nodes are named '{name}'. Rename one.")
            nodes[name] = Node(name, devices, cpus, memory, labels, domains)
    unwired = {name for name, node in nodes.items() if spec.backend or not node.gpus}  # live, a host may be off
    fabric = None
    if spec.fabric and nodes:
        fabric = fabric_from(spec.fabric, list(nodes), document, (*where, "fabric"), optional=unwired)
    of_fabric = spec.fabric.topology if spec.fabric and fabric and not fabric.subnet else None
    placed = with_levels(list(nodes.values()), spec, of_fabric, document, where) if nodes else ()
    cluster = Cluster(spec.name, placed, fabric)
    if spec.slurm is None or (spec.backend and not nodes):  # a live cluster reports its own
        return cluster
    return with_rules(cluster, spec.slurm, lambda at, message: document.fail((*where, "slurm", *at), message))


def fleet_as_yaml(fleet: Fleet) -> str:
    """A fleet file that `read_fleet` reads back as the same fleet."""
    clusters = [
        {"name": cluster.name, "nodes": _pools(cluster)}
        | ({"fabric": fabric_as_content(cluster, cluster.fabric)} if cluster.fabric else {})
        | ({"slurm": section_as_content(section_of(cluster, cluster.slurm))} if cluster.slurm else {})
        for cluster in fleet.clusters
    ]
    teams = [
        {"name": team.name, "quota": team.quota / GPU, "limit": team.limit and team.limit / GPU, "weight": team.weight}
        | _given(parent=team.parent, node_selector=dict(team.node_selector))
        | _given(budget=team.budget and budget_as_content(team.budget))
        for team in fleet.queues
    ]
    clouds, cap = [cloud_as_content(cloud) for cloud in fleet.clouds], fleet.spending_cap and asdict(fleet.spending_cap)
    content = {"version": VERSION, "clusters": clusters} | _given(teams=teams, clouds=clouds, spending_cap=cap)
    content |= _given(
        gpu_weights=weights_as_content(fleet),
        gpu_prices=prices_as_content(fleet),
        currency=fleet.currency != DEFAULT_CURRENCY and fleet.currency,
    )
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _pools(cluster: Cluster) -> list[dict[str, object]]:
    pools, first = [], 0
    nodes = [without_partitions(node, cluster.slurm) for node in cluster.nodes] if cluster.slurm else cluster.nodes
    for node, alike in groupby(nodes, lambda node: replace(node, name="")):
        names = [each.name for each in alike]
        pool = {"count": len(names), **machine_as_content(node.gpus, node.gpu_type, node.cpus, node.memory)}
        types = [device.type for device in node.devices]
        pool |= _given(gpu_type=len(set(types)) > 1 and types, labels=dict(node.labels), domains=dict(node.domains))
        if set(ways := [device.sharing.value for device in node.devices]) - {Sharing.IDEAL}:
            pool["sharing"] = ways if len(set(ways)) > 1 else ways[0]
        if names != [f"{cluster.name}-{first + offset}" for offset in range(len(names))]:
            pool["names"] = names
        pools.append(pool)
        first += len(names)
    return pools


def _given(**keys: object) -> dict[str, object]:
    return {key: value for key, value in keys.items() if value}
