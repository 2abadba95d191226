"""A Hub on loopback, with the routes, headers and error codes that huggingface_hub reads."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

_FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.+))?)?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.gated, self.status, self.requests = {}, set(), None, 0
        """Each repository's files by revision. A `status` is the answer to every request."""

    def push(self, repo, folder, branch="main"):
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys((branch, commit), (commit, files)))
        return commit

    @contextlib.contextmanager
    def serving(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        with self:
            yield self
            self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests += 1
        posted = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if hub.status or not (found := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.answer(hub.status or 404)
        repo, route, revision, name = (each and unquote(each) for each in found.groups())
        if repo not in hub.repos:
            return self.answer(401, X_Error_Code="RepoNotFound")
        if (revision or "main") not in hub.repos[repo]:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        commit, files = hub.repos[repo][revision or "main"]
        if route == "resolve":
            if repo in hub.gated:
                return self.answer(401, X_Error_Code="GatedRepo")
            if name not in files:
                return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            return self.answer(200, files[name], X_Repo_Commit=commit, ETag=_oid(files[name]))
        entries = [{"type": "file", "path": k, "size": len(v), "oid": _oid(v)} for k, v in files.items()]
        if route == "tree" and name:
            return self.answer(404, X_Error_Code="EntryNotFound")
        if route == "paths-info":
            asked = json.loads(posted) if posted.startswith("{") else parse_qs(posted)
            entries = [each for each in entries if each["path"] in asked["paths"]]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        return self.answer(200, json.dumps(entries if route in ("tree", "paths-info") else info).encode())

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


def _oid(content):
    return hashlib.sha256(content).hexdigest()
