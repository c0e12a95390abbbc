"""Request authentication and the security headers of every response."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port is allowed, because a tunnel may change it. DNS rebinding cannot forge the host name.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_STYLE_HASH = "sha256-9xTiqzfwFaL2SGb1rmr8gysEwVVjIvqWAgmZgqFqpEE="  # OpenSeadragon's inline style.
_POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' '{_STYLE_HASH}'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",  # Patients' images must not be written to the browser's cache.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}


class AuthMiddleware:
    """Rejects a request unless it has the token, a loopback Host header and the page's own Origin.

    The token is in the query of the printed URL and is the first segment of every other path. A cookie would
    also be sent to other ports on this host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        error = self._validate_request(scope)
        await (PlainTextResponse(error, 403) if error else self._app)(scope, receive, send_with_headers)

    def _validate_request(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            return "This server answers only as 127.0.0.1 or localhost."
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return "This server answers only its own page."
        token = scope["path"][1:].partition("/")[0] or QueryParams(scope["query_string"]).get("token", "")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            return "Open the complete address that histomode review printed. Its token changes at every start."
        return None
