"""Links a lock's conda packages into a folder, and runs their scripts in the sandbox."""

import asyncio
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from matrix import host
from matrix.cache.directory import remove, unshare
from matrix.envs import conda_packages
from matrix.envs.conda_packages import LockedFile
from matrix.envs.conda_specs import CONDA_PYTHON
from matrix.envs.installer import Installer
from matrix.envs.interpreters import Interpreter
from matrix.envs.lock import Lock
from matrix.envs.uv import BUILD_MEMORY, BUILD_SECONDS, NETWORK_VARIABLES
from matrix.errors import InfrastructureError, Unresolvable
from matrix.sandbox.launch import Launch

if TYPE_CHECKING:
    from rattler import RepoDataRecord

ACTIVATE = r"""
matrix_command=("$@") matrix_own=()
for matrix_name in $0; do matrix_own+=("$matrix_name=${!matrix_name}"); done
set --
for matrix_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$matrix_script"; done
set +eu
[ ${#matrix_own[@]} = 0 ] || export "${matrix_own[@]}"
type -P -- "${matrix_command[0]}" >/dev/null || [ -e "${matrix_command[0]}" ] || {
    echo "error: cannot run ${matrix_command[0]}: No such file or directory" >&2; exit 127; }
exec "${matrix_command[@]}"
"""
"""Sources the activation scripts, sets the variables named in $0 back, and becomes the command."""
NO_NETWORK = re.compile(
    r"(?i)could not resolve|name resolution|unable to resolve|connection (refused|reset)"
    r"|timed out|network is unreachable|\b(429|50[0234])\b"
)


def link(
    installer: Installer,
    packages: Mapping[LockedFile, Path],
    python: Interpreter,
    image: str,
    folder: Path,
) -> None:
    """Install the unpacked packages at this path, from which they cannot be moved."""
    from rattler import PackageRecord, RepoDataRecord, install

    with installer.cache.scratch() as scratch:
        try:
            records = []
            for file, unpacked in packages.items():
                about = PackageRecord.from_index_json(unpacked / "info" / "index.json")
                channel = file.url.removesuffix(file.path)
                records.append(RepoDataRecord(about, file.name, file.url, channel))
                # py-rattler finds it in this cache of its own, and so downloads nothing.
                (scratch / f"{about.name.normalized}-{about.version}-{about.build}").symlink_to(
                    unpacked
                )
            asyncio.run(
                install(
                    records,
                    folder,
                    cache_dir=scratch,
                    installed_packages=[],
                    execute_link_scripts=False,
                    show_progress=False,
                )
            )
        except Exception as error:  # py-rattler's errors share no base class.
            raise InfrastructureError(f"conda's packages cannot be linked: {error}") from None
    (folder / "bin").mkdir(exist_ok=True)
    if any(folder.glob("bin/.*-post-link.sh")):
        unshare(folder)  # Or a script's write would reach every environment with that file.
        by_name = {record.name.normalized: record for record in records}
        for about in PackageRecord.sort_topologically(list(records)):
            _post_link(installer, by_name[about.name.normalized], python, image, folder)


def add_wheels(
    packages: Mapping[LockedFile, Path], names: Collection[str], wheels: Path, folder: Path
) -> None:
    """Move installed wheels into the folder. As with pip, each replaces conda's of its name."""
    for unpacked in packages.values() if names else ():
        if any(name in names for name, _ in conda_packages.distributions(unpacked)):
            _uninstall(unpacked, folder)
    shutil.copytree(wheels, folder, symlinks=True, dirs_exist_ok=True, copy_function=os.replace)


def activated(launch: Launch, lock: Lock, folder: Path, own: Iterable[str] = ()) -> Launch:
    """The launch as after `conda activate`. The variables in `own` win over the packages'."""
    variables = {**declared_variables(folder), **launch.variables, "CONDA_PREFIX": str(folder)}
    libraries = launch.libraries
    if CONDA_PYTHON in lock.packages:
        variables.pop("VIRTUAL_ENV", None)
    else:
        libraries += (folder / "lib",)  # Only conda's own Python looks there by itself.
    has_scripts = any(folder.glob("etc/conda/activate.d/*.sh"))
    wrapper = activation(own) if has_scripts else ()
    return replace(launch, variables=variables, libraries=libraries, wrapper=wrapper)


def activation(own: Iterable[str]) -> tuple[str, ...]:
    """The words that run the activation scripts before a command. They may extend a search path."""
    names = (name for name in own if name.isidentifier() and not name.endswith("PATH"))
    return "bash", "-c", ACTIVATE, " ".join(names)


def declared_variables(folder: Path) -> dict[str, str]:
    """The variables that packages set through `etc/conda/env_vars.d`."""
    variables: dict[str, str] = {}
    for file in sorted(folder.glob("etc/conda/env_vars.d/*.json")):
        with suppress(ValueError, AttributeError):
            given = {} if file.is_symlink() else json.loads(file.read_bytes())
            variables |= {name: str(value) for name, value in given.items()}
    return variables


def _post_link(
    installer: Installer, record: "RepoDataRecord", python: Interpreter, image: str, folder: Path
) -> None:
    name = record.name.normalized
    if not (script := folder / "bin" / f".{name}-post-link.sh").exists():
        return
    installer.sandbox.provide(image)
    network = {k: v for k, v in host.VARIABLES.items() if NETWORK_VARIABLES.fullmatch(k)}
    certificates = (Path(v) for k, v in network.items() if k.startswith("SSL_"))
    with installer.cache.scratch() as scratch:
        ending = installer.sandbox.run(
            Launch(
                command=("bash", str(script)),
                scratch=scratch,
                python=python.executable,
                image=image,
                variables={
                    **network,
                    **dict.fromkeys(("PREFIX", "CONDA_PREFIX"), str(folder)),
                    "PKG_NAME": name,
                    "PKG_VERSION": str(record.version),
                    "PKG_BUILDNUM": str(record.build_number),
                },
                path=(folder / "bin",),
                readable=(python.prefix, *(path for path in certificates if path.exists())),
                writable=(folder,),
                network=True,
                timeout=BUILD_SECONDS,
                memory=BUILD_MEMORY,
            )
        )
    if ending.disk_full:
        raise InfrastructureError("the disk is full.")
    if ending.exit_code != 0:
        said = f"the post-link script of {record.file_name} failed: {ending.log[-2000:]}".strip()
        raise InfrastructureError(said) if NO_NETWORK.search(ending.log) else Unresolvable(said)


def _uninstall(unpacked: Path, folder: Path) -> None:
    """Remove a package's files from site-packages, and the folders that they leave empty."""
    (site,) = {path.resolve() for path in folder.glob("lib/python3*/site-packages")}
    for source in (s for place in conda_packages.SITE_PACKAGES for s in unpacked.glob(place)):
        for path in sorted(source.rglob("*"), reverse=True):
            if (own := site / path.relative_to(source)).parent.resolve().is_relative_to(folder):
                if path.is_dir() and not path.is_symlink():
                    with suppress(OSError):
                        own.rmdir()
                else:
                    remove(own)
