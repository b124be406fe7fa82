"""What an hour of an owned GPU costs."""

from gpufleet.ledger.budgets import owned_prices
from gpufleet.model.errors import suggest
from gpufleet.model.fleet import ANY_GPU, GpuWeights
from gpufleet.model.gpu_types import gpu_type_key


class PriceList:
    """It remembers the types that it is asked for, so that a misspelt one can be named."""

    def __init__(self, given: GpuWeights) -> None:
        self._prices, self._asked = owned_prices(given), set[str]()

    def of(self, gpu_type: str) -> float | None:
        self._asked.add(gpu_type)
        return self._prices.of_type(gpu_type) if self._prices.covers(gpu_type) else None

    def notes_on_unused(self) -> list[str]:
        used, types = {ANY_GPU, *map(self._prices.listed_as, self._asked)}, sorted(self._asked - {""})
        return [
            f"No job is known to have run on '{name[:100]}', so its price was not used. "
            + (suggest(name, types[:50]) if types else "The source names no types. Give one price for all, or --fleet.")
            for name, _ in self._prices.given
            if gpu_type_key(name) not in used
        ]
