"""A real service on loopback whose clusters are in memory, so that they can be of any size and have any users."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from gpufleet.backends.base import Backend, JobReport, JobSpec, NodeReport, Phase, PlacedTask, Report, Setup
from gpufleet.backends.errors import RefusedError, UnreachableError
from gpufleet.controller.manager import ControllerManager
from gpufleet.controller.settings import Settings
from gpufleet.formats.backends.base import BackendSection, PoolSection
from gpufleet.formats.backends.live_fleet import BackendConfig, LiveFleet
from gpufleet.formats.backends.local import LocalSection
from gpufleet.model.fleet import Cluster, Fleet, Node
from gpufleet.model.job import Job, Request
from gpufleet.model.units import GPU
from gpufleet.policy.presets import preset
from gpufleet.service.api.middleware import Limits
from gpufleet.service.listener import Listener
from gpufleet.service.private import make_private_folder
from gpufleet.service.server import Service


class _Section(BackendSection):
    context: str  # by which the service tells two clusters apart


class StandIn(Backend):
    """Its jobs start and stop at once. As in a real backend, a job's report stays the same object until it changes."""

    def __init__(self, name, nodes, gpu_type="H100", nodes_per_leaf=0, clouds=()):
        pools = {cloud: PoolSection() for cloud in clouds}
        super().__init__(Setup(name, _Section(kind="standin", context=name), Path(name), clouds=pools))
        self.name, self.jobs, self.trouble = name, {}, ""
        self.nodes = tuple(
            NodeReport(
                Node.uniform(node, 8, gpu_type), leaf=f"leaf-{index // nodes_per_leaf}" if nodes_per_leaf else ""
            )
            for index, node in enumerate(nodes)
        )

    def add(self, id, gpus, *, on=(), age=0.0, managed=True, rents=False, **labels):
        """It waits, unless it is `on` some nodes."""
        job = Job(id, time.time() - age, Request.simple(round(gpus * GPU)), **labels)
        spec = JobSpec(job, clouds=None if rents else frozenset())
        tasks = tuple(PlacedTask(node, job.request.gpus // len(on)) for node in on)
        phase, started = (Phase.RUNNING, job.submit_time) if on else (Phase.WAITING, None)
        self.jobs[id] = JobReport(spec, phase, tasks, managed, started=started)
        self.setup.wake()
        return f"{self.name}/{id}"

    def end(self, id, phase=Phase.SUCCEEDED, note=""):
        self._change(id, phase=phase, tasks=(), note=note, ended=time.time())

    def poll(self):
        if self.trouble:
            raise UnreachableError(self.trouble)
        return Report(self.nodes, self.jobs.copy())

    def read(self, submission):
        raise NotImplementedError

    def create_held(self, name, submission):
        raise RefusedError("its jobs are added directly")

    def start(self, launch):
        self._change(launch.job, phase=Phase.RUNNING, tasks=launch.tasks, started=time.time())

    def extend(self, job, deadline): ...

    def stop(self, job, why):
        self._change(job, phase=Phase.WAITING, tasks=())

    def cancel(self, job):
        self.jobs.pop(job, None)

    forget = cancel

    def _change(self, id, **fields):
        if id in self.jobs:
            self.jobs[id] = replace(self.jobs[id], **fields)
        self.setup.wake()


def serve_stand_ins(folder, clusters, policy="greedy", *, local_gpus=0, shadow=False, **fleet):
    """Returns the service and its manager. With `local_gpus`, this machine is one more cluster, named lab."""
    by_name = {cluster.name: cluster for cluster in clusters}

    def backend(setup):
        by_name[setup.name].setup = setup
        return by_name[setup.name]

    # The service finds a kind of backend by the name of its module.
    sys.modules["gpufleet.backends.standin"] = SimpleNamespace(StandinBackend=backend)
    owned = [Cluster(name, ()) for name in by_name]
    configs = {name: BackendConfig(each.setup.settings, dict(each.setup.clouds)) for name, each in by_name.items()}
    if local_gpus:
        owned.append(Cluster("lab", (Node.uniform("lab-0", local_gpus, "L40S"),)))
        configs["lab"] = BackendConfig(LocalSection(kind="local"))
    make_private_folder(folder, ())
    settings = Settings(LiveFleet(Fleet(tuple(owned), **fleet), configs), preset(policy), shadow=shadow)
    manager = ControllerManager(settings, folder)
    return Service(manager, Listener("127.0.0.1", 0, None, None), Limits(), None, None), manager
