"""What any holder of a token may ask about the fleet."""

from dataclasses import replace

from fastapi import APIRouter

from gpufleet.controller.pages.nodes import NodeCondition, NodeFilter
from gpufleet.controller.pages.views import GpuMap, NodePage, Overview, TeamPage
from gpufleet.controller.storage.team_samples import Span
from gpufleet.controller.views import FleetStatus
from gpufleet.service.api.context import User
from gpufleet.service.api.queries import Limit, Name, Offset, Search

router = APIRouter(prefix="/v1")


@router.get("/overview")
def overview(call: User) -> Overview:
    """Totals, faults and the latest events. Its size does not grow with the jobs or the nodes."""
    return replace(call.pages.overview(), reload_error=call.context.reload_error())


@router.get("/map")
def gpu_map(call: User) -> GpuMap:
    """Who holds each GPU, in a character."""
    return call.pages.map()


@router.get("/nodes")
def nodes(
    call: User,
    cluster: Name = "",
    name: Name = "",
    state: NodeCondition | None = None,
    search: Search = "",
    offset: Offset = 0,
    limit: Limit = None,
) -> NodePage:
    """Each word of `search` must be part of a node's name or type of GPU, or its whole cluster or leaf."""
    return call.pages.nodes(NodeFilter(cluster, name, state, search), offset, limit)


@router.get("/teams")
def teams(call: User, span: Span = "day", search: Search = "", offset: Offset = 0, limit: Limit = None) -> TeamPage:
    """Each team now, and what it held and waited for over the `span` that ends now."""
    return call.pages.teams(span, search, offset, limit)


@router.get("/fleet")
def fleet(call: User, estimates: bool = False) -> FleetStatus:
    """Every node and every job that has not ended, in one answer. `estimates` adds the expected starts."""
    status = call.context.status(estimates)
    return replace(status, jobs=tuple(map(call.listed, status.jobs)))
