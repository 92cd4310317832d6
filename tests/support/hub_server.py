"""A stand-in for the Hub on loopback: as much of its HTTP interface as models need."""

import base64
import contextlib
import dataclasses
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from transformers.utils import hub as transformers_hub

USER, WRITER, READER = "me", "hf_may_write", "hf_may_read"
_CHUNK = 65536


class Refusal(Exception):
    """A status, and the error code that the client turns into an exception's class."""


@dataclasses.dataclass
class Repository:
    private: bool = False
    gated: bool = False  # Its weights then need a token, and its other files do not.
    branches: dict = dataclasses.field(default_factory=dict)
    commits: dict = dataclasses.field(default_factory=dict)

    def commit(self, branch, files):
        sha = hashlib.sha1(repr((len(self.commits), branch)).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def resolve(self, revision):
        sha = self.branches.get(revision, revision)
        if sha not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def files(self, revision="main"):
        return self.commits[self.resolve(revision)]


class Hub(ThreadingHTTPServer):
    request_queue_size = 32  # Ranges are asked for several at a time.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files = {}, {}
        self.requests, self.downloads = [], []
        self.accepts_commits = self.allows_ranges = True
        self.sent = []  # This has the length of each piece of a reply that a client took.

    def create(self, name, private=False):
        if name not in self.repositories:
            self.repositories[name] = Repository(private)
            self.repositories[name].commit("main", {".gitattributes": b"*.safetensors lfs"})
        return self.repositories[name]

    def add(self, name, folder, branch="main", subfolder="", private=False):
        repository = self.create(name, private)
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {(subfolder / p.relative_to(folder)).as_posix(): p.read_bytes() for p in paths}
        repository.commit(branch, repository.files() | files)

    def files(self, name, revision="main"):
        return self.repositories[name].files(revision)

    def card(self, name, revision="main"):
        return huggingface_hub.ModelCard(self.files(name, revision)["README.md"].decode())


_NAME = "([^/]+/[^/]+)"
_ROUTES = [
    ("POST", "/api/repos/create", "create"),
    ("POST", "/api/validate-yaml", "validate"),
    ("GET", f"/api/models/{_NAME}/auth-check/write", "check_access"),
    ("GET", f"/api/models/{_NAME}(?:/revision/([^/]+))?", "describe"),
    ("GET", f"/api/models/{_NAME}/tree/([^/]+)(?:/(.+))?", "tree"),
    ("POST", f"/api/models/{_NAME}/branch/([^/]+)", "branch"),
    ("POST", f"/api/models/{_NAME}/preupload/[^/]+", "preupload"),
    ("POST", f"/api/models/{_NAME}/commit/([^/]+)", "commit"),
    ("POST", rf"/{_NAME}\.git/info/lfs/objects/batch", "offer_uploads"),
    ("PUT", "/large/(.+)", "store"),
    ("GET", f"/{_NAME}/resolve/([^/]+)/(.+)", "download"),
]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, method = urlsplit(self.path).path, self.command.replace("HEAD", "GET")
        self.server.requests.append(path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.status, self.reply_headers = 200, {}
        try:
            reply = self.route(method, path)
        except Refusal as refusal:
            self.status, code = refusal.args
            self.reply_headers["X-Error-Code"], reply = code, {"error": code}
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(self.status)
        for key, value in (self.reply_headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.send(memoryview(content))

    def send(self, content):
        """The system's own buffer would swallow megabytes that a client never asks it for."""
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _CHUNK)
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(content), _CHUNK):
                self.server.sent.append(len(chunk := content[start : start + _CHUNK]))
                self.wfile.write(chunk)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *args):
        pass

    def route(self, method, path):
        for verb, pattern, action in _ROUTES:
            if verb == method and (match := re.fullmatch(pattern, path)):
                return getattr(self, action)(*map(unquote, match.groups("")))
        raise Refusal(404, "NoSuchRoute")

    def readable(self, name):
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and self.token not in (READER, WRITER)):
            raise Refusal(401, "RepoNotFound")
        return repository

    def check_access(self, name):
        if self.token != WRITER or not name.startswith(f"{USER}/"):
            raise Refusal(403 if self.token in (READER, WRITER) else 401, "NotAllowed")
        return {}

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or USER}/{asked['name']}"
        self.check_access(name)
        self.status = 409 if name in self.server.repositories else 200
        self.server.create(name, asked.get("visibility") == "private" or asked.get("private"))
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        return {}

    def describe(self, name, revision):
        repository = self.readable(name)
        sha = repository.resolve(revision or "main")
        siblings = [{"rfilename": path} for path in repository.files(sha)]
        return {"id": name, "sha": sha, "private": repository.private, "siblings": siblings}

    def tree(self, name, revision, folder):
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in self.readable(name).files(revision).items()
            if not folder or path.startswith(f"{folder}/")
        ]
        if not entries:
            raise Refusal(404, "EntryNotFound")
        return entries

    def download(self, name, revision, path):
        repository = self.readable(name)
        self.reply_headers["X-Repo-Commit"] = repository.resolve(revision)
        if (data := repository.files(revision).get(path)) is None:
            raise Refusal(404, "EntryNotFound")
        if repository.gated and path.endswith(".safetensors") and self.token != READER:
            raise Refusal(401, "GatedRepo")
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.server.allows_ranges:
            start, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
            self.status = 206
            self.reply_headers["Content-Range"] = f"bytes {start}-{last}/{len(data)}"
            return data[start : last + 1]
        self.reply_headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        if self.command == "GET":
            self.server.downloads.append(path)
        return data

    def branch(self, name, branch):
        self.check_access(name)
        repository = self.readable(name)
        repository.branches.setdefault(branch, repository.branches["main"])
        return {}

    def preupload(self, name):
        self.check_access(name)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        }

    def offer_uploads(self, name):
        self.check_access(name)
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/large/{item['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def store(self, oid):
        self.server.large_files[hashlib.sha256(self.body).hexdigest()] = self.body
        return {}

    def commit(self, name, branch):
        self.check_access(name)
        if not self.server.accepts_commits:
            raise Refusal(400, "OutOfStorage")
        repository = self.readable(name)
        files = dict(repository.files(branch))
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        sha = repository.commit(branch, files)
        return {"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the real client at a stand-in, with an empty cache and no token."""
    with Hub() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for api in (huggingface_hub.hf_api.api, transformers_hub.hf_api()):
            monkeypatch.setattr(api, "endpoint", server.url)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
