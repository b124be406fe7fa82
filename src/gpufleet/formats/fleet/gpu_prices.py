"""The `gpu_prices` section of a fleet file: what an hour of an owned GPU costs."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from gpufleet.formats.clouds.section import Money
from gpufleet.formats.document import Document, Name
from gpufleet.ledger.budgets import owned_prices
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.fleet import ANY_GPU, Fleet, GpuWeights
from gpufleet.model.gpu_types import gpu_type_key

Prices = Annotated[
    dict[Name, Money], BeforeValidator(lambda given: given if isinstance(given, Mapping) else {ANY_GPU: given})
]


def prices_given(given: object) -> GpuWeights:
    """From a command's options."""
    try:
        return () if given is None else tuple(TypeAdapter(Prices).validate_python(given).items())
    except ValidationError as error:
        wrong = str(error.errors()[0]["input"])[:100]
        raise InputError(f"--price cannot be '{wrong}'. Give a GPU-hour's price, as 1.5 or H100=2.5.") from None


def check_priced_types(fleet: Fleet, document: Document) -> None:
    """A misspelt type would cost nothing, or the price of any other, without a word."""
    prices, types = owned_prices(fleet.gpu_prices), _owned_types(fleet)
    for name in dict(fleet.gpu_prices).keys() - prices_as_content(fleet).keys():
        if unpriced := [each for each in types if prices.lacks(each)]:
            document.fail(
                ("gpu_prices", name),
                f"no GPU of the fleet is of this type, and '{unpriced[0]}' has no price of its own. "
                f"{suggest(name, unpriced)} If the name is right, give every type a price.",
            )


def prices_as_content(fleet: Fleet) -> dict[str, float]:
    """Without the types that the fleet lacks."""
    used = {ANY_GPU, *map(owned_prices(fleet.gpu_prices).listed_as, _owned_types(fleet))}
    return {name: price for name, price in fleet.gpu_prices if gpu_type_key(name) in used}


def _owned_types(fleet: Fleet) -> list[str]:
    return sorted({device.type for node in fleet.nodes for device in node.devices}) if fleet.gpu_prices else []
