"""A script that prints the UUID of each GPU or MIG instance that CUDA itself shows to a process."""

import ctypes
import sys
import uuid

CUDA_ERROR_NO_DEVICE = 100


def main() -> int:
    """Print the UUIDs. Returns 1 if the driver has an error."""
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return int(error != CUDA_ERROR_NO_DEVICE)
    # Only the second version, of driver 470 and later, tells an instance from its card.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    for ordinal in range(count.value):
        device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(found, device):
            return 1
        print(uuid.UUID(bytes=found.raw))
    return 0


if __name__ == "__main__":
    sys.exit(main())
