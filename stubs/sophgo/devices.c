/* bmlib's devices and handles. */
#include <string.h>

#include "sophgo/tpu.h"

#ifdef OLDER_LAYOUT
#define VERSION "0.5.0"
#define VERSION_CODE 0x000500
#else
#define VERSION "0.5.1"
#define VERSION_CODE 0x000501
#endif

int BMRT_LOG_LEVEL_THRESHOLD;

const stub_kind_t HANDLE = {"device handle", STUB_HANDLE, false, NULL};

static void reset(stub_t *self) {
    (void)self;
    reset_queues();
    reset_weights();
}

STUB_DEFINE(stub, reset, NULL)

const char *_Z18_libsophon_versionv(void) { return VERSION; }

stub_object_t *get_object(stub_call_t *call, const stub_kind_t *kind, const void *pointer) {
    stub_object_t *object = stub_get(call, kind, (uintptr_t)pointer);
    if (!object) call->status = BAD_PARAM;
    return call->status ? NULL : object;
}

bool check_pointer(stub_call_t *call, const void *pointer, const char *name) {
    if (!pointer) {
        stub_violation(call, "invalid argument", "was given NULL for %s", name);
        call->status = BAD_PARAM;
    }
    return !call->status;
}

bm_status_t bm_dev_getcount(int *count) {
    STUB_CALL(&stub, call, " ");
    if (!check_pointer(&call, count, "count")) return call.status;
    *count = stub.devices;
    return call.status = stub.devices ? SUCCESS : FAILURE;
}

bm_status_t bm_dev_request(bm_handle_t *handle, int devid) {
    STUB_CALL(&stub, call, "device=%d", devid);
    if (!check_pointer(&call, handle, "handle")) return call.status;
    if (devid < 0 || devid >= stub.devices) return call.status = FAILURE;
    stub_object_t *object = stub_new(&call, &HANDLE, devid, 0);
    if (!object) return call.status = NO_MEMORY;
    *handle = as_pointer(object->address);
    stub_note(&call, "handle=%p", (void *)*handle);
    return SUCCESS;
}

void bm_dev_free(bm_handle_t handle) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    stub_object_t *object = stub_get_to_free(&call, &HANDLE, (uintptr_t)handle);
    if (!object) return;
    for (stub_object_t *each = NULL; (each = stub_next(&stub, each));)
        if (each->user == handle)
            stub_violation(&call, "wrong teardown order", "freed %s before %s",
                           stub_describe(object), stub_describe(each));
    stub_free(&call, object);
}

int bm_get_devid(bm_handle_t handle) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    const stub_object_t *object = get_object(&call, &HANDLE, handle);
    return object ? object->device : -1;
}

static const stub_object_t *begin_query(stub_call_t *call, bm_handle_t handle, void *answer) {
    return check_pointer(call, answer, "the answer") ? get_object(call, &HANDLE, handle) : NULL;
}

bm_status_t bm_get_chipid(bm_handle_t handle, unsigned int *chipid) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    if (begin_query(&call, handle, chipid)) *chipid = stub_option(&stub, "chip", 0);
    return call.status;
}

bm_status_t bm_get_driver_version(bm_handle_t handle, int *version) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    if (begin_query(&call, handle, version)) *version = VERSION_CODE;
    return call.status;
}

bm_status_t bm_get_stat(bm_handle_t handle, bm_dev_stat_t *stat) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    const stub_object_t *object = begin_query(&call, handle, stat);
    if (!object) return call.status;
    int total = stub.memory >> 20 < INT32_MAX ? (int)(stub.memory >> 20) : INT32_MAX;
    int used = (int)(stub.used[object->device] >> 20);
    *stat = (bm_dev_stat_t){total, used, is_busy(object->device) ? 100 : 0, HEAPS, {{0, 0, 0}}};
    for (int heap = 0; heap < HEAPS; heap++) /* they all draw on the same memory */
        stat->heap_stat[heap] = (bm_heap_stat_t){total, used < total ? total - used : 0, used};
    return SUCCESS;
}

bm_status_t bm_get_chip_temp(bm_handle_t handle, unsigned int *celsius) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    if (!begin_query(&call, handle, celsius)) return call.status;
    if (stub_option(&stub, "soc", 0)) return call.status = NOT_SUPPORTED;
    *celsius = 45;
    return SUCCESS;
}

#ifndef OLDER_LAYOUT
bm_status_t bm_get_tpu_scalar_num(bm_handle_t handle, unsigned int *cores) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    if (!begin_query(&call, handle, cores)) return call.status;
    int count = stub_option(&stub, "cores", ANY_CORES);
    if (count == ANY_CORES) return call.status = NOT_SUPPORTED;
    *cores = count;
    return SUCCESS;
}
#endif

bm_status_t bm_get_misc_info(bm_handle_t handle, bm_misc_info_t *info) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    if (!begin_query(&call, handle, info)) return call.status;
    memset(info, 0, sizeof *info);
    info->pcie_soc_mode = stub_option(&stub, "soc", 0);
    info->chipid = stub_option(&stub, "chip", 0);
    info->driver_version = VERSION_CODE;
    return SUCCESS;
}
