"""The HTTP routes. Every path starts with the token, and images are addressed by ID."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from histomode._core.errors import InputError
from histomode._output.job import RGB_CHANNEL
from histomode._output.validation_file import Study
from histomode._review.auth import AuthMiddleware
from histomode._review.blind_count import encode_study, update_study
from histomode._review.editor import ConflictError
from histomode._review.image_session import ImageSession
from histomode._review.session_cache import SessionCache, UnknownImageError
from histomode._review.tiles import TileRequest

_PAGE_DIRECTORY = Path(__file__).with_name("page")
# Not from `mimetypes`: some systems register .js as text/plain, which browsers do not run as a module.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATUS_CODES = {UnknownImageError: 404, ConflictError: 409, InputError: 422, OSError: 507}
_MAX_BODY_BYTES = 1_000_000
_MAX_COORDINATE = 1e9
_MAX_LEVEL = 30


def make_app(sessions: SessionCache, token: str, is_blind: bool) -> ASGIApp:
    """Return the application for requests that have `token`. If `is_blind`, it serves no result at all."""
    directory = sessions.run_index.directory
    paths = [path for path in _PAGE_DIRECTORY.rglob("*") if path.suffix in _MEDIA_TYPES]
    static_files = {path.relative_to(_PAGE_DIRECTORY).as_posix(): path for path in paths}

    def get_page(request: Request) -> Response:
        html = (_PAGE_DIRECTORY / "index.html").read_text(encoding="utf-8")
        return HTMLResponse(html.replace("{token}", token).replace("{script}", "validation" if is_blind else "main"))

    def get_static_file(request: Request) -> Response:
        if path := static_files.get(request.path_params["name"]):
            return Response(path.read_bytes(), media_type=_MEDIA_TYPES[path.suffix])
        return Response(None, 404)

    def get_run(request: Request) -> Response:
        listing = sessions.run_index.list_images()
        is_unchanged = request.query_params.get("version") == listing["version"]
        return _make_json_response(({} if is_unchanged else listing) | get_table_status())

    def get_table_status() -> dict[str, Any]:
        return {"tables": {"state": sessions.table_updater.state, "error": sessions.table_updater.error}}

    def respond_with_study(study: Study, observer: str) -> Response:
        return _make_json_response(encode_study(study, sessions.run_index.get_run(), observer) | get_table_status())

    def get_study(request: Request) -> Response:
        return respond_with_study(Study.read(directory), request.query_params.get("observer", ""))

    async def post_mark(request: Request) -> Response:
        command = await _read_command(request)
        study, is_scored = await run_in_threadpool(update_study, directory, command)
        if is_scored:
            sessions.table_updater.request_update()
        return respond_with_study(study, command["observer"])

    def with_session(handler: Callable[[ImageSession, Request], Any]) -> Callable[[Request], Response]:
        def handle_request(request: Request) -> Response:
            content = handler(sessions.open_session(request.path_params["image"]), request)
            return content if isinstance(content, Response) else _make_json_response(content)

        return handle_request

    async def post_edit(request: Request) -> Response:
        command = await _read_command(request)
        response = await run_in_threadpool(with_session(lambda s, _: s.run_command(command)), request)
        sessions.table_updater.request_update()
        return response

    contrast_route = Route("/contrast", with_session(_get_contrast))
    tile_path = "/{layer}/{level:int}/{column:int}/{row:int}"
    if is_blind:
        routes = [Route("/validation", get_study), Route("/validation", post_mark, methods=["POST"])]
        image_routes = [
            Route("/source", with_session(lambda session, request: session.get_source(_parse_position(request)))),
            Route(tile_path, with_session(_get_source_tile)),
        ]
    else:
        routes = [Route("/run", get_run)]
        image_routes = [
            Route("/metadata", with_session(lambda session, _: session.get_metadata())),
            Route("/state", with_session(lambda session, _: session.get_state())),
            Route("/plane", with_session(_get_plane)),
            Route("/edits", post_edit, methods=["POST"]),
            Route("/objects", with_session(_get_objects)),
            Route("/low-confidence", with_session(_get_low_confidence_object)),
            Route("/density", with_session(lambda session, _: session.render_density_map())),
            Route(tile_path, with_session(_get_tile)),
        ]
    images = Mount("/images/{image}", routes=[*image_routes, contrast_route])
    api = Mount(f"/{token}", routes=[*routes, Route("/page/{name:path}", get_static_file), images])
    app = Starlette(
        routes=[Route("/", get_page), api],
        exception_handlers={error: partial(_handle_error, code) for error, code in _STATUS_CODES.items()},
    )
    return AuthMiddleware(app, token)


def _get_tile(session: ImageSession, request: Request) -> Response:
    layer, level, column, row = (request.path_params[name] for name in ("layer", "level", "column", "row"))
    limits = None
    if "low" in request.query_params:
        limits = _parse_number(request, "low", math.inf), _parse_number(request, "high", math.inf)
    if level > _MAX_LEVEL or (limits and limits[0] >= limits[1]):
        raise InputError(f"level must be at most {_MAX_LEVEL}, and low must be less than high")
    layout, channel = _parse_index(request, "layout"), _parse_index(request, "channel", RGB_CHANNEL)
    tile_request = TileRequest(layout, _parse_position(request), level, column, row, channel, limits)
    content, media_type = session.render_tile(layer, tile_request)
    return Response(content, media_type=media_type)


def _get_source_tile(session: ImageSession, request: Request) -> Response:
    if request.path_params["layer"] != "image" or session.renderer.is_fallback:
        raise InputError("a blind count shows only the source image")
    return _get_tile(session, request)


def _get_plane(session: ImageSession, request: Request) -> Any:
    return session.get_plane(_parse_index(request, "layout"), _parse_position(request))


def _get_objects(session: ImageSession, request: Request) -> Any:
    left, top, right, bottom = (_parse_number(request, edge) for edge in ("left", "top", "right", "bottom"))
    downsample = max(_parse_number(request, "downsample"), 0.01)
    return session.get_objects(_parse_position(request), (left, top, right, bottom), downsample)


def _get_low_confidence_object(session: ImageSession, request: Request) -> Any:
    rank, direction = (_parse_index(request, name, -1) for name in ("rank", "direction"))
    return session.find_low_confidence_object(rank, direction)


def _get_contrast(session: ImageSession, request: Request) -> Any:
    return session.renderer.measure_contrast(_parse_index(request, "channel", RGB_CHANNEL))


def _parse_position(request: Request) -> dict[str, int]:
    return {axis: _parse_index(request, axis) for axis in "TZYX"}


def _parse_index(request: Request, name: str, min_value: int = 0) -> int:
    return max(int(_parse_number(request, name)), min_value)


def _parse_number(request: Request, name: str, max_magnitude: float = _MAX_COORDINATE) -> float:
    try:
        if abs(number := float(request.query_params.get(name, 0))) < max_magnitude:
            return number
    except ValueError:
        pass
    raise InputError(f"{name} must be a finite number")


async def _read_command(request: Request) -> dict[str, Any]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY_BYTES:
            raise InputError(f"request body exceeds {_MAX_BODY_BYTES:,} bytes; send fewer points")
    try:
        return dict(json.loads(body))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError("request body must be a JSON object") from error


async def _handle_error(status_code: int, request: Request, error: Exception) -> Response:
    cause = error.strerror if isinstance(error, OSError) else None
    message = f"the output directory cannot be accessed ({cause})" if cause else str(error)
    return _make_json_response({"error": message}, status_code)


def _make_json_response(content: Any, status_code: int = 200) -> Response:
    # JSONResponse encodes as UTF-8, which fails on the surrogates of an undecodable file name.
    return Response(json.dumps(content, separators=(",", ":")), status_code, media_type="application/json")
