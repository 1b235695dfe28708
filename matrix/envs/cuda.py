"""The CUDA libraries that a release was built for, and the GPUs that can run a lock."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from matrix import host
from matrix.envs.lock import is_url
from matrix.errors import InputError, Unresolvable


@dataclass(frozen=True)
class ReleaseRange:
    """A tool's releases that need the same CUDA libraries: from the last range up to `before`."""

    before: str | None
    wheels: tuple[str, ...] = ()
    extras: str = ""
    """The extras in which the release names its libraries itself."""
    lacking: str = ""
    """What it was built for, if NVIDIA has no wheels of that."""


def _wheels(suffix: str, parts: str) -> tuple[str, ...]:
    return tuple(f"nvidia-{part}{suffix}" for part in parts.split())


_COMMON = "cuda-runtime cuda-nvrtc cublas cufft curand"
_TENSORFLOW = f"{_COMMON} cusolver cusparse cuda-cupti cuda-nvcc nccl"
_CUDNN_11 = "nvidia-cudnn-cu11~=8.5"
_TOOLKIT_13 = "cuda-toolkit[cublas,cudart,cufft,curand,nvrtc]~=13.0"
_TENSORFLOW_RANGES = [
    ReleaseRange("2.4.dev0", lacking="CUDA 10 or older"),
    # The one release of CUDA 11 whose cuSOLVER is libcusolver.so.10.
    ReleaseRange("2.5.dev0", lacking="CUDA 11.0"),
    # 2.14 and 2.15.0 have the extra, but it asks for a TensorRT that has no wheels on PyPI.
    ReleaseRange("2.15.dev0", (*_wheels("-cu11", _TENSORFLOW), _CUDNN_11)),
    ReleaseRange("2.15.0.post1", (*_wheels("-cu12", _TENSORFLOW), "nvidia-cudnn-cu12~=8.9")),
    ReleaseRange(None, extras="and-cuda"),
]
RELEASE_RANGES = {
    "onnxruntime-gpu": [
        ReleaseRange("1.7.dev0", lacking="CUDA 10 or older"),
        ReleaseRange("1.19.dev0", (*_wheels("-cu11", _COMMON), _CUDNN_11)),
        ReleaseRange("1.21.dev0", (*_wheels("-cu12", _COMMON), "nvidia-cudnn-cu12~=9.0")),
        ReleaseRange("1.27.dev0", extras="cuda,cudnn"),
        # The extras of 1.27 name packages that hold no libraries.
        ReleaseRange("1.28.dev0", (_TOOLKIT_13, "nvidia-cudnn-cu13~=9.0")),
        ReleaseRange(None, extras="cuda,cudnn"),
    ],
    # Its metadata names no generation. Should it move on, its step finds the library missing.
    "apache-tvm": [
        ReleaseRange("0.25.dev0"),
        ReleaseRange(None, ("cuda-bindings~=13.0", "cuda-toolkit[cccl,crt,cudart,nvrtc]~=13.0")),
    ],
    **dict.fromkeys(["tensorflow", "tensorflow-gpu", "tf-nightly"], _TENSORFLOW_RANGES),
}
UNDATED_WHEELS = _wheels("-cu11", f"{_TENSORFLOW} cudnn")
"""CUDA 11's wheels. They came years after its first users, so no date may hide them."""
CPU_BUILD, GPU_BUILD = "onnxruntime", "onnxruntime-gpu"
XLA_DATA_FLAG = "--xla_gpu_cuda_data_dir"

FIRST_SUPPORT = {
    "CUDA": {8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)},
    "cuDNN": {8: (8, 0), 9: (8, 6), 10: (9, 7)},
}
"""The first release with kernels for each major compute capability. They run on its minor ones."""

GENERATIONS = {11: ("450.80.02", "3.5"), 12: ("525.60.13", "5.0"), 13: ("580", "7.5")}
"""For each major version of CUDA, the oldest driver and the lowest compute capability."""
DRIVER_BRANCHES = {
    **{410: "10.0", 418: "10.1", 440: "10.2", 450: "11.0", 455: "11.1", 460: "11.2", 465: "11.3"},
    **{470: "11.4", 495: "11.5", 510: "11.6", 515: "11.7", 520: "11.8", 525: "12.0", 530: "12.1"},
    **{535: "12.2", 545: "12.3", 550: "12.4", 555: "12.5", 560: "12.6", 565: "12.7", 570: "12.8"},
    **{575: "12.9", 580: "13.0", 590: "13.1"},
}
"""The newest CUDA that each branch of NVIDIA's driver supports."""


def supported_by(driver: str) -> str:
    """The newest CUDA that a driver supports, which is conda's `__cuda`. "" if it is unknown."""
    older = [cuda for branch, cuda in DRIVER_BRANCHES.items() if (branch,) <= _numbers(driver)]
    return older[-1] if older else ""


def overridden(supported: str) -> str:
    """conda's `__cuda`: what the driver supports, unless conda's own variable gives another."""
    given = host.VARIABLES.get("CONDA_OVERRIDE_CUDA", supported)
    if not re.fullmatch(r"(\d+(\.\d+)*)?", given):
        raise InputError(f'CONDA_OVERRIDE_CUDA is "{given}". Write a version such as 12.4.')
    return given


def libraries(packages: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """For each tool in a lock that does not bring its CUDA along, the requirements that do.

    A tool from a URL gets none: its version does not tell what it was built with.
    """
    tools = {name: v for name, v in packages.items() if name in RELEASE_RANGES and not is_url(v)}
    return {name: lines for name, v in tools.items() if (lines := _requirements(name, v))}


def is_library(package: str) -> bool:
    """Whether the package is one of NVIDIA's CUDA wheels."""
    return package.startswith(("nvidia-", "cuda-"))


def refuse_overwriting(own: Collection[str], packages: Collection[str]) -> None:
    """Raise if a wheel that was added to a stage's `own` packages shares its files with another.

    `nvidia-X-cu11` and `nvidia-X-cu12` both install into `nvidia/X`, and a process could not load
    both anyway: their cuDNN and cuRAND have the same names.
    """
    folders: dict[str, list[str]] = {}
    # cuDNN first, since users know it best.
    for name in sorted(packages, key=lambda name: ("cudnn" not in name, name)):
        if match := re.fullmatch(r"(nvidia-.+)-cu\d+", name):
            folders.setdefault(match[1], []).append(name)
    for names in folders.values():
        if len(names) > 1 and any(name not in own for name in names):
            tools = " and ".join(name for name in packages if name in RELEASE_RANGES)
            raise Unresolvable(
                f"{' and '.join(names)} would overwrite each other: the CUDA that {tools} needs "
                "is not that of the stage's other packages. Pin releases that were built for one "
                "CUDA, put them in separate stages, or give the stage an image of your own."
            )


def replaced_builds(packages: Collection[str], required: Collection[str]) -> set[str]:
    """The CPU builds that only a dependency asks for, and that would overwrite the GPU's."""
    return {CPU_BUILD} if GPU_BUILD in packages and CPU_BUILD not in required else set()


def gpu_build(requirement: str) -> str:
    """A step's requirement as it is on a GPU: the same releases, of the package built for one."""
    return re.sub(rf"^{CPU_BUILD}(?= *($|[<>=!~;]))", GPU_BUILD, requirement)


def gpu_mismatch(packages: Mapping[str, str], driver: str, capability: str) -> str | None:
    """Why a lock cannot run on a GPU. An unknown driver or capability is "", and no obstacle."""
    for name, oldest, lowest in _minimums(packages):
        if driver and _numbers(driver) < _numbers(oldest):
            return f"{name} needs driver {oldest} or newer, not {driver}"
        if capability and _numbers(capability) < _numbers(lowest):
            return f"{name} needs compute capability {lowest} or higher, not {capability}"
    architecture = _numbers(capability)[:1]
    for name, release in _kernel_sources(packages):
        # An architecture that is not listed yet needs no less than the last one that is.
        known = [first for major, first in FIRST_SUPPORT[name].items() if (major,) <= architecture]
        if known and release < known[-1]:
            found, needed = (".".join(map(str, numbers)) for numbers in (release, known[-1]))
            return (
                f"{name} {found} is older than GPUs of compute capability {capability}, "
                f"which need {needed}"
            )
    return None


def library_path(environment: Path) -> list[Path]:
    """The folders that the dynamic loader must search: it does not look in site-packages."""
    return sorted(environment.glob("lib/python*/site-packages/nvidia/*/lib"))


def compiler_folders(environment: Path) -> list[Path]:
    """The folder of the wheel with `bin/ptxas` and libdevice, if the environment has it."""
    return sorted(environment.glob("lib/python*/site-packages/nvidia/cuda_nvcc"))


def xla_variables(compilers: Sequence[Path], given: Mapping[str, str]) -> dict[str, str]:
    """The stage's XLA_FLAGS with the way to libdevice: old TensorFlows look in no wheel for it."""
    flags = given.get("XLA_FLAGS", "").strip()
    is_file = flags[:2] not in ("", "--")  # XLA then reads its flags from there.
    if not compilers or is_file or XLA_DATA_FLAG in flags:
        return {}
    return {"XLA_FLAGS": f"{XLA_DATA_FLAG}={shlex.quote(str(compilers[0]))} {flags}".strip()}


def _requirements(tool: str, version: str) -> tuple[str, ...]:
    ranges = RELEASE_RANGES[tool]
    found = next(r for r in ranges if r.before is None or Version(version) < Version(r.before))
    if found.lacking:
        raise Unresolvable(
            f"{tool} {version} was built for {found.lacking}, of which NVIDIA publishes no wheels. "
            "To run it on a GPU, give the stage an image of your own that has it."
        )
    return (f"{tool}[{found.extras}]=={version}",) if found.extras else found.wheels


def _minimums(packages: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Each part of a lock that limits the GPU, with its oldest driver and lowest capability."""
    for major, _ in (*_releases(packages, "cuda-runtime"), *_bundled(packages)):
        # A generation that is not listed yet needs no less than the last one that is.
        if known := [generation for generation in GENERATIONS if generation <= major]:
            yield f"CUDA {major}", *GENERATIONS[known[-1]]
    for major, minor in _releases(packages, "cudnn"):
        if (major, minor) >= (9, 11):
            yield f"cuDNN {major}.{minor}", "", "7.5"
    if not {"iree-base-runtime", "iree-runtime"}.isdisjoint(packages):
        # Its kernels are PTX 7.6 for sm_60, which the driver must compile.
        yield "IREE", "510", "6.0"


def _kernel_sources(packages: Mapping[str, str]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The releases of CUDA and cuDNN whose kernels or compilers a lock holds."""
    for part in ("cuda-runtime", "cuda-nvrtc", "cuda-nvcc"):
        yield from (("CUDA", release) for release in _releases(packages, part))
    yield from (("CUDA", release) for release in _bundled(packages))
    yield from (("cuDNN", release) for release in _releases(packages, "cudnn"))


def _bundled(packages: Mapping[str, str]) -> list[tuple[int, int]]:
    """The releases of CUDA that versions such as PyTorch's `2.0.1+cu117` name."""
    matches = (re.fullmatch(r"[\w.]+\+cu(\d+)(\d)", version) for version in packages.values())
    return [(int(match[1]), int(match[2])) for match in matches if match]


def _releases(packages: Mapping[str, str], part: str) -> list[tuple[int, int]]:
    """The releases of one of NVIDIA's libraries in a lock, which may hold several generations."""
    names = (name for name in packages if re.fullmatch(rf"nvidia-{part}(-cu\d+)?", name))
    versions = (Version(packages[name]) for name in names if not is_url(packages[name]))
    return sorted(((version.major, version.minor) for version in versions), reverse=True)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
