"""A stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

COMMIT = "c" * 40


@contextmanager
def serve_hub(folder, cache, monkeypatch):
    """Serves `files` under the name me/tiny, and notes in `fetched` those that are downloaded.

    The download of a file in `stalled` never ends: it gets one byte now and then.
    """

    def oid(data):
        return hashlib.sha1(data).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def find(self):
            if self.path.startswith("/api/models/me/tiny/tree/"):
                files = server.files.items()
                return json.dumps(
                    [{"type": "file", "path": n, "size": len(d), "oid": oid(d)} for n, d in files]
                ).encode()
            if self.path.startswith("/api/models/me/tiny"):
                return json.dumps({"id": "me/tiny", "sha": COMMIT}).encode()
            return server.files.get(self.path.removeprefix(f"/me/tiny/resolve/{COMMIT}/"))

        def do_HEAD(self):
            data = self.find()
            self.send_response(404 if data is None else 200)
            if data is None and "/resolve/" in self.path:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", oid(data or b""))
            self.send_header("Content-Length", len(data or b""))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            name, data = self.path.rpartition("/")[2], self.find() or b""
            if "/resolve/" in self.path:
                server.fetched.add(name)
            with suppress(ConnectionError):
                while name in server.stalled:
                    self.wfile.write(b" ")
                    time.sleep(0.1)
                self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.files |= {"pytorch_model.bin": b"x", "consolidated.safetensors": b"x"}
        server.fetched, server.stalled = set(), set()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(cache))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
