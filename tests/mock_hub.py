"""A small model hub on loopback, for the real huggingface_hub client."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

from tests.ports import free_port


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", free_port()), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # each maps its files' names to their bytes
        self.commit = "1" * 40
        self.lists_sizes = self.honours_ranges = True
        self.failing = set()
        self.held = {}  # files whose download waits for an event
        self.requests, self.downloads = [], []  # a download is a request for a whole file
        self.bytes_in_ranges = 0

    def go_offline(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        repo, _, file = path.removeprefix("/api/models").lstrip("/").partition(f"/resolve/{hub.commit}/")
        if repo not in hub.repos:
            self.reply(401, b"{}", {"X-Error-Code": "GatedRepo" if repo == "org/gated" else "RepoNotFound"})
        elif not file:
            siblings = [self.describe(*item) for item in hub.repos[repo].items()]
            self.reply(200, json.dumps({"id": repo, "sha": hub.commit, "siblings": siblings}).encode(), {})
        elif file in hub.failing and self.command == "GET":
            self.reply(410, b"", {})
        else:
            self.send_file(file, hub.repos[repo][file])

    def do_HEAD(self):
        self.do_GET()

    def describe(self, name, content):
        details = {"size": len(content), "blobId": hashlib.sha1(content).hexdigest()}
        return {"rfilename": name} | (details if self.server.lists_sizes else {})

    def send_file(self, name, content):
        hub, span = self.server, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(content).hexdigest()}
        if span and hub.honours_ranges:
            piece = content[int(span[1]) : int(span[2]) + 1]
            hub.bytes_in_ranges += len(piece)
            self.reply(206 if piece else 416, piece, headers)
        else:
            hub.downloads += [name] * (self.command == "GET" and not span)
            if self.command == "GET" and name in hub.held:
                hub.held[name].wait(600)
            self.reply(200, content, headers)

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # a client that has its range leaves early
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(cache, monkeypatch):
    """This process and its children know no other hub meanwhile."""
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)  # the client behind `model_info` and its like, made on import
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    switches = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in {"HF_HUB_CACHE": str(cache), **switches}.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    try:
        yield hub
    finally:
        hub.go_offline()
