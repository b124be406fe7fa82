"""The web application: the API, the dashboard's files, health checks and metrics, all behind one middleware."""

from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from gpufleet.backends.errors import DiskFullError, ForbiddenError, NoSuchError, UnavailableError, UnreachableError
from gpufleet.model.errors import InputError
from gpufleet.service.access.sign_in.settings import SignInSettings
from gpufleet.service.api import (
    admin_routes,
    fleet_routes,
    metrics,
    save_routes,
    sign_in_routes,
    usage_routes,
    user_routes,
)
from gpufleet.service.api.context import ApiContext, User
from gpufleet.service.api.middleware import AdmissionMiddleware, Limits, refusal_response
from gpufleet.service.errors import ServiceError

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def build_app(context: ApiContext, limits: Limits, sign_in: SignInSettings | None) -> ASGIApp:
    app = FastAPI(title="gpufleet", version="1", openapi_url="/v1/openapi.json", docs_url=None, redoc_url=None)
    app.router.redirect_slashes = False
    app.state.context = context
    app.include_router(user_routes.router)
    app.include_router(fleet_routes.router)
    app.include_router(save_routes.router)
    app.include_router(usage_routes.router)
    app.include_router(admin_routes.router)
    app.include_router(sign_in_routes.router(context, sign_in))
    app.add_middleware(GZipMiddleware, minimum_size=2**14, compresslevel=1)
    for error in (InputError, UnavailableError, UnreachableError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(error, _refuse)
    answers: Counter[int] = Counter()

    @app.get("/metrics", include_in_schema=False)
    def scrape(call: User) -> Response:
        folder, reload_failed = context.controller.manager.folder, bool(context.reload_error())
        text = metrics.Scrape(call.pages.metrics(), dict(answers), reload_failed, folder).text()
        return Response(text, media_type=metrics.CONTENT_TYPE)

    # The probes are async, so that they do not queue behind requests for a thread.
    async def alive() -> Response:
        health = context.controller.manager.health()
        return JSONResponse({"alive": health.alive, "leading": health.leading}, 200 if health.alive else 503)

    async def ready() -> Response:
        is_ready = context.access() is not None
        return JSONResponse({"ready": is_ready}, 200 if is_ready else 503)

    public = {"/healthz": alive, "/readyz": ready} | _dashboard()
    for path, endpoint in public.items():
        app.add_api_route(path, endpoint, methods=["GET", "HEAD"], include_in_schema=False)
    open_paths, limited = {*public, *sign_in_routes.PUBLIC}, sign_in_routes.RATE_LIMITED
    return AdmissionMiddleware(
        app, context.access, open_paths, limited, limits, lambda status: answers.update([status])
    )


def _dashboard() -> dict[str, Callable[[], Awaitable[Response]]]:
    """Its files hold no data. They ask for a token, and call the API with it."""

    def serving(content: bytes, media_type: str) -> Callable[[], Awaitable[Response]]:
        async def endpoint() -> Response:
            return Response(content, media_type=media_type)

        return endpoint

    folder = Path(__file__).parents[1] / "dashboard"
    return {
        "/" if file.name == "index.html" else f"/dashboard/{file.relative_to(folder).as_posix()}": serving(
            file.read_bytes(), media_type
        )
        for file in folder.rglob("*")
        if (media_type := _MEDIA_TYPES.get(file.suffix[1:]))
    }


def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ForbiddenError):
        asked = f"{request.method} {request.scope['path'][:200]}"
        request.state.call.record("refused", request=asked, status=403, why=str(error)[:500])
    return refusal_response(_as_refusal(error))


def _as_refusal(error: Exception) -> ServiceError:
    match error:
        case ServiceError():
            return error
        case ForbiddenError():
            return ServiceError(str(error), 403)
        case NoSuchError():
            return ServiceError(str(error), 404)
        case DiskFullError():
            return ServiceError(str(error), 507)
        case InputError():
            return ServiceError(str(error), 400)
        case UnavailableError():
            return ServiceError(str(error), 503, retry_after=1)
        case UnreachableError():
            return ServiceError(f"The cluster does not answer: {error}", 502)
        case RequestValidationError():
            return ServiceError(_first_fault(error), 400)
        case HTTPException():
            return ServiceError(f"{error.detail}. /v1/openapi.json describes the API.", error.status_code)
    return ServiceError("The service failed at this, and its log has the details.", 500)


def _first_fault(error: RequestValidationError) -> str:
    fault = error.errors()[0]
    has_no_body = fault["type"] == "missing" and not fault["loc"][1:]
    if has_no_body or fault["type"] in ("json_invalid", "model_attributes_type"):
        return "The request cannot be read. Send a JSON object, with 'Content-Type: application/json'."
    field = ".".join(str(part)[:60] for part in fault["loc"][1:] if part != "[key]") or "The request is wrong"
    return f"{field}: {fault['msg'].removeprefix('Value error, ')}."
