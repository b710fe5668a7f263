/* Copies and fills. Small copies really happen; any other write leaves its target unknown. */
#include "null.h"
#include <cuda_runtime_api.h>
#include <string.h>

#define LARGEST_COPY ((size_t)1 << 20)

/* While the value layer runs an operator that reads the device, it presets the integer that the
 * operator should find there: the count for nonzero, say. Negative when there is none. */
static __thread int64_t preset_read = -1;

int64_t memkit_null_preset_read(int64_t value) {
    int64_t previous = preset_read;
    preset_read = value;
    return previous;
}

static void download(void *host, const void *device, size_t size) {
    int certainty = memkit_null_certainty(device, size);
    if (certainty != EXACT && preset_read < 0) null_note(NOTE_NATIVE_READ, "cudaMemcpy");
    if (certainty != UNKNOWN) {
        memcpy(host, device, size);
    } else if (size <= LARGEST_COPY) {
        memset(host, 0, size);
        if (preset_read > 0 && size <= sizeof preset_read) memcpy(host, &preset_read, size);
    }
}

static void store(void *device, const void *source, size_t size) {
    int certainty = null_is_device(source) ? memkit_null_certainty(source, size) : EXACT;
    if (size > LARGEST_COPY || !memkit_null_has_room(size)) certainty = UNKNOWN;
    if (certainty != UNKNOWN) memmove(device, source, size);
    memkit_null_set_certainty(device, size, certainty);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (!size) return cudaSuccess;
    if (null_is_device(to)) store(to, from, size);
    else if (null_is_device(from)) download(to, from, size);
    else memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_card, const void *from, int from_card, size_t size,
                                cudaStream_t stream) {
    return cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice);
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t height, enum cudaMemcpyKind kind,
                              cudaStream_t stream) {
    if (!height) return cudaSuccess;
    if (width * height <= LARGEST_COPY) {
        for (size_t row = 0; row < height; row++)
            cudaMemcpy((char *)to + row * to_pitch, (const char *)from + row * from_pitch, width, kind);
    } else {
        memkit_null_set_certainty(to, (height - 1) * to_pitch + width, UNKNOWN);
    }
    return cudaSuccess;
}

cudaError_t cudaMemset(void *to, int byte, size_t size) {
    memkit_null_set_certainty(to, size, UNKNOWN);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int byte, size_t size, cudaStream_t stream) {
    return cudaMemset(to, byte, size);
}
