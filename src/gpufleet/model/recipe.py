"""A policy as data: which stage does each step of the pass, and with what settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Choice:
    """A stage by name. Settings left out take the stage's defaults."""

    use: str
    settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """`steps` maps a step to its stage. A `clairvoyant` recipe is told the true durations."""

    name: str
    steps: Mapping[str, Choice]
    clairvoyant: bool = False
