/* Helps a command along in its sandbox (sandbox/). No file's safety rests
 * on this, since a program need not go through the C library. */
#define _GNU_SOURCE
#include "null.h"
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_in_sandbox;

/* What these start runs on another host or outside the sandbox, with real GPUs and real files. */
static const char *const REMOTE[] = {"ssh",    "rsh",    "pdsh", "clush", "srun",
                                     "sbatch", "salloc", "qsub", "bsub",  "qrsh"};

static void refuse_to_reach_out(const char *folder) {
    /* The file that was executed. For a script, argv[0] would be its interpreter. */
    const char *path = (const char *)getauxval(AT_EXECFN), *name = path ? basename(path) : "";
    for (size_t i = 0; i < sizeof REMOTE / sizeof *REMOTE; i++) {
        if (strcmp(name, REMOTE[i])) continue;
        char note[PATH_MAX];
        snprintf(note, sizeof note, "%s/remote-%s", folder, name); /* read by common/job_folder.py */
        close(open(note, O_WRONLY | O_CREAT, 0600));
        fprintf(stderr, "memkit: %s was not run, since it would reach another host\n", name);
        _exit(255);
    }
}

__attribute__((constructor)) static void look_for_the_sandbox(void) {
    const char *folder = getenv("MEMKIT_SANDBOX");
    if ((is_in_sandbox = folder)) refuse_to_reach_out(folder);
}

/* An overlay cannot rename a folder that it has not made, and each tree is a mount of its own.
 * Both give EXDEV where the real disk would not, and mv knows what to do then. */

static void spell_out(char *out, int folder, const char *path) {
    if (path[0] == '/' || folder == AT_FDCWD) snprintf(out, PATH_MAX, "%s", path);
    else snprintf(out, PATH_MAX, "/proc/%d/fd/%d/%s", getpid(), folder, path);
}

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    int result = TEMP_FAILURE_RETRY(syscall(SYS_renameat2, from_folder, from, to_folder, to, flags));
    if (!result || errno != EXDEV || flags || !is_in_sandbox) return result;
    char source[PATH_MAX], target[PATH_MAX];
    spell_out(source, from_folder, from);
    spell_out(target, to_folder, to);
    /* With no variables, or mv would come by here again. */
    char *words[] = {"mv", "-fT", "--", source, target, NULL}, *variables[] = {NULL};
    pid_t mover;
    int status = 1;
    if (!posix_spawnp(&mover, "mv", NULL, NULL, words, variables))
        while (waitpid(mover, &status, 0) < 0 && errno == EINTR) continue;
    return status ? (errno = access(target, F_OK) ? EXDEV : ENOTEMPTY, -1) : 0;
}

int renameat(int from_folder, const char *from, int to_folder, const char *to) {
    return renameat2(from_folder, from, to_folder, to, 0);
}

int rename(const char *from, const char *to) { return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0); }

/* Zeros are written as a hole. The file reads the same, and takes neither disk nor time. */

static bool leave_a_hole(int file, const void *data, size_t size) {
    if (size < LARGE_BUFFER || !is_in_sandbox) return false;
    struct stat status;
    if (fstat(file, &status) || !S_ISREG(status.st_mode) || fcntl(file, F_GETFL) & O_APPEND ||
        !memkit_null_is_zero(data, size))
        return false;
    off_t start = lseek(file, 0, SEEK_CUR), end = start + size;
    if (start < status.st_size && fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, size))
        return false;
    return (end <= status.st_size || !ftruncate(file, end)) && lseek(file, end, SEEK_SET) == end;
}

/* glibc's own function, by its other name. */
extern ssize_t __write(int file, const void *data, size_t size);

ssize_t write(int file, const void *data, size_t size) {
    return leave_a_hole(file, data, size) ? (ssize_t)size : __write(file, data, size);
}

/* C++ streams write their buffer and a large block in one call, and go on after a short write. */
ssize_t writev(int file, const struct iovec *parts, int count) {
    if (count == 2 && is_in_sandbox && memkit_null_is_zero(parts[1].iov_base, parts[1].iov_len)) {
        ssize_t first = __write(file, parts[0].iov_base, parts[0].iov_len);
        if (first != (ssize_t)parts[0].iov_len) return first;
        ssize_t second = write(file, parts[1].iov_base, parts[1].iov_len);
        return second < 0 ? (first ? first : -1) : first + second;
    }
    return syscall(SYS_writev, file, parts, count);
}

/* Python's shutil.copy goes through this, and would fill the holes. It goes on after a short copy. */
ssize_t sendfile64(int to, int from, off64_t *offset, size_t size) {
    struct stat source, target;
    if (is_in_sandbox && offset && !fstat(from, &source) && !fstat(to, &target) &&
        S_ISREG(source.st_mode) && S_ISREG(target.st_mode) && *offset < source.st_size &&
        lseek(to, 0, SEEK_CUR) == target.st_size) {
        off_t position = lseek(from, 0, SEEK_CUR), data = lseek(from, *offset, SEEK_DATA);
        if (data < 0) data = errno == ENXIO ? source.st_size : *offset;
        off_t hole = lseek(from, *offset, SEEK_HOLE);
        lseek(from, position, SEEK_SET);
        size_t empty = MIN((size_t)(data - *offset), size);
        if (empty && !ftruncate(to, target.st_size + empty)) {
            lseek(to, 0, SEEK_END);
            return *offset += empty, empty;
        }
        if (hole > *offset) size = MIN(size, (size_t)(hole - *offset));
    }
    return syscall(SYS_sendfile, to, from, offset, size);
}
