"""A loopback web server that stands in for an object store: it serves ranges of a folder's files, after a delay."""

import contextlib
import functools
import http.server
import os
import threading
import time
from collections.abc import Iterator
from typing import Any


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    latency = 0.0
    failures = 0  # this many of the next range requests fail

    def __init__(self, folder: str) -> None:
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.ranges: list[int] = []  # the length of each range served

    def delay(self) -> None:
        time.sleep(self.latency)


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, *arguments: Any) -> None:
        pass

    def do_GET(self) -> None:
        path = self.translate_path(self.path)
        if "Range" not in self.headers or not os.path.isfile(path):
            return super().do_GET()
        self.server.delay()
        if self.server.failures:
            self.server.failures -= 1
            return self.send_error(503)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(path, "rb") as file:
            content = os.pread(file.fileno(), last + 1 - first, first)
        self.server.ranges.append(len(content))
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(content) - 1}/{os.path.getsize(path)}")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


@contextlib.contextmanager
def serving(folder: str) -> Iterator[Server]:
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
