"""nvidia-smi and the driver's library are the stand-ins beside this file."""

import os
import shutil
import subprocess
import uuid
import zipfile
from pathlib import Path

import pytest

from matrix import host
from matrix.errors import InfrastructureError, Unplaceable
from matrix.executor.devices import Device, ResourceDemand
from matrix.executor.resources import NodeResources, choose_device, grant_devices
from matrix.formatting import size_of
from tests.index import wheel

HERE = Path(__file__).parent
T4, A100 = "Tesla T4, 15360, 535.104.05, 7.5", "NVIDIA A100-SXM4-40GB, 40960, 535.104.05, 8.0"


def name(byte, kind="GPU"):
    return f"{kind}-{uuid.UUID(byte * 16)}"


def cards(*models):
    lines = (f"{n}, {name(f'a{n}')}, {model}" for n, model in enumerate(models))
    return {"PATH": f"{HERE}:{os.environ['PATH']}", "CARDS": "\n".join(lines)}


MIG = cards(A100, A100, A100) | {
    "LISTING": f"GPU 0: NVIDIA A100-SXM4-40GB (UUID: {name('a0')})\n"
    f"  MIG 3g.20gb     Device  0: (UUID: {name('b0', 'MIG')})\n"
    f"  MIG 1g.5gb      Device  1: (UUID: {name('b1', 'MIG')})\n"
    f"  MIG 1g.5gb      Device  2: (UUID: {name('b2', 'MIG')})\n"
    f"GPU 1: NVIDIA A100-SXM4-40GB (UUID: {name('a1')})\n"
    f"GPU 2: NVIDIA A100-SXM4-40GB (UUID: {name('a2')})",
    "MIG_MODES": f"0, {name('a0')}, Enabled\n1, {name('a1')}, Disabled\n2, {name('a2')}, Enabled",
}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build = ["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", HERE / "libcuda.c"]
    subprocess.run(build, check=True)
    return folder


@pytest.fixture
def node(monkeypatch, driver):
    def measure(variables, visible=None):
        given = {"LD_LIBRARY_PATH": str(driver), "VK_LOADER_DRIVERS_SELECT": "none", **variables}
        with monkeypatch.context() as patch:
            patch.delitem(host.VARIABLES, "CUDA_VISIBLE_DEVICES", raising=False)
            for variable, value in (given | {"CUDA_VISIBLE_DEVICES": visible}).items():
                if value is not None:
                    patch.setitem(host.VARIABLES, variable, value)
            return NodeResources.here(contained=False)

    return measure


def gpus(node):
    return [device for device in node.devices if "gpu" in device.kinds]


@pytest.mark.parametrize(
    ("variables", "visible", "expected"),
    [
        (cards(T4, T4, T4), None, "a0 a1 a2"),
        (cards(T4, T4, T4), "2, GPU-a0", "a2 a0"),
        (cards(T4, T4, T4), "", ""),
        (cards(T4, T4, T4), "-1,0", ""),
        (cards(T4, T4, T4), "0,2,-1,1", "a0 a2"),
        (cards(T4, T4, T4), "1,7,0", "a1"),
        (cards(T4, T4, T4), "GPU-a", ""),
        (cards(T4, T4, T4), "G", ""),
        (cards(T4, A100) | {"CUDA_SHOWS": "a1"}, "0", "a1"),
        (cards(T4, A100) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "0", "a0"),
        (cards(T4, A100), "5", ""),
        (MIG, None, "b0 b1 b2 a1"),
        (MIG, f"{name('b2', 'MIG')},{name('b0', 'MIG')}", "b2 b0"),
        (MIG, name("a0"), "b0"),
        (MIG | {"CUDA_SHOWS": "b0"}, "0", "b0"),
        (MIG | {"CUDA_SHOWS": "b1"}, f"MIG-{name('a0')}/9/0", "b1"),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(node, variables, visible, expected):
    found = node(variables, visible)
    assert [gpu.uuid[4:6] for gpu in gpus(found)] == expected.split()
    assert expected or f'CUDA_VISIBLE_DEVICES is "{visible}"' in found.describe("gpu")


def test_an_index_among_unlike_cards_is_not_guessed_when_the_driver_is_broken(node, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("cut short")
    found = node(cards(T4, A100) | {"LD_LIBRARY_PATH": str(tmp_path)}, "0")
    assert (gpus(found), "Give it UUIDs" in found.gpu_problem) == ([], True)


def test_a_mig_instance_has_its_own_size_and_is_never_paired(node):
    found = node(MIG)
    assert found.gpu_problem == "GPU 2 is in MIG mode, with no instance"
    small = ResourceDemand(kind="gpu", amount=1, model="1g.5gb")
    assert grant_devices("gpu", [choose_device(small, [found])]).gpus == (name("b1", "MIG"),)
    large = ResourceDemand(kind="gpu", amount=1, device_memory=size_of("24GB"))
    assert choose_device(large, [found]).uuid == name("a1")
    assert not found.suits(ResourceDemand(kind="gpu", amount=2))


def test_a_declared_gpu_is_one_of_the_visible_ones(node, tmp_path):
    found = node({"PATH": str(tmp_path), "MATRIX_RESOURCES": "gpu=2"}, "2,3")
    assert grant_devices("gpu", gpus(found)).gpus == ("2", "3")


def test_an_error_of_nvidia_smi_is_quoted_and_hides_only_what_it_must(node):
    mismatch = "Failed to initialize NVML: Driver/library version mismatch"
    with pytest.raises(Unplaceable, match=f"no gpu .nvidia-smi ended with code 15: {mismatch}"):
        choose_device(
            ResourceDemand(kind="gpu", amount=1), [node(cards() | {"SMI_ERROR": mismatch})]
        )
    lost = "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"
    found = node(cards("Tesla T4, 15360, 535.104.05, [N/A]") | {"SMI_ERROR": lost})
    assert [(gpu.model, gpu.capability) for gpu in gpus(found)] == [("Tesla T4", "")]
    assert lost in found.gpu_problem
    with pytest.raises(InfrastructureError, match="sleep gave no answer"):
        host.call(["sleep", "60"], timeout=0.01)


@pytest.mark.parametrize(
    ("megabytes", "sold_as"),
    [(81559, 80), (81920, 80), (15360, 16), (15109, 16), (23034, 24), (46068, 48), (11264, 11)],
)
def test_a_card_has_the_memory_that_it_is_sold_with_and_no_more(megabytes, sold_as):
    card = Device(name="gpu-0", kinds=("gpu",), model="card", memory=megabytes << 20)
    half, whole, more = (
        ResourceDemand(kind="gpu", amount=0.1, device_memory=size_of(f"{size}GB"))
        for size in (sold_as / 2, sold_as, sold_as + 1)
    )
    assert (whole.accepts(card), more.accepts(card)) == (True, False)
    assert (half.share_of(card), whole.share_of(card)) == (0.5, 1)


def test_a_plain_process_gets_the_variable_by_which_its_vulkan_driver_was_found(monkeypatch):
    monkeypatch.setitem(host.VARIABLES, "VK_DRIVER_FILES", "/opt/nvidia_icd.json")
    granted = grant_devices("vulkan", [Device(name="gpu-0", kinds=("gpu", "vulkan"), model="T4")])
    assert granted.variables(contained=False)["VK_DRIVER_FILES"] == "/opt/nvidia_icd.json"
    assert "VK_DRIVER_FILES" not in granted.variables(contained=True)


def test_a_stage_finds_the_driver_and_cudas_compiler_but_no_other_library(matrix, driver):
    shutil.copytree(driver, libraries := matrix.folder / "system")
    shutil.copy(libraries / "libcuda.so.1", libraries / "libcudnn.so.8")
    stub = matrix.write("stubs/libcuda.so.1", "only for the linker")
    filename, content = wheel("nvidia-cuda-nvcc-cu11", "11.8.89")
    (matrix.folder / filename).write_bytes(content)
    with zipfile.ZipFile(matrix.folder / filename, "a") as archive:
        archive.writestr("nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc", "")
        (program := zipfile.ZipInfo("nvidia/cuda_nvcc/bin/ptxas")).external_attr = 0o100755 << 16
        archive.writestr(program, "#!/bin/sh\n")
    check = """
        import ctypes, os, shlex, subprocess
        assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 100
        folders = os.environ["LD_LIBRARY_PATH"].split(":")
        assert not any(os.path.exists(f"{folder}/libcudnn.so.8") for folder in folders)
        subprocess.run("ptxas && nvidia-smi", shell=True, check=True)
        flags = dict(flag.split("=") for flag in shlex.split(os.environ["XLA_FLAGS"]))
        assert os.listdir(flags.pop("--xla_gpu_cuda_data_dir") + "/nvvm/libdevice")
        assert flags == {"--xla_dump_to": "dump"}
    """
    matrix.write("check.py", check)
    flags = ("--gpu", "1", "--with", f"./{filename}", "--env", "XLA_FLAGS=--xla_dump_to=dump")
    paths = {"LD_LIBRARY_PATH": f"{stub.parent}:/nowhere::{libraries}", **cards(T4)}
    cell = matrix("run", *flags, "--sandbox", "process", "--", "python", "check.py", **paths).cell()
    assert cell["status"] == "pass", cell["message"]
