/* Which device bytes hold real values.
 *
 * This is kept by address rather than by tensor storage because naming a storage from Python adds
 * a reference to it, and autograd reuses a gradient's memory only when it holds the last one. */
#define _GNU_SOURCE
#include "null.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Known bytes are host RAM. Past the budget only scalars and the like are still kept. */
#define BUDGET ((size_t)256 << 20)
#define ALWAYS_KEPT ((size_t)4096)

/* An UNKNOWN range is kept only for its recipe: a number of values/recipes.py. */
struct range { uintptr_t start, end; int certainty; int64_t recipe; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct range *ranges; /* sorted and disjoint; a gap is UNKNOWN */
static size_t range_count, range_capacity, known_bytes;
static bool any_exact;
size_t memkit_null_foreign_launches;

/* The index of the first range that ends above the address. */
static size_t first_reaching(uintptr_t address) {
    size_t low = 0, high = range_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ranges[middle].end <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

static void return_pages(uintptr_t start, uintptr_t end) {
    uintptr_t mask = getpagesize() - 1;
    start = (start + mask) & ~mask;
    end &= ~mask;
    if (start < end) madvise((void *)start, end - start, MADV_DONTNEED);
}

static void replace(size_t first, size_t last, const struct range *with, size_t count) {
    if (range_count + count > range_capacity) {
        range_capacity = 2 * range_capacity + 256;
        if (!(ranges = realloc(ranges, range_capacity * sizeof *ranges))) abort();
    }
    memmove(ranges + first + count, ranges + last, (range_count - last) * sizeof *ranges);
    memcpy(ranges + first, with, count * sizeof *ranges);
    range_count += count - (last - first);
}

/* The lowest certainty of any byte in the range. */
int memkit_null_certainty(const void *address, size_t size) {
    uintptr_t at = (uintptr_t)address, end = at + size;
    int certainty = EXACT;
    pthread_mutex_lock(&lock);
    for (size_t i = first_reaching(at); at < end && i < range_count && ranges[i].start <= at; i++) {
        if (ranges[i].certainty < certainty) certainty = ranges[i].certainty;
        at = ranges[i].end;
    }
    pthread_mutex_unlock(&lock);
    return at < end ? UNKNOWN : certainty;
}

int memkit_null_is_in_a_range(const void *address) {
    pthread_mutex_lock(&lock);
    size_t i = first_reaching((uintptr_t)address);
    bool found = i < range_count && ranges[i].start <= (uintptr_t)address;
    pthread_mutex_unlock(&lock);
    return found;
}

/* 0 unless one recipe covers all of the range. */
int64_t memkit_null_recipe(const void *address, size_t size) {
    uintptr_t start = (uintptr_t)address;
    pthread_mutex_lock(&lock);
    size_t i = first_reaching(start);
    bool covers = size && i < range_count && ranges[i].start <= start && start + size <= ranges[i].end;
    int64_t recipe = covers ? ranges[i].recipe : 0;
    pthread_mutex_unlock(&lock);
    return recipe;
}

/* Gives how many there are, which may be more than there is room for. */
size_t memkit_null_live_recipes(int64_t *out, size_t room) {
    size_t count = 0;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < range_count; i++)
        if (ranges[i].recipe && count++ < room) out[count - 1] = ranges[i].recipe;
    pthread_mutex_unlock(&lock);
    return count;
}

static void set_range(const void *address, size_t size, int certainty, int64_t recipe) {
    if (!size || !null_is_device(address)) return;
    uintptr_t start = (uintptr_t)address, end = start + size;
    struct range pieces[3];
    size_t count = 0;
    pthread_mutex_lock(&lock);
    size_t first = first_reaching(start), last = first;
    for (; last < range_count && ranges[last].start < end; last++) {
        uintptr_t from = ranges[last].start > start ? ranges[last].start : start;
        uintptr_t to = ranges[last].end < end ? ranges[last].end : end;
        if (ranges[last].recipe) continue;
        known_bytes -= to - from;
        if (certainty == UNKNOWN) return_pages(from, to);
    }
    if (first < last && ranges[first].start < start)
        pieces[count++] = (struct range){ranges[first].start, start, ranges[first].certainty,
                                         ranges[first].recipe};
    if (certainty != UNKNOWN || recipe) pieces[count++] = (struct range){start, end, certainty, recipe};
    if (certainty != UNKNOWN) {
        known_bytes += size;
        any_exact |= certainty == EXACT;
    }
    if (first < last && ranges[last - 1].end > end)
        pieces[count++] = (struct range){end, ranges[last - 1].end, ranges[last - 1].certainty,
                                         ranges[last - 1].recipe};
    if (count || first < last) replace(first, last, pieces, count);
    pthread_mutex_unlock(&lock);
}

void memkit_null_set_certainty(const void *address, size_t size, int certainty) {
    set_range(address, size, certainty, 0);
}

/* So that an optimizer's new state takes no RAM. */
void memkit_null_set_zero(char *address, size_t size) {
    bool has_a_whole_page = size >= 2 * (size_t)getpagesize();
    if (!has_a_whole_page || !null_give_back_as_zeros(address, size)) memset(address, 0, size);
    set_range(address, size, EXACT, 0);
}

void memkit_null_set_recipe(const void *address, size_t size, int64_t recipe) {
    set_range(address, size, UNKNOWN, recipe);
}

int memkit_null_has_room(size_t size) {
    return size <= ALWAYS_KEPT || known_bytes + size <= BUDGET;
}

void null_mark_all_made_up(void) {
    pthread_mutex_lock(&lock);
    memkit_null_foreign_launches++;
    for (size_t i = 0; any_exact && i < range_count; i++)
        if (ranges[i].certainty == EXACT) ranges[i].certainty = MADE_UP;
    any_exact = false;
    pthread_mutex_unlock(&lock);
}
