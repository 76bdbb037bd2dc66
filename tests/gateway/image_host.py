"""A local web server with one image, and with the ways in which a host can misbehave."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, query = self.path.partition("?")
        redirects = {"/to": unquote(query), "/loop": "/loop"}
        self.send_response(302 if path in redirects else 404 if path == "/gone" else 200)
        if path in redirects:
            self.send_header("location", redirects[path])
        if path == "/huge":
            self.send_header("content-length", str(2**40))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(self.server.image)
            while path == "/endless":
                self.wfile.write(bytes(2**16))
        if path in ("/stalls", "/huge"):
            self.server.closing.wait()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def image_host(image):
    """The server has `url`, and `asked`, the paths so far."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.image, server.asked, server.closing = image, [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
