/* A signal can interrupt a call while it waits for the sandbox's answer, as it never would on a
 * disk. The call has then done nothing, so it is made again. No header declares these here. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>

extern char *getenv(const char *name);
extern const char *null_what_to_open(const char *path, int writes, char *buffer);

/* Each takes at most six integers or pointers, which pass in registers whatever their types. */
#define RETRYING(type, name, failure, first)                                                 \
    type retrying_##name(long, long, long, long, long, long) __asm__(#name);             \
    type retrying_##name(long a, long b, long c, long d, long e, long f) {               \
        static type (*real)(long, long, long, long, long, long);                         \
        if (!real) real = dlsym(RTLD_NEXT, #name);                                       \
        first;                                                                           \
        type result;                                                                     \
        do result = real(a, b, c, d, e, f);                                              \
        while (result == failure && errno == EINTR && getenv("MEMKIT_SANDBOX"));         \
        return result;                                                                   \
    }
#define CALL(name) RETRYING(int, name, -1, )
#define OPENING(name) RETRYING(void *, name, 0, )
/* These may open another file in a stand-in's place; see weight_files.c. */
#define REDIRECT(writes) char buffer[4096]; a = (long)null_what_to_open((char *)a, writes, buffer)
#define OPEN(name) RETRYING(int, name, -1, REDIRECT(b & 3))
#define FOPEN(name) RETRYING(void *, name, 0, REDIRECT(*(char *)b != 'r' || __builtin_strchr((char *)b, '+')))

OPEN(open) OPEN(open64) CALL(openat) CALL(openat64) CALL(creat) CALL(mkstemp) CALL(shm_open)
CALL(mkdir) CALL(mkdirat) CALL(rmdir) CALL(unlink) CALL(unlinkat) CALL(remove) CALL(shm_unlink)
CALL(link) CALL(linkat) CALL(symlink) CALL(symlinkat) CALL(truncate) CALL(truncate64) CALL(chdir)
CALL(chmod) CALL(fchmod) CALL(fchmodat) CALL(chown) CALL(fchown) CALL(lchown) CALL(fchownat)
CALL(utimensat) CALL(futimens) CALL(setxattr) CALL(lsetxattr) CALL(bind) CALL(listen)
CALL(sem_unlink) CALL(mkfifo)
FOPEN(fopen) FOPEN(fopen64) OPENING(opendir) OPENING(mkdtemp) OPENING(sem_open)
