"""The `clouds`, `spending_cap` and `currency` sections of a fleet file."""

import math
import re
from dataclasses import asdict, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gpufleet.formats.clouds.catalogue import read_catalogue
from gpufleet.formats.document import Cpus, Document, Memory, Name, Section, Where
from gpufleet.formats.quantities import parse_seconds
from gpufleet.model.cloud import Cloud, Instance
from gpufleet.model.units import CPU, DAY, GIB, HOUR, UNLIMITED


def _money(amount: object) -> object:
    if str(amount).startswith("-"):
        raise ValueError("An amount of money cannot be negative")
    return str(amount).removeprefix("$")


def currency_code(code: object) -> str:
    if not re.fullmatch("[A-Za-z]{3}", str(code)):
        raise ValueError("Give the currency's three letters, such as USD or EUR")
    return str(code).upper()


Currency = Annotated[str, BeforeValidator(currency_code)]
Money = Annotated[float, BeforeValidator(_money), Field(le=1e15)]
Seconds = Annotated[float, BeforeValidator(lambda time: parse_seconds(str(time))), Field(ge=0, le=1e10)]
_Types = Annotated[list[Name], BeforeValidator(lambda types: types.split("|") if isinstance(types, str) else types)]


class _Instance(Section):
    name: str = ""
    gpus: Annotated[int, Field(ge=0, le=1024)]
    gpu_type: str = ""
    cpus: Cpus | None = None
    memory: Memory | None = None
    price: Money | None = None
    spot_price: Money | None = None


class CloudSection(Section):
    name: Name
    price_per_gpu_hour: Money | None = None
    spot_price_per_gpu_hour: Money | None = None
    gpu_type: _Types = Field(default_factory=list)
    instances: list[_Instance] = Field(default_factory=list)
    catalogue: str = ""
    region: str = ""
    host: str = ""
    capacity: Annotated[int, Field(ge=0)] | None = None
    startup_time: Seconds = 0.0
    billing_minimum: Seconds = 0.0
    transfer_cost: Money = 0.0
    transfer_cost_per_gib: Money = 0.0
    spot_lifetime: Annotated[Seconds, Field(ge=1)] | None = None
    backend: dict[str, Any] | None = None


class CapSection(Section):
    amount: Money
    period: Annotated[Seconds, Field(ge=HOUR)] = 30 * DAY
    lease: Annotated[Seconds, Field(ge=60)] = HOUR


def cloud_from(spec: CloudSection, document: Document, where: Where) -> Cloud:
    """Spot prices count only with a `spot_lifetime`, or they would be a discount with no risk."""
    by_the_gpu = spec.price_per_gpu_hour is not None or spec.spot_price_per_gpu_hour is not None
    if by_the_gpu + bool(spec.instances) + bool(spec.catalogue) != 1:
        document.fail(where, "give its prices by exactly one of price_per_gpu_hour, instances and catalogue.")
    spot_prices = spec.spot_price_per_gpu_hour, *(each.spot_price for each in spec.instances)
    if not spec.spot_lifetime and any(price is not None for price in spot_prices):
        document.fail(where, "spot prices need a spot_lifetime: the mean time until an interruption, such as 12h.")
    if (spec.region or spec.host) and not spec.catalogue:
        document.fail((*where, "region" if spec.region else "host"), "this chooses rows of a catalogue. Remove it.")
    instances = tuple(
        _instance(each, spec, document, (*where, "instances", n)) for n, each in enumerate(spec.instances)
    )
    if spec.catalogue:
        instances = _from_catalogue(spec, document, where)
    same = spec.model_dump(include={field for field in Cloud.__slots__ if field not in ("instances", "spot_lifetime")})
    types = () if instances else tuple(spec.gpu_type)
    return Cloud(**same, gpu_types=types, instances=instances, spot_lifetime=spec.spot_lifetime or math.inf)


def _instance(spec: _Instance, cloud: CloudSection, document: Document, where: Where) -> Instance:
    if spec.price is None and spec.spot_price is None:
        document.fail(where, "give it a price for an hour.")
    gpu_type = spec.gpu_type or next(iter(cloud.gpu_type), "")
    cpus, memory = round(spec.cpus * CPU) if spec.cpus else UNLIMITED, round(spec.memory or UNLIMITED)
    return Instance(spec.name or f"{spec.gpus}-gpu", spec.gpus, spec.price, spec.spot_price, gpu_type, cpus, memory)


def _from_catalogue(spec: CloudSection, document: Document, where: Where) -> tuple[Instance, ...]:
    if not spec.gpu_type:
        document.fail(where, "say which gpu_type to rent from the catalogue, or the slowest would always win.")
    listed = read_catalogue(document.path.parent / spec.catalogue, spec.gpu_type, spec.region, spec.host)
    if spec.spot_lifetime:
        return listed
    on_demand = tuple(replace(each, spot_price=None) for each in listed if each.price is not None)
    if not on_demand:
        document.fail(where, "the catalogue has only spot prices for these GPUs. Add a spot_lifetime, such as 12h.")
    return on_demand


def cloud_as_content(cloud: Cloud) -> dict[str, object]:
    """What `cloud_from` reads back as the same cloud, with no catalogue to look up."""
    usual = asdict(Cloud(""))
    content = {key: value for key, value in asdict(cloud).items() if value != usual[key]}
    if content.pop("gpu_types", None):
        content["gpu_type"] = list(cloud.gpu_types)
    if cloud.instances:
        content["instances"] = [
            {"name": each.name, "price": each.price, "spot_price": each.spot_price}
            | machine_as_content(each.gpus, each.gpu_type, each.cpus, each.memory)
            for each in cloud.instances
        ]
    return content


def machine_as_content(gpus: int, gpu_type: str, cpus: int, memory: int) -> dict[str, object]:
    content: dict[str, object] = {"gpus": gpus}
    if gpu_type:
        content["gpu_type"] = gpu_type
    if cpus < UNLIMITED:
        content["cpus"] = cpus / CPU
    if memory < UNLIMITED:
        content["memory"] = f"{memory}B" if memory % GIB else f"{memory // GIB}Gi"
    return content
