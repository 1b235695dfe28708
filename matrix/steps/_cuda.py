"""Whether there is an NVIDIA GPU, and a CUDA toolkit put together from NVIDIA's wheels."""

import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path

from ._step import unplaceable


def require_gpu() -> None:
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        unplaceable("there is no NVIDIA driver here; Docker needs the NVIDIA Container Toolkit")
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        unplaceable("no NVIDIA GPU is visible; ask for one with resources = { gpu = 1 }")


def require_toolkit() -> None:
    """Use the system's toolkit, or else present the wheels as one. Call before importing a tool."""
    if "CUDA_PATH" in os.environ or shutil.which("nvcc") or Path("/usr/local/cuda/bin").exists():
        return
    headers = [
        header
        for folder in sys.path
        for header in Path(folder).glob("nvidia/cu[0-9]*/include/cuda_runtime.h")
    ]
    if not headers:
        unplaceable(
            "there is no CUDA toolkit here; give the stage an image that has one, or "
            'packages = ["cuda-bindings==13.*", "cuda-toolkit[cccl,crt,cudart,nvrtc]==13.*"]'
        )
    wheels = headers[0].parents[1]
    toolkit = Path(tempfile.mkdtemp(prefix="cuda"))
    (toolkit / "targets").mkdir()
    (toolkit / "targets" / "x86_64-linux").symlink_to(wheels)
    os.environ["CUDA_PATH"] = str(toolkit)
    # The dynamic loader does not look in site-packages, but reuses what is already loaded.
    for library in wheels.glob("lib/libcudart.so.*"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
