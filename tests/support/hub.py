"""A stand-in for the Hugging Face Hub on this machine, which huggingface_hub itself talks to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

COMMIT = "c0ffee00" * 5
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if not (found := _FILE.fullmatch(path) or _API.fullmatch(path)):
            return self._missing("EntryNotFound")
        repo = self.server.root / found[1]
        if not repo.is_dir():
            return self._missing("RepoNotFound")
        if found[3] not in (None, "main", "v1", COMMIT):
            return self._missing("RevisionNotFound")
        if found[2] == "resolve":
            if not (file := repo / found[4]).is_file():
                return self._missing("EntryNotFound")
            self.server.served.add(found[4])
            return self._answer(200, file.read_bytes())
        files = {x.relative_to(repo).as_posix(): x for x in repo.rglob("*") if x.is_file()}
        about = {"id": found[1], "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
        tree = [
            {"type": "file", "path": name, "size": x.stat().st_size, "oid": _oid(x.read_bytes())}
            for name, x in files.items()
        ]
        return self._answer(200, json.dumps(tree if found[2] == "tree" else about).encode())

    do_HEAD = do_GET

    def _missing(self, code):
        self._answer(404, b"{}", {"X-Error-Code": code})

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        usual = {"X-Repo-Commit": COMMIT, "ETag": f'"{_oid(body)}"', "Content-Length": len(body)}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(folder, monkeypatch):
    """Each folder `root/owner/name` is a repository, and `served` has the files asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.served = folder / "hub", set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in (
            ("ENDPOINT", endpoint),
            ("HUGGINGFACE_CO_URL_TEMPLATE", template),
            ("HF_HUB_CACHE", str(folder / "cache")),
            ("HF_HUB_OFFLINE", False),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
            ("HF_HUB_DISABLE_TELEMETRY", True),
        ):
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
