/* Kernels, streams and graphs. Nothing runs. */
#include "null.h"
#include <cuda_runtime_api.h>

/* How many operators the value layer is in the middle of. */
static __thread int operator_depth;

void memkit_null_enter_operator(int change) { operator_depth += change; }
int null_running_operators(void) { return operator_depth; }

int null_new_handle(void *out) {
    static uintptr_t last = 0x10000;
    *(uintptr_t *)out = __atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
    return cudaSuccess;
}

/* A kernel that the value layer did not see (Triton, bitsandbytes, a graph replay) could have
 * written to any tensor. */
int null_launch(void) {
    null_count_launch();
    if (!operator_depth) null_mark_all_made_up();
    return cudaSuccess;
}

/* Called by the code that nvcc generates; no header declares them. */
void **__cudaRegisterFatBinary(void *binary) {
    static void *module;
    return &module;
}
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
void __cudaRegisterManagedVar(void) {}
char __cudaInitModule(void) { return 1; }
int __cudaPushCallConfiguration(void) { return cudaSuccess; }
int __cudaPopCallConfiguration(void) { return cudaSuccess; }
int __cudaGetKernel(void *out) { return null_new_handle(out); }
int __cudaLaunchKernel(void) { return null_launch(); }
int cudaProfilerStart(void) { return cudaSuccess; }
int cudaProfilerStop(void) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *kernel) {
    *out = (struct cudaFuncAttributes){
        /* CUB picks its tuning, and with it its scratch size, from this. */
        .ptxVersion = null_profile()->binary,
        .binaryVersion = null_profile()->binary,
        .maxThreadsPerBlock = KERNEL_MAX_THREADS,
        .numRegs = KERNEL_REGISTERS,
    };
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out, const void *kernel, int threads,
                                                          size_t shared) {
    return *out = KERNEL_BLOCKS_PER_MULTIPROCESSOR, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, const void *kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
    return *out = KERNEL_BLOCKS_PER_MULTIPROCESSOR, cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return cudaSuccess;
}

/* Handles are multiples of 64, so a stream's has room for its priority, which is -5 to 0. */
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
    null_new_handle(out);
    *(uintptr_t *)out += 8 * (priority > 0 ? 0 : priority < -5 ? 5 : -priority);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *out) {
    return *out = -(int)((uintptr_t)stream % 64 / 8), cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    function(data);
    return cudaSuccess;
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void *data,
                                  unsigned flags) {
    callback(stream, cudaSuccess, data);
    return cudaSuccess;
}

/* A stream joins a capture by waiting for an event that a stream of the capture has recorded. */
enum { MOST_CAPTURED = 256 };
static struct {
    cudaGraph_t graph;
    unsigned long long id;
    void *members[MOST_CAPTURED]; /* streams, and the events that they last recorded */
    bool is_open;
} capture;

static bool is_captured(void *handle) {
    for (unsigned i = 0; capture.is_open && handle && i < MOST_CAPTURED; i++)
        if (capture.members[i] == handle) return true;
    return false;
}

/* Streams fill the first half. Events are used soon, so the newest take the place of the oldest. */
static void capture_stream(cudaStream_t stream) {
    for (unsigned i = 0; i < MOST_CAPTURED / 2 && !is_captured(stream); i++)
        if (!capture.members[i]) capture.members[i] = stream;
}

void null_capture_event(void *event, void *stream) {
    static unsigned next;
    if (is_captured(stream)) capture.members[MOST_CAPTURED / 2 + next++ % (MOST_CAPTURED / 2)] = event;
}

void null_capture_waiter(void *stream, void *event) {
    if (is_captured(event)) capture_stream(stream);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    for (unsigned i = 0; i < MOST_CAPTURED; i++) capture.members[i] = NULL;
    capture.is_open = true;
    capture_stream(stream);
    capture.id++;
    return null_new_handle(&capture.graph);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *out) {
    capture.is_open = false;
    return *out = capture.graph, cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *out) {
    *out = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *dependency_count) {
    if (id) *id = capture.id;
    if (graph) *graph = capture.graph;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* One node: torch warns about an empty graph. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    if (nodes && *count) null_new_handle(nodes);
    return *count = 1, cudaSuccess;
}
