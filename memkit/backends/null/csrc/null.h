/* Shared by the parts of the null device. Symbols that start with memkit_null_ are the
 * interface to runtime.py; null_ symbols stay inside the library. */
#pragma once
#include <ctype.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INTERNAL __attribute__((visibility("hidden")))

/* The card being played. */
struct profile {
    int capability; /* 86 for 8.6 */
    int binary;     /* the architecture of the kernels that torch would load for it */
    int multiprocessors;
    int threads_per_multiprocessor;
    int blocks_per_multiprocessor;
    size_t shared_per_block;
    size_t shared_per_multiprocessor;
    size_t l2_cache;
    size_t memory;
    size_t context; /* part of memory, charged before any allocation */
    int has_nvlink;
    size_t memory_bandwidth; /* bytes a second; 0 if it is not known */
    char name[128];
};
INTERNAL const struct profile *null_profile(void);

enum { MOST_CARDS = 64 };

static inline int null_number_in(const char *variable) {
    const char *text = getenv(variable);
    return text ? atoi(text) : 0;
}

/* How many cards the node has: as many as anything has asked for, and otherwise one. */
static inline int null_cards_in_node(void) {
    int wanted[] = {null_number_in("MEMKIT_NULL_COUNT"), null_number_in("LOCAL_WORLD_SIZE"),
                    null_number_in("LOCAL_RANK") + 1};
    int count = 1;
    for (int i = 0; i < 3; i++) count = wanted[i] > count ? wanted[i] : count;
    return count < MOST_CARDS ? count : MOST_CARDS;
}

/* Every card that CUDA_VISIBLE_DEVICES names exists. As in CUDA, its list ends at a -1. */
static inline int null_device_count(void) {
    const char *listed = getenv("CUDA_VISIBLE_DEVICES");
    if (!listed) return null_cards_in_node();
    int count = 0;
    for (; count < MOST_CARDS && isalnum(*(listed += strspn(listed, " "))); count++) {
        listed += strcspn(listed, ",");
        listed += *listed == ',';
    }
    return count;
}
INTERNAL int null_current_device(void);

/* Its number for NVML, which does not heed CUDA_VISIBLE_DEVICES. */
static inline int null_card_of_node(int card) {
    const char *at = getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; at && i < card; i++) at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL;
    return (unsigned)(at ? atoi(at) : card) % MOST_CARDS;
}

/* Every kernel is said to be this light, which lets any launch configuration through. */
enum { KERNEL_MAX_THREADS = 1024, KERNEL_REGISTERS = 32, KERNEL_BLOCKS_PER_MULTIPROCESSOR = 2 };

/* Reasons for a caveat. Keep in step with Note in runtime.py. */
enum note { NOTE_UNKNOWN_CALL, NOTE_WORKSPACE, NOTE_NATIVE_READ, NOTE_TIMED_ENGINE,
            NOTE_MADE_UP_SHAPE, NOTE_STAND_IN_FILE, NOTE_STATIC_RUNTIME };
INTERNAL void null_note(enum note kind, const char *call);
/* For a workspace: the bytes that are counted, and those that a real card may take instead. */
INTERNAL void null_note_sizes(enum note kind, const char *call, size_t counted, size_t possible);

/* libraries.c. The first is for any workspace that torch is told of. The second is for one that
 * only a real card can size, and returns the bytes to count. */
INTERNAL void null_count_workspace(size_t size);
INTERNAL size_t null_workspace(const char *call, size_t least, size_t most);

/* sparse.c. A stored element is allowed two indices and a value, of 8 bytes each. */
#define SPARSE_ENTRY_BYTES ((size_t)24)
INTERNAL size_t null_sparse_entries(const void *matrix);

/* Sets this thread's last error, and returns it. */
INTERNAL int null_fail(int error);
/* Stores a value that no other handle has. Returns success. */
INTERNAL int null_new_handle(void *out);
/* Stands for running a kernel. Returns success. */
INTERNAL int null_launch(void);

/* execution.c: a stream joins a graph's capture through an event. */
INTERNAL void null_capture_event(void *event, void *stream);
INTERNAL void null_capture_waiter(void *stream, void *event);

/* streams.c. The last two follow one request to torch's allocator. */
INTERNAL void null_count_launch(void);
INTERNAL void null_count_taken(size_t size);
INTERNAL void null_end_allocation(void);

/* arena.c. The driver hands device memory out in granules of 2 MiB. */
#define GRANULE ((size_t)2 << 20)
static inline size_t in_granules(size_t size) { return (size + GRANULE - 1) & ~(GRANULE - 1); }
struct arena { char *start, *end; };
/* Maps it on first use. Callers hold memory.c's lock. */
INTERNAL struct arena null_arena(void);
INTERNAL char *null_map_untouched(size_t size);
INTERNAL void null_out_of_address_space(void);
/* True for addresses that cudaMalloc or cuMemAddressReserve could have returned. */
INTERNAL bool null_is_device(const void *address);

/* certainty.c: whether a device range holds what a GPU's would.
 * Keep in step with values/store.py. */
enum certainty { UNKNOWN, MADE_UP, EXACT };
int memkit_null_certainty(const void *address, size_t size);
void memkit_null_set_certainty(const void *address, size_t size, int certainty);
void memkit_null_set_zero(char *address, size_t size);
int64_t memkit_null_recipe(const void *address, size_t size);
int memkit_null_is_in_a_range(const void *address); /* known, or with a recipe */
int memkit_null_has_room(size_t size);
INTERNAL void null_mark_all_made_up(void);

/* +1 before the value layer runs an operator's kernel, and -1 after. */
void memkit_null_enter_operator(int change);
INTERNAL int null_running_operators(void);
INTERNAL void null_refuse_if_in_a_job(void); /* joining.c */

/* static_runtime.c. For a function of the driver's that was called from this address. */
INTERNAL void null_notice_static_runtime(const void *caller);

/* The bytes that a process has taken of each card, its context too, in a file that nvml.c reads. */
#define USAGE_PREFIX "usage-"

void memkit_null_enter_own_work(int change); /* host.c */

/* host.c and zeros.c. Keep the size in step with LARGE_BYTES in weights/host.py. */
#define LARGE_BUFFER ((size_t)1 << 19)
void memkit_null_count_host(int64_t change); /* for what is pinned, or mapped from a file */
enum tensor { NO_LARGE_TENSOR, LARGE_TENSOR, LEFT_OUT_WEIGHT };
INTERNAL enum tensor null_tensor_at(const char *start, size_t size);
void memkit_null_mark_left_out(const char *start, size_t size);
/* Its whole pages go back to the system. It must have one. False, with nothing done, if refused. */
INTERNAL bool null_give_back_as_zeros(char *start, size_t size);
int memkit_null_is_zero(const char *start, size_t size);
