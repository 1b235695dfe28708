import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from matrix.bisection.cause import LockSwap
from matrix.cache.directory import Cache
from matrix.config.steps import FOLDER
from matrix.envs.cuda import gpu_mismatch, library_path, xla_variables
from matrix.envs.environments import environment
from matrix.envs.index_settings import IndexSettings
from matrix.envs.installer import Installer
from matrix.envs.lock import Recipe
from matrix.envs.releases import ReleaseIndex
from matrix.envs.resolver import resolve
from matrix.errors import Unresolvable
from matrix.repro.script import search_paths
from matrix.sandbox.process import ProcessSandbox

NOW = datetime.now(UTC)
CUDNN = "nvidia-cudnn-cu12"


def recipe(*requirements, python=sys.executable, as_of=None):
    return Recipe(python=python, requirements=requirements, image="cuda", as_of=as_of, cuda=True)


def generations(lock):
    return {name[-2:] for name in lock.packages if name.startswith("nvidia-")}


@pytest.fixture
def lock(index, tmp_path):
    """Resolves against a small history with the shape of ONNX Runtime's."""
    index.add("setuptools", "1.0", day="2019-01-01")
    for part in ("cuda-runtime", "cuda-nvrtc", "cublas", "cufft", "curand"):
        index.add(f"nvidia-{part}-cu11", "11.8", day="2022-10-01")
        index.add(f"nvidia-{part}-cu12", "12.2", day="2023-07-01")
    index.add("nvidia-cudnn-cu11", "8.9", day="2023-04-01")
    index.add("nvidia-cudnn-cu11", "9.1", day="2024-04-01")
    for version, day in [("8.9", "2023-04-01"), ("9.1", "2024-04-01"), ("9.8", "2025-03-01")]:
        index.add(CUDNN, version, day=day)
    index.add("nvidia-cudnn-cu14", "11.0", day="2025-04-01")
    extras = ["nvidia-cudnn-cu14; extra == 'cudnn'"]
    index.add("onnxruntime-gpu", "1.4.0", day="2020-07-01")
    index.add("onnxruntime-gpu", "1.11.0", requires=["numpy"], day="2022-03-01")
    index.add("onnxruntime-gpu", "1.19.0", requires=["numpy"], day="2024-08-01")
    index.add("onnxruntime-gpu", "1.50.0", requires=extras, day="2025-05-01")
    index.add("numpy", "1.0", day="2020-01-01")
    index.add("numpy", "2.0", day="2022-06-01")
    indexes = IndexSettings(index.url)
    installer = Installer(Cache(tmp_path), ProcessSandbox(tmp_path), indexes)
    return lambda wanted: resolve(wanted, installer, ReleaseIndex(indexes), NOW)


def test_a_release_older_than_its_wheels_gets_them_and_keeps_its_own_time(lock):
    found = lock(recipe("onnxruntime-gpu==1.11.0"))
    assert generations(found) == {"11"}
    assert (found.packages["nvidia-cudnn-cu11"], found.packages["numpy"]) == ("8.9", "1.0")
    assert not generations(lock(replace(recipe("onnxruntime-gpu==1.11.0"), cuda=False)))


def test_libraries_are_of_the_tools_time_even_when_it_is_a_dependency(lock, index):
    index.add("app", "1.0", requires=["onnxruntime-gpu<1.20"], day="2025-06-01")
    assert lock(recipe("app==1.0")).packages[CUDNN] == "9.1"
    assert lock(recipe("app==1.0", as_of="now")).packages[CUDNN] == "9.8"


def test_a_release_of_the_future_names_its_own_libraries(lock):
    assert generations(lock(recipe("onnxruntime-gpu"))) == {"14"}


def test_the_users_pin_wins(lock):
    assert lock(recipe("onnxruntime-gpu==1.19.0", f"{CUDNN}==8.9")).packages[CUDNN] == "8.9"


def test_no_wheel_that_is_added_overwrites_another(lock, index):
    index.add("torch", "2.0", requires=["nvidia-cudnn-cu11"], day="2023-05-01")
    index.add("torch", "2.2", requires=[CUDNN], day="2024-01-01")
    index.add("onnxruntime-gpu", "1.17.1", day="2024-02-01")
    with pytest.raises(Unresolvable, match=f"nvidia-cudnn-cu11 and {CUDNN} would overwrite"):
        lock(recipe("onnxruntime-gpu==1.17.1", "torch"))
    assert generations(lock(recipe("onnxruntime-gpu==1.17.1", "torch==2.0"))) == {"11"}
    assert generations(lock(recipe("onnxruntime-gpu==1.19.0", "torch"))) == {"12"}
    assert generations(lock(recipe("torch==2.0", CUDNN))) == {"11", "12"}, "they are the user's"

    index.add("onnxruntime", "1.19.0", day="2024-08-01")
    index.add("helper", "1.0", requires=["onnxruntime"], day="2024-08-01")
    assert "onnxruntime" not in lock(recipe("onnxruntime-gpu==1.19.0", "helper")).packages


def test_the_users_own_way_to_libdevice_wins():
    for flags in ("--xla_gpu_cuda_data_dir=/opt/cuda", "flags.txt"):
        assert xla_variables([Path("/wheel")], {"XLA_FLAGS": flags}) == {}
    assert xla_variables([Path("/my cache")], {}) == {
        "XLA_FLAGS": "--xla_gpu_cuda_data_dir='/my cache'"
    }


def test_a_repro_finds_cudas_compiler_as_its_stage_did(tmp_path):
    (compiler := tmp_path / "lib/python3.9/site-packages/nvidia/cuda_nvcc").mkdir(parents=True)
    stage = {"gpu": True, "variables": {"XLA_FLAGS": "--xla_dump_to=x"}, "masked": []}
    found = search_paths(stage, tmp_path, [])
    assert str(compiler / "bin") in found["PATH"].split(":")
    original = xla_variables([compiler], stage["variables"])
    assert shlex.split(found["XLA_FLAGS"]) == shlex.split(original["XLA_FLAGS"])


def test_a_release_for_cuda_10_is_untestable_and_says_why(lock):
    with pytest.raises(Unresolvable, match=r"1\.4\.0 was built for CUDA 10"):
        lock(recipe("onnxruntime-gpu==1.4.0"))


def test_libraries_follow_a_swapped_tool_and_are_never_taken_from_it(lock):
    new, old = recipe("onnxruntime-gpu==1.19.0"), recipe("onnxruntime-gpu==1.11.0")
    swap = LockSwap(SimpleNamespace(now=NOW), new, lock(new), lock(old))
    assert lock(swap.taking(["onnxruntime-gpu"])).packages == swap.other.packages | {"numpy": "2.0"}
    assert lock(swap.taking([CUDNN])).packages == swap.base.packages


@pytest.mark.parametrize(
    ("packages", "driver", "capability", "reason"),
    [
        ({"nvidia-cuda-runtime-cu12": "12.2.140"}, "535.104.05", "8.6", None),
        ({"nvidia-cuda-runtime-cu12": "12.9.79"}, "525.60.13", "5.0", None),
        ({"nvidia-cuda-runtime-cu12": "12.2.140"}, "470.256.02", "8.6", "driver 525.60.13"),
        ({"nvidia-cuda-runtime-cu12": "12.2.140"}, "580.65.06", "12.0", "older than GPUs"),
        ({"nvidia-cuda-runtime-cu12": "12.8.90"}, "580.65.06", "12.0", None),
        ({"nvidia-cuda-runtime": "13.0.96"}, "575.57.08", "", "driver 580"),
        ({"nvidia-cuda-runtime": "13.0.96"}, "", "7.0", "capability 7.5"),
        ({"nvidia-cuda-runtime": "13.0.96"}, "", "", None),
        ({"nvidia-cuda-runtime": "14.0.1"}, "535.104.05", "9.0", "CUDA 14 needs driver"),
        ({"nvidia-cuda-runtime-cu11": "11.7.99"}, "535.104.05", "9.0", "which need 11.8"),
        ({"nvidia-cuda-runtime-cu11": "11.7.99"}, "535.104.05", "8.9", None),
        ({"nvidia-cuda-runtime-cu11": "11.8.89"}, "535.104.05", "9.0", None),
        ({"nvidia-cuda-nvcc-cu11": "11.7.99"}, "535.104.05", "9.0", "which need 11.8"),
        ({"torch": "2.0.1+cu117"}, "535.104.05", "9.0", "CUDA 11.7 is older"),
        ({"torch": "2.5.1+cu124"}, "470.256.02", "8.0", "driver 525.60.13"),
        ({"nvidia-cudnn-cu11": "8.5.0.96"}, "535.104.05", "9.0", "cuDNN 8.5 is older"),
        ({CUDNN: "9.1.0.70"}, "580.65.06", "12.0", "which need 9.7"),
        ({CUDNN: "9.10.2.21"}, "535.104.05", "7.0", None),
        ({CUDNN: "9.11.0.98"}, "535.104.05", "7.0", "cuDNN 9.11"),
        ({"iree-base-runtime": "3.6.0"}, "470.256.02", "8.0", "IREE needs driver"),
        ({"numpy": "2.0.0"}, "390.48", "3.0", None),
    ],
)
def test_a_lock_suits_only_the_gpus_that_can_run_it(packages, driver, capability, reason):
    found = gpu_mismatch(packages, driver, capability)
    assert reason in found if reason else found is None


def unresolved(binary, folders):
    variables = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": ":".join(map(str, folders))}
    listing = subprocess.run(["ldd", binary], env=variables, capture_output=True, text=True).stdout
    assert "libc.so" in listing
    # The first is the driver's, and TVM loads the second before anything else.
    return set(re.findall(r"(\S+) => not found", listing)) - {"libcuda.so.1", "libtvm_ffi.so"}


def install(requirement, python="3.11"):
    cache, indexes = Cache.default(), IndexSettings()
    installer = Installer(cache, ProcessSandbox(cache.root), indexes)
    found = resolve(recipe(requirement, python=python), installer, ReleaseIndex(indexes), NOW)
    return environment(installer, found, "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("requirement", "binary"),
    [
        *(
            (f"onnxruntime-gpu=={version}", "libonnxruntime_providers_cuda.so")
            for version in ("1.18.1", "1.19.0", "1.27.0", "1.32.0")
        ),
        ("apache-tvm==0.27.0.post1", "libtvm_runtime_cuda.so"),
    ],
)
def test_a_real_release_finds_every_library_that_it_links_against(requirement, binary):
    folder = install(requirement)
    [path] = folder.glob(f"lib/python*/site-packages/**/{binary}")
    assert unresolved(path, library_path(folder)) == set()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.13.1", "2.16.1"])
def test_tensorflow_can_open_every_library_that_it_asks_for_by_name(version):
    folder = install(f"tensorflow=={version}")
    cuda_11 = "cudart.so.11.0 cublas.so.11 cublasLt.so.11 cufft.so.10 cusparse.so.11"
    cuda_12 = "cudart.so.12 cublas.so.12 cublasLt.so.12 cufft.so.11 cusparse.so.12"
    names = (cuda_11 if version == "2.13.1" else cuda_12).split()
    folders = library_path(folder)
    for name in [*names, "cusolver.so.11", "cudnn.so.8"]:
        [path] = [each / f"lib{name}" for each in folders if (each / f"lib{name}").exists()]
        assert unresolved(path, folders) == set()


@pytest.mark.slow
def test_tvm_compiles_a_kernel_with_the_toolkit_that_it_is_given(tmp_path):
    folder = install("apache-tvm==0.27.0.post1")
    code = """
from steps import _cuda
_cuda.require_toolkit()
from tvm.support.nvcc import compile_cuda
kernel = 'extern "C" __global__ void one(float* x) { x[0] = 1; }'
print(bytes(compile_cuda(kernel, "cubin", "sm_80", compiler="nvrtc")[:4]))
"""
    variables = {
        "LD_LIBRARY_PATH": ":".join(map(str, library_path(folder))),
        "PYTHONPATH": str(tmp_path),
    }
    (tmp_path / "steps").symlink_to(FOLDER)
    printed = subprocess.check_output([folder / "bin/python", "-c", code], env=variables, text=True)
    assert "ELF" in printed
