"""The web server. It listens on the loopback address, and answers only whoever has its token."""

import asyncio
import os
import secrets
import socket
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from urllib.parse import parse_qs

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphstore.errors import GraphstoreError
from graphstore.explorer import console, deploy, model, panels, zoo
from graphstore.explorer.reader import Cancellation, Reader, Source
from graphstore.explorer.state import State
from graphstore.report.selection import Record

_LOOPBACK = "127.0.0.1"
_USUAL_PORT = 8642
_HERE = Path(__file__).parent
_HEADERS = {
    # Plotly sets styles on its elements.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_MAX_ATTEMPTS = 3
_SHARED_WITH_REPORT = ("charts.js", "filter.js", "labels.js", "sorting.js", "theme.css")
_Work = Callable[[Reader, State], Record | str]
_ANSWERS: dict[str, _Work] = {
    "version": lambda store, state: {"version": store.source.version()},
    "vocabulary": zoo.vocabulary,
    "models": zoo.models,
    "plot": zoo.plot,
    "comparison": zoo.comparison,
    "overview": model.overview,
    "graph": model.graph,
    "panel": panels.panel,
    "rows": console.rows,
    "csv": console.csv,
    "reference": console.reference,
    "deployable": deploy.choices,
    "layouts": deploy.layouts,
}
# These run the user's SQL, which may take any time.
_OPEN_ENDED = (console.rows, console.csv)


class _OwnerOnly:
    """The token stops the machine's other users, the Host a site whose name points here, and the Origin any other site.

    The token comes in the address. A cookie then carries it for the page's own requests.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(errors="replace"), self._token.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        name, colon, port = (host := request.headers.get("host", "")).partition(":")
        # Any port, since a tunnel may give it another.
        is_local = name in (_LOOPBACK, "localhost") and (port.isdecimal() or not colon)
        is_own = is_local and request.headers.get("origin") in (None, f"http://{host}")
        # A browser shares cookies between ports.
        cookie = f"graphstore-{port}"
        is_in_address = is_own and self._is_token(request.query_params.get("token", ""))
        is_allowed = is_in_address or (is_own and self._is_token(request.cookies.get(cookie, "")))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                (headers := MutableHeaders(scope=message)).update(_HEADERS)
                if is_in_address:
                    headers["Set-Cookie"] = f"{cookie}={self._token}; Path=/; HttpOnly; SameSite=Strict"
            await send(message)

        refusal = PlainTextResponse("Open the whole address that `graphstore explore` printed, with its token.", 403)
        await (self._app if is_allowed else refusal)(scope, receive, send_with_headers)


def _giving_way(work: _Work, source: Source, cancelled: Cancellation, state: State) -> Record | str:
    """A reader keeps writers out, and a waiting writer all new readers. So a long query stops, and starts again."""
    for _ in range(_MAX_ATTEMPTS):
        cancelled.restart()
        try:
            return work(Reader(source, cancelled), state)
        except GraphstoreError:
            if not cancelled.has_given_way or cancelled.is_abandoned():
                raise
    raise GraphstoreError("it was stopped to let another command write. Try again when that has finished")


def _application(source: Source, running: set[Cancellation], token: str) -> Starlette:
    """`running` holds the event that cancels each request in progress."""

    async def answer(request: Request) -> Response:
        if not (work := _ANSWERS.get(request.path_params["name"])):
            return JSONResponse({"error": "there is no such question. Reload the page"}, 404)
        try:
            state = State(parse_qs((await request.body()).decode(errors="replace"), keep_blank_values=True))
        except ClientDisconnect:
            return Response()
        # With the body read, the only message left is that the browser has stopped waiting.
        cancelled, leaving = Cancellation(source, work in _OPEN_ENDED), asyncio.ensure_future(request.receive())
        leaving.add_done_callback(lambda _: cancelled.set())
        running.add(cancelled)
        try:
            result = await run_in_threadpool(_giving_way, work, source, cancelled, state)
        except GraphstoreError as error:
            # A mistake in a query is an answer like any other, not a fault for the browser to log.
            return JSONResponse({"error": str(error).strip() or "the query raised an error with no message"})
        finally:
            leaving.cancel()
            running.discard(cancelled)
        return JSONResponse({"text": result} if isinstance(result, str) else result)

    def file(path: object) -> Callable[[Request], Response]:
        return lambda request: FileResponse(str(path))

    routes = [
        Route("/", file(_HERE / "static" / "index.html")),
        Route("/api/{name}", answer, methods=["POST"]),
        Route("/plotly.js", file(files("plotly") / "package_data" / "plotly.min.js")),
        # As in the package, so that one path serves both the browser and the linter.
        Mount("/explorer/static", StaticFiles(directory=_HERE / "static")),
        *(Route(f"/report/html/{name}", file(_HERE.parent / "report" / "html" / name)) for name in _SHARED_WITH_REPORT),
    ]
    return Starlette(routes=routes, middleware=[Middleware(_OwnerOnly, token)])


def listen(port: int | None) -> socket.socket:
    """By default at the usual port, so that the history lasts, or at any if that is taken."""
    try:
        return socket.create_server((_LOOPBACK, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        cause = os.strerror(error.errno or 0)
        raise GraphstoreError(f"cannot listen on port {port}: {cause}. Choose another, or --port 0") from None


class Server(uvicorn.Server):
    def __init__(self, source: Source) -> None:
        self._running: set[Cancellation] = set()
        self._token = secrets.token_hex(24)
        app = _application(source, self._running, self._token)
        super().__init__(uvicorn.Config(app, log_level="error", lifespan="off", ws="none"))

    def address(self, listener: socket.socket) -> str:
        return f"http://{_LOOPBACK}:{listener.getsockname()[1]}/?token={self._token}"

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """It would otherwise wait for a long query to end."""
        for cancelled in self._running:
            cancelled.set()
        await super().shutdown(sockets)


def launcher(address: str, folder: Path) -> str:
    """The address of a page in `folder` that leads to `address`. Every user can read a browser's command line."""
    (page := folder / "graphstore.html").write_text(f'<meta http-equiv="refresh" content="0; url={address}">')
    return page.as_uri()
