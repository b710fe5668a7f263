/* cuDNN's graph interface, through which torch runs convolutions and attention.
 *
 * cuDNN can choose engines and size their workspaces for a card that is only described to it
 * ("deviceless ahead-of-time compilation" in its manual). So it gets that description in place of
 * the handle, which only a real driver could give. Where that does not work, every graph has one
 * made-up engine with no workspace, and the run has a caveat. */
#include "real_cudnn.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

typedef cudnnBackendDescriptor_t descriptor;

void *null_find_in_cudnn(const char *name) {
    char file[32];
    snprintf(file, sizeof file, "libcudnn.so.%d", CUDNN_MAJOR);
    void *library = dlopen(file, RTLD_LAZY);
    void *function = library ? dlsym(library, name) : NULL;
    if (!function) {
        fprintf(stderr, "memkit: %s was not found in %s\n", name, file);
        abort();
    }
    return function;
}

/* NVIDIA's headers do not list these keys; they are those of a description that cuDNN writes. The
 * clock rates and the bus are an A100's, as an H100's own moved none of 78 workspaces. */
static descriptor describe_card(void) {
    const struct profile *p = null_profile();
    char json[1024];
    int length = snprintf(
        json, sizeof json,
        "{\"deviceName\":\"%s\",\"deviceVer\":%d,\"driverVer\":%d,\"totalGlobalMem\":%zu,"
        "\"l2CacheSize\":%zu,\"multiProcessorCount\":%d,\"maxThreadsPerSM\":%d,\"maxCtasPerSM\":%d,"
        "\"maxSharedMemoryPerBlockOptin\":%zu,\"reservedSharedMemoryPerBlock\":%zu,"
        "\"maxSharedMemoryPerBlock\":49152,\"oversizedSharedMemoryPerBlock\":0,"
        "\"maxRegistersPerSM\":65536,\"regsPerBlock\":65536,\"warpSize\":32,"
        "\"maxThreadsPerBlock\":1024,\"maxBlockSize\":[1024,1024,64],"
        "\"maxGridSize\":[2147483647,65535,65535],\"supportCoopLaunch\":1,"
        "\"smClockRateKHz\":1410000,\"memClockRateKHz\":1593000,\"memoryBusWidth\":5120,"
        "\"cudaDeviceId\":0,\"pciDeviceId\":0,\"isTccDriver\":0}",
        p->name, p->capability * 10, CUDART_VERSION, p->memory, p->l2_cache, p->multiprocessors,
        p->threads_per_multiprocessor, p->blocks_per_multiprocessor, p->shared_per_block,
        p->shared_per_multiprocessor - p->shared_per_block);
    descriptor made;
    bool refused =
        REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &made) ||
        REAL(cudnnBackendSetAttribute)(made, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                       CUDNN_TYPE_CHAR, length, json) ||
        REAL(cudnnBackendFinalize)(made);
    return refused ? NULL : made;
}

static descriptor card; /* NULL if engines are made up */
static bool (*passes_trial)(size_t version);

/* The function is asked once, before cuDNN's first use. See cudnn_trial.py. */
void memkit_null_set_cudnn_trial(bool (*function)(size_t)) { passes_trial = function; }

static void choose_cudnn(void) {
    if (!passes_trial || passes_trial(REAL(cudnnGetVersion)())) card = describe_card();
}

int memkit_null_has_real_engines(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_cudnn);
    return card != NULL;
}

/* Stands in for an execution plan. Building a real one can take seconds to compile its kernels,
 * and its engine's configuration knows the workspace already. */
struct plan {
    descriptor config; /* torch keeps it for as long as the plan */
    descriptor built;
    int64_t workspace;
};

/* A plan's descriptor is its address plus one, and cuDNN's own are even. */
static struct plan *as_plan(descriptor any) {
    return (uintptr_t)any & 1 ? (struct plan *)((char *)any - 1) : NULL;
}

static cudnnStatus_t set_card(descriptor target, cudnnBackendAttributeName_t name) {
    return REAL(cudnnBackendSetAttribute)(target, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &card);
}

static cudnnStatus_t build(struct plan *plan) {
    if (plan->built) return CUDNN_STATUS_SUCCESS;
    descriptor made;
    cudnnStatus_t error =
        REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &made);
    if (error) return error;
    error = set_card(made, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
    if (!error)
        error = REAL(cudnnBackendSetAttribute)(made, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
                                               CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &plan->config);
    if (!error) error = REAL(cudnnBackendFinalize)(made);
    if (error) REAL(cudnnBackendDestroyDescriptor)(made);
    else plan->built = made;
    return error;
}

/* With cudnn.benchmark, torch times several plans on one pack of tensors. Here they all take as
 * long, so the first wins, which is the choice of cuDNN's heuristics. */
static __thread struct { descriptor tensors, plan; int64_t workspace; } first_run;

static void note_candidate(descriptor plan, descriptor tensors) {
    int64_t workspace = as_plan(plan)->workspace;
    if (tensors != first_run.tensors) {
        first_run.tensors = tensors, first_run.plan = plan, first_run.workspace = workspace;
    } else if (plan != first_run.plan) {
        null_note_sizes(NOTE_TIMED_ENGINE, "cudnnBackendExecute", first_run.workspace, workspace);
    }
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, descriptor *out) {
    if (!memkit_null_has_real_engines()) return null_new_handle(out);
    if (type == CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR) first_run.tensors = NULL;
    if (type != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
        return REAL(cudnnBackendCreateDescriptor)(type, out);
    char *plan = calloc(1, sizeof(struct plan));
    if (!plan) return CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED;
    return *out = plan + 1, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(descriptor target) {
    if (!card) return CUDNN_STATUS_SUCCESS;
    struct plan *plan = as_plan(target);
    if (!plan) return REAL(cudnnBackendDestroyDescriptor)(target);
    if (plan->built) REAL(cudnnBackendDestroyDescriptor)(plan->built);
    free(plan);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(descriptor target, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    if (!card || type == CUDNN_TYPE_HANDLE) return CUDNN_STATUS_SUCCESS;
    struct plan *plan = as_plan(target);
    if (plan) {
        if (name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) plan->config = *(descriptor *)values;
        return CUDNN_STATUS_SUCCESS;
    }
    cudnnStatus_t error = CUDNN_STATUS_SUCCESS;
    if (name == CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
        error = set_card(target, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
    if (name == CUDNN_ATTR_ENGINE_OPERATION_GRAPH)
        error = set_card(target, CUDNN_ATTR_ENGINE_DEVICEPROP);
    return error ? error : REAL(cudnnBackendSetAttribute)(target, name, type, count, values);
}

cudnnStatus_t cudnnBackendFinalize(descriptor target) {
    if (!card) return CUDNN_STATUS_SUCCESS;
    struct plan *plan = as_plan(target);
    if (!plan) return REAL(cudnnBackendFinalize)(target);
    int64_t count;
    cudnnStatus_t error = REAL(cudnnBackendGetAttribute)(
        plan->config, CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &count,
        &plan->workspace);
    if (!error) null_count_workspace(plan->workspace);
    return error;
}

/* Every graph has one engine, with no notes, no knobs and no workspace. */
static cudnnStatus_t make_up_attribute(cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t *count, void *out) {
    bool none = type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE ||
                name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
    if (count) *count = none ? 0 : 1;
    if (none || !out || wanted < 1) return CUDNN_STATUS_SUCCESS;
    if (type == CUDNN_TYPE_INT32) *(int32_t *)out = 0;
    if (type == CUDNN_TYPE_INT64)
        *(int64_t *)out = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT ? 1 : 0;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(descriptor const source, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t *count, void *out) {
    if (!card) return make_up_attribute(name, type, wanted, count, out);
    struct plan *plan = as_plan(source);
    if (!plan) return REAL(cudnnBackendGetAttribute)(source, name, type, wanted, count, out);
    if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
        if (count) *count = 1;
        if (out && wanted > 0) *(int64_t *)out = plan->workspace;
        return CUDNN_STATUS_SUCCESS;
    }
    cudnnStatus_t error = build(plan); /* rare: torch reads the JSON of some plans */
    if (error) return error;
    return REAL(cudnnBackendGetAttribute)(plan->built, name, type, wanted, count, out);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, descriptor plan, descriptor tensors) {
    if (card) note_candidate(plan, tensors);
    else null_note(NOTE_WORKSPACE, __func__);
    return null_launch();
}
