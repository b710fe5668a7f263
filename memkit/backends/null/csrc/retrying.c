/* A signal can interrupt a call while it waits for the sandbox's answer, as it never would on a
 * disk. The call has then done nothing, so it is made again. No header declares these here. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>

extern char *getenv(const char *name);

/* Each takes at most six integers or pointers, which pass in registers whatever their types. */
#define RETRYING(type, name, failure)                                                    \
    type retrying_##name(long, long, long, long, long, long) __asm__(#name);             \
    type retrying_##name(long a, long b, long c, long d, long e, long f) {               \
        static type (*real)(long, long, long, long, long, long);                         \
        if (!real) real = dlsym(RTLD_NEXT, #name);                                       \
        type result;                                                                     \
        do result = real(a, b, c, d, e, f);                                              \
        while (result == failure && errno == EINTR && getenv("MEMKIT_SANDBOX"));         \
        return result;                                                                   \
    }
#define CALL(name) RETRYING(int, name, -1)
#define OPENING(name) RETRYING(void *, name, 0)

CALL(open) CALL(open64) CALL(openat) CALL(openat64) CALL(creat) CALL(mkstemp) CALL(shm_open)
CALL(mkdir) CALL(mkdirat) CALL(rmdir) CALL(unlink) CALL(unlinkat) CALL(remove) CALL(shm_unlink)
CALL(link) CALL(linkat) CALL(symlink) CALL(symlinkat) CALL(truncate) CALL(truncate64) CALL(chdir)
CALL(chmod) CALL(fchmod) CALL(fchmodat) CALL(chown) CALL(fchown) CALL(lchown) CALL(fchownat)
CALL(utimensat) CALL(futimens) CALL(setxattr) CALL(lsetxattr) CALL(bind) CALL(listen)
CALL(sem_unlink) CALL(mkfifo)
OPENING(fopen) OPENING(fopen64) OPENING(opendir) OPENING(mkdtemp) OPENING(sem_open)
