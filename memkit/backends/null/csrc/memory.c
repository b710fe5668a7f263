/* Device, managed and pinned memory. All three are address space that nothing touches, so a
 * card of any size costs no host RAM. */
#define _GNU_SOURCE
#include "null.h"
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum kind { DEVICE, RESERVATION, MANAGED, PINNED, REGISTERED };
struct block { char *start; size_t size; enum kind kind; int card; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks; /* sorted by start */
static size_t block_count, block_capacity;
static size_t charged[MOST_CARDS], managed;
size_t memkit_null_peak_managed;

/* The index of the first block that starts above the address. */
static size_t index_after(const void *address) {
    size_t low = 0, high = block_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (blocks[middle].start <= (const char *)address) low = middle + 1;
        else high = middle;
    }
    return low;
}

static struct block *block_at(const void *address) {
    size_t after = index_after(address);
    struct block *b = after ? &blocks[after - 1] : NULL;
    return b && (const char *)address < b->start + b->size ? b : NULL;
}

static void add_block(char *start, size_t size, enum kind kind) {
    if (block_count == block_capacity) {
        block_capacity = 2 * block_capacity + 256;
        if (!(blocks = realloc(blocks, block_capacity * sizeof *blocks))) abort();
    }
    size_t at = index_after(start);
    memmove(blocks + at + 1, blocks + at, (block_count++ - at) * sizeof *blocks);
    blocks[at] = (struct block){start, size, kind, null_current_device()};
}

/* torch breaks ties between free blocks by address, so their order must be the driver's. That maps
 * addresses in whole chunks, from the top down, and first fills what is left of the lowest ones.
 * tests/data/h100/addresses.json has what an H100 gave. */
#define CHUNK ((uintptr_t)32 << 20)
static char *chunk_below(const char *address) { return (char *)((uintptr_t)address & ~(CHUNK - 1)); }
static char *chunk_above(const char *address) { return chunk_below(address + CHUNK - 1); }

static char *find_arena_space(size_t size) {
    struct arena arena = null_arena();
    char *in_a_chunk = NULL, *in_new_chunks = NULL, *gap = chunk_above(arena.start);
    for (size_t i = index_after(arena.start - 1);; i++) {
        bool is_last = i == block_count || blocks[i].start >= arena.end;
        char *end = is_last ? arena.end : blocks[i].start;
        size_t left = (end < chunk_above(gap) ? end : chunk_above(gap)) - gap;
        if (size <= left && !in_a_chunk) in_a_chunk = gap;
        if (chunk_below(end) - chunk_above(gap) >= (ptrdiff_t)size)
            in_new_chunks = chunk_below(chunk_below(end) - size);
        if (is_last) break;
        gap = blocks[i].start + blocks[i].size;
    }
    if (!in_a_chunk && !in_new_chunks) null_out_of_address_space();
    return in_a_chunk ? in_a_chunk : in_new_chunks;
}

static size_t free_bytes(int card) {
    return null_profile()->memory - null_profile()->context - charged[card];
}

/* A process without a Session has no probes and no value layer. */
static void refuse_other_processes(void) {
    const char *owner = getenv("MEMKIT_NULL_OWNER");
    if (!owner || atoi(owner) == getpid()) return;
    null_refuse_if_in_a_job();
    fputs("memkit: a child process used the GPU, and a function is measured in only one "
          "process. Measure the program as a memkit.Command instead.\n", stderr);
    _exit(1);
}

/* For NVML in any process of the job. */
static size_t *published_usage(void) {
    static size_t unshared[MOST_CARDS], *shared;
    static pid_t owner;
    if (owner == getpid()) return shared;
    owner = getpid(), shared = unshared;
    const char *job = getenv("MEMKIT_JOB");
    if (!job) return shared;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" USAGE_PREFIX "%d", job, owner);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (write(file, unshared, sizeof unshared) == sizeof unshared) {
        void *mapped = mmap(NULL, sizeof unshared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped != MAP_FAILED) shared = mapped;
    }
    close(file);
    return shared;
}

size_t memkit_null_used(int card_of_node) { return published_usage()[card_of_node]; }

static void change_charge(int card, int64_t change) {
    charged[card] += change;
    published_usage()[null_card_of_node(card)] = charged[card] + null_profile()->context;
}

static bool charge(int card, size_t size) {
    refuse_other_processes();
    if (size > free_bytes(card)) return false;
    change_charge(card, size);
    null_count_taken(size);
    return true;
}

static char *place(size_t size, enum kind kind) {
    if (kind == DEVICE && !charge(null_current_device(), size)) return NULL;
    bool on_device = kind == DEVICE || kind == RESERVATION;
    char *start = on_device ? find_arena_space(size) : null_map_untouched(size);
    if (!start) return NULL;
    add_block(start, size, kind);
    if (kind == PINNED) memkit_null_count_host(size);
    if (kind == MANAGED && (managed += size) > memkit_null_peak_managed)
        memkit_null_peak_managed = managed;
    return start;
}

static int allocate(void **out, size_t size, enum kind kind) {
    if (!size) return *out = NULL, cudaSuccess;
    pthread_mutex_lock(&lock);
    *out = place(size, kind);
    pthread_mutex_unlock(&lock);
    return *out ? cudaSuccess : null_fail(cudaErrorMemoryAllocation);
}

static int release(void *start) {
    if (!start) return cudaSuccess;
    pthread_mutex_lock(&lock);
    struct block *b = block_at(start);
    bool found = b && b->start == start;
    if (found) {
        if (b->kind == DEVICE) change_charge(b->card, -(int64_t)b->size);
        if (b->kind == PINNED) memkit_null_count_host(-(int64_t)b->size);
        if (b->kind == MANAGED) managed -= b->size;
        if (b->kind == MANAGED || b->kind == PINNED) munmap(start, b->size);
        if (null_is_device(start)) memkit_null_set_certainty(start, b->size, UNKNOWN);
        memmove(b, b + 1, (blocks + --block_count - b) * sizeof *b);
    }
    pthread_mutex_unlock(&lock);
    return found ? cudaSuccess : null_fail(cudaErrorInvalidValue);
}

/* The driver rounds each request up to whole granules, and the card fills accordingly. */
cudaError_t cudaMalloc(void **out, size_t size) { return allocate(out, in_granules(size), DEVICE); }
/* Not charged: the driver pages managed memory out when the card is full. */
cudaError_t cudaMallocManaged(void **out, size_t size, unsigned flags) { return allocate(out, size, MANAGED); }
cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) { return allocate(out, size, PINNED); }
cudaError_t cudaMallocHost(void **out, size_t size) { return allocate(out, size, PINNED); }
cudaError_t cudaFree(void *start) { return release(start); }
cudaError_t cudaFreeHost(void *start) { return release(start); }
cudaError_t cudaHostUnregister(void *start) { return release(start); }

cudaError_t cudaHostRegister(void *start, size_t size, unsigned flags) {
    pthread_mutex_lock(&lock);
    add_block(start, size, REGISTERED);
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **out, void *host, unsigned flags) {
    return *out = host, cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    pthread_mutex_lock(&lock);
    *available = free_bytes(null_current_device());
    pthread_mutex_unlock(&lock);
    *total = null_profile()->memory;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
    static const enum cudaMemoryType types[] = {
        [DEVICE] = cudaMemoryTypeDevice,   [RESERVATION] = cudaMemoryTypeDevice,
        [MANAGED] = cudaMemoryTypeManaged, [PINNED] = cudaMemoryTypeHost,
        [REGISTERED] = cudaMemoryTypeHost,
    };
    pthread_mutex_lock(&lock);
    const struct block *b = block_at(address);
    *out = (struct cudaPointerAttributes){
        .type = b ? types[b->kind] : cudaMemoryTypeUnregistered,
        .device = b ? b->card : 0,
        .devicePointer = b ? (void *)address : NULL,
        .hostPointer = null_is_device(address) ? NULL : (void *)address,
    };
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

/* Expandable segments: addresses are free, and physical memory is charged by the handle. */

CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
    return *out = GRANULE, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    return allocate((void **)out, in_granules(size), RESERVATION);
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) { return release((void *)start); }

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    pthread_mutex_lock(&lock);
    bool fits = charge(properties->location.id, size);
    pthread_mutex_unlock(&lock);
    if (!fits) return CUDA_ERROR_OUT_OF_MEMORY;
    struct block *handle = malloc(sizeof *handle);
    if (!handle) abort();
    *handle = (struct block){.size = size, .card = properties->location.id};
    return *out = (uintptr_t)handle, CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    pthread_mutex_lock(&lock);
    const struct block *block = (void *)handle;
    change_charge(block->card, -(int64_t)block->size);
    pthread_mutex_unlock(&lock);
    free((void *)handle);
    return CUDA_SUCCESS;
}
