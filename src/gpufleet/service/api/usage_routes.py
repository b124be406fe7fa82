"""Who has used what."""

from typing import Annotated

from fastapi import APIRouter, Query

from gpufleet.service.api.context import User
from gpufleet.study.usage.query import query_of
from gpufleet.study.usage.records import of_service
from gpufleet.study.usage.totals import summary_of

router = APIRouter(prefix="/v1")

Names = Annotated[list[str] | None, Query(max_length=100)]


@router.get("/usage")
def usage(
    call: User,
    by: str = "team",
    since: str | None = None,
    until: str | None = None,
    timezone: str = "UTC",
    team: Names = None,
    user: Names = None,
) -> dict[str, object]:
    """GPU-hours, waits, lost work and cost. `by` lists any of team, user, cluster and month, with commas between.

    As in the list of jobs, everyone sees who has held what.
    """
    query = query_of(by, since, until, timezone, team or (), user or ())
    fleet = call.controller.manager.settings.fleet.fleet
    return summary_of(of_service(call.controller.runs(), fleet.gpu_prices, fleet.currency), query)
