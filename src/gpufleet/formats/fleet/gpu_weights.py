"""The `gpu_weights` section of a fleet file."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from gpufleet.formats.document import Document
from gpufleet.ledger.weights import TypeWeights
from gpufleet.model.errors import suggest
from gpufleet.model.fleet import Fleet, GpuWeights
from gpufleet.model.gpu_types import gpu_type_key

Weight = Annotated[float, Field(ge=0.001, le=1000)]


def weights_from(given: Mapping[str, float], document: Document) -> GpuWeights:
    named: dict[str, str] = {}
    for name in given:
        if (first := named.setdefault(gpu_type_key(name), name)) != name:
            document.fail(("gpu_weights", name), f"this is the same type as '{first}'. Remove one.")
    return tuple(given.items())


def check_weighted_types(fleet: Fleet, document: Document) -> None:
    """A misspelt type would count as 1 without a word."""
    if (unused := unused_weights(fleet)) and (unweighted := _unweighted(fleet)):
        document.fail(
            ("gpu_weights", unused[0]),
            f"no GPU of the fleet is of this type, and {unweighted[0]} has no weight. "
            f"{suggest(unused[0], unweighted)} If the name is right, give every type a weight.",
        )


def weights_as_content(fleet: Fleet) -> dict[str, float]:
    return dict(fleet.gpu_weights) | dict.fromkeys(_unweighted(fleet) if unused_weights(fleet) else (), 1.0)


def unused_weights(fleet: Fleet) -> list[str]:
    used = set(map(TypeWeights(fleet.gpu_weights).listed_as, _types(fleet)))
    return [name for name, _ in fleet.gpu_weights if gpu_type_key(name) not in used]


def _unweighted(fleet: Fleet) -> list[str]:
    return list(filter(TypeWeights(fleet.gpu_weights).lacks, _types(fleet)))


def _types(fleet: Fleet) -> list[str]:
    """Owned and rented. They matter only if there are weights."""
    if not fleet.gpu_weights:
        return []
    names = [device.type for node in fleet.nodes for device in node.devices]
    for cloud in fleet.clouds:
        names += [*cloud.gpu_types, *(each.gpu_type for each in cloud.instances)]
    return list({gpu_type_key(name): name for name in dict.fromkeys(names) if name}.values())
