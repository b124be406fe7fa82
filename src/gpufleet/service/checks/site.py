"""What the checks share."""

from dataclasses import dataclass, field

from gpufleet.formats.backends.live_fleet import LiveFleet
from gpufleet.model.fleet import Node


@dataclass(frozen=True)
class Site:
    """`timeout` is for one answer. The check of each backend adds its owned `nodes`, if it can read them."""

    fleet: LiveFleet
    shadow: bool
    timeout: float
    nodes: dict[str, list[Node]] = field(default_factory=dict)
