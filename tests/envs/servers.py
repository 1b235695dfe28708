"""A loopback index that misbehaves, asks for a login, speaks HTML or TLS, and counts requests."""

import hashlib
import io
import json
import ssl
import sys
import tarfile
from base64 import b64encode
from datetime import UTC, datetime
from pathlib import Path

from matrix import liveness
from matrix.cache.directory import Cache
from matrix.envs.environments import environment
from matrix.envs.index_settings import IndexSettings
from matrix.envs.installer import Installer
from matrix.envs.lock import Recipe
from matrix.envs.releases import ReleaseIndex as Reader
from matrix.envs.resolver import resolve
from matrix.sandbox.process import ProcessSandbox
from tests.index import Index, project, wheel

MAINTENANCE = b"<html><body><h1>Back soon</h1><a href='/status'>Status</a></body></html>"


class Server(Index):
    def __init__(self, *, html=False, login=None, missing=404):
        super().__init__()
        self.requests, self.instead = [], {}
        """`instead` has the status, type and body for each path that ends in its key."""
        index = self

        class Handler(self.server.RequestHandlerClass):
            def do_GET(self):
                index.requests.append(self.path)
                status, body = index.answer(self.path)
                kind = "application/vnd.pypi.simple.v1+json"
                if self.path == "/simple/":
                    status = 200 if missing == 404 or login else missing
                elif status == 404:
                    status = missing
                elif html and self.path.startswith("/simple/"):
                    kind, body = "text/html", as_html(json.loads(body)["files"])
                for ending, answer in index.instead.items():
                    if self.path.endswith(ending):
                        status, kind, body = answer
                wanted = login and f"Basic {b64encode(login.encode()).decode()}"
                if login and self.headers["Authorization"] != wanted:
                    status, body = 403 if self.headers["Authorization"] else 401, b""
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                if self.path.startswith("/files/"):
                    self.send_header("Cache-Control", "max-age=365000000, immutable")
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_HEAD = do_GET

        self.server.RequestHandlerClass = Handler

    def secure(self, pem, *, client=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        if client:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(client)
        accept = self.server.get_request

        def get_request():
            connection, address = accept()
            return context.wrap_socket(connection, server_side=True), address

        self.server.get_request = get_request
        self.url = self.url.replace("http:", "https:")

    def upload(self, name, version, code="", requires=(), *, day="2020-01-01", hashes=True, **kind):
        """Publish a wheel at a URL that does not name its contents, over any of the same name."""
        filename, content = wheel(name, version, code, requires, **kind)
        self.contents[filename] = content
        self.pages[name] = [f for f in self.pages[name] if f["filename"] != filename]
        self.pages[name].append(
            {
                "filename": filename,
                "url": f"/files/{filename}",
                "hashes": {"sha256": hashlib.sha256(content).hexdigest()} if hashes else {},
                "upload-time": f"{day}T12:00:00Z",
            }
        )
        return self.url.replace("/simple", f"/files/{filename}")

    def add_built(self, name, version, *, tool, hook):
        """Publish an sdist whose build needs a package of this index."""
        files, buffer = project(name, version, hook=hook), io.BytesIO()
        files["pyproject.toml"] = files["pyproject.toml"].replace(b"[]", f'["{tool}"]'.encode())
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for path, content in files.items():
                member = tarfile.TarInfo(f"{name}-{version}/{path}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        self._publish(name, f"{name}-{version}.tar.gz", buffer.getvalue(), None, False)


def as_html(files):
    return "".join(
        f'<a href="{f["url"]}" data-upload-time="{f["upload-time"]}">{f["filename"]}</a>'
        for f in files
    ).encode()


class Machine:
    """Resolves and installs with the real uv and one cache. Each call is a run of its own."""

    def __init__(self, folder, index):
        self.folder, self.index = Path(folder), index
        self.liveness_file = liveness.hold(self.folder / "alive")

    def installer(self, **indexes):
        indexes = IndexSettings(**{"default": self.index.url, **indexes})
        return Installer(
            Cache(self.folder / "cache"), ProcessSandbox(self.folder / "alive"), indexes
        )

    def lock(self, *requirements, as_of=None, **indexes):
        installer = self.installer(**indexes)
        recipe = Recipe(python=sys.executable, requirements=requirements, image="cpu", as_of=as_of)
        return resolve(recipe, installer, Reader(installer.indexes, print), datetime.now(UTC))

    def source(self, lock, module, **indexes):
        """The text of a module as the lock's environment has it."""
        (path,) = environment(self.installer(**indexes), lock, "cpu").glob(f"lib/*/*/{module}.py")
        return path.read_text()
