"""The review page's server. It listens on loopback alone, and answers only its own page.

The token in the URL keeps out other users of the machine. The checks of Host and Origin keep out other sites in the
user's browser.
"""

import logging
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from html import escape
from string import Template
from typing import Any

from flask import Blueprint, Flask, Response, abort, request
from werkzeug.serving import make_server

from mmtool.core.errors import MmtoolError, UsageError, describe
from mmtool.core.storage.names import printable
from mmtool.core.tasks import edit
from mmtool.core.tasks.caption.report import WORST, Report
from mmtool.core.tasks.page import asset, sort_option
from mmtool.core.tasks.review.session import Filter, Session

_LOOPBACK = "127.0.0.1"
_SIDES = {"small": 2 * Report.side, "large": 1600}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_ACTIONS: dict[str, Callable[[dict[str, Any]], edit.Action]] = {
    "set": lambda asked: edit.setting(asked["text"], asked["prompt"]),
    "replace": lambda asked: edit.replacing(asked["old"], asked["new"]),
    "reject": lambda _: edit.rejecting,
    "restore": lambda _: edit.restoring,
}


@contextmanager
def serving(session: Session, port: int) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yields the page's URL, and a function that serves until it is interrupted."""
    token = secrets.token_urlsafe(24)
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {describe(error)}. Choose another --port.") from error
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # it would log each URL, with the token
    with closing(listener):
        port = listener.getsockname()[1]
        server = make_server(_LOOPBACK, port, application(session, token), threaded=True, fd=listener.fileno())
        yield f"http://{_LOOPBACK}:{port}/{token}/", server.serve_forever


def application(session: Session, token: str) -> Flask:
    app, pages = Flask(__name__, static_folder=None), Blueprint("review", __name__, url_prefix=f"/{token}")
    app.config["MAX_CONTENT_LENGTH"] = 16 << 20

    @app.before_request
    def check_sender() -> None:
        has_token = secrets.compare_digest(request.path.split("/")[1].encode(errors="replace"), token.encode())
        is_local = request.host.partition(":")[0] in (_LOOPBACK, "localhost")
        allowed = [f"http://{request.host}", *([None] if request.method in ("GET", "HEAD") else [])]
        if not (has_token and is_local and request.origin in allowed):
            abort(403)

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    @app.errorhandler(MmtoolError)
    def refuse(error: MmtoolError) -> tuple[dict[str, str], int]:
        return {"error": printable(str(error))}, 409

    @pages.get("/")
    def page() -> str:
        session.take_sidecar_edits()
        return Template(asset("review/review.html")).substitute(
            title=escape(printable(str(session.name))),
            hidden="" if session.ranking else "hidden",
            orders="".join(sort_option(name, WORST[name] is min) for name in session.measures),
        )

    @pages.get("/style.css")
    def style() -> Response:
        return Response(asset("page.css") + asset("review/review.css"), mimetype="text/css")

    @pages.get("/review.js")
    def script() -> Response:
        return Response(asset("review/review.js"), mimetype="text/javascript")

    @pages.get("/picture/<any(small, large):size>/<key>")
    def picture(size: str, key: str) -> Response:
        data, media_type = session.picture(key, _SIDES[size]) or abort(404)
        return Response(data, mimetype=media_type, headers={"Cache-Control": "private, max-age=60"})

    @pages.post("/cards")
    def cards() -> dict[str, Any]:
        return session.page(Filter(**request.get_json()))

    @pages.post("/change/<any(set, replace, reject, restore):action>")
    def change(action: str) -> dict[str, Any]:
        asked = request.get_json()
        items = asked["ids"] if "ids" in asked else Filter(**asked["filter"])
        return session.change(_ACTIONS[action](asked), items, asked["shown"])

    @pages.post("/undo")
    def undo() -> dict[str, Any]:
        return session.undo(request.get_json()["shown"])

    app.register_blueprint(pages)
    return app
