"""A package index on loopback, whose tiny releases hold whatever fault a test plants."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from collections import defaultdict
from datetime import date, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BACKEND = """
import os, shutil

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    {hook}
    (name,) = [name for name in os.listdir(".") if name.endswith(".whl")]
    shutil.copy(name, wheel_directory)
    return name
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def wheel(name, version, code="", requires=(), tag="py3-none-any", fields=""):
    """The file name and bytes of a wheel whose module has `VERSION`, and then runs `code`."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{fields}"
    files = {
        f"{module}.py": f"VERSION = {version!r}\n{code}\n",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {r}\n" for r in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{module}-{version}-{tag}.whl", buffer.getvalue()


def project(name, version, code="", requires=(), hook="pass"):
    """The files of a source tree that needs no build tools. Its build runs `hook`."""
    filename, content = wheel(name, version, code, requires)
    backend = BACKEND.format(hook=hook)
    return {"pyproject.toml": PYPROJECT.encode(), "backend.py": backend.encode(), filename: content}


class Index:
    def __init__(self):
        self.pages = defaultdict(list)
        self.contents = {}
        self.refusal = None
        """An HTTP status with which to answer everything under a path: (path, status)."""
        index = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, body = index.answer(self.path)
                self.send_response(status)
                self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
                self.send_header("Content-Length", str(len(body)))
                if self.path.startswith("/files/"):
                    self.send_header("Cache-Control", "max-age=365000000, immutable")
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256  # uv asks for fifty files at once.

        self.server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/simple"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def add(self, name, version, code="", requires=(), *, day=None, yanked=False, **kind):
        """Publish a wheel. By default each release of a package comes 30 days after the last."""
        self._publish(name, *wheel(name, version, code, requires, **kind), day, yanked)

    def add_sdist(self, name, version, code="", *, hook="pass", day=None):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for path, content in project(name, version, code, hook=hook).items():
                member = tarfile.TarInfo(f"{name}-{version}/{path}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        self._publish(name, f"{name}-{version}.tar.gz", buffer.getvalue(), day, False)

    def history(self, name, codes):
        """Publish 1.0, 1.1 and so on, one for each piece of code."""
        for minor, code in enumerate(codes):
            self.add(name, f"1.{minor}", code)

    def answer(self, path):
        name = path.strip("/").rpartition("/")[2]
        if self.refusal and path.startswith(self.refusal[0]):
            return self.refusal[1], b""
        if name in self.pages:
            page = {"meta": {"api-version": "1.0"}, "name": name, "files": self.pages[name]}
            return 200, json.dumps(page).encode()
        return (200, self.contents[name]) if name in self.contents else (404, b"")

    def _publish(self, name, filename, content, day, yanked):
        day = day or date(2020, 1, 1) + timedelta(days=30 * len(self.pages[name]))
        self.contents[filename] = content
        self.pages[name].append(
            {
                "filename": filename,
                "url": f"/files/{hashlib.sha256(content).hexdigest()}/{filename}",
                "hashes": {"sha256": hashlib.sha256(content).hexdigest()},
                "upload-time": f"{day}T12:00:00Z",
                "yanked": yanked,
            }
        )
