"""Tells what a machine lacks for CUDA from what a release gets wrong."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from ._step import unplaceable

LIBRARY = r"\blib(?:cu(?!rl)|nv|nccl)\w*\.so[.\d]*"
MACHINE_FAULT = re.compile(
    LIBRARY + r": cannot open shared object file"
    r"|CUDA driver (version is insufficient|library .* not available)|(no )?CUDA-capable device"
    r"|cuDNN is not available"
    r"|no kernel image is available|PTX was compiled with an unsupported toolchain"
    r"|CUDA_ERROR_(NO_BINARY_FOR_GPU|UNSUPPORTED_PTX_VERSION)|CU\w+_STATUS_ARCH_MISMATCH"
)


def require_gpu() -> None:
    """End as unplaceable unless the stage has a GPU that it can use."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        unplaceable("there is no NVIDIA driver here; Docker needs the NVIDIA Container Toolkit")
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        unplaceable("the NVIDIA driver shows this stage no GPU")
    # A GPU that is full, or another process's alone, is listed but gives no context.
    error = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    if error:
        unplaceable(f"the GPU cannot be used: the driver answers with error {error}")
    driver.cuDevicePrimaryCtxRelease(device)


def require_libraries(binary: Path) -> None:
    """End as unplaceable if the binary lacks a library, which a runtime may only log."""
    if not (binary.exists() and shutil.which("ldd")):
        return
    done = subprocess.run(
        ["ldd", "-r", str(binary)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    listing = os.fsdecode(done.stdout)
    missing = sorted(set(re.findall(f"({LIBRARY}) => not found", listing)))
    if missing:
        unplaceable(
            f"{binary.name} needs {', '.join(missing)}; "
            "add NVIDIA's wheels to the stage's packages, or give it an image that has them"
        )
    symbol = re.search(r"undefined symbol: (cu(?:da|dnn|blas|fft|rand)?[A-Z]\w+)", listing)
    if symbol:
        unplaceable(f"the driver or CUDA here is too old for {binary.name}: no {symbol.group(1)}")


@contextmanager
def sparing_the_release() -> Iterator[None]:
    """End as unplaceable on an error that is about a missing library or an unusable GPU."""
    try:
        yield
    except Exception as error:
        fault = MACHINE_FAULT.search(str(error))
        if fault:
            unplaceable(str(error)[fault.start() :].splitlines()[0])
        raise


def require_toolkit() -> None:
    """Present NVIDIA's wheels as a toolkit, or else use the system's. Call before any import."""
    if "CUDA_PATH" in os.environ:
        return
    headers = [
        header
        for folder in sys.path
        for header in Path(folder).glob("nvidia/cu[0-9]*/include/cuda_runtime.h")
    ]
    if headers:
        toolkit = Path(tempfile.mkdtemp(prefix="cuda"))
        (toolkit / "targets").mkdir()
        (toolkit / "targets" / "x86_64-linux").symlink_to(headers[0].parents[1])
        os.environ["CUDA_PATH"] = str(toolkit)
    elif not (shutil.which("nvcc") or Path("/usr/local/cuda/bin").exists()):
        unplaceable(
            "there is no CUDA toolkit here; give the stage an image that has one, or "
            'packages = ["cuda-bindings==13.*", "cuda-toolkit[cccl,crt,cudart,nvrtc]==13.*"]'
        )
