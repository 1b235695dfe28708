"""The Vulkan devices of this system, asked of the loader itself.

IREE's own list will not do: up to 3.11 it hides software devices, which it opens only by UUID.
Run as a script, this prints them as JSON.
"""

import ctypes
import json
import uuid
from typing import Any, List, NamedTuple, Tuple

NVIDIA = 0x10DE
_VULKAN_1_1 = 1 << 22 | 1 << 12
_APPLICATION_INFO = 0
_INSTANCE_CREATE_INFO = 1
_PHYSICAL_DEVICE_PROPERTIES_2 = 1000059001
_PHYSICAL_DEVICE_ID_PROPERTIES = 1000071004
_PHYSICAL_DEVICE_DRIVER_PROPERTIES = 1000196000
_PHYSICAL_DEVICE_DRM_PROPERTIES = 1000353000
_DEVICE_TYPE_CPU = 4
_HEADER: List[Tuple[str, Any]] = [("type", ctypes.c_uint32), ("next", ctypes.c_void_p)]


class VulkanDevice(NamedTuple):
    """A device as the Vulkan loader describes it."""

    name: str
    uuid: str
    is_software: bool
    vendor: int
    driver: str
    memory: int
    render_node: str


class _Application(ctypes.Structure):
    """VkApplicationInfo."""

    _fields_ = (*_HEADER, ("names", ctypes.c_uint32 * 7), ("api_version", ctypes.c_uint32))


class _Instance(ctypes.Structure):
    """VkInstanceCreateInfo."""

    _fields_ = (
        *_HEADER,
        ("flags", ctypes.c_uint32),
        ("application", ctypes.c_void_p),
        ("layers_and_extensions", ctypes.c_void_p * 4),
    )


class _Identity(ctypes.Structure):
    """VkPhysicalDeviceIDProperties."""

    _fields_ = (*_HEADER, ("uuid", ctypes.c_ubyte * 16), ("rest", ctypes.c_ubyte * 32))


class _Driver(ctypes.Structure):
    """VkPhysicalDeviceDriverProperties."""

    _fields_ = (
        *_HEADER,
        ("id", ctypes.c_uint32),
        ("name", ctypes.c_char * 256),
        ("info", ctypes.c_char * 256),
        ("conformance", ctypes.c_uint32),
    )


class _Drm(ctypes.Structure):
    """VkPhysicalDeviceDrmPropertiesEXT."""

    _fields_ = (
        *_HEADER,
        ("has_primary", ctypes.c_uint32),
        ("has_render", ctypes.c_uint32),
        ("primary_and_render_major", ctypes.c_int64 * 3),
        ("render_minor", ctypes.c_int64),
    )


class _Memory(ctypes.Structure):
    """VkPhysicalDeviceMemoryProperties."""

    _fields_ = (
        ("types", ctypes.c_uint32 * 65),
        ("heap_count", ctypes.c_uint32),
        ("sizes_and_flags", ctypes.c_uint64 * 32),
    )


class _Properties(ctypes.Structure):
    """VkPhysicalDeviceProperties2."""

    _fields_ = (
        *_HEADER,
        ("versions_and_ids", ctypes.c_uint32 * 4),
        ("device_type", ctypes.c_uint32),
        ("name", ctypes.c_char * 256),
        ("rest", ctypes.c_ubyte * 1024),
    )


def devices() -> List[VulkanDevice]:
    """Every device, or none where there is no loader or no driver."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    application = _Application(_APPLICATION_INFO, api_version=_VULKAN_1_1)
    request = _Instance(_INSTANCE_CREATE_INFO, application=ctypes.addressof(application))
    instance = ctypes.c_void_p()
    if loader.vkCreateInstance(ctypes.byref(request), None, ctypes.byref(instance)) < 0:
        return []
    try:
        handles = (ctypes.c_void_p * 64)()
        count = ctypes.c_uint32(len(handles))
        if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return []
        return [_describe(loader, ctypes.c_void_p(handle)) for handle in handles[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: ctypes.CDLL, handle: ctypes.c_void_p) -> VulkanDevice:
    drm, memory = _Drm(_PHYSICAL_DEVICE_DRM_PROPERTIES), _Memory()
    driver = _Driver(_PHYSICAL_DEVICE_DRIVER_PROPERTIES, ctypes.addressof(drm))
    identity = _Identity(_PHYSICAL_DEVICE_ID_PROPERTIES, ctypes.addressof(driver))
    properties = _Properties(_PHYSICAL_DEVICE_PROPERTIES_2, ctypes.addressof(identity))
    loader.vkGetPhysicalDeviceProperties2(handle, ctypes.byref(properties))
    loader.vkGetPhysicalDeviceMemoryProperties(handle, ctypes.byref(memory))
    heaps = zip(memory.sizes_and_flags[::2], memory.sizes_and_flags[1::2])
    return VulkanDevice(
        name=properties.name.decode(errors="replace"),
        uuid=str(uuid.UUID(bytes=bytes(identity.uuid))),
        is_software=properties.device_type == _DEVICE_TYPE_CPU,
        vendor=properties.versions_and_ids[2],
        driver=driver.info.decode(errors="replace"),
        memory=max((size for size, is_on_device in heaps if is_on_device & 1), default=0),
        render_node=f"/dev/dri/renderD{drm.render_minor}" if drm.has_render else "",
    )


if __name__ == "__main__":
    print(json.dumps(devices()))
