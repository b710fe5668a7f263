/* The driver API, as torch's jiterator, Triton and Inductor use it. */
#define _GNU_SOURCE
#include "null.h"
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#define CONTEXT ((CUcontext)0x100) /* any will do; callers only check that there is one */

/* A CUDA runtime asks for this first of all. */
CUresult cuDriverGetVersion(int *out) {
    null_notice_static_runtime(__builtin_return_address(0));
    return (CUresult)cudaDriverGetVersion(out);
}

CUresult cuDeviceGetCount(int *out) { return (CUresult)cudaGetDeviceCount(out); }
CUresult cuDeviceGet(CUdevice *out, int ordinal) { return *out = ordinal, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *out) { return (CUresult)cudaGetDevice(out); }
CUresult cuCtxGetCurrent(CUcontext *out) { return *out = CONTEXT, CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t *out, CUlimit limit) { return *out = 0, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { return cuCtxGetCurrent(out); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0;
    return *active = 1, CUDA_SUCCESS;
}

/* The driver and the runtime give attributes and errors the same numbers. */
CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device) {
    return (CUresult)cudaDeviceGetAttribute(out, (enum cudaDeviceAttr)attribute, device);
}

CUresult cuGetErrorString(CUresult error, const char **out) {
    return *out = cudaGetErrorString((cudaError_t)error), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *out, CUfunction_attribute attribute, CUfunction kernel) {
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *out = KERNEL_MAX_THREADS; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *out = KERNEL_REGISTERS; break;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: *out = null_profile()->binary; break;
    default: *out = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, CUfunction kernel, int threads,
                                                     size_t shared) {
    return *out = KERNEL_BLOCKS_PER_MULTIPROCESSOR, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int *out, CUfunction kernel, const CUlaunchConfig *config) {
    return *out = KERNEL_BLOCKS_PER_MULTIPROCESSOR, CUDA_SUCCESS;
}

/* Fails for ordinary host memory, which is how Triton catches a CPU tensor among its arguments. */
CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
        null_note(NOTE_UNKNOWN_CALL, "cuPointerGetAttribute");
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    struct cudaPointerAttributes found;
    cudaPointerGetAttributes(&found, (void *)address);
    *(void **)out = found.devicePointer;
    return found.devicePointer ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* torch does not link the driver, but asks the runtime for each of its functions. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    *out = dlsym(RTLD_DEFAULT, name);
    if (status) *status = *out ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, out, CUDART_VERSION, flags, status);
}
