"""A Hub on loopback: enough of its HTTP API for the real client to push and download."""

import base64
import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).parents[2]
REPO = r"([\w.-]+/[\w.-]+)"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@dataclass
class Repo:
    private: bool = False
    refs: dict = field(default_factory=lambda: {"main": "0" * 40})
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    messages: list = field(default_factory=list)

    def commit_of(self, revision):
        return self.refs.get(revision, revision if revision in self.commits else None)

    def files(self, revision="main"):
        return self.commits[self.commit_of(revision)]

    def commit(self, files, ref="main", parent=None):
        sha = hashlib.sha1(f"{id(self)} {len(self.commits)}".encode()).hexdigest()
        self.commits[sha] = self.files(parent or ref) | files
        self.refs[ref] = sha
        return sha


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.names_errors = True  # a mirror may not
        self.requests = []  # (method, path, authorization)
        self.meddle = lambda method, path: None  # called before each request, which it may answer by a `Refusal`
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def host(self, repo_id, folder):
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        return self.repos.setdefault(repo_id, Repo()).commit(files)

    def environment(self, home):
        """The client reads these when it is imported, so they only reach a fresh process."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        return kept | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": "hf_dummy",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PYTHONPATH": str(ROOT),
        }

    def run(self, function, *args, home, **variables):
        """Call a test module's top-level function in a fresh process that knows this Hub alone."""
        code = f"import runpy; runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}](*{args!r})"
        Path(home).mkdir(exist_ok=True)
        done = subprocess.run(
            [sys.executable, "-c", code],
            env=self.environment(home) | variables,
            cwd=home,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done


class Refusal(Exception):
    def __init__(self, status, code=None):
        self.status, self.code = status, code


class Missing(Refusal):
    def __init__(self, code):
        super().__init__(404, code)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def respond(self):
        url = urlsplit(self.path)
        self.server.requests.append((self.command, url.path, self.headers.get("Authorization")))
        self.body, self.query = self.rfile.read(int(self.headers.get("Content-Length", 0))), url.query
        self.extra = {}
        routes = {
            "/api/repos/create": self.create,
            "/api/validate-yaml": dict,
            f"/api/models/{REPO}/preupload/([^/]+)": self.preupload,
            f"/api/models/{REPO}/commit/([^/]+)": self.commit,
            f"/api/models/{REPO}/branch/([^/]+)": self.branch,
            f"/api/(?:models|datasets)/{REPO}/tree/([^/]+)(/.*)?": self.tree,
            f"/api/datasets/{REPO}/paths-info/([^/]+)": self.paths,
            f"/api/(?:models|datasets)/{REPO}(?:/revision/([^/]+))?": self.info,
            f"(?:/datasets)?/{REPO}/resolve/([^/]+)/(.+)": self.resolve,
        }
        try:
            self.server.meddle(self.command, url.path)
            matches = ((re.fullmatch(pattern, url.path), action) for pattern, action in routes.items())
            match, action = next((entry for entry in matches if entry[0]), (None, None))
            if match is None:
                raise Missing("NotFound")
            status, reply = 200, action(*(unquote(part) for part in match.groups() if part))
        except Refusal as refusal:
            status, reply = refusal.status, {"error": str(refusal.code)}
            self.extra |= {"X-Error-Code": refusal.code} if refusal.code and self.server.names_errors else {}
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = respond

    def repo(self, repo_id, revision="main"):
        if repo_id not in self.server.repos:
            raise Missing("RepoNotFound")
        repo = self.server.repos[repo_id]
        if repo.commit_of(revision) is None:
            raise Missing("RevisionNotFound")
        self.extra["X-Repo-Commit"] = repo.commit_of(revision)
        return repo

    def create(self):
        request = json.loads(self.body)
        repo_id = f"{request.get('organization') or 'me'}/{request['name']}"
        private = bool(request.get("private")) or request.get("visibility") == "private"
        self.server.repos.setdefault(repo_id, Repo(private))
        return {"url": f"{self.server.url}/{repo_id}"}

    def preupload(self, repo_id, revision):
        self.repo(repo_id, revision)
        files = json.loads(self.body)["files"]
        return {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}

    def commit(self, repo_id, revision):
        repo = self.repo(repo_id, revision)
        header, *files = (json.loads(line)["value"] for line in self.body.splitlines())
        if header.get("parentCommit") not in (None, repo.commit_of(revision)):
            raise Refusal(412)
        repo.messages.append(header["summary"])
        pull = "create_pr=1" in self.query
        contents = {file["path"]: base64.b64decode(file["content"]) for file in files}
        sha = repo.commit(contents, "refs/pr/1" if pull else revision, revision)
        page = f"{self.server.url}/{repo_id}"
        pull_url = f"{page}/discussions/1" if pull else None
        return {"commitOid": sha, "commitUrl": f"{page}/commit/{sha}", "pullRequestUrl": pull_url}

    def branch(self, repo_id, name):
        refs = self.repo(repo_id).refs
        refs.setdefault(name, refs["main"])
        return {}

    def tree(self, repo_id, revision, folder="/"):
        files = self.repo(repo_id, revision).files(revision)
        inside = [name for name in files if f"/{name}".startswith(folder)]
        if not inside:
            raise Missing("EntryNotFound")
        return [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in inside]

    def paths(self, repo_id, revision):
        return [entry for entry in self.tree(repo_id, revision) if entry["path"] in unquote(self.body.decode())]

    def info(self, repo_id, revision="main"):
        repo = self.repo(repo_id, revision)
        siblings = [{"rfilename": name} for name in repo.files(revision)]
        return {"id": repo_id, "sha": repo.commit_of(revision), "siblings": siblings, "private": repo.private}

    def resolve(self, repo_id, revision, name):
        files = self.repo(repo_id, revision).files(revision)
        if name not in files:
            raise Missing("EntryNotFound")
        self.extra["ETag"] = f'"{hashlib.sha1(files[name]).hexdigest()}"'
        return files[name]
