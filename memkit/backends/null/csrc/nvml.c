/* A stand-in for libnvidia-ml. torch counts devices with it, and needs it for expandable segments;
 * on a machine with a real driver it also keeps the real cards out of sight. */
#define _GNU_SOURCE
#include "null.h"
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };

static char handles[MOST_CARDS]; /* a card's is the address of its element */
static int index_of(const char *device) { return device - handles; }

/* As `describe_for_nvml` in runtime.py writes it. It is known before torch is imported. */
static struct profile card(void) {
    struct profile found = {0};
    const char *text = getenv("MEMKIT_NULL_CARD");
    if (text) sscanf(text, "%d %zu %127[^\n]", &found.capability, &found.memory, found.name);
    return found;
}

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = CUDA_VERSION, SUCCESS; }

/* NVML counts the cards that CUDA_VISIBLE_DEVICES hides too, so it reaches the highest named. */
int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = null_cards_in_node();
    for (const char *at = getenv("CUDA_VISIBLE_DEVICES"); at; at = strchr(at, ',')) {
        int card = atoi(at += *at == ',');
        if (card >= (int)*count) *count = card + 1;
    }
    return SUCCESS;
}

static int write_text(char *out, unsigned size, const char *format, int number) {
    return snprintf(out, size, format, number) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

/* The first series of drivers for this CUDA. */
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    return write_text(out, size, "%d.00.00", CUDA_VERSION >= 13000 ? 580 : 570);
}

int nvmlSystemGetCudaDriverVersion(int *version) { return nvmlSystemGetCudaDriverVersion_v2(version); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, char **device) {
    unsigned count;
    nvmlDeviceGetCount_v2(&count);
    return index < count && index < MOST_CARDS ? (*device = handles + index, SUCCESS) : INVALID_ARGUMENT;
}

/* These two name a card as device.c does, by its number in this process. */
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, char **device) {
    const char *number = strrchr(bus, ':');
    return *device = handles + null_card_of_node(number ? strtol(number + 1, NULL, 16) : 0), SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, char **device) {
    unsigned number = 0;
    sscanf(uuid + (strncmp(uuid, "GPU-", 4) ? 0 : 4), "%2x", &number);
    return *device = handles + null_card_of_node(number), SUCCESS;
}

int nvmlDeviceGetUUID(char *device, char *out, unsigned size) {
    return write_text(out, size, "GPU-%02x000000-0000-0000-0000-000000000000", index_of(device));
}

int nvmlDeviceGetIndex(char *device, unsigned *out) { return *out = index_of(device), SUCCESS; }

int nvmlDeviceGetName(char *device, char *out, unsigned size) {
    return snprintf(out, size, "%s", card().name) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetCudaComputeCapability(char *device, int *major, int *minor) {
    return *major = card().capability / 10, *minor = card().capability % 10, SUCCESS;
}

struct process { unsigned pid; unsigned long long used; unsigned instances[2]; };
enum { MOST_PROCESSES = 256 };

/* Those of this job that are alive. A function has no job's folder, and only one process. */
static unsigned list_processes(char *device, struct process *out) {
    const char *job = getenv("MEMKIT_JOB");
    if (!job) {
        size_t (*used)(int) = dlsym(RTLD_DEFAULT, "memkit_null_used");
        *out = (struct process){getpid(), used ? used(index_of(device)) : 0, {-1, -1}};
        return out->used > 0;
    }
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/" USAGE_PREFIX "*", job);
    glob_t found = {0};
    glob(pattern, GLOB_NOESCAPE, NULL, &found);
    unsigned count = 0;
    for (size_t i = 0; i < found.gl_pathc && count < MOST_PROCESSES; i++) {
        int pid = atoi(strrchr(found.gl_pathv[i], '-') + 1), file = open(found.gl_pathv[i], O_RDONLY);
        size_t used = 0;
        if (pread(file, &used, sizeof used, index_of(device) * sizeof used) > 0 && used && !kill(pid, 0))
            out[count++] = (struct process){pid, used, {-1, -1}};
        close(file);
    }
    globfree(&found);
    return count;
}

int nvmlDeviceGetComputeRunningProcesses_v3(char *device, unsigned *count, struct process *out) {
    struct process all[MOST_PROCESSES];
    unsigned room = *count;
    if ((*count = list_processes(device, all)) > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i] = all[i];
    return SUCCESS;
}

/* torch asks for its message on running out of memory, in which there are no others. */
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) {
    return *count = 0, SUCCESS;
}

struct memory { unsigned long long total, free, used; };

int nvmlDeviceGetMemoryInfo(char *device, struct memory *out) {
    struct process all[MOST_PROCESSES];
    *out = (struct memory){.total = card().memory};
    for (unsigned i = list_processes(device, all); i--;) out->used += all[i].used;
    if (out->used > out->total) out->used = out->total;
    return out->free = out->total - out->used, SUCCESS;
}

struct memory_v2 { unsigned version; unsigned long long total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo_v2(char *device, struct memory_v2 *out) {
    struct memory plain;
    nvmlDeviceGetMemoryInfo(device, &plain);
    return *out = (struct memory_v2){out->version, plain.total, 0, plain.free, plain.used}, SUCCESS;
}

/* Loggers read these beside the memory. The card is idle and cold. */
int nvmlDeviceGetUtilizationRates(char *device, unsigned out[2]) { return out[0] = out[1] = 0, SUCCESS; }
int nvmlDeviceGetTemperature(char *device, int sensor, unsigned *out) { return *out = 0, SUCCESS; }
int nvmlDeviceGetClockInfo(char *device, int clock, unsigned *out) { return *out = 0, SUCCESS; }
int nvmlDeviceGetPowerUsage(char *device, unsigned *out) { return *out = 0, SUCCESS; }
const char *nvmlErrorString(int error) { return "not supported by memkit's null device"; }

/* Success with the caller's zeroed record untouched: the card is in no fabric. */
int nvmlDeviceGetGpuFabricInfoV(void) { return SUCCESS; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
