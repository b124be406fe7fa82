"""Decides which stages and features a policy needs on a fleet, and installs them. No other module asks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

from gpufleet.chip.model.workload import Workload
from gpufleet.estimate.base import Estimator
from gpufleet.ledger.ledger import Ledger
from gpufleet.model.sharing import Sharing
from gpufleet.scheduler.features.base import SchedulerParts
from gpufleet.scheduler.features.budgets import BudgetEnforcer
from gpufleet.scheduler.features.burst_stage import CloudBurstStage
from gpufleet.scheduler.features.bursting import Bursting
from gpufleet.scheduler.features.learning import DemandCounting, RunTimeLearning
from gpufleet.scheduler.features.link_speeds import LinkSpeeds
from gpufleet.scheduler.features.preemption import Preemption
from gpufleet.scheduler.features.quotas import QuotaEnforcer, QuotaWeigher
from gpufleet.scheduler.features.rebalancing import Rebalance, Rebalancing
from gpufleet.scheduler.features.reranking import Reranking
from gpufleet.scheduler.features.rules import PlacementRules
from gpufleet.scheduler.features.sharing import GpuSharing, GpuSharingStage
from gpufleet.scheduler.features.site_limits import SiteLimitEnforcer
from gpufleet.scheduler.features.team_order import TeamOrder
from gpufleet.scheduler.features.timed_walks import TimedTraversal, TimedWalks
from gpufleet.scheduler.features.type_choice import GpuTypeStage, TypeChoice
from gpufleet.scheduler.features.type_speeds import TypeSpeeds
from gpufleet.scheduler.hooks import Hooks
from gpufleet.scheduler.placement.network import NetworkStage
from gpufleet.scheduler.placement.stages import ChooseCluster, Place
from gpufleet.scheduler.plugin import Plugin
from gpufleet.scheduler.preemption.stage import MakeRoom
from gpufleet.scheduler.stages import FairShare, Order, QueueTraversal, ReservationStage
from gpufleet.scheduler.view import SchedulerView


@dataclass(slots=True)
class Stages:
    """A policy, built. A step with None is absent."""

    share: FairShare | None
    order: Order
    walk: QueueTraversal
    types: GpuTypeStage | None
    cluster: ChooseCluster | None
    place: Place
    network: NetworkStage
    room: MakeRoom | None
    reserve: ReservationStage | None
    tidy: Rebalance | None
    burst: CloudBurstStage | None
    split: GpuSharingStage | None
    estimate: Estimator

    def fresh(self, estimator: Estimator) -> "Stages":
        """New stages with the same settings, for a second scheduler."""
        steps = (step.name for step in fields(self) if step.name != "estimate")
        return Stages(**{step: _with_same_settings(getattr(self, step)) for step in steps}, estimate=estimator)


class PluginSet:
    def __init__(
        self,
        state: SchedulerView,
        hooks: Hooks,
        parts: SchedulerParts,
        stages: Stages,
        profiles: Mapping[str, Workload],
        learns: bool | None,
    ) -> None:
        self._state, self._hooks, self._parts = state, hooks, parts
        self._stages, self._profiles, self._learns = stages, profiles, learns
        self._installed: dict[type, Plugin] = {}
        self._added: list[Plugin] = []
        self._saved: dict[str, Any] = {}  # kept for plugins that are not installed, or not yet

    def install(self) -> None:
        """Add what the fleet now calls for. Nothing is taken out again, since running jobs may depend on it."""
        installed: dict[type, Plugin] = {}
        for kind, needed, make in self._candidates():
            if kind in self._installed:
                installed[kind] = self._installed[kind]
            elif needed:
                installed[kind] = self._attach(make())
        self._installed = installed
        self._hooks.register([*installed.values(), *self._added])
        teams = self._state.find(TeamOrder) if self._stages.share or self._state.ledger.quotas.queues else None
        self._parts.queues.set_standing(teams.standing if teams else None)

    def add(self, plugin: Plugin) -> None:
        """Install one that a job calls for. Its hooks are called after the others'."""
        self._added.append(self._attach(plugin))
        self._hooks.register([*self._installed.values(), *self._added])

    def save(self) -> dict[str, Any]:
        return self._saved | {each.saved_as: each.save() for each in self._installed.values() if each.saved_as}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._saved = dict(saved)
        for plugin in self._installed.values():
            if plugin.saved_as in saved:
                plugin.restore(saved[plugin.saved_as])
        if teams := self._state.find(TeamOrder):
            teams.forget()

    def _candidates(self) -> Iterator[tuple[type, object, Callable[[], Plugin]]]:
        """Each plugin, whether it is needed, and how to make it; in the order in which their hooks are called."""
        stages, parts, ledger = self._stages, self._parts, self._state.ledger
        burst, split = stages.burst, stages.split
        shares = split and (self._profiles or GpuSharing in self._installed or _has_real_sharing(ledger))
        types = stages.types if stages.types and (self._state.speeds or not stages.types.needs_speeds) else None
        always: list[Plugin | None] = [
            stages.share,
            stages.order,
            stages.walk,
            stages.cluster,
            stages.place,
            stages.network,
            stages.room,
            stages.reserve,
            stages.tidy,
            types,
        ]
        used = [*filter(None, [*always, burst if ledger.accounts.clouds else None, split if shares else None])]
        learns = any(stage.uses_estimates for stage in used) if self._learns is None else self._learns
        reranks = type(stages.order).review_at is not Order.review_at

        yield TypeSpeeds, self._state.speeds, partial(TypeSpeeds, parts)
        yield RunTimeLearning, learns, partial(RunTimeLearning, parts)
        yield DemandCounting, any(stage.uses_demand for stage in used), partial(DemandCounting, parts)
        yield BudgetEnforcer, ledger.budgets.limits, partial(BudgetEnforcer, parts)
        yield QuotaEnforcer, ledger.quotas.queues, partial(QuotaEnforcer, parts)
        yield TeamOrder, stages.share or ledger.quotas.queues, partial(TeamOrder, parts, stages.share)
        yield SiteLimitEnforcer, ledger.sites.by_cluster, partial(SiteLimitEnforcer, parts)
        yield QuotaWeigher, ledger.quotas.queues and ledger.quotas.weights, partial(QuotaWeigher, parts)
        yield LinkSpeeds, any(cluster.links for cluster in ledger.clusters.values()), partial(LinkSpeeds, parts)
        yield (
            PlacementRules,
            any(each.occupancy.hosts for each in ledger.clusters.values()),
            partial(PlacementRules, parts),
        )
        for stage in filter(None, [*always, burst, split]):
            yield type(stage), any(stage is each for each in used), partial(_itself, stage)
        if isinstance(stages.walk, TimedTraversal):
            yield TimedWalks, True, partial(TimedWalks, parts, stages.walk)
        if stages.room:
            yield Preemption, True, partial(Preemption, parts, stages.room)
        if burst:
            yield Bursting, ledger.accounts.clouds, partial(Bursting, parts, burst)
        if stages.tidy:
            yield Rebalancing, True, partial(Rebalancing, parts, stages.tidy)
        if split:
            yield GpuSharing, shares, partial(GpuSharing, parts, split, self._profiles)
        if types:
            yield TypeChoice, True, partial(TypeChoice, parts, types)
        yield Reranking, reranks, partial(Reranking, parts, stages.order)

    def _attach(self, plugin: Plugin) -> Plugin:
        """One that comes late is told of the jobs that are already there."""
        self._state.plugins.update(dict.fromkeys(type(plugin).__mro__, plugin))
        plugin.attach(self._state)
        for entry in self._state.entries.values():
            plugin.on_arrive(entry)
            if entry.attempt:
                plugin.on_start(entry)
            if entry.nomination:
                plugin.on_nominate(entry)
        if plugin.saved_as in self._saved:
            plugin.restore(self._saved[plugin.saved_as])
        return plugin


def _has_real_sharing(ledger: Ledger) -> bool:
    """On such GPUs, a job with no profile may come to share by one that is learned."""
    kinds = {id(node.spec.devices): node.spec.devices for node in ledger.nodes}.values()
    return any(device.sharing in (Sharing.MPS, Sharing.MIG) for devices in kinds for device in devices)


def _with_same_settings(stage: Any) -> Any:
    return replace(stage) if is_dataclass(stage) and not isinstance(stage, type) else stage and type(stage)()


def _itself(plugin: Plugin) -> Plugin:
    return plugin
