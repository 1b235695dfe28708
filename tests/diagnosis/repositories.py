"""Git repositories with planted histories, and a loopback server for them."""

import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from matrix.cache.git import Repository
from matrix.diagnosis.blame.history import History

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "{}"
dynamic = ["version"]
"""
BACKEND = '''
import os, subprocess, zipfile

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    """As with setuptools-scm, the version comes from git, and is none that was released."""
    described = subprocess.check_output(["git", "describe", "--tags", "--long"], text=True)
    version = "0.dev" + described.split("-")[-2]
    compile(open("lib.py").read(), "lib.py", "exec")
    name, info = f"lib-{version}-py3-none-any.whl", f"lib-{version}.dist-info"
    with zipfile.ZipFile(os.path.join(wheel_directory, name), "w") as wheel:
        wheel.write("lib.py")
        fields = f"Metadata-Version: 2.1\\nName: lib\\nVersion: {version}"
        wheel.writestr(info + "/METADATA", fields)
        wheel.writestr(info + "/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr(info + "/RECORD", "")
    return name
'''


def project(folder=""):
    """The files that build `lib.py` of this folder into a wheel."""
    return {f"{folder}pyproject.toml": PYPROJECT.format("lib"), f"{folder}backend.py": BACKEND}


class PlantedRepository:
    def __init__(self, folder):
        self.folder, self._seconds = folder, 1_600_000_000
        folder.mkdir(parents=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        self._seconds += 60
        variables = {"GIT_CONFIG_GLOBAL": os.devnull}
        for role in ("GIT_AUTHOR", "GIT_COMMITTER"):
            variables |= {f"{role}_NAME": "test", f"{role}_EMAIL": "test@example.com"}
            variables[f"{role}_DATE"] = f"{self._seconds} +0000"
        command = ["git", "-C", self.folder, *arguments]
        return subprocess.check_output(command, env=os.environ | variables, text=True).strip()

    def commit(self, message, files=None, tag=None):
        for name, text in (files or {"notes.md": message}).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", message)
        if tag:
            self.git("tag", "--annotate", "--message", tag, tag)
        return self.git("rev-parse", "HEAD")

    def branch(self, name, start="HEAD"):
        self.git("checkout", "--quiet", "-B", name, start)

    def merge(self, branch, message, into="main"):
        self.git("checkout", "--quiet", into)
        self.git("merge", "--quiet", "--no-ff", "--message", message, branch)
        return self.git("rev-parse", "HEAD")

    @property
    def history(self):
        return History(Repository(self.folder.as_uri(), self.folder))


class GitServer:
    """Serves the repositories of a folder as a forge does, without blobs if asked."""

    def __init__(self, root, way="filtered"):
        """A `whole` one knows no filters, and a `dumb` one only hands out files."""
        allows = f"uploadpack.allowFilter={way == 'filtered'}"

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path, _, query = self.path.partition("?")
                query = "" if way == "dumb" else query
                variables = {
                    **{"GIT_PROJECT_ROOT": str(root), "GIT_HTTP_EXPORT_ALL": "1"},
                    **{"REQUEST_METHOD": self.command, "PATH_INFO": path, "QUERY_STRING": query},
                    "CONTENT_TYPE": self.headers.get("Content-Type", ""),
                    "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
                    "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
                }
                done = subprocess.run(
                    ["git", "-c", allows, "http-backend"],
                    input=self.rfile.read(int(self.headers.get("Content-Length", 0))),
                    env=os.environ | variables,
                    capture_output=True,
                )
                head, _, body = done.stdout.partition(b"\r\n\r\n")
                self.send_response(404 if b"Status: 404" in head else 200)
                self.flush_headers()
                self.wfile.write(head + b"\r\n\r\n" + body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()
