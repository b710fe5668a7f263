/* The calls into cuBLAS, cuDNN, cuFFT and cuSOLVER whose answers torch reads. cuBLAS works in a
 * buffer that torch sizes and allocates, so it is counted. The others size their own, and stubs.py
 * answers those queries that no file here does: with zero bytes and a caveat. */
#include "null.h"
#include <cudnn.h>
#include <library_types.h>

size_t memkit_null_largest_workspace;

void null_count_workspace(size_t size) {
    bool can_fit = size <= null_profile()->memory;
    if (can_fit && size > memkit_null_largest_workspace) memkit_null_largest_workspace = size;
}

size_t null_workspace(const char *call, size_t least, size_t most) {
    null_count_workspace(least);
    null_note_sizes(NOTE_WORKSPACE, call, least, most);
    return least;
}

/* The cuBLAS and cuFFT headers need parts of the toolkit, so these have plain types. In both
 * libraries 0 is success, and the default of every mode. */
int cublasGetMathMode(void *handle, int *out) { return *out = 0, 0; }
int cublasGetPointerMode_v2(void *handle, int *out) { return *out = 0, 0; }
int cufftCreate(int *out) { return *out = 1, 0; }

struct heuristic { uint64_t algorithm[8]; size_t workspace; int state; float waves; int unused[4]; };

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, struct heuristic *out, int *count) {
    *out = (struct heuristic){0};
    return *count = 1, 0;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *out) {
    return *out = NULL, CUDNN_STATUS_SUCCESS;
}

/* Batched `eigh` takes far more than its operands. docs/backends.md says what the size rests on. */
int cusolverDnXsyevBatched_bufferSize(void *handle, void *options, int job, int triangle, int64_t n,
                                      cudaDataType type, const void *matrices, int64_t stride,
                                      cudaDataType value_type, const void *values,
                                      cudaDataType compute_type, size_t *on_device, size_t *on_host,
                                      int64_t batch) {
    size_t width = type == CUDA_R_32F ? 4 : type == CUDA_C_64F ? 16 : 8;
    size_t size = batch * width * (65536 + 768 * n + 3 * n * n);
    *on_device = null_workspace(__func__, size, size + size / 16);
    return *on_host = 0, 0;
}

/* How many copies of its points a transform needs at least. A short one fits in shared memory. One
 * whose length has a prime factor above 127 is padded to twice that, in two buffers. */
static size_t copies_for_fft(long long length) {
    long long rest = length;
    for (int factor = 2; factor <= 127; factor++)
        while (rest > 1 && rest % factor == 0) rest /= factor;
    return rest > 1 && length > 4096 ? 4 : length > 16384;
}

/* cuFFT's manual gives the worst case as 8 complex elements for each point. */
int cufftXtMakePlanMany(int plan, int rank, long long *lengths, long long *in_shape,
                        long long in_stride, long long in_distance, cudaDataType in_type,
                        long long *out_shape, long long out_stride, long long out_distance,
                        cudaDataType out_type, long long batch, size_t *out, cudaDataType type) {
    size_t points = batch;
    for (int i = 0; i < rank; i++) points *= lengths[i];
    size_t copy = points * (type == CUDA_C_64F ? 16 : type == CUDA_C_32F ? 8 : 4);
    size_t least = rank == 1 ? copies_for_fft(lengths[0]) * copy : 0;
    /* A real transform is made as a complex one of half the size. */
    return *out = null_workspace(__func__, in_type == out_type ? least : least / 2, 8 * copy), 0;
}
