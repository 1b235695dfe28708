"""NVIDIA's and Coral's devices are stand-ins here. Vulkan's is the real lavapipe."""

import os
import subprocess
from pathlib import Path

import pytest

from matrix import host
from matrix.errors import Unplaceable
from matrix.executor.devices import Device, ResourceDemand, discover, edge_tpus
from matrix.executor.resources import NodeResources, choose_device
from matrix.steps import _vulkan
from tests.watching import rows

STAND_INS = f"{Path(__file__).parent}:{os.environ['PATH']}"


def cards(driver="535.104.05", count=1):
    lines = (f"{n}, GPU-ab{n}, NVIDIA A100, 40960, {driver}, 8.0" for n in range(count))
    return {"PATH": STAND_INS, "CARDS": "\n".join(lines)}


def nvidia_gpus():
    return [device for device in discover({}, contained=False)[0] if "gpu" in device.kinds]


def test_discovery_reads_old_drivers_and_keeps_to_the_visible_cards(monkeypatch):
    for name, value in (cards(count=3) | {"CUDA_VISIBLE_DEVICES": "0,GPU-ab2"}).items():
        monkeypatch.setitem(host.VARIABLES, name, value)
    assert [gpu.uuid for gpu in nvidia_gpus()] == ["GPU-ab0", "GPU-ab2"]
    assert (
        str(nvidia_gpus()[0]) == "NVIDIA A100, driver 535.104.05, 40.0 GB, compute capability 8.0"
    )
    monkeypatch.setitem(host.VARIABLES, "OLD_DRIVER", "yes")
    monkeypatch.setitem(host.VARIABLES, "CARDS", "0, GPU-k, Tesla K80, [N/A], 470.82.01")
    assert list(map(str, nvidia_gpus())) == ["Tesla K80, driver 470.82.01"]


def test_edge_tpus_are_found_on_pcie_and_on_usb(tmp_path):
    files = {"dev/apex_1": "", "sys/module/apex/version": "1.2\n"}
    for port, (vendor, product) in enumerate([("1d6b", "0002"), ("1a6e", "089a")]):
        files[f"sys/bus/usb/devices/{port}/idVendor"] = vendor
        files[f"sys/bus/usb/devices/{port}/idProduct"] = product
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(map(str, edge_tpus(tmp_path))) == ["Edge TPU (PCIe), driver 1.2", "Edge TPU (USB)"]


def test_a_demand_gets_real_hardware_with_the_newest_driver_that_a_node_has_enough_of():
    def machine(count, **device):
        devices = tuple(Device(name=str(n), kinds=("vulkan",), **device) for n in range(count))
        return NodeResources(name="node", cpu=4, memory=1, devices=devices)

    fleet = [
        machine(2, model="old", driver="99.1"),
        machine(1, model="new", driver="535.1"),
        machine(3, model="llvmpipe", driver="999", is_software=True),
    ]
    chosen = [
        choose_device(ResourceDemand(kind="vulkan", amount=n), fleet).model for n in (0.5, 2, 3)
    ]
    assert chosen == ["new", "old", "llvmpipe"]
    with pytest.raises(Unplaceable, match="needs 8 cpu, but node has 4 cpu"):
        choose_device(ResourceDemand(cpu=8), fleet)


def test_a_driver_too_old_is_unplaceable_and_a_new_one_runs_everything_again(matrix, index):
    index.add("nvidia-cuda-runtime-cu12", "12.4.127")
    index.add("nvidia-cuda-runtime", "13.0.48")
    index.add("lib", "1.0", requires=["nvidia-cuda-runtime-cu12"], day="2021-01-01")
    index.add("lib", "2.0", requires=["nvidia-cuda-runtime"], day="2021-02-01")
    words = ("run", "--axis", "lib=all", "--gpu", "1", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    old = matrix(*words, **cards())
    assert (old.statuses("lib"), old.findings) == ({"1.0": "pass", "2.0": "unplaceable"}, [])
    assert "needs driver 580" in old.cell(lib="2.0")["message"]
    assert matrix(*words, **cards()).executed == 0
    new = matrix(*words, **cards("580.65.06"))
    assert (new.executed, new.reused) == (2, 0)
    (device,) = rows(matrix.folder, "SELECT DISTINCT device FROM results WHERE run = 3")
    assert device == {"device": "NVIDIA A100, driver 580.65.06"}
    assert rows(matrix.folder, "SELECT DISTINCT text FROM logs") == [{"text": "GPU-ab0\n"}]


def test_two_runs_on_one_machine_never_hold_one_device_at_once(matrix):
    words = ("run", "--param", "n=1,2,3,4", "--gpu", "0.6", "--", "sleep")
    drivers = [matrix.start(*matrix.words(*words, pause), **cards()) for pause in ("0.5", "0.51")]
    assert [(driver.communicate(), driver.returncode)[1] for driver in drivers] == [0, 0]
    spans = rows(matrix.folder, "SELECT started_at, finished_at FROM attempts ORDER BY 1")
    times = [time for span in spans for time in span.values()]
    assert (len(spans), times) == (8, sorted(times))


@pytest.mark.slow
def test_a_vulkan_stage_gets_the_lavapipe_of_its_container(matrix, engine):
    matrix.write("vulkan.py", Path(_vulkan.__file__).read_text())
    stage = '{ name = "look", run = "python vulkan.py", resources.vulkan = 1 }'
    matrix.write("job.toml", f"stages = [{stage}]")
    assert matrix("run", "job.toml", "--sandbox", "docker").cell()["status"] == "pass"
    (row,) = rows(matrix.folder, "SELECT device, text FROM attempts JOIN logs ON attempt = uid")
    assert (row["device"], "llvmpipe" in row["text"]) == ("llvmpipe", True)


def test_an_axis_of_libedgetpu_builds_gives_each_cell_its_own(matrix):
    for version in (14, 16):
        source = matrix.write(f"lib{version}/source.c", f"int version() {{ return {version}; }}")
        subprocess.run(["cc", "-shared", "-o", source.with_name("libedgetpu.so.1"), source])
    ask = "import ctypes; assert ctypes.CDLL('libedgetpu.so.1').version() == {libedgetpu}"
    matrix.write(
        "job.toml",
        f"""
        axes.libedgetpu.folders = {{ 14 = "lib14", 16 = "lib16" }}
        stages = [{{ name = "load", run = ["python", "-c", "{ask}"], files = [] }}]
        """,
    )
    assert matrix("run", "job.toml").statuses("libedgetpu") == {"14": "pass", "16": "pass"}


def test_doctor_names_what_is_there_what_is_missing_and_what_is_broken(matrix, index):
    del matrix.variables["MATRIX_CACHE"]
    nowhere = {"DOCKER_HOST": f"unix://{matrix.folder}/none.sock", **cards()}
    fine = matrix.plain("doctor", "--index-url", index.url, **nowhere)
    assert fine.code == 0
    assert "ok       gpu               NVIDIA A100, driver 535.104.05" in fine.stdout
    assert "missing  sandbox           no Docker engine answers" in fine.stdout
    index.refusal = ("/", 401)
    no_driver = cards(count=0) | {"SMI_ERROR": "Failed to initialize NVML: Unknown Error"}
    broken = matrix.plain("doctor", "--json", "--index-url", index.url, **no_driver)
    assert any(no_driver["SMI_ERROR"] in check["detail"] for check in broken.checks)
    assert broken.code == 3
    assert [check["name"] for check in broken.checks if check["health"] == "broken"] == ["index"]
