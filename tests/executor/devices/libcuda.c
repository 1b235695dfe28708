/* A stand-in for NVIDIA's driver library. It shows one device, whose UUID is sixteen of the byte
   that $CUDA_SHOWS gives, or none if that is not set. */
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags) { return getenv("CUDA_SHOWS") ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, strtol(getenv("CUDA_SHOWS"), NULL, 16), 16);
    return 0;
}
