"""A stand-in for the Hub on loopback, which answers the real client."""

import json
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`refuse(method, path)` may give a status and headers to answer with instead."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions, self.downloads = {}, []
        self.refuse = lambda method, path: None

    def publish(self, repository, files, branch="main"):
        commit = sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.revisions.setdefault(repository, {}).update(
            dict.fromkeys((branch, commit), (commit, dict(files)))
        )
        return commit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if refusal := self.server.refuse(self.command, path):
            return self.answer(*refusal)
        _, _, owner, name, *rest = path.removeprefix("/api").split("/")
        if (revisions := self.server.revisions.get(f"{owner}/{name}")) is None:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if (found := revisions.get(rest[1] if rest else "main")) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if path.startswith("/api/"):
            info = {
                "id": f"{owner}/{name}",
                "sha": commit,
                "siblings": [{"rfilename": each} for each in files],
            }
            return self.answer(200, {"Content-Type": "application/json"}, json.dumps(info).encode())
        file = "/".join(rest[2:])
        if self.command == "GET":
            self.server.downloads.append((rest[1], file))
        headers = {"X-Repo-Commit": commit, "ETag": f'"{sha256(files[file]).hexdigest()}"'}
        return self.answer(200, headers, files[file])

    do_HEAD = do_GET
