/* What the card says about itself, and the per-thread error state. */
#include "null.h"
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct profile card;
static __thread int last_error, current_device;
typedef void listener(int kind, const char *call, size_t counted, size_t possible);
static listener *note_listener;

/* From the environment, so that a worker's own child processes see the same card; and on first
 * use, so that workers forked from one server can each play another. */
static void read_profile(void) {
    const char *text = getenv("MEMKIT_NULL_DEVICE");
    if (!text || sscanf(text, "%d %d %d %d %d %zu %zu %zu %zu %zu %d %zu %127[^\n]", &card.capability,
                        &card.binary, &card.multiprocessors, &card.threads_per_multiprocessor,
                        &card.blocks_per_multiprocessor, &card.shared_per_block,
                        &card.shared_per_multiprocessor, &card.l2_cache, &card.memory,
                        &card.context, &card.has_nvlink, &card.memory_bandwidth, card.name) != 13) {
        null_refuse_if_in_a_job();
        fputs("memkit: CUDA was used before the null device was given a GPU profile\n", stderr);
        abort();
    }
}

const struct profile *null_profile(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_profile);
    return &card;
}

void memkit_null_listen(listener *function) { note_listener = function; }

void null_note_sizes(enum note kind, const char *call, size_t counted, size_t possible) {
    if (note_listener) note_listener(kind, call, counted, possible);
}

void null_note(enum note kind, const char *call) { null_note_sizes(kind, call, 0, 0); }

int null_fail(int error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    int error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorNotSupported: return "operation not supported by memkit's null device";
    default: return "invalid argument";
    }
}

const char *cudaGetErrorName(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    case cudaErrorInvalidDevice: return "cudaErrorInvalidDevice";
    case cudaErrorNotSupported: return "cudaErrorNotSupported";
    default: return "cudaErrorInvalidValue";
    }
}

static bool exists(int device) { return 0 <= device && device < null_device_count(); }

cudaError_t cudaSetDevice(int device) {
    return exists(device) ? (current_device = device, cudaSuccess) : null_fail(cudaErrorInvalidDevice);
}

int null_current_device(void) { return current_device; }
cudaError_t cudaGetDevice(int *device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int *count) {
    return (*count = null_device_count()) ? cudaSuccess : null_fail(cudaErrorNoDevice);
}

cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }

/* Libraries work out the bandwidth from a clock in kHz and a bus, and choose kernels by it, as
 * transformers does for experts. Only that product is the card's own. */
enum { BUS_BITS = 4096 };

static int memory_clock(void) {
    size_t kilohertz = null_profile()->memory_bandwidth / (2 * 1000 * BUS_BITS / 8);
    return kilohertz ? kilohertz : 1; /* callers divide by it */
}

/* The limits written as numbers are the same on every card since compute capability 7.0. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    if (!exists(device)) return null_fail(cudaErrorInvalidDevice);
    const struct profile *p = null_profile();
    *out = (struct cudaDeviceProp){
        .major = p->capability / 10,
        .minor = p->capability % 10,
        .totalGlobalMem = p->memory,
        .multiProcessorCount = p->multiprocessors,
        .maxThreadsPerMultiProcessor = p->threads_per_multiprocessor,
        .maxBlocksPerMultiProcessor = p->blocks_per_multiprocessor,
        .sharedMemPerBlockOptin = p->shared_per_block,
        .sharedMemPerMultiprocessor = p->shared_per_multiprocessor,
        .reservedSharedMemPerBlock = p->shared_per_multiprocessor - p->shared_per_block,
        .l2CacheSize = p->l2_cache,
        .sharedMemPerBlock = 48 << 10,
        .totalConstMem = 64 << 10,
        .regsPerBlock = 64 << 10,
        .regsPerMultiprocessor = 64 << 10,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .memPitch = INT32_MAX,
        .textureAlignment = 512,
        .memoryBusWidth = BUS_BITS,
#if CUDART_VERSION < 13000
        .memoryClockRate = memory_clock(),
#endif
        .uuid = {{device}},
        .canMapHostMemory = 1,
        .concurrentKernels = 1,
        .concurrentManagedAccess = 1,
        .cooperativeLaunch = 1,
        .hostRegisterSupported = 1,
        .managedMemory = 1,
        .streamPrioritiesSupported = 1,
        .unifiedAddressing = 1,
    };
    strcpy(out->name, p->name);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr attribute, int device) {
    struct cudaDeviceProp p;
    cudaError_t error = cudaGetDeviceProperties(&p, device);
    if (error) return error;
#define FROM(name, value) case cudaDevAttr##name: return *out = (value), cudaSuccess
    switch (attribute) {
        FROM(ComputeCapabilityMajor, p.major);
        FROM(ComputeCapabilityMinor, p.minor);
        FROM(MultiProcessorCount, p.multiProcessorCount);
        FROM(MaxThreadsPerMultiProcessor, p.maxThreadsPerMultiProcessor);
        FROM(MaxBlocksPerMultiprocessor, p.maxBlocksPerMultiProcessor);
        FROM(MaxSharedMemoryPerBlock, p.sharedMemPerBlock);
        FROM(MaxSharedMemoryPerBlockOptin, p.sharedMemPerBlockOptin);
        FROM(MaxSharedMemoryPerMultiprocessor, p.sharedMemPerMultiprocessor);
        FROM(ReservedSharedMemoryPerBlock, p.reservedSharedMemPerBlock);
        FROM(MaxRegistersPerBlock, p.regsPerBlock);
        FROM(MaxRegistersPerMultiprocessor, p.regsPerMultiprocessor);
        FROM(L2CacheSize, p.l2CacheSize);
        FROM(WarpSize, p.warpSize);
        FROM(MaxThreadsPerBlock, p.maxThreadsPerBlock);
        FROM(MaxBlockDimX, p.maxThreadsDim[0]);
        FROM(MaxBlockDimY, p.maxThreadsDim[1]);
        FROM(MaxBlockDimZ, p.maxThreadsDim[2]);
        FROM(MaxGridDimX, p.maxGridSize[0]);
        FROM(MaxGridDimY, p.maxGridSize[1]);
        FROM(MaxGridDimZ, p.maxGridSize[2]);
        FROM(ConcurrentManagedAccess, p.concurrentManagedAccess);
        FROM(CooperativeLaunch, p.cooperativeLaunch);
        FROM(ManagedMemory, p.managedMemory);
        FROM(UnifiedAddressing, p.unifiedAddressing);
        FROM(ClockRate, 1); /* it means nothing here, but callers divide by it */
        FROM(MemoryClockRate, memory_clock());
        FROM(GlobalMemoryBusWidth, p.memoryBusWidth);
    default: /* The rest are mostly optional features, and the card has none of them. */
        return *out = 0, cudaSuccess;
    }
}

cudaError_t cudaDeviceGetPCIBusId(char *out, int size, int device) {
    snprintf(out, size, "0000:00:%02x.0", device);
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    return *can = device != peer && null_profile()->has_nvlink, cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return cudaSuccess; }
