"""Infrastructure of both servers: sockets, origin checks, errors and shutdown."""

from __future__ import annotations

import ipaddress
import json
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import utl
from utl.common.errors import UTLError
from utl.images.image_ref import ImageRef
from utl.web.uploads import UploadSpool

MAX_BODY_BYTES = 300_000_000  # a 16-bit RGB TIFF of 45 megapixels has 270 MB
SHUTDOWN_TIMEOUT_SECONDS = 30  # for open requests


class AsciiJSONResponse(JSONResponse):
    """Escapes non-ASCII characters, since a file name may contain lone surrogates."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class OriginCheckMiddleware:
    """Responds with 403 to cross-origin requests, and to a foreign Host header (DNS rebinding)."""

    def __init__(self, app: ASGIApp, host: str, allow_any_host: bool) -> None:
        self.app = app
        self.host = host.lower()
        self.allow_any_host = allow_any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self._find_error(Headers(scope=scope), scope["path"]):
            await AsciiJSONResponse({"detail": error}, 403)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _find_error(self, headers: Headers, path: str) -> str | None:
        host = headers.get("host", "")
        if not self.allow_any_host and not self._is_allowed_host(host):
            return (
                f"The Host header '{host}' is not allowed. Use localhost or the server's address."
            )
        origin = headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return f"Cross-origin requests are not allowed: Origin is '{origin}', Host is '{host}'."
        fetch_site = headers.get("sec-fetch-site")
        is_navigation = path == "/" and headers.get("sec-fetch-mode") == "navigate"
        if fetch_site in ("cross-site", "same-site") and not is_navigation:
            return f"Cross-origin requests are not allowed: Sec-Fetch-Site is '{fetch_site}'."
        return None

    def _is_allowed_host(self, host: str) -> bool:
        with suppress(ValueError):
            hostname = urlsplit(f"//{host}").hostname
            if hostname in ("localhost", self.host):
                return True
            return ipaddress.ip_address(hostname or "").is_loopback or not is_loopback(self.host)
        return False


class BodyLimitDetailMiddleware:
    """Replaces the plain-text 413 response by JSON with a `detail` that states the limit."""

    def __init__(self, app: ASGIApp, max_body_size: int) -> None:
        self.app = app
        detail = f"The request body exceeds {max_body_size:,} bytes. Send a smaller image."
        self.response = AsciiJSONResponse({"detail": detail}, 413)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = None

        async def send_unless_too_large(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if status != 413:
                await send(message)

        await self.app(scope, receive, send_unless_too_large)
        if status == 413:
            await self.response(scope, receive, send)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def create_app(host: str, allow_any_host: bool = False, openapi_url: str | None = None) -> FastAPI:
    """Return an app without routes, in which every error is JSON with a `detail`."""
    # The documentation pages are disabled, as they load scripts from the internet.
    app = FastAPI(
        title="UTL",
        version=utl.__version__,
        openapi_url=openapi_url,
        docs_url=None,
        redoc_url=None,
        default_response_class=AsciiJSONResponse,
    )
    app.state.upload_spool = UploadSpool()
    # The last one added is outermost. FastAPI(max_body_size=) would wrap all three, and so its
    # response could not be replaced.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(BodyLimitDetailMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(OriginCheckMiddleware, host=host, allow_any_host=allow_any_host)
    app.add_exception_handler(
        UTLError, lambda _, error: AsciiJSONResponse({"detail": str(error)}, 422)
    )
    return app


async def read_upload(request: Request) -> ImageRef:
    """Return the image of `request`, in memory."""
    spool: UploadSpool = request.app.state.upload_spool
    async with spool.open_upload(request) as upload:
        return upload.read_image()


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket. Port 0 selects a free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UTLError(
            f"Cannot listen on --host {host}, --port {port}: {error.strerror}. Change either one."
        ) from error
    # With Nagle's algorithm, a small response body waits 40 ms for the delayed ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    if ipaddress.ip_address(host).is_unspecified:
        host = "localhost"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def run_server(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    """Serve `app` in a background thread during the block. On exit, finish the open requests.

    SIGINT or SIGTERM interrupts the block, also during a long job, and raises no exception.
    """
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            thread.start()
            yield
    finally:
        server.should_exit = True
        signal.signal(signal.SIGTERM, previous_handler)
        thread.join()
