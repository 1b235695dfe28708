"""Hosts of the tests' own on a private network: each has its address, processes and /tmp."""

import ctypes
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import psutil

from tests.conftest import Command

SUBNET = "192.0.2"
REAPER = "from signal import *; signal(SIGCHLD, SIG_IGN); print(flush=True); open(0).read()"


class Host(Command):
    """The command as it runs on that host. Its /tmp is `disk`, and it starts in /tmp/work."""

    def __init__(self, name, disk, variables):
        super().__init__(disk / "work", [], variables)
        self.name, self.disk = name, disk
        self.folder.mkdir(parents=True)
        # The checkout and the interpreter may be under /tmp too, and must stay in sight.
        kept = {Path(__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix)}
        script = [f"hostname {name}", "ip link set lo up"]
        for folder in sorted(folder for folder in kept if folder.is_relative_to("/tmp")):
            inside = disk / folder.relative_to("/tmp")
            inside.mkdir(parents=True, exist_ok=True)
            script.append(shlex.join(["mount", "--bind", "-r", str(folder), str(inside)]))
        script += [f"mount --rbind {shlex.quote(str(disk))} /tmp", 'exec "$@"']
        self._root = subprocess.Popen(
            [
                *("unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"),
                *("sh", "-ec", "\n".join(script), "sh", sys.executable, "-c", REAPER),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._root.stdout.readline()
        (self._init,) = psutil.Process(self._root.pid).children()
        self.pid = self._init.pid

    def spawn(self, *command, **variables):
        own = {"HOME": "/tmp/home", "MATRIX_CACHE": "/tmp/cache", "MATRIX_DB": "", "TMPDIR": "/tmp"}
        return subprocess.Popen(
            ["nsenter", "--all", f"--target={self.pid}", "env", "-C/tmp/work", *map(str, command)],
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | own | self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def ip(self, *commands):
        batch = ["nsenter", "--net", f"--target={self.pid}", "ip", "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)

    def cut_off(self):
        self.ip("link set eth0 down")

    def kill(self):
        """Every process at once, as when the power goes."""
        self._init.kill()
        self._root.communicate()


class Network:
    def __init__(self, folder):
        self._folder, self._servers = folder, []
        self._hosts = [Host("switch", folder / "switch", {})]
        self._switch = self._hosts[0]
        self._switch.ip("link add lan up type bridge", f"address add {SUBNET}.1/24 dev lan")

    def add(self, name, **variables):
        variables |= dict.fromkeys(["no_proxy", "NO_PROXY"], f"{SUBNET}.1")
        self._hosts.append(host := Host(name, self._folder / name, variables))
        host.address = f"{SUBNET}.{len(self._hosts)}"
        self._switch.ip(f"link add {name} up master lan type veth peer eth0 netns {host.pid}")
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return host

    def serve(self, index):
        """The URL at which the hosts find this index."""

        def listen():
            with Path(f"/proc/{self._switch.pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return ThreadingHTTPServer((f"{SUBNET}.1", 0), index.server.RequestHandlerClass)

        with ThreadPoolExecutor(1) as thread:  # Only this thread enters the namespace.
            self._servers.append(server := thread.submit(listen).result())
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return f"http://{SUBNET}.1:{server.server_port}/simple"

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()
        for host in self._hosts:
            if host._root.poll() is None:
                host.kill()
