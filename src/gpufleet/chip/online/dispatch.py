"""Hands SMs and bandwidth to the running kernels, as a plan says.

An SM leaves a kernel only when the kernel ends, so a new plan waits for that drain. A kernel that is short of SMs
takes them as they come free, and each one that last ran another workload is idle for a moment first.
"""

import numpy as np

from gpufleet.chip.model.bandwidth import bottlenecks, load, served_once
from gpufleet.chip.model.gpu import Gpu
from gpufleet.chip.online.control import PartitionPlan
from gpufleet.chip.online.running import RunningWorkload


class Dispatcher:
    def __init__(self, gpu: Gpu, handover: float) -> None:
        self._gpu, self._sms, self._handover = gpu, gpu.sms, handover
        self.running: list[RunningWorkload] = []
        self._borrowers: list[RunningWorkload] = []

    def adopt(self, plan: PartitionPlan) -> None:
        by_name = {one.tenant.name: one for one in self.running}
        self._borrowers = [by_name[name] for name in plan.borrowers]
        sms, pages = [], []
        for name, one in by_name.items():
            own = plan.sms[name]
            one.owned = int(own.sum())
            one.floor = min(one.tenant.floor, one.owned)
            if one.pages is None and one.owned:
                one.pages = own
            pages.append(own if one.pages is None else one.pages)
            sms.append(own if one.owned else pages[-1])  # one that has lost all its SMs may still be draining
        for one, loads in zip(self.running, bottlenecks(load(self._gpu, np.array(sms), np.array(pages))), strict=True):
            one.loads = loads.tolist()

    def dispatch(self) -> None:
        """Called whenever a kernel has ended, so it is written for speed."""
        free = self._sms
        for one in self.running:
            free -= one.held
        for one in self.running:
            one.claimed = one.held
            if one.held < one.floor:
                one.claimed = min(one.floor, one.held + free)
                free -= one.claimed - one.held
        for one in self.running:
            if one.held < one.width and one.held < one.owned:
                free -= self._grow(one, min(one.width, one.owned, one.claimed + free))
        for one in self._borrowers:
            if free <= 0:
                break
            if one.held < one.width:
                free -= self._grow(one, min(one.width, one.claimed + free))
            elif one.claimed < one.owned:
                # A loan lasts until the borrower's kernel ends, so those behind it in line get only half.
                free -= (one.owned - one.claimed) // 2
        self._share_bandwidth()

    def _grow(self, one: RunningWorkload, sms: int) -> int:
        """Returns how many of the SMs it had not yet claimed."""
        more = max(0, sms - one.claimed)
        one.held, one.claimed = sms, one.claimed + more
        if sms > one.warm:
            one.stall += (sms - one.warm) * self._handover
            one.warm = sms
            taken = sum([other.warm for other in self.running]) - self._sms
            for other in self.running:
                if taken > 0:
                    lost = min(taken, other.warm - other.held)
                    other.warm -= lost
                    taken -= lost
        return more

    def _share_bandwidth(self) -> None:
        for one in self.running:
            one.rate = one.held
        for resource in range(len(self.running[0].loads)):
            asked = 0.0
            for one in self.running:
                asked += one.held * one.appetite * one.loads[resource]
            if asked > 1:
                demands = [one.held * one.appetite for one in self.running]
                for one, part in zip(self.running, served_once(demands, [o.loads for o in self.running]), strict=True):
                    one.rate *= part
                return
