"""What a rule says of one waiting job."""

from dataclasses import replace
from typing import NamedTuple

from gpufleet.backends.base import JobReport, Phase
from gpufleet.backends.slurm.client.cluster import SlurmCluster
from gpufleet.model.units import GPU


class Ruling(NamedTuple):
    """The job may not start now, or if nodes are given, not on those. `note` is for a job that has others."""

    why: str
    nodes: frozenset[str] | None = None
    note: str = ""

    def apply(self, report: JobReport, cluster: SlurmCluster) -> JobReport:
        if self.nodes is not None and report.spec.nodes:
            spec, request = report.spec, report.spec.job.request
            left = (report.spec.nodes[0] or frozenset()) - self.nodes
            gpus = sum(cluster.slurm_nodes[name].node.gpus for name in left) * GPU
            if spec.clouds or (len(left) >= max(request.workers, 1) and gpus >= request.gpus):
                return replace(
                    report, spec=spec._replace(nodes=(left,) * len(request.groups)), note=self.note or report.note
                )
        return replace(report, phase=Phase.HELD, note=self.why, declined=True)
