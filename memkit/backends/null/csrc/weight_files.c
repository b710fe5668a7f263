/* Lets any loader read a stand-in for a file of weights, and map a file that is larger than RAM.
 *
 * A stand-in has the real file's name, but no loader can read it. Under a command on the null
 * device, opening it gives a file of the true size in its place: the header and the small tensors,
 * and otherwise a hole. integrations/weight_files.py writes stand-ins, and has their format. */
#define _GNU_SOURCE
#include "null.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MARK "memkit stand-in 1:"
#define NOTICE_BYTES 256

static bool may_hold_weights(const char *path) {
    const char *ending = path ? strrchr(path, '.') : NULL;
    return ending && (!strcmp(ending, ".safetensors") || !strcmp(ending, ".pth"));
}

static bool unpack(int stand_in, int whole) {
    uint64_t size, piece[2]; /* where it belongs, and its length */
    off_t at = NOTICE_BYTES + sizeof size;
    if (pread(stand_in, &size, sizeof size, NOTICE_BYTES) != sizeof size) return false;
    while (pread(stand_in, piece, sizeof piece, at) == sizeof piece) {
        if (!piece[1]) return !ftruncate(whole, size); /* the end */
        at += sizeof piece;
        lseek(whole, piece[0], SEEK_SET);
        if (syscall(SYS_sendfile, whole, stand_in, &at, piece[1]) != (long)piece[1]) break;
    }
    return false;
}

/* For retrying.c, which stands in front of `open`. `buffer` has room for PATH_MAX. */
INTERNAL const char *null_what_to_open(const char *path, int writes, char *buffer) {
    if (writes || !may_hold_weights(path)) return path;
    const char *job = getenv("MEMKIT_STAND_INS") ? getenv("MEMKIT_JOB") : NULL;
    struct stat status;
    int error = errno, file = -1;
    if (job && !stat(path, &status) && S_ISREG(status.st_mode))
        file = openat(AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    char start[sizeof MARK] = "";
    if (file >= 0 && pread(file, start, sizeof start - 1, 0) > 0 && !strcmp(start, MARK)) {
        snprintf(buffer, PATH_MAX, "%s/unpacked-%lx-%lx-%lx.%lx", job, (long)status.st_dev,
                 (long)status.st_ino, (long)status.st_mtim.tv_sec, (long)status.st_mtim.tv_nsec);
        if (access(buffer, F_OK)) { /* whole or not at all, since each rank does this */
            char staged[PATH_MAX];
            snprintf(staged, sizeof staged, "%s/unpacking-XXXXXX", job);
            int whole = mkostemp(staged, O_CLOEXEC);
            if (unpack(file, whole)) (void)!link(staged, buffer);
            close(whole), unlink(staged);
        }
        if (!access(buffer, F_OK)) path = buffer, null_note(NOTE_STAND_IN_FILE, "open");
    }
    if (file >= 0) close(file);
    errno = error;
    return path;
}

/* Linux refuses a private mapping that is larger than its RAM, unless it need not reserve any. */
void *mmap64(void *at, size_t size, int protection, int flags, int file, off64_t offset) {
    if ((flags & MAP_TYPE) == MAP_PRIVATE && !(flags & MAP_ANONYMOUS)) flags |= MAP_NORESERVE;
    return (void *)syscall(SYS_mmap, at, size, protection, flags, file, offset);
}
void *mmap(void *at, size_t size, int protection, int flags, int file, off_t offset)
    __attribute__((alias("mmap64")));
