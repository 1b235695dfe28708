"""The Vulkan devices of this system, asked of the loader itself.

IREE's own list will not do: up to 3.11 it hides software devices, which it opens only by UUID.
"""

import ctypes
import uuid
from typing import Any, List, NamedTuple, Tuple

_VULKAN_1_1 = 1 << 22 | 1 << 12
_APPLICATION_INFO = 0
_INSTANCE_CREATE_INFO = 1
_PHYSICAL_DEVICE_PROPERTIES_2 = 1000059001
_PHYSICAL_DEVICE_ID_PROPERTIES = 1000071004
_DEVICE_TYPE_CPU = 4
_HEADER: List[Tuple[str, Any]] = [("type", ctypes.c_uint32), ("next", ctypes.c_void_p)]


class Device(NamedTuple):
    name: str
    uuid: str
    is_software: bool


class _Application(ctypes.Structure):
    _fields_ = (*_HEADER, ("names", ctypes.c_uint32 * 7), ("api_version", ctypes.c_uint32))


class _Instance(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("flags", ctypes.c_uint32),
        ("application", ctypes.c_void_p),
        ("layers_and_extensions", ctypes.c_void_p * 4),
    )


class _Identity(ctypes.Structure):
    _fields_ = (*_HEADER, ("uuid", ctypes.c_ubyte * 16), ("rest", ctypes.c_ubyte * 32))


class _Properties(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("versions_and_ids", ctypes.c_uint32 * 4),
        ("device_type", ctypes.c_uint32),
        ("name", ctypes.c_char * 256),
        ("rest", ctypes.c_ubyte * 1024),
    )


def devices() -> List[Device]:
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


def _describe(loader: ctypes.CDLL, handle: ctypes.c_void_p) -> Device:
    identity = _Identity(_PHYSICAL_DEVICE_ID_PROPERTIES)
    properties = _Properties(_PHYSICAL_DEVICE_PROPERTIES_2, ctypes.addressof(identity))
    loader.vkGetPhysicalDeviceProperties2(handle, ctypes.byref(properties))
    return Device(
        name=properties.name.decode(errors="replace"),
        uuid=str(uuid.UUID(bytes=bytes(identity.uuid))),
        is_software=properties.device_type == _DEVICE_TYPE_CPU,
    )
