"""Runs many replays at once, for `compare`, `sweep`, `plan`, `what-if` and `train`."""

from gpufleet.study.runner.calls import Runner, part_of
from gpufleet.study.runner.choice import open_runner

__all__ = ["Runner", "open_runner", "part_of"]
