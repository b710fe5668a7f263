/* Large host buffers that hold only zeros, as weights do that were never read or initialised.
 *
 * Memory that nothing has touched takes no RAM, and nor does a hole in a file. These functions
 * recognise such memory and make it, without touching it. */
#define _GNU_SOURCE
#include "null.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* In /proc/self/pagemap: the page is in RAM, or in swap. */
#define WAS_TOUCHED ((uint64_t)3 << 62)

static bool reads_as_zero(const char *start, size_t size) {
    return !size || (!start[0] && !memcmp(start, start + 1, size - 1));
}

static bool is_hole(const char *path, off_t offset, size_t size) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    off_t data = lseek(file, offset, SEEK_DATA);
    bool found = data < 0 ? errno == ENXIO : data >= offset + (off_t)size;
    close(file);
    return found;
}

static bool is_in_job_folder(const char *path) {
    const char *folder = getenv("MEMKIT_JOB");
    return folder && !strncmp(path, folder, strlen(folder));
}

/* Whether a page in this range would be all zeros, if it were touched for the first time. */
static bool starts_out_as_zero(const char *start, size_t size, bool must_be_left_out) {
    enum tensor tensor = null_tensor_at(start, size);
    if (tensor) return tensor == LEFT_OUT_WEIGHT || !must_be_left_out;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return false;
    char *line = NULL;
    size_t capacity;
    bool found = false;
    while (getline(&line, &capacity, maps) > 0) {
        char *rest, access[5];
        uintptr_t from = strtoull(line, &rest, 16), to = strtoull(rest + 1, &rest, 16);
        if (to <= (uintptr_t)start) continue;
        unsigned long long offset, inode;
        int path;
        rest[strcspn(rest, "\n")] = 0;
        if (from <= (uintptr_t)start && (uintptr_t)start + size <= to &&
            sscanf(rest, " %4s %llx %*s %llu %n", access, &offset, &inode, &path) == 3 &&
            (!must_be_left_out || is_in_job_folder(rest + path))) /* as stand-ins of files are */
            found = inode ? is_hole(rest + path, offset + ((uintptr_t)start - from), size)
                          : access[3] == 'p';
        break;
    }
    free(line);
    fclose(maps);
    return found;
}

static bool touched_pages_are_zero(const char *start, size_t size) {
    size_t page = getpagesize();
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    bool is_zero = pagemap >= 0;
    for (const char *at = start; is_zero && at < start + size;) {
        uint64_t entries[1024];
        ssize_t got = pread(pagemap, entries, sizeof entries, (uintptr_t)at / page * sizeof *entries);
        is_zero = got > 0;
        for (size_t i = 0; is_zero && i < got / sizeof *entries && at < start + size; i++, at += page)
            is_zero = !(entries[i] & WAS_TOUCHED) || reads_as_zero(at, page);
    }
    if (pagemap >= 0) close(pagemap);
    return is_zero;
}

struct pages { char *start; size_t size, before, after; };

static struct pages whole_pages(const char *start, size_t size) {
    size_t page = getpagesize(), before = -(uintptr_t)start % page, after = (size - before) % page;
    return (struct pages){(char *)start + before, size - before - after, before, after};
}

/* False also for what is small, and wherever only reading all of it could tell. */
static bool is_zero(const char *start, size_t size, bool must_be_left_out) {
    if (size < LARGE_BUFFER) return false;
    int error = errno;
    struct pages inner = whole_pages(start, size);
    bool found = reads_as_zero(start, inner.before) &&
                 reads_as_zero(inner.start + inner.size, inner.after) &&
                 starts_out_as_zero(inner.start, inner.size, must_be_left_out) &&
                 touched_pages_are_zero(inner.start, inner.size);
    errno = error;
    return found;
}

int memkit_null_is_zero(const char *start, size_t size) { return is_zero(start, size, false); }
int memkit_null_is_left_out(const char *start, size_t size) { return is_zero(start, size, true); }

bool null_give_back_as_zeros(char *start, size_t size) {
    struct pages inner = whole_pages(start, size);
    if (madvise(inner.start, inner.size, MADV_DONTNEED)) return false;
    memset(start, 0, inner.before);
    memset(inner.start + inner.size, 0, inner.after);
    return true;
}

/* False, with nothing done, unless it is in a large tensor. */
int memkit_null_make_zero(char *start, size_t size) {
    return size >= LARGE_BUFFER && null_tensor_at(start, size) && null_give_back_as_zeros(start, size);
}
