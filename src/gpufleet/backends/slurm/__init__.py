"""Slurm, driven through its own commands. A job is deferred until the scheduler places it, then pinned and released."""

from gpufleet.backends.slurm.backend import SlurmBackend
from gpufleet.backends.slurm.handback import HandedBack, hand_back

__all__ = ["HandedBack", "SlurmBackend", "hand_back"]
