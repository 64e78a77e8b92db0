"""A mock of the Hugging Face Hub on the loopback interface, for use with the real client."""

import hashlib
import json
import re
from base64 import b64decode
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import mkdtemp
from threading import Thread
from unittest.mock import patch
from urllib.parse import unquote

from huggingface_hub import constants

ROUTE = re.compile(
    r"/(?:api/)?(?:models/|datasets/)?(?P<repo_id>[^/]+/[^/?]+)"
    r"(?:/(?P<endpoint>revision|tree|resolve)/(?P<revision>[^/?]+)/?(?P<path>[^?]*))?"
)
SHUTDOWN_POLL_SECONDS = 0.01


class MockHubServer(ThreadingHTTPServer):
    """The state of the mock.

    Attributes:
        commits: For each repository id, one directory for each commit. Append one to advance the main branch.
            A commit's hash is its index.
        gated: The ids to which the client has no access.
        tags: The commit index of each revision name besides main.
        unavailable_files: The names of the files whose download is disconnected before any response.
        requests: The path of each GET and HEAD request.
        created: The body of each request to create a repository.
    """

    def __init__(self, repositories, temporary_directory, gated):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.commits = {repo_id: [directory] for repo_id, directory in repositories.items()}
        self.gated = gated
        self.tags = {}
        self.unavailable_files = set()
        self.requests = []
        self.created = []
        self.temporary_directory = temporary_directory

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    def create_commit_directory(self):
        return Path(mkdtemp(dir=self.temporary_directory))


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        repo_id, endpoint, revision, path = ROUTE.match(self.path).groups("")
        if self.command == "GET" and path in self.server.unavailable_files:
            self.close_connection = True
        elif repo_id in self.server.commits:
            self._send_repository_content(repo_id, endpoint, revision, path)
        elif repo_id in self.server.gated:
            self._send_reply(HTTPStatus.UNAUTHORIZED, {"X-Error-Code": "GatedRepo"})
        else:
            self._send_reply(HTTPStatus.NOT_FOUND, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def _send_repository_content(self, repo_id, endpoint, revision, path):
        commits = self.server.commits[repo_id]
        indices = {f"{index:040x}": index for index in range(len(commits))}
        indices |= dict.fromkeys(("", "main"), len(commits) - 1)
        indices |= self.server.tags
        commit_index = indices.get(unquote(revision))
        if commit_index is None:
            self._send_reply(HTTPStatus.NOT_FOUND, {"X-Error-Code": "RevisionNotFound"})
            return
        commit_hash = f"{commit_index:040x}"
        root = commits[commit_index]
        target = root / path
        headers = {"X-Repo-Commit": commit_hash}
        file_sizes = _list_file_sizes(root, target)

        if endpoint == "resolve" and target.is_file():
            content = target.read_bytes()
            headers["ETag"] = hashlib.sha1(content).hexdigest()
            self._send_reply(HTTPStatus.OK, headers, content)
        elif endpoint == "resolve" or (path and not file_sizes):
            headers["X-Error-Code"] = "EntryNotFound"
            self._send_reply(HTTPStatus.NOT_FOUND, headers)
        elif endpoint == "tree":
            common_fields = {"type": "file", "oid": "0" * 40}
            self._send_json([{"path": name, "size": size, **common_fields} for name, size in file_sizes.items()])
        else:
            siblings = [{"rfilename": name} for name in file_sizes]
            self._send_json({"id": repo_id, "sha": commit_hash, "siblings": siblings})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/repos/create"):
            response = self._create_repository(json.loads(body))
        elif "/preupload/" in self.path:
            response = _make_preupload_response(json.loads(body))
        elif "/commit/" in self.path:
            response = self._create_commit(body)
        else:
            response = {}  # The validation of a model card needs only the status.
        self._send_json(response)

    def _create_repository(self, request):
        repo_id = f"{request['organization']}/{request['name']}"
        self.server.created.append(request)
        if repo_id not in self.server.commits:
            self.server.commits[repo_id] = [self.server.create_commit_directory()]
        return {"url": f"{self.server.url}/{repo_id}"}

    def _create_commit(self, body):
        """The new commit contains only the uploaded files."""
        repo_id = ROUTE.match(self.path)["repo_id"]
        directory = self.server.create_commit_directory()
        self.server.commits[repo_id].append(directory)
        for line in body.splitlines():
            operation = json.loads(line)
            if operation["key"] == "file":
                file = operation["value"]
                (directory / file["path"]).write_bytes(b64decode(file["content"]))
        return {"commitUrl": f"{self.server.url}/{repo_id}/commit/0", "commitOid": "0"}

    def _send_json(self, value):
        self._send_reply(HTTPStatus.OK, {}, json.dumps(value).encode())

    def _send_reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *args):
        pass


def _list_file_sizes(root, directory):
    """Return the size of each file under `directory`, by its path relative to `root`."""
    files = filter(Path.is_file, directory.rglob("*"))
    return {str(file.relative_to(root)): file.stat().st_size for file in files}


def _make_preupload_response(request):
    """Request every file inline in the commit, without Git LFS."""
    options = {"uploadMode": "regular", "shouldIgnore": False}
    return {"files": [{"path": file["path"], **options} for file in request["files"]]}


@contextmanager
def serve_mock_hub(repositories, temporary_directory, gated=()):
    """Start a `MockHubServer`, direct `huggingface_hub` to it, and yield it.

    Args:
        repositories: From each repository id to the directory of its first commit.
        temporary_directory: Holds the client's cache and the pushed commits.
        gated: The ids to which the client has no access.
    """
    with MockHubServer(repositories, temporary_directory, gated) as server:
        client_settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
                constants.ENDPOINT, server.url
            ),
            "HF_HUB_CACHE": str(temporary_directory / "hub"),
            "HF_ASSETS_CACHE": str(temporary_directory / "assets"),
        }
        Thread(target=server.serve_forever, args=[SHUTDOWN_POLL_SECONDS], daemon=True).start()
        try:
            with (
                patch.multiple(constants, **client_settings),
                patch("huggingface_hub.hf_api.api.endpoint", server.url),
            ):
                yield server
        finally:
            server.shutdown()
