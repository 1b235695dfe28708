"""A conda channel in a folder, whose tiny builds hold whatever fault a test plants."""

import hashlib
import io
import json
import tarfile
import threading
from base64 import b64encode
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

BROKEN = "echo 'error: planted' >&2; exit 1"


class Channel:
    def __init__(self, folder):
        self.folder, self.records = folder, {"linux-64": {}, "noarch": {}}
        self.flags = ["--channel", str(folder), "--channel", "nodefaults"]
        self._index()

    def add(self, name, version, script="", *, build="h0_0", needs=(), day=None, files=(), **more):
        """Publish a program of this name. By default each build comes 30 days after the last."""
        count = sum(
            r["name"] == name for records in self.records.values() for r in records.values()
        )
        time = datetime(2023, 1, 1) + timedelta(30 * count)
        time = (datetime.fromisoformat(day) if day else time).replace(tzinfo=UTC)
        record = {
            **{"name": name, "version": version, "build": build, "depends": list(needs)},
            "build_number": int(build.rpartition("_")[2]),
            "subdir": "noarch" if "noarch" in more else "linux-64",
            "timestamp": int(time.timestamp() * 1000),
            **more,
        }
        contents = {f"bin/{name}": f"#!/bin/sh\n# {version} {build}\n{script}\n", **dict(files)}
        paths = [
            {"_path": path, "path_type": "hardlink", "size_in_bytes": len(text)}
            | {"sha256": hashlib.sha256(text.encode()).hexdigest()}
            | (
                {"prefix_placeholder": "/opt/here", "file_mode": "text"}
                if "/opt/here" in text
                else {}
            )
            for path, text in contents.items()
        ]
        contents["info/index.json"] = json.dumps(record)
        contents["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1})
        file = self.folder / record["subdir"] / f"{name}-{version}-{build}.tar.bz2"
        with tarfile.open(file, "w:bz2") as archive:
            for path, text in contents.items():
                member = tarfile.TarInfo(path)
                member.size, member.mode = len(text), 0o755
                archive.addfile(member, io.BytesIO(text.encode()))
        hashes = {n: hashlib.new(n, file.read_bytes()).hexdigest() for n in ("md5", "sha256")}
        self.records[record["subdir"]][file.name] = record | hashes
        self._index()
        return SimpleNamespace(url=file.as_uri(), path=file, **hashes)

    def add_module(self, name, version, code="", *, needs=(), extras=(), **more):
        """Publish a Python package, which brings conda-forge's Python along."""
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        for extra, requirement in dict(extras).items():
            metadata += (
                f"Provides-Extra: {extra}\nRequires-Dist: {requirement}; extra == '{extra}'\n"
            )
        files = {
            f"site-packages/{name}/__init__.py": f"VERSION = {version!r}\nFROM = 'conda'\n{code}",
            f"site-packages/{name}-{version}.dist-info/METADATA": metadata,
        }
        files |= more.pop("files", {})
        return self.add(
            name, version, needs=["python", *needs], files=files, noarch="python", **more
        )

    def history(self, name, scripts):
        """Publish 1.0, 1.1 and so on, one for each script."""
        for minor, script in enumerate(scripts):
            self.add(name, f"1.{minor}", script)

    @contextmanager
    def served(self, *, token=None, login=None):
        """Serve it on loopback. Paths that end in `refused` are answered with 503."""
        state = SimpleNamespace(refused=(), requests=[])
        start = f"/t/{token}/mine" if token else "/mine"
        wanted = login and f"Basic {b64encode(login.encode()).decode()}"

        class Handler(SimpleHTTPRequestHandler):
            def send_head(self):
                state.requests.append(self.path)
                if not self.path.startswith(start) or self.headers["Authorization"] != wanted:
                    return self.send_error(401)
                if self.path.endswith(state.refused):
                    return self.send_error(503)
                self.path = self.path.removeprefix(start)
                return super().send_head()

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(
            ("127.0.0.1", 0), partial(Handler, directory=self.folder)
        ) as server:
            state.url = (
                f"http://{f'{login}@' if login else ''}127.0.0.1:{server.server_port}{start}"
            )
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            yield state
            server.shutdown()

    def _index(self):
        for subdir, records in self.records.items():
            (self.folder / subdir).mkdir(parents=True, exist_ok=True)
            index = {"info": {"subdir": subdir}, "packages": records, "packages.conda": {}}
            (self.folder / subdir / "repodata.json").write_text(json.dumps(index))
