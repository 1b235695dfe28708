#!/usr/bin/env python3
"""Runs each side of repro.json in a fresh environment, and checks that it ends as was recorded.

Needs Linux x86-64, and Python 3.9 or newer with venv. Exits with 0 if the result is reproduced,
1 if it is not, and 2 if it could not be tried.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, NoReturn

HERE = Path(__file__).resolve().parent
PASS, TIMEOUT, OUT_OF_MEMORY = "exit code 0", "timeout", "out of memory"
MATCH = "output that counts as a failure"
INHERITED = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "VK_ICD_FILENAMES")
SOURCES = re.compile(r"(UV|PIP)_((DEFAULT_|EXTRA_)?INDEX(_URL)?|FIND_LINKS)")
CONDA_FORGE = """
import asyncio, os, sys
from rattler import Gateway, VirtualPackage, install, solve

async def main(version, prefix, cache):
    records = await solve(
        ["conda-forge"], [f"python {version}.*"], gateway=Gateway(cache_dir=cache),
        virtual_packages=VirtualPackage.detect(), channel_relations="disabled",
    )
    await install(records, prefix, cache_dir=cache, show_progress=False)

asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # Its threads can crash an interpreter that is shutting down.
"""
CONDA_LIST = """
import asyncio, os, sys, tempfile
from pathlib import Path
from rattler import Client, RepoDataRecord, install
from rattler.package_streaming import download_to_path

async def record(line, downloads):
    location, _, sha256 = line.partition("#")
    path = Path(location).resolve()
    if "://" in location:
        path = Path(downloads, path.name)
        await download_to_path(Client.default_client(), location, path)
    found = await RepoDataRecord.from_package_archive(path)
    if found.sha256.hex() != sha256:
        raise ValueError(f"{location} is not the file that was locked")
    return found

async def main(listing, prefix, cache):
    lines = [line for line in Path(listing).read_text().splitlines() if line[0] not in "#@"]
    with tempfile.TemporaryDirectory(dir=Path(prefix).parent) as downloads:
        records = await asyncio.gather(*(record(line, downloads) for line in lines))
        await install(records, prefix, cache, execute_link_scripts=True, show_progress=False)

asyncio.run(main(*sys.argv[1:]))
os._exit(0)
"""


@dataclass
class StageRun:
    """How one run of a stage ended."""

    name: str
    ending: str
    log: str
    metrics: dict[str, float]
    outputs: Path

    def lacks(self, side: dict[str, Any]) -> list[str]:
        """Return what was recorded for a side and is missing from this run."""
        recorded = side["recorded"]
        if (self.name, self.ending) != (side["stages"][-1], recorded["ending"]):
            return [f"{recorded['ending']} of {side['stages'][-1]}"]
        missing = [repr(phrase) for phrase in recorded["phrases"] if not says(self.log, phrase)]
        if (wanted := recorded["exceptions"]) and last_exception(self.log) not in wanted:
            missing.append(f"{wanted[0]} as the last exception" if wanted[0] else "plain exit")
        elif recorded["silent"] and self.log.strip():
            missing.append("empty log")
        return missing


@dataclass
class SideRunner:
    """Builds each environment once, and runs once each stage that the sides share."""

    stages: dict[str, Any]
    folder: Path
    shared: dict[str, StageRun] = field(default_factory=dict)

    def run_side(self, side: dict[str, Any]) -> StageRun:
        """The run of its last stage, or of the first that does not pass."""
        runs: dict[str, StageRun] = {}
        for name in side["stages"]:
            runs[name] = run = self.shared.get(name) or self.run_stage(name, runs)
            if run.ending != PASS:
                break
            if self.stages[name]["shared"]:
                self.shared[name] = run
        return run

    def run_stage(self, name: str, earlier: dict[str, StageRun]) -> StageRun:
        stage, scratch = self.stages[name], Path(tempfile.mkdtemp(dir=self.folder))
        environment = self.environment(stage)
        for part in ("in", "out", "home", "tmp"):
            (scratch / part).mkdir()
        for folder, source in stage["inputs"].items():
            shutil.copytree(earlier[source].outputs, scratch / "in" / folder, symlinks=True)
        lay_out(stage["files"], scratch / "work")
        tools = [lay_out(files, scratch / f"tools-{n}") for n, files in enumerate(stage["tools"])]
        stubs = self.hide_dropped_scripts(scratch / "stubs")
        variables = {
            **{n: os.environ[n] for n in (*INHERITED, *stage["passed"]) if n in os.environ},
            **{"HOME": scratch / "home", "TMPDIR": scratch / "tmp"},
            **{n: unmasked(value, stage) for n, value in stage["variables"].items()},
            **search_paths(stage, environment, [*tools, stubs]),
            "VIRTUAL_ENV": environment,
            "MATRIX_IN": scratch / "in",
            "MATRIX_OUT": scratch / "out",
            "MATRIX_METRICS": scratch / "metrics.json",
        }
        if "conda" in stage:
            variables = {
                **declared_variables(environment),
                **variables,
                "CONDA_PREFIX": environment,
            }
            if stage["conda"]["has_python"]:
                del variables["VIRTUAL_ENV"]
        say(f"  {name}: {shlex.join(stage['command'])}")
        ending, metrics = execute(stage, scratch, variables)
        log = (scratch / "log").read_text(encoding="utf-8", errors="replace")
        if ending == PASS and stage["fail_if_log"] and matches(log, stage["fail_if_log"]):
            ending = MATCH
        with suppress(OSError, ValueError, TypeError):
            metrics = {**json.loads((scratch / "metrics.json").read_text()), **metrics}
        return StageRun(name, ending, log, metrics, scratch / "out")

    def hide_dropped_scripts(self, stubs: Path) -> Path:
        """A command that only another side has installed must not be taken from this machine."""
        stubs.mkdir()
        for name in {path.name for path in self.folder.glob("*/bin/*")}:
            with suppress(OSError), Path(shutil.which(name) or "").open("rb") as file:
                if file.read(2) == b"#!":
                    complaint = shlex.quote(f"error: cannot run {name}: No such file or directory")
                    (stubs / name).write_text(f"#!/bin/sh\necho {complaint} >&2\nexit 127\n")
                    (stubs / name).chmod(0o755)
        return stubs

    def environment(self, stage: dict[str, Any]) -> Path:
        """Build the stage's virtual environment, unless it is there and up to date."""
        main, *tied = stage["requirements"]
        folder, stamp = self.folder / Path(main).stem, stamp_of(stage)
        if (folder / "whole").exists() and (folder / "whole").read_text() == stamp:
            return folder
        inner, conda, uv = folder / "bin" / "python", stage.get("conda"), shutil.which("uv")
        say(f"  installing {main} for Python {stage['python']}")
        # From a copy, since a build may write into the project that it builds.
        source = Path(tempfile.mkdtemp(dir=self.folder))
        shutil.copy(HERE / main, source)
        if (HERE / "packages").is_dir():
            shutil.copytree(HERE / "packages", source / "packages")
        shutil.rmtree(folder, ignore_errors=True)
        if not (conda and conda["has_python"]):
            call(self.python(stage["python"]), "-m", "venv", *["--without-pip"] * bool(uv), folder)
        if conda:
            # A cache of its own, since two builds may have one name.
            self.rattler(CONDA_LIST, conda["list"], folder, source / "cache")
        install: list[str | Path]
        if uv:
            install = [uv, "pip", "install", "--no-config", "--python", inner]
        else:
            if conda and conda["has_python"]:
                call(inner, "-m", "ensurepip", "--default-pip")
            if re.match(r"3\.[678]\b", stage["python"]):
                call(inner, "-m", "pip", "install", "pip>=20.3")  # Older ones miss most wheels.
            install = [inner, "-m", "pip", "install", "--no-compile"]
        call(*install, "--no-deps", "-r", main, folder=source)
        # These come from the index that their file names, whichever this machine prefers.
        alone = {name: value for name, value in os.environ.items() if not SOURCES.fullmatch(name)}
        for name in tied:
            call(*install, "--no-deps", "-r", HERE / name, variables=alone)
        (folder / "whole").write_text(stamp)
        return folder

    def python(self, version: str) -> str:
        """This Python, one on PATH, or else conda-forge's."""
        prefix = self.folder / f"python-{version}"
        name = "python" + ".".join(version.split(".")[:2])
        for candidate in (sys.executable, name, str(prefix / "bin" / name)):
            with suppress(OSError):
                said = subprocess.run([candidate, "-V"], capture_output=True, text=True).stdout
                if f"{said.strip()}.".startswith(f"Python {version}."):
                    return candidate
        say(f"  getting Python {version} from conda-forge")
        self.rattler(CONDA_FORGE, version, prefix, self.folder / "tools" / "cache")
        return str(prefix / "bin" / name)

    def rattler(self, code: str, *arguments: str | Path) -> None:
        """Run code that uses py-rattler, which is installed the first time."""
        tools = self.folder / "tools"
        if not any(tools.glob("lib/*/site-packages/rattler")):
            call(sys.executable, "-m", "venv", tools)
            call(tools / "bin" / "pip", "install", "py-rattler>=0.30,<0.31")
        call(tools / "bin" / "python", "-c", code, *arguments, folder=HERE)


def main() -> int:
    plan = json.loads((HERE / "repro.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", nargs="?", choices=list(plan["sides"]), help="run only this one")
    parser.add_argument("--keep", metavar="FOLDER", help="keep environments and outputs there")
    given = parser.parse_args()
    if plan["systems_differ"] and not given.side:
        give_up("the sides ran on different systems. Run each on its own: see README.md.")
    sides = {name: side for name, side in plan["sides"].items() if given.side in (None, name)}
    say(plan["title"])
    absent = check_inputs(plan)
    with tempfile.TemporaryDirectory() as temporary:
        runner = SideRunner(plan["stages"], Path(given.keep or temporary).resolve())
        runner.folder.mkdir(parents=True, exist_ok=True)
        if plan["metric"]:
            same = compare_metric(runner, sides, plan["metric"])
        else:
            same = None not in [check_side(runner, *item) for item in sides.items()]
        if same and given.side != "bad" and len(sides) < len(plan["sides"]):
            say("\nThis side ends as was recorded. Only with the other does it show the finding.")
        else:
            say("\nREPRODUCED" if same else "\nNOT REPRODUCED")
        if absent and not same:
            say(f"That may be for want of {', '.join(absent)}.")
    return 0 if same else 1


def check_inputs(plan: dict[str, Any]) -> list[str]:
    """Say what was left out and has not been added since, and return it."""
    files = [path for path in plan["left_out"] if not (HERE / path).exists()]
    if needed := [path for path in files if path in plan["needed"]]:
        give_up(f"missing: {', '.join(needed)}. Ask the sender, and put each at that path.")
    passed = {n for stage in plan["stages"].values() for n in (*stage["passed"], *stage["masked"])}
    absent = [*files, *(f"${name}" for name in sorted(passed - set(os.environ)))]
    if absent:
        say(f"Missing, though the original run had them: {', '.join(absent)}")
    return absent


def check_side(runner: SideRunner, name: str, side: dict[str, Any]) -> StageRun | None:
    """Run a side, and return a run that ends as was recorded, if one does."""
    say(f"\n{name}: {side['label']}")
    for _ in range(side["tries"]):
        run = runner.run_side(side)
        if not (lacks := run.lacks(side)):
            break
    if run.ending != PASS:
        say("\n".join(f"    | {line[:300]}" for line in run.log.rstrip().splitlines()[-15:]))
    outcome = "passes" if run.ending == PASS else f"fails with {run.ending}"
    verdict = f"NOT as recorded: no {', no '.join(lacks)}" if lacks else "as recorded"
    say(f"  {outcome}, {verdict}")
    return None if lacks else run


def compare_metric(runner: SideRunner, sides: dict[str, Any], metric: dict[str, Any]) -> bool:
    """Whether the metric moves by half its recorded relative step: machines differ."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for name in list(sides) * metric["runs"]:
        run = check_side(runner, name, sides[name])
        if not run or metric["name"] not in run.metrics:
            say(f"  it gives no {metric['name']}")
            return False
        samples[name].append(run.metrics[metric["name"]])
    say("")
    for name, values in samples.items():
        say(f"{name}: {metric['name']} = {median(values):.4g}; recorded {metric[name]:.4g}")
    if len(samples) == 1:
        give_up("one side shows no step. Compare its figure with the other's.")
    before, after = (median(samples[name]) for name in ("before", "after"))
    scale = abs(before / metric["before"]) if before and metric["before"] else 1
    return bool((after - before) / ((metric["after"] - metric["before"]) * scale) >= 0.5)


def execute(
    stage: dict[str, Any], scratch: Path, variables: dict[str, Any]
) -> tuple[str, dict[str, float]]:
    """Run the command under its limits. Returns how it ended, and what it used."""
    start, limit = time.monotonic(), None
    command = [unmasked(word, stage) for word in stage["command"]]
    for name in ("MATRIX_IN", "MATRIX_OUT"):
        command = [word.replace(f"<{name}>", str(variables[name])) for word in command]
    if "conda" in stage and any(variables["CONDA_PREFIX"].glob("etc/conda/activate.d/*.sh")):
        command = [*stage["conda"]["activation"], *command]
    with (scratch / "log").open("wb") as log:
        try:
            child = subprocess.Popen(
                command,
                cwd=scratch / "work",
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            log.write(f"error: cannot run {stage['command'][0]}: {error.strerror}\n".encode())
            return "exit code 127", {}
    without_reaping = os.WEXITED | os.WNOHANG | os.WNOWAIT
    try:
        while not limit and not os.waitid(os.P_PID, child.pid, without_reaping):
            time.sleep(0.01 + min((time.monotonic() - start) / 100, 0.2))
            if time.monotonic() - start > stage["timeout"]:
                limit = TIMEOUT
            elif is_over_memory(child.pid, stage["memory"]):
                limit = OUT_OF_MEMORY
    finally:
        os.killpg(child.pid, signal.SIGKILL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = code = os.waitstatus_to_exitcode(status)
    used = {
        "seconds": time.monotonic() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss / 1024,
    }
    return limit or (f"signal {-code}" if code < 0 else f"exit code {code}"), used


def unmasked(text: str, stage: dict[str, Any]) -> str:
    """With this machine's values in place of the credentials that were taken out."""
    for name in os.environ.keys() & stage["masked"]:
        text = text.replace(f"${{{name}}}", os.environ[name])
    return text


def stamp_of(stage: dict[str, Any]) -> str:
    """Return a text that changes with anything that the stage's environment is made of."""
    lists = [*stage["requirements"], *([stage["conda"]["list"]] if "conda" in stage else [])]
    texts = [(HERE / name).read_text() for name in lists]
    packages = {str(path): path.lstat().st_mtime_ns for path in HERE.glob("packages/**/*")}
    return json.dumps([stage["python"], texts, packages], sort_keys=True)


def declared_variables(environment: Path) -> dict[str, str]:
    """Return the variables that conda's packages set through `etc/conda/env_vars.d`."""
    files = sorted(environment.glob("etc/conda/env_vars.d/*.json"))
    return {n: str(v) for file in files for n, v in json.loads(file.read_bytes()).items()}


def search_paths(stage: dict[str, Any], environment: Path, tools: list[Path]) -> dict[str, str]:
    """The stage's own programs and libraries come first. CUDA's are wheels of the environment."""
    libraries = [f for tool in tools for f in (tool, tool / "lib") if any(f.glob("*.so*"))]
    if stage["gpu"]:
        libraries += sorted(environment.glob("lib/python*/site-packages/nvidia/*/lib"))
    if "conda" in stage and not stage["conda"]["has_python"]:
        libraries.append(environment / "lib")
    programs = [environment / "bin", *tools, *(tool / "bin" for tool in tools)]
    given = {"PATH": os.defpath, **os.environ, **stage["variables"]}
    xla, flags = {}, stage["variables"].get("XLA_FLAGS", "")
    compilers = environment.glob("lib/python*/site-packages/nvidia/cuda_nvcc")
    for compiler in compilers if stage["gpu"] else ():
        programs.append(compiler / "bin")
        if "--xla_gpu_cuda_data_dir" not in flags and flags.lstrip()[:2] in ("", "--"):
            xla["XLA_FLAGS"] = f'--xla_gpu_cuda_data_dir="{compiler}" {unmasked(flags, stage)}'
    return xla | {
        name: os.pathsep.join(filter(None, [*map(str, folders), given.get(name)]))
        for name, folders in (("PATH", programs), ("LD_LIBRARY_PATH", libraries))
        if folders
    }


def is_over_memory(session: int, limit: int) -> bool:
    """Count as a cgroup would: each shared page once, and no mapped file."""
    if sum(resident_bytes(session).values()) <= limit:
        return False
    # Twice, since a process that forks or exits during a count moves its pages to another.
    for _ in range(2):
        shares = {process: share_of(process) for process in resident_bytes(session)}
        if sum(shares.get(p, 0) for p, size in resident_bytes(session).items() if size) <= limit:
            return False
    return True


def share_of(process: Path) -> int:
    """Return a process's proportional share of memory, in bytes."""
    for name, fields in (("smaps_rollup", "Pss_Anon|Pss_Shmem"), ("smaps", "Pss")):
        with suppress(OSError):
            text = (process / name).read_text(errors="replace")
            if sizes := re.findall(rf"(?m)^(?:{fields}):\s+(\d+)", text):
                return sum(map(int, sizes)) << 10
    return 0


def resident_bytes(session: int) -> dict[Path, int]:
    """Return the resident size of each process of a session, by its folder in /proc."""
    sizes = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            fields = stat.read_bytes().rpartition(b")")[2].split()
            if int(fields[3]) == session:
                sizes[stat.parent] = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
    return sizes


def matches(log: str, pattern: str) -> bool:
    """Whether a log, with or without its colours, matches `fail_if_log`."""
    return any(re.search(pattern, text, re.M) for text in (log, _plain(log)))


def says(log: str, phrase: str) -> bool:
    """Whether the log has these very words, in any colour and however they are spaced."""
    words = r"\s+".join(map(re.escape, phrase.split()))
    start, end = (r"\b" * bool(re.match(r"\w", edge)) for edge in (phrase[:1], phrase[-1:]))
    return bool(re.search(start + words + end, _plain(log)))


def last_exception(log: str) -> str | None:
    """Return the class name of the last exception in a log."""
    names = re.findall(r"^(?:E   )?(?:\w+\.)*(\w*(?:Error|Exception))(?::|$)", _plain(log), re.M)
    return names[-1] if names else None


def lay_out(files: dict[str, str], folder: Path) -> Path:
    """Copy a stage's packed files into a new folder, and return that."""
    folder.mkdir()
    for name, packed in files.items():
        if (HERE / packed).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(HERE / packed, folder / name)
    return folder


def call(
    *command: str | Path, folder: Path | None = None, variables: dict[str, str] | None = None
) -> None:
    """Run a command, and give up with its output if it fails."""
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        give_up(f"this failed: {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")


def say(text: str) -> None:
    """Print text without the control characters that a log may hold."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", _plain(text)), flush=True)


def give_up(reason: str) -> NoReturn:
    print(f"error: {reason}", file=sys.stderr)
    sys.exit(2)


def _plain(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)


if __name__ == "__main__":
    sys.exit(main())
