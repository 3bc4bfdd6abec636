"""Checks a request's key, origin and size before any route sees it, and counts status codes."""

import base64
import contextlib
import secrets
from collections import Counter

from fastapi import FastAPI, HTTPException
from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.cluster.api.http.access_log import AccessLogMiddleware
from outrider.cluster.api.http.errors import error_response
from outrider.cluster.metrics.request_stats import RequestStats
from outrider.configs.settings import Settings

_GET_WITH_EFFECT = "/flush_cache"
# Matched as prefixes, so that no other spelling that the router accepts gets past.
_ADMIN_PATHS = (
    *("/abort_request", "/flush_cache", "/reset_prefix_cache", "/start_profile", "/stop_profile"),
    *("/pause", "/resume", "/continue_generation", "/update_weight", "/begin_weight_update"),
    *("/end_weight_update", "/init_weights_update_group", "/destroy_weights_update_group"),
    *("/release_", "/sleep", "/wake_up"),
)


def add_middleware(app: FastAPI, settings: Settings, stats: RequestStats) -> None:
    """From the innermost to the outermost."""
    app.add_middleware(AuthMiddleware, settings, stats.status_codes)
    if settings.allowed_origins:  # outside the key's check, since a preflight request has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    app.add_middleware(AccessLogMiddleware, not settings.disable_access_log, stats.tracer)


class AuthMiddleware:
    def __init__(self, app: ASGIApp, settings: Settings, status_codes: Counter[int]) -> None:
        self._app, self._status_codes = app, status_codes
        self._key, self._admin_key = settings.api_key, settings.admin_api_key
        self._open_paths = ("/health", "/metrics") if settings.public_metrics else ("/health",)
        self._max_bytes = settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, num_bytes, has_answered = Headers(scope=scope), 0, False

        async def limited_receive() -> Message:
            nonlocal num_bytes
            self._check_size(int(headers.get("content-length", 0)))
            message = await receive()
            num_bytes += len(message.get("body", b""))
            self._check_size(num_bytes)
            return message

        async def counted_send(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                self._status_codes[message["status"]] += 1
                has_answered = True
            await send(message)

        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        has_effect = scope["method"] == "POST" or path.startswith(_GET_WITH_EFFECT)
        try:
            self._check_access(path, headers, has_effect)
            if scope["method"] == "HEAD":
                if has_effect:  # a link checker must not flush the cache
                    raise HTTPException(405, headers={"Allow": "GET, POST"})
                scope = {**scope, "method": "GET"}  # the HTTP server leaves the body out
            await self._app(scope, limited_receive, counted_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_answered:
                raise
            await error_response(error, path)(scope, receive, counted_send)

    def _check_access(self, path: str, headers: Headers, has_effect: bool) -> None:
        is_forged = has_effect and _may_be_forged(headers)
        # A browser repeats a password on the requests that other sites make, too.
        self._check_key(path, [] if is_forged else _offered_keys(headers))
        if is_forged:
            message = "a request from another site's page needs `Content-Type: application/json`"
            raise HTTPException(403, message)

    def _check_key(self, path: str, offered: list[bytes]) -> None:
        if path in self._open_paths or _is_among(self._admin_key, offered):
            return
        has_key = _is_among(self._key, offered)
        if self._admin_key and path.startswith(_ADMIN_PATHS):
            message = "give the server's admin key in the header `Authorization: Bearer KEY`"
            raise HTTPException(403 if has_key else 401, message, {"WWW-Authenticate": "Bearer"})
        if self._key and not has_key:
            # A browser has no way to send a bearer token for the page itself.
            scheme = 'Basic realm="Outrider"' if path == "/" else "Bearer"
            message = "give the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise HTTPException(401, message, {"WWW-Authenticate": scheme})

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise HTTPException(413, f"the body is over {self._max_bytes} bytes (--max-body-bytes)")


def _may_be_forged(headers: Headers) -> bool:
    """Whether a browser sent this for another site, without first asking for leave by CORS."""
    is_json = headers.get("content-type", "").partition(";")[0].strip() == "application/json"
    has_token = headers.get("authorization", "").lower().startswith("bearer ")
    if is_json or has_token or "x-api-key" in headers:
        return False
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Over plain HTTP, a browser sends that header only to localhost.
    source = headers.get("origin") or headers.get("referer")
    return source is not None and source.split("/")[2:3] != [headers.get("host")]


def _offered_keys(headers: Headers) -> list[bytes]:
    """Anthropic's header, and the bearer token or Basic password. A client may send both."""
    keys = [headers.get("x-api-key", "").strip().encode("latin-1")]
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(value.strip().encode("latin-1"))
    elif scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            keys.append(base64.b64decode(value).partition(b":")[2])
    return keys


def _is_among(key: SecretStr | None, offered: list[bytes]) -> bool:
    if not key:
        return False
    return any(secrets.compare_digest(each, key.get_secret_value().encode()) for each in offered)
