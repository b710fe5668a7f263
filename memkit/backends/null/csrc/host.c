/* Counts the host memory that tensors would take in a real run, touched or not.
 *
 * This stands in front of torch's CPU allocator. torch has no counter there, and tells its profiler
 * only while that is on. */
#define _GNU_SOURCE
#include "null.h"
#include <dlfcn.h>
#include <pthread.h>

#define ALLOCATE_SYMBOL "_ZN3c109alloc_cpuEm"
#define FREE_SYMBOL "_ZN3c108free_cpuEPv"
void *allocate_for_torch(size_t size) __asm__(ALLOCATE_SYMBOL);
void free_for_torch(void *start) __asm__(FREE_SYMBOL);

struct block { char *start; size_t size; bool is_counted, is_left_out; struct block *next; };

/* By address. Large blocks share the last list, so that an address inside one can be found. */
#define LISTS 65536
static struct block *lists[LISTS + 1];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
size_t memkit_null_held_on_host;
#define held memkit_null_held_on_host
size_t memkit_null_peak_host;
/* What the value layer computes on the CPU, a real run would not. It calls operators, whose CPU
 * tensors are real, and those call it again; so each call remembers how many were running. */
#define DEEPEST 64
static __thread unsigned own_work_depth;
static __thread int operators_around[DEEPEST];

void memkit_null_enter_own_work(int change) {
    own_work_depth += change;
    if (change > 0) operators_around[own_work_depth % DEEPEST] = null_running_operators();
}

static bool is_own_work(void) {
    return own_work_depth && operators_around[own_work_depth % DEEPEST] == null_running_operators();
}

void memkit_null_restart_host_peak(void) { memkit_null_peak_host = held; }

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }
/* Data loaders fork while other threads allocate. */
__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(take_lock, drop_lock, drop_lock);
}

static struct block **list_of(void *start) { return &lists[((uintptr_t)start >> 6) % LISTS]; }

static void count(int64_t change) {
    if ((held += change) > memkit_null_peak_host) memkit_null_peak_host = held;
}

void memkit_null_count_host(int64_t change) {
    take_lock();
    count(change);
    drop_lock();
}

static void *original(const char *symbol) {
    return dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), symbol);
}

void *allocate_for_torch(size_t size) {
    static void *(*allocate)(size_t);
    if (!allocate) allocate = original(ALLOCATE_SYMBOL);
    char *start = allocate(size);
    struct block *block = start ? malloc(sizeof *block) : NULL;
    if (!block) return start;
    struct block **list = size < LARGE_BUFFER ? list_of(start) : &lists[LISTS];
    take_lock();
    *block = (struct block){start, size, !is_own_work(), false, *list};
    *list = block;
    if (block->is_counted) count(size);
    drop_lock();
    return start;
}

static bool remove_from(struct block **list, void *start) {
    while (*list && (*list)->start != start) list = &(*list)->next;
    struct block *block = *list;
    if (!block) return false;
    *list = block->next;
    if (block->is_counted) count(-(int64_t)block->size);
    free(block);
    return true;
}

void free_for_torch(void *start) {
    static void (*release)(void *);
    if (!release) release = original(FREE_SYMBOL);
    take_lock();
    if (start && !remove_from(list_of(start), start)) remove_from(&lists[LISTS], start);
    drop_lock();
    release(start);
}

static struct block *large_block_at(const char *start, size_t size) {
    struct block *block = lists[LISTS];
    while (block && !(block->start <= start && start + size <= block->start + block->size))
        block = block->next;
    return block;
}

enum tensor null_tensor_at(const char *start, size_t size) {
    take_lock();
    const struct block *block = large_block_at(start, size);
    enum tensor found = !block ? NO_LARGE_TENSOR : block->is_left_out ? LEFT_OUT_WEIGHT : LARGE_TENSOR;
    drop_lock();
    return found;
}

/* Its zeros stand for values that are not known, unlike those that a script has asked for. */
void memkit_null_mark_left_out(const char *start, size_t size) {
    take_lock();
    struct block *block = large_block_at(start, size);
    if (block) block->is_left_out = true;
    drop_lock();
}
