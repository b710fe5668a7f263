/* Driver functions for extensions that are linked against them, as vLLM's are.
 *
 * They are built into the NVML library. NVIDIA's own libraries look for them in libcuda.so.1, and
 * if they were there, would take that for a driver and crash inside it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

int cuInit(unsigned flags) { return 0; }

int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
    *out = dlsym(RTLD_DEFAULT, name);
    if (status) *status = !*out;
    return 0;
}
