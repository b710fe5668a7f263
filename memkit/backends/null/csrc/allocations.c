/* Follows the blocks that torch's caching allocator hands out and takes back.
 *
 * It reuses a block without telling CUDA, but it does tell the profiler, through
 * c10::reportMemoryUsageToProfiler. This stands in front of that function. */
#define _GNU_SOURCE
#include "null.h"
#include <dlfcn.h>

#define REPORT_SYMBOL "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
typedef void report_function(void *block, int64_t change, size_t allocated, size_t reserved,
                             uint64_t device);
report_function report_to_profiler __asm__(REPORT_SYMBOL);

/* Lets Python check that standing in front took effect. */
size_t memkit_null_blocks_seen;

/* The blocks handed out since Python last zeroed the length. That goes on counting when full. */
#define LOG_CAPACITY ((size_t)1 << 19)
const size_t memkit_null_log_capacity = LOG_CAPACITY;
size_t memkit_null_log_length;
void *memkit_null_log[LOG_CAPACITY];

static void log_allocation(void *block) {
    size_t index = __atomic_fetch_add(&memkit_null_log_length, 1, __ATOMIC_RELAXED);
    if (index < LOG_CAPACITY) memkit_null_log[index] = block;
}

void report_to_profiler(void *block, int64_t change, size_t allocated, size_t reserved,
                        uint64_t device) {
    static report_function *original;
    if (!original) original = dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), REPORT_SYMBOL);
    if (null_is_device(block)) {
        __atomic_add_fetch(&memkit_null_blocks_seen, 1, __ATOMIC_RELAXED);
        /* The next tensor in a freed block must not inherit the last one's value. */
        if (change < 0) memkit_null_set_certainty(block, -change, UNKNOWN);
        else log_allocation(block), null_end_allocation();
    }
    original(block, change, allocated, reserved, device);
}
