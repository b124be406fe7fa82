"""Runs many replays at once, for `compare`, `sweep`, `plan` and `train`."""

from gpufleet.study.runner.calls import Runner
from gpufleet.study.runner.choice import open_runner

__all__ = ["Runner", "open_runner"]
