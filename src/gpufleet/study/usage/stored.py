"""`usage` of a service that is not running."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpufleet.controller.storage.database import Database
from gpufleet.controller.storage.job_store import JobStore
from gpufleet.controller.storage.runs import all_runs
from gpufleet.formats.fleet.file import fleet_in
from gpufleet.model.fleet import Fleet
from gpufleet.study.usage.query import Query
from gpufleet.study.usage.records import of_service
from gpufleet.study.usage.totals import summary_of


def stored_usage(state: Path, query: Query) -> dict[str, Any]:
    with closing(Database(state, create=False)) as database:
        text = JobStore(database).get("fleet", "")
        fleet = fleet_in(database.path, text) if text else Fleet(())
        records = of_service(all_runs(database), fleet.gpu_prices, fleet.currency)
    note = "The service is not running, so the runs that were under way when it stopped are left out."
    return summary_of(replace(records, source="the service's state folder", notes=[*records.notes, note]), query)
