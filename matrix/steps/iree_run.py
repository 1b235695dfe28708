"""Run the `model.vmfb` of the step `iree` on IREE's runtime, and write its outputs."""

import json
import os
from types import SimpleNamespace
from typing import Any, List

from . import _cuda, _vulkan
from ._iree import BACKEND, COMPILER, RUNTIME, release
from ._step import (
    INFERENCE,
    Option,
    Package,
    Step,
    granted,
    need,
    options,
    record,
    skip,
    unplaceable,
)

STEP = Step(
    # An axis of compilers dates this environment too, so that with no axis of runtimes each
    # module meets the runtime of its own time, and not today's, which would refuse it.
    packages=[Package(RUNTIME), Package(COMPILER, optional=True)],
    options={
        "backend": BACKEND,
        "require_gpu": Option(bool, False),
        "unpaired": Option(str, "skip", choices=["skip", "fail"]),
        **INFERENCE,
    },
    chooser="backend",
    images={"vulkan-spirv": "vulkan", "cuda": "cuda"},
    devices={"vulkan-spirv": {"vulkan": 1}, "cuda": {"gpu": 1}},
)


def main() -> None:
    import iree.runtime

    from . import _tensors

    settings = options()
    interface = SimpleNamespace(**json.loads(need("model.vmfb.json").read_text()))
    if interface.backend != settings.backend:
        skip(f'the module is for {interface.backend}: set backend = "{interface.backend}" here too')
    if settings.threads:
        iree.runtime.flags.parse_flags(f"--task_topology_group_count={settings.threads}")
    config = iree.runtime.Config(device=iree.runtime.get_device(_device_uri(settings)))
    # Not VmModule.mmap, which opens the file for writing.
    content = need("model.vmfb").read_bytes()
    try:
        function = _load(content, config)
    except Exception as refusal:
        runtime = release(RUNTIME)
        if settings.unpaired == "skip" and runtime != interface.compiler:
            skip(f"runtime {runtime} refuses a module of compiler {interface.compiler}: {refusal}")
        raise
    batches = [
        [iree.runtime.asdevicearray(config.device, tensor) for tensor in batch.values()]
        for batch in _tensors.input_batches(interface.inputs)
    ]

    def infer(arguments: List[Any]) -> List[Any]:
        results = function(*arguments)
        results = results if isinstance(results, tuple) else [results]
        return [_to_host(result, config.device) for result in results]

    written = [dict(zip(interface.outputs, infer(batch))) for batch in batches]
    # IREE's integers have no sign, and its Python bindings read them all as signed.
    for outputs in written:
        for name in interface.unsigned:
            outputs[name] = outputs[name].view(f"u{outputs[name].itemsize}")
    _tensors.record_latency(lambda: list(map(infer, batches)), len(batches))
    _tensors.save_batches("outputs.npz", written)


def _device_uri(settings: SimpleNamespace) -> str:
    if settings.backend == "llvm-cpu":
        return "local-task"
    if settings.backend == "cuda":
        _cuda.require_gpu()
        return "cuda"
    devices = _vulkan.devices()
    if not devices:
        unplaceable("there is no Vulkan device; on Debian, install libvulkan1 mesa-vulkan-drivers")
    held = [name.replace("GPU-", "") for name in granted()]
    device = min(devices, key=lambda each: (each.uuid not in held, each.is_software))
    if device.is_software and os.environ.get("MATRIX_VULKAN") == "hardware":
        unplaceable(f"the stage holds a GPU, but Vulkan shows only {device.name} in this image")
    if device.is_software and settings.require_gpu:
        unplaceable(f"the only Vulkan device is {device.name}, which is no GPU")
    print("Vulkan device:", device.name, flush=True)
    record(on_gpu=not device.is_software)
    return "vulkan://" + _vulkan_path(device)


def _vulkan_path(device: _vulkan.VulkanDevice) -> str:
    """Releases spell a UUID differently, so take the runtime's spelling where it lists one."""
    import iree.runtime

    for listed in iree.runtime.get_driver("vulkan").query_available_devices():
        if device.uuid.replace("-", "") in listed["path"].replace("-", ""):
            return str(listed["path"])
    return device.uuid


def _load(content: bytes, config: Any) -> Any:
    import iree.runtime

    module = iree.runtime.VmModule.copy_buffer(config.vm_instance, content)
    context = iree.runtime.SystemContext(config=config)
    context.add_vm_module(module)
    # The function is named after the graph, beside the initialiser and an asynchronous twin.
    names = set(module.function_names) - {"__init", "__deinit"}
    return context.modules[module.name][min(names, key=len)]


def _to_host(array: Any, device: Any) -> Any:
    from iree.runtime import BufferUsage, HalFence, MemoryType

    try:
        return array.to_host()
    except ValueError as error:
        # New bindings offer Vulkan a NumPy array to copy into, which it takes only if the array
        # happens to begin a page. That says nothing about the model, so copy as old bindings do.
        if "minImportedHostPointerAlignment" not in str(error):
            raise
    source = array._buffer_view.get_buffer()
    staging = device.allocator.allocate_buffer(
        memory_type=int(MemoryType.HOST_LOCAL | MemoryType.DEVICE_VISIBLE),
        allowed_usage=int(BufferUsage.TRANSFER_TARGET | BufferUsage.MAPPING_SCOPED),
        allocation_size=source.byte_length(),
    )
    semaphore = device.create_semaphore(0)
    start, done = HalFence.create_at(semaphore, 0), HalFence.create_at(semaphore, 1)
    device.queue_copy(source, staging, wait_semaphores=start, signal_semaphores=done)
    done.wait()
    return staging.map().asarray(array._buffer_view.shape, array.dtype).copy()


if __name__ == "__main__":
    with _cuda.sparing_the_release():
        main()
