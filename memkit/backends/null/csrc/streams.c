/* When events end, and who waits for whom.
 *
 * A block that another stream has used is reused only once an event on that stream has ended. The
 * host usually runs ahead of the card, so here an event ends as late as it can: when the host waits
 * for it or for later work, or when CUDA's queue of launches is full. */
#define _GNU_SOURCE
#include "null.h"
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>

enum { QUEUE = 1024 }; /* launches; the host blocks at the next */

/* An event's handle is the address of this. It is a multiple of 64, as every handle is. */
struct event { uint64_t number, place, launches, asked_at; };

static uint64_t launches, recorded, ended, events_made;
static __thread bool is_block_pending;
extern size_t memkit_null_blocks_seen;
/* What torch took of the card while a freed block was waiting for an event. */
size_t memkit_null_taken_while_pending;

#define NEXT(counter) __atomic_add_fetch(&(counter), 1, __ATOMIC_RELAXED)

void null_count_launch(void) { NEXT(launches); }
void null_end_allocation(void) { is_block_pending = false; }

void null_count_taken(size_t size) {
    if (is_block_pending) memkit_null_taken_while_pending += size;
}

/* The lines are those of backends/csrc/operator_log.cpp. probes/work/waits.py reads them. */
static void (*add_line)(const char *);
void memkit_null_log_waits(void (*function)(const char *)) { add_line = function; }

/* CUDA has three names for the default stream. */
void memkit_null_log_line(const char *name, uintptr_t stream, long first, long second) {
    void (*add)(const char *) = add_line;
    if (!add) return;
    char line[160];
    snprintf(line, sizeof line, "[\"null::%s\",\"\",[%ld,%ld],[],[],false,%zu]", name, first,
             second, stream > 2 ? stream : 0);
    add(line);
}

static void log_line(const char *name, cudaStream_t stream, const struct event *event) {
    memkit_null_log_line(name, (uintptr_t)stream, event ? event->number : 0, 0);
}

cudaError_t cudaEventCreate(cudaEvent_t *out) {
    struct event *event = aligned_alloc(64, 64);
    if (!event) abort();
    *event = (struct event){.number = NEXT(events_made)};
    return *out = (cudaEvent_t)event, cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) { return cudaEventCreate(out); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }
/* The driver's events are the runtime's. */
int cuEventCreate(cudaEvent_t *out) { return cudaEventCreate(out); }
int cuEventDestroy_v2(cudaEvent_t event) { return cudaEventDestroy(event); }

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
    struct event *event = (struct event *)handle;
    event->place = NEXT(recorded), event->launches = launches, event->asked_at = UINT64_MAX;
    null_capture_event(handle, stream);
    log_line("record", stream, event);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    null_capture_waiter(stream, event);
    log_line("stream_waits", stream, (struct event *)event);
    return cudaSuccess;
}

void memkit_null_end_events(void) { ended = recorded; }

int memkit_null_has_ended(const struct event *event) {
    return event->place <= ended || launches - event->launches > QUEUE;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
    const struct event *event = (struct event *)handle;
    if (event->place > ended) ended = event->place;
    log_line("host_waits_for_event", NULL, event);
    return cudaSuccess;
}

/* What other streams were given before is taken to be over by then too. */
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    log_line("host_waits_for_stream", stream, NULL);
    return memkit_null_end_events(), cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    log_line("host_waits", NULL, NULL);
    return memkit_null_end_events(), cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return memkit_null_end_events(), cudaSuccess; }

enum asker { PROGRAM, CARDS_ALLOCATOR, PINNED_ALLOCATOR };

static enum asker asker_at(const void *address) {
    static __thread struct { const void *address; enum asker asker; } last;
    if (address == last.address) return last.asker;
    Dl_info found;
    const char *file = dladdr(address, &found) ? found.dli_fname : "";
    last.address = address;
    return last.asker = strstr(file, "libc10_cuda")     ? CARDS_ALLOCATOR
                        : strstr(file, "libtorch_cuda") ? PINNED_ALLOCATOR
                                                        : PROGRAM;
}

/* A program that polls goes on until the event has ended, so that is a wait. torch.Event polls
 * from the allocator's library, and is known by asking twice with no allocation between. */
cudaError_t cudaEventQuery(cudaEvent_t handle) {
    struct event *event = (struct event *)handle;
    if (memkit_null_has_ended(event)) return cudaSuccess;
    enum asker asker = asker_at(__builtin_return_address(0));
    if (asker == PINNED_ALLOCATOR) return cudaSuccess; /* its threads would make runs differ */
    if (asker == CARDS_ALLOCATOR && event->asked_at != memkit_null_blocks_seen) {
        event->asked_at = memkit_null_blocks_seen, is_block_pending = true;
        return cudaErrorNotReady;
    }
    return ended = event->place, cudaSuccess;
}

/* Positive, because autotuners divide by it. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    return *milliseconds = 1, cudaSuccess;
}
