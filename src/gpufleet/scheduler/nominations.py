"""Plans that are under way: nodes are held for some jobs while others leave them, or while links are patched."""

import math

from gpufleet.ledger.nodes import NodeState
from gpufleet.model.decisions import Decision, Start
from gpufleet.scheduler.jobs.plan import PreemptionPlan
from gpufleet.scheduler.jobs.queue import Entry
from gpufleet.scheduler.jobs.states import RUNNING, STOPPING
from gpufleet.scheduler.lifecycle import JobLifecycle
from gpufleet.scheduler.placement.budgeted import commit_budgets, within_budgets
from gpufleet.scheduler.placement.weighted_limits import within_limits
from gpufleet.scheduler.view import SchedulerView


class Nominations:
    def __init__(self, state: SchedulerView, jobs: JobLifecycle, decisions: list[Decision]) -> None:
        self._state, self._plans, self._jobs, self._decisions = state, state.plans, jobs, decisions

    def commit(self, plan: PreemptionPlan) -> bool:
        """Tell the victims to stop, and hold the nodes for the jobs that are to start.

        Returns False, and does nothing, if those jobs would together pass a budget, or a limit that weighs GPUs
        by type.
        """
        ledger, now = self._state.ledger, self._state.now
        if ledger.quotas.weights and not within_limits(plan, ledger):
            return False
        if ledger.budgets.limits and not (within_budgets(plan, ledger, now) and commit_budgets(plan, ledger, now)):
            return False
        for entry, reason in plan.leaving.items():
            if entry.state is RUNNING:
                self._jobs.preempt(entry, reason, plan.starts.get(entry))
        for entry, allocation in plan.starts.items():
            self._jobs.nominate(entry, allocation)
        self._plans.append(plan)
        self._set_ready_time(plan)
        return True

    def start_ready_jobs(self) -> None:
        """Those of each plan whose victims have all left and whose links are ready."""
        now = self._state.now
        for plan in self._plans:
            self._set_ready_time(plan)
            if plan.ready_at <= now:
                for entry, allocation in plan.starts.items():
                    self._jobs.begin_attempt(entry, allocation, now)
                    self._decisions.append(Start(entry.job.id, allocation))
        self._plans[:] = [plan for plan in self._plans if plan.ready_at > now]

    def give_up_on(self, victim: Entry) -> None:
        """A job that was told to stop runs on after all, so every plan that needs its nodes is dropped."""
        for plan in [plan for plan in self._plans if victim in plan.leaving]:
            self._plans.remove(plan)
            for entry in plan.starts:
                self._jobs.cancel_nomination(entry)
        if victim.state is STOPPING:
            self._jobs.keep_running(victim)

    def cancel_on(self, node: NodeState) -> None:
        """The node is down or gone."""
        for job in dict.fromkeys([task.job for task in node.tasks]):
            entry = self._state.entries[job]
            if entry.nomination and any(task.node == node.number for task in entry.nomination.tasks):
                self._jobs.cancel_nomination(entry)

    def _set_ready_time(self, plan: PreemptionPlan) -> None:
        if not plan.leaving and plan.ready_at == math.inf:
            setups = [each.wiring.setup for each in plan.starts.values() if each.wiring]
            plan.ready_at = self._state.now + max(setups, default=0.0)
