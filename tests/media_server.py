"""A loopback web server that gives a picture, or misbehaves as its path says."""

import contextlib
import gzip
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import HOUSE

PICTURE = HOUSE.read_bytes()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Host"]))
        path, _, query = self.path.partition("?")
        length = {"/picture": len(PICTURE), "/huge": 2**40, "/cut": 10**5}.get(path)
        location = {"/to": query, "/loop": "/loop"}.get(path)
        self.send_response(302 if location else 404 if path == "/missing" else 200)
        for name, value in (
            ("Content-Length", length),
            ("Location", location),
            ("Content-Encoding", path == "/gzip" and "gzip"),
        ):
            if value:
                self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(
                gzip.compress(PICTURE) if path == "/gzip" else PICTURE if length else b""
            )
            while path in ("/endless", "/drip"):
                self.wfile.write(bytes(1 if path == "/drip" else 2**16))
                time.sleep(0.1 * (path == "/drip"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def media_server(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.port, server.seen = server.server_port, []
        server.url = f"http://127.0.0.1:{server.port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()
