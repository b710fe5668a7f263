/* Keeps a Python under a command measured, after a script has done `export PYTHONPATH=...`.
 * This runs before Python reads its variables. worker/bootstrap.py does the like for the loader's. */
#define _GNU_SOURCE
#include "null.h"
#include <stdio.h>

__attribute__((constructor)) static void stay_on_the_python_path(void) {
    const char *kept = getenv("MEMKIT_KEEP_ON_PYTHONPATH"), *path = getenv("PYTHONPATH");
    if (!kept || (path && !strncmp(path, kept, strlen(kept)))) return;
    char *both;
    if (asprintf(&both, path && *path ? "%s:%s" : "%s", kept, path) < 0) return;
    setenv("PYTHONPATH", both, 1);
    free(both);
}
