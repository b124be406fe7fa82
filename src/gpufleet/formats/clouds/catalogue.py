"""Cloud prices in SkyPilot's catalogue layout."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import polars as pl

from gpufleet.formats.table import Table, columns, read_table
from gpufleet.model.cloud import Instance
from gpufleet.model.errors import InputError, suggest
from gpufleet.model.gpu_types import gpu_type_key
from gpufleet.model.units import CPU, GIB, UNLIMITED

# Each column as the table names it, and as the file does.
_COLUMNS = {
    "instance_type": "InstanceType",
    "accelerator_name": "AcceleratorName",
    "accelerator_count": "AcceleratorCount",
    "vcpus": "vCPUs",
    "memory_gi_b": "MemoryGiB",
    "memory_gib": "MemoryGiB",
    "price": "Price",
    "spot_price": "SpotPrice",
    "region": "Region",
    "availability_zone": "AvailabilityZone",
}
_SPELLINGS = {name.replace("_", ""): name for name in _COLUMNS} | {"memorygib": "memory_gib"}


def read_catalogue(path: Path, gpu_types: Collection[str], region: str = "", host: str = "") -> tuple[Instance, ...]:
    """Each machine that has one of these GPUs, at its lowest prices in the region or zone, or anywhere.

    Accelerators that are listed without an instance type are attached to the instance type `host`.
    """
    table = _table(path)
    rows = _rows(table)
    if region:
        places = rows.select(pl.concat_list("region", "zone").explode().drop_nulls().unique().sort()).to_series()
        rows = rows.filter((pl.col("region") == region) | (pl.col("zone") == region))
        if rows.is_empty():
            raise InputError(f"{path}: nothing is listed in '{region}'. {suggest(region, places.head(200))}")
    # For GPUs, a price of 0 means that they are not on offer.
    gpus = rows.filter(pl.col("gpus") >= 1).with_columns(pl.col("price", "spot_price").replace(0, None))
    priced = gpus.filter(pl.col("price").is_not_null() | pl.col("spot_price").is_not_null())
    found = []
    for gpu_type in gpu_types:
        listed = priced["gpu_type"].drop_nulls().unique()
        names = [name for name in listed if gpu_type_key(name) == gpu_type_key(gpu_type)]
        of_type = priced.filter(pl.col("gpu_type").is_in(names))
        if of_type.is_empty():
            hint = suggest(gpu_type, listed.sort().head(60))
            raise InputError(
                f"{path}: it has no price for GPUs of type '{gpu_type}'{region and ' in '}{region}. {hint}"
            )
        found += [of_type.drop_nulls("name"), _on_host(of_type.filter(pl.col("name").is_null()), rows, host, path)]
    cheapest = pl.concat(found).group_by("name", "gpu_type", "gpus", maintain_order=True).min()
    return tuple(map(_instance, cheapest.iter_rows(named=True)))


def _table(path: Path) -> Table:
    table = read_table(path, [*_COLUMNS, *_SPELLINGS])
    table.cells = table.cells.rename(lambda name: _SPELLINGS.get(name.replace("_", ""), name))
    for name in ("accelerator_name", "accelerator_count", "price"):
        if name not in table.cells.columns:
            raise InputError(f"{path}, header: there is no {_COLUMNS[name]} column. Use SkyPilot's catalogue layout.")
    absent = (name for name in _COLUMNS if name not in table.cells.columns)
    table.cells = table.cells.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)
    table.cells = table.cells.with_columns(pl.col("price", "spot_price").str.replace(r"^(-?)\$\s*", "${1}"))
    return table


def _rows(table: Table) -> pl.DataFrame:
    numbers = {"gpus": "accelerator_count", "cpus": "vcpus", "memory": "memory_gib", "price": "price"}
    return table.cells.select(
        name="instance_type",
        gpu_type="accelerator_name",
        region="region",
        zone="availability_zone",
        **{field: columns.numbers(table, name) for field, name in (numbers | {"spot_price": "spot_price"}).items()},
    )


def _on_host(accelerators: pl.DataFrame, rows: pl.DataFrame, host: str, path: Path) -> pl.DataFrame:
    if accelerators.is_empty():
        return accelerators
    hosts = rows.filter(pl.col("name") == host)
    if hosts.is_empty():
        problem = f"there is no instance type '{host}'" if host else "their price leaves out the machine"
        raise InputError(
            f"{path}: {accelerators['gpu_type'][0]} GPUs are listed apart from their hosts, and {problem}. "
            "Set the cloud's `host` to the instance type that they are attached to."
        )
    # A host that costs nothing anywhere is paid for through its GPUs. Otherwise 0 means that it is not on offer.
    if hosts["price"].max():
        hosts = hosts.with_columns(pl.col("price", "spot_price").replace(0, None))
    both = accelerators.join(hosts, on=["region", "zone"], nulls_equal=True, suffix="_host", maintain_order="left")
    machines = both.with_columns(
        name=pl.format("{}+{}x{}", "name_host", pl.col("gpus").cast(pl.Int64), "gpu_type"),
        cpus="cpus_host",
        memory="memory_host",
        price=pl.col("price") + pl.col("price_host"),
        spot_price=pl.col("spot_price") + pl.col("spot_price_host"),
    ).filter(pl.col("price").is_not_null() | pl.col("spot_price").is_not_null())
    if machines.is_empty():
        gpu_type = accelerators["gpu_type"][0]
        raise InputError(f"{path}: no zone has both '{host}' and {gpu_type} GPUs at a price. Change `host`.")
    return machines.select(accelerators.columns)


def _instance(row: dict[str, Any]) -> Instance:
    cpus, memory = (round(row[key] * unit) if row[key] else UNLIMITED for key, unit in (("cpus", CPU), ("memory", GIB)))
    return Instance(
        row["name"], math.floor(row["gpus"]), row["price"], row["spot_price"], row["gpu_type"], cpus, memory
    )
