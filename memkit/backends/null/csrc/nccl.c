/* NCCL among the cards of one process, as DataParallel uses it. Nothing is sent.
 * Process groups never come here: distributed/collectives.py answers for them. */
#include "null.h"

int ncclCommInitAll(void **communicators, int count, const int *cards) {
    for (int i = 0; i < count; i++) null_new_handle(communicators + i);
    return 0;
}

int ncclCommDestroy(void) { return 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }
int ncclBcast(void) { return null_launch(); }
int ncclBroadcast(void) { return null_launch(); }
int ncclReduce(void) { return null_launch(); }
int ncclAllReduce(void) { return null_launch(); }
int ncclAllGather(void) { return null_launch(); }
int ncclReduceScatter(void) { return null_launch(); }
