/* Keeps a Python under a command measured, after a script has done `export PYTHONPATH=...`.
 * This runs before Python reads its variables. worker/bootstrap.py does the like for the loader's. */
#define _GNU_SOURCE
#include "null.h"
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) static void stay_on_the_python_path(void) {
    const char *kept = getenv("MEMKIT_KEEP_ON_PYTHONPATH"), *path = getenv("PYTHONPATH");
    if (!kept || (path && !strncmp(path, kept, strlen(kept)))) return;
    char *both;
    if (asprintf(&both, path && *path ? "%s:%s" : "%s", kept, path) < 0) return;
    setenv("PYTHONPATH", both, 1);
    free(both);
}

/* For a process that uses the GPU and has not joined. common/job_folder.py reads the reason. */
void null_refuse_if_in_a_job(void) {
    const char *folder = getenv("MEMKIT_JOB");
    if (!folder) return;
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%s/refusal-%d", folder, getpid());
    FILE *file = fopen(name, "w");
    fprintf(file ? file : stderr,
            "%s used the GPU, but memkit could not join it. Start each Python without -I, -E and "
            "-S; a program that does not use torch cannot be measured", program_invocation_name);
    if (file) fclose(file);
    _exit(1);
}
