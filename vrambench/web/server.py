"""The page on loopback. It serves a fixed set of files, and passes each call to a worker."""

import json
import os
import re
import socketserver
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from typing import Any

from vrambench.errors import InputError, VrambenchError
from vrambench.web.calls import TOO_LARGE, failure
from vrambench.web.calls.request import MAX_REQUEST_BYTES
from vrambench.web.site import page_files
from vrambench.web.workers import Worker

DEFAULT_PORT = 8642
# Any port, since a tunnel may have its own. A name that an attacker's DNS points here is what is kept out.
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::\d{1,5})?", re.IGNORECASE)
_MOST_CONNECTIONS = 32
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",  # index.html has the rest, for any host
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class PageServer(ThreadingHTTPServer):
    """Port 0 is any free one. Without a port it is the usual one, if that is free."""

    allow_reuse_address = os.name != "nt"  # where it would mean sharing the port
    request_queue_size = _MOST_CONNECTIONS

    def __init__(self, port: int | None = None) -> None:
        self.workers: dict[str, Worker] = {}
        self._room = threading.BoundedSemaphore(_MOST_CONNECTIONS)
        try:
            super().__init__(("127.0.0.1", DEFAULT_PORT if port is None else port), _Handler)
        except OSError as error:
            if port is not None:
                raise InputError(
                    f"port {port} cannot be used: {error.strerror}. Give another --port."
                ) from None
            super().__init__(("127.0.0.1", 0), _Handler)
        self.workers = {"/call/quick": Worker(60), "/call/search": Worker(180, niceness=10)}
        self.files = page_files()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/"

    def server_bind(self) -> None:
        """`HTTPServer`'s own would look the address up in DNS."""
        socketserver.TCPServer.server_bind(self)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        if not self._room.acquire(blocking=False):
            self.shutdown_request(request)
            return
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A tab that was closed is no error."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def server_close(self) -> None:
        super().server_close()
        for worker in self.workers.values():
            worker.close()


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 20

    def do_GET(self) -> None:
        name = self.path.partition("?")[0].removeprefix("/") or "index.html"
        if not self._is_own_page():
            return
        if name not in self.server.files:
            self._refuse(HTTPStatus.NOT_FOUND, "the page has no such file.")
            return
        try:
            self._send(HTTPStatus.OK, self.server.files[name](), PurePosixPath(name).suffix)
        except VrambenchError as error:
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not self._is_own_page():
            return
        if self.path not in self.server.workers:
            self._refuse(HTTPStatus.NOT_FOUND, "the page has no such call.")
        elif self.headers.get_content_type() != "application/json":  # which no form on another site can send
            self._refuse(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "a call is sent as application/json.")
        elif not re.fullmatch("[0-9]{1,18}", length) or "Transfer-Encoding" in self.headers:
            self._refuse(HTTPStatus.LENGTH_REQUIRED, "a call needs a Content-Length.")
        elif int(length) > MAX_REQUEST_BYTES:
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, TOO_LARGE)
        else:
            self._send(HTTPStatus.OK, self.server.workers[self.path].call(self.rfile.read(int(length))))

    def _is_own_page(self) -> bool:
        """If not, the request is refused."""
        hosts, origin = self.headers.get_all("Host", []), self.headers.get("Origin")
        if len(hosts) == 1 and _LOOPBACK.fullmatch(hosts[0]) and origin in (None, f"http://{hosts[0]}"):
            return True
        self._refuse(HTTPStatus.FORBIDDEN, f"this server answers only its own page, {self.server.url}.")
        return False

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self.close_connection = True  # since the body is not read
        self._send(status, json.dumps(failure(message)).encode())

    def _send(self, status: HTTPStatus, body: bytes, suffix: str = "") -> None:
        self.send_response(status)
        own = {"Content-Type": f"{_TYPES.get(suffix, 'application/json')}; charset=utf-8"}
        own |= {"Content-Length": str(len(body))} | ({"Connection": "close"} if self.close_connection else {})
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Requests are not logged."""
