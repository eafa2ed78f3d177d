"""A worker's /health, /ready and /metrics."""

import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from busload.errors import ConfigurationError
from busload.wire.hosts import AllowedHosts

_PORTS = range(9400, 9500)

Probe = Callable[[], str | None]  # what is wrong, if anything


def serve_probes(host: str, port: int | None, *, health: Probe, ready: Probe) -> ThreadingHTTPServer:
    probes = {"/health": health, "/ready": ready}
    hosts = AllowedHosts(host)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def handle(self) -> None:
            with suppress(ConnectionError):  # a probe may hang up as soon as it has the status, or sooner
                super().handle()

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if not hosts.allow(self.headers["Host"]):
                self._reply(403, b"call this worker by its address, or give it another --metrics-host\n")
            elif path == "/metrics":
                self._reply(200, generate_latest(), CONTENT_TYPE_LATEST)
            elif path in probes:
                trouble = probes[path]()
                self._reply(503 if trouble else 200, f"{trouble or 'ok'}\n".encode())
            else:
                self._reply(404, b"there are /health, /ready and /metrics\n")

        def _reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    for candidate in (*_PORTS, 0) if port is None else (port,):
        try:
            server = ThreadingHTTPServer((host, candidate), Handler)
        except OSError as error:
            cause = error.strerror
            continue
        threading.Thread(target=server.serve_forever, args=(5,), name="probes", daemon=True).start()
        return server
    raise ConfigurationError(
        f"cannot serve metrics on {host}:{candidate} ({cause}); pass another --metrics-port"
    )
