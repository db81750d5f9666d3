"""A stand-in for the Hub on loopback, under the real client."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

TOKEN = "hf_" + "loopback" * 4


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.commits, self.requests = {}, {}, [], []
        self.refuse_commits = False

    def add(self, repo, folder=None, private=False):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} if folder else {}
        self.repos[repo] = {"private": private, "files": files}

    def head(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo]["files"].items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def route(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply({})
        signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if not signed_in and (self.command == "POST" or "whoami" in path):
            return self.reply({"error": f"Invalid credentials: {self.headers.get('Authorization')}"}, 401)
        if path == "/api/whoami-v2":
            return self.reply({"name": "team", "orgs": []})
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            known = repo in hub.repos
            if not known:
                hub.add(repo, private=asked.get("private") or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{repo}"}, 409 if known else 200)
        found = re.fullmatch(r"(?:/api/models|/api/datasets|/datasets)?/([^/]+/[^/]+?)(?:\.git)?(/.*)?", path)
        if not found or found[1] not in hub.repos or (hub.repos[found[1]]["private"] and not signed_in):
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        return self.route_repo(found[1], (found[2] or "/revision/main").split("/", 3)[1:], body)

    def route_repo(self, repo, parts, body):
        hub, files = self.server, self.server.repos[repo]["files"]
        action, revision, name = [*parts, ""][:3]
        if action == "info":
            objects = json.loads(body)["objects"]
            return self.reply(
                {"objects": [o | {"actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}} for o in objects]}
            )
        if revision not in ("main", hub.head(repo)):
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        if action == "revision":
            siblings = [{"rfilename": file} for file in files]
            return self.reply(
                {"id": repo, "sha": hub.head(repo), "private": hub.repos[repo]["private"], "siblings": siblings}
            )
        listing = [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
        ]
        if action == "tree" and not name:
            return self.reply(listing)
        if action == "resolve" and name in files:
            return self.reply(files[name], ETag=hashlib.sha256(files[name]).hexdigest(), X_Repo_Commit=hub.head(repo))
        if action == "paths-info":
            return self.reply([entry for entry in listing if entry["path"] in parse_qs(body.decode())["paths"]])
        if action == "preupload":
            modes = {
                file["path"]: "lfs" if file["path"].endswith(".safetensors") else "regular"
                for file in json.loads(body)["files"]
            }
            return self.reply(
                {"files": [{"path": file, "uploadMode": mode, "shouldIgnore": False} for file, mode in modes.items()]}
            )
        if action == "commit":
            return self.commit(repo, files, body)
        return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=hub.head(repo))

    def commit(self, repo, files, body):
        hub = self.server
        if hub.refuse_commits:
            return self.reply({"error": "Storage limit reached"}, 403)
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        hub.commits.append(repo)
        return self.reply({"commitUrl": f"{hub.url}/{repo}/commit/{hub.head(repo)}", "commitOid": hub.head(repo)})

    do_GET = do_HEAD = do_POST = do_PUT = route


@contextmanager
def serve():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield hub
        hub.shutdown()
