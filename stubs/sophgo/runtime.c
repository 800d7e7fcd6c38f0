/* libbmrt's runtimes, and what they tell of their networks. */
#define _GNU_SOURCE
#include <search.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

#include "sophgo/tpu.h"

#ifdef OLDER_LAYOUT
typedef bm_stage_info_small_t stage_t;
#else
typedef bm_stage_info_t stage_t;
#endif

struct block {
    struct block *next;
    alignas(max_align_t) char bytes[];
};

static void leave_alone(void *network) { (void)network; }

static void destroy_runtime(stub_object_t *object) {
    runtime_t *runtime = object->data;
    tdestroy(runtime->by_name, leave_alone);
    for (struct block *each; (each = runtime->blocks); free(each)) runtime->blocks = each->next;
}

const stub_kind_t RUNTIME = {"runtime", STUB_HANDLE, false, destroy_runtime};

/* Zeroed memory that lasts as long as the runtime. Like the real one, it aborts with none left. */
static void *keep(runtime_t *runtime, size_t size) {
    struct block *block = calloc(1, sizeof *block + size);
    if (!block) abort();
    block->next = runtime->blocks;
    runtime->blocks = block;
    return block->bytes;
}

#define KEEP_ARRAY(pointer, count) ((pointer) = keep(runtime, (count) * sizeof *(pointer)))

static const char *keep_text(runtime_t *runtime, const char *text) {
    return strcpy(keep(runtime, strlen(text) + 1), text);
}

uint64_t tensor_bytes(int dtype, int rank, const int *dims) {
    static const unsigned char BITS[] = {32, 16, 8, 8, 16, 16, 32, 32, 16, 4, 4};
    uint64_t bits = BITS[dtype];
    for (int axis = 0; axis < rank; axis++)
        if (__builtin_mul_overflow(bits, (uint64_t)dims[axis], &bits)) return UINT64_MAX;
    return bits / 8 + (bits % 8 != 0);
}

void *bmrt_create(bm_handle_t handle) {
    STUB_CALL(&stub, call, "handle=%p", (void *)handle);
    const stub_object_t *owner = get_object(&call, &HANDLE, handle);
    if (!owner) return NULL;
    stub_object_t *runtime = stub_new(&call, &RUNTIME, owner->device, sizeof(runtime_t));
    if (!runtime) {
        call.status = NO_MEMORY;
        return NULL;
    }
    runtime->user = handle;
    join_weights(runtime);
    stub_note(&call, "runtime=%#" PRIx64, runtime->address);
    return as_pointer(runtime->address);
}

/* False where the real one cannot unload its firmware. */
static bool destroy(void *runtime) {
    STUB_CALL_AS(&stub, call, "bmrt_destroy", "runtime=%p", runtime);
    stub_object_t *object = stub_get_to_free(&call, &RUNTIME, (uintptr_t)runtime);
    if (!object) return true;
    if (is_hung()) call.status = STUB_SOPHGO_THROW;
    if (call.status == STUB_SOPHGO_THROW) return false;
    abandon_launches(&call, object);
    for (stub_object_t *each = stub_next(&stub, NULL), *next; each; each = next) {
        /* Freeing memory can free a mapping too, but those sort before it. */
        next = stub_next(&stub, each);
        if (each->user == runtime) free_memory(&call, each);
    }
    leave_weights(&call, object);
    stub_free(&call, object);
    return true;
}

void bmrt_destroy(void *runtime) {
    if (!destroy(runtime)) throw_from_destructor();
}

bool bmrt_load_bmodel_data(void *runtime, const void *data, size_t size) {
    STUB_CALL(&stub, call, "runtime=%p size=%zu", runtime, size);
    const stub_object_t *object = get_object(&call, &RUNTIME, runtime);
    if (!object) return false;
    stub_load_t load = {(uintptr_t)runtime, data, size, false};
    if (data && size && firmware_fits(&call, object->device))
        stub_callback(&call, STUB_SOPHGO_LOAD, &load);
    call.status = load.loaded ? SUCCESS : FAILURE;
    return load.loaded;
}

static int compare_names(const void *first, const void *second) {
    return strcmp(((const network_t *)first)->spec.name, ((const network_t *)second)->spec.name);
}

network_t *find_network(const stub_object_t *runtime, const char *name) {
    network_t key;
    key.spec.name = name;
    void *tree = ((runtime_t *)runtime->data)->by_name;
    network_t **found = name ? tfind(&key, &tree, compare_names) : NULL;
    return found ? *found : NULL;
}

static const stub_tensor_t *tensor_at(const stub_network_t *spec, int stage, int place) {
    return &spec->tensors[stage * (spec->input_num + spec->output_num) + place];
}

static uint64_t bytes_at(const stub_network_t *spec, int stage, int place) {
    const stub_tensor_t *tensor = tensor_at(spec, stage, place);
    return tensor_bytes(tensor->dtype, tensor->rank, tensor->dims);
}

/* Each of the info's arrays has the inputs and then the outputs. */
static void describe_tensors(runtime_t *runtime, const stub_network_t *spec, bm_net_info_t *info) {
    int inputs = spec->input_num, count = inputs + spec->output_num;
    info->output_names = KEEP_ARRAY(info->input_names, count) + inputs;
    info->output_dtypes = KEEP_ARRAY(info->input_dtypes, count) + inputs;
    info->output_scales = KEEP_ARRAY(info->input_scales, count) + inputs;
    info->output_zero_point = KEEP_ARRAY(info->input_zero_point, count) + inputs;
    info->max_output_bytes = KEEP_ARRAY(info->max_input_bytes, count) + inputs;
    info->output_loc_devices = KEEP_ARRAY(info->input_loc_devices, count) + inputs;
    for (int place = 0; place < count; place++) {
        const stub_tensor_t *tensor = tensor_at(spec, 0, place);
        info->input_names[place] = tensor->name;
        info->input_dtypes[place] = tensor->dtype;
        info->input_scales[place] = tensor->scale;
        info->input_zero_point[place] = tensor->zero_point;
        for (int stage = 0; stage < spec->stage_num; stage++)
            if (bytes_at(spec, stage, place) > info->max_input_bytes[place])
                info->max_input_bytes[place] = bytes_at(spec, stage, place);
    }
}

static void describe_stages(runtime_t *runtime, const stub_network_t *spec, bm_net_info_t *info) {
    int inputs = spec->input_num, count = inputs + spec->output_num;
    stage_t *stages;
    info->stages = KEEP_ARRAY(stages, spec->stage_num);
    for (int stage = 0; stage < spec->stage_num; stage++) {
        stages[stage].output_shapes = KEEP_ARRAY(stages[stage].input_shapes, count) + inputs;
        for (int place = 0; place < count; place++) {
            const stub_tensor_t *tensor = tensor_at(spec, stage, place);
            bm_shape_t *shape = &stages[stage].input_shapes[place];
            memset(shape, STUB_POISON, sizeof *shape); /* the real one leaves junk past the rank */
            shape->num_dims = tensor->rank;
            memcpy(shape->dims, tensor->dims, tensor->rank * sizeof(int));
        }
    }
}

#ifndef OLDER_LAYOUT
#define COMPILED_ADDRESS UINT64_C(0x100000000)
#define TAG(place) ((UINT64_C(0xb) + (place)) << 36)

static const stub_kind_t IO_MEMORY = {"runtime's own memory", STUB_REMOTE, false, NULL};

/* The runtime's own memory for each tensor, which its stages share. Where libsophon puts off
 * allocating it, the descriptors hold the compiler's addresses, with nothing behind them. */
static bool add_io_memory(stub_call_t *call, stub_object_t *object, network_t *network) {
    runtime_t *runtime = object->data;
    const stub_network_t *spec = &network->spec;
    int inputs = spec->input_num, count = inputs + spec->output_num;
    stage_t *stages = network->info.stages;
    for (int stage = 0; stage < spec->stage_num; stage++)
        stages[stage].output_mems = KEEP_ARRAY(stages[stage].input_mems, count) + inputs;
    for (int place = 0; place < count; place++) {
        size_t size = network->info.max_input_bytes[place];
        if (size > UINT32_MAX) continue; /* no descriptor can hold it */
        uint64_t address = COMPILED_ADDRESS;
        if (spec->addr_mode == IO_TAG || spec->addr_mode == IO_TAG_FUSE) {
            address = TAG(place);
        } else if (runtime->flags & BM_RUNTIME_SHARE_MEM || spec->addr_mode == IO_ALONE) {
            stub_object_t *memory = stub_new(call, &IO_MEMORY, object->device, size);
            if (!memory) return false;
            memory->internal = true;
            memory->user = as_pointer(object->address);
            address = memory->address;
        }
        for (int stage = 0; stage < spec->stage_num; stage++)
            stages[stage].input_mems[place] =
                (bm_device_mem_t){.address = address, .size = bytes_at(spec, stage, place)};
    }
    return true;
}

void bmrt_set_flags(void *runtime, uint32_t flags) {
    STUB_CALL(&stub, call, "runtime=%p flags=%u", runtime, flags);
    const stub_object_t *object = get_object(&call, &RUNTIME, runtime);
    if (!object) return;
    runtime_t *self = object->data;
    self->flags = flags;
    if (self->networks)
        stub_violation(&call, "wrong order", "came after %s had loaded a model and laid out its "
                       "memory", stub_describe(object));
}
#endif

bool stub_sophgo_add_network(uint64_t address, const stub_network_t *spec) {
    STUB_QUIET_CALL(&stub, call, "bmrt_load_bmodel_data");
    stub_object_t *object = get_object(&call, &RUNTIME, as_pointer(address));
    if (!object) return false;
    if (find_network(object, spec->name)) return true; /* the real one skips what it has */
    if (!load_weights(&call, object, spec) || !load_scratch(&call, object, spec)) return false;
    runtime_t *runtime = object->data;
    network_t *network = keep(runtime, sizeof *network);
    int count = spec->stage_num * (spec->input_num + spec->output_num);
    stub_tensor_t *tensors;
    network->spec = *spec;
    network->spec.name = keep_text(runtime, spec->name);
    network->spec.tensors = KEEP_ARRAY(tensors, count);
    for (int i = 0; i < count; i++) {
        tensors[i] = spec->tensors[i];
        tensors[i].name = keep_text(runtime, tensors[i].name);
    }
    bm_net_info_t *info = &network->info;
    *info = (bm_net_info_t){.name = network->spec.name, .is_dynamic = spec->dynamic,
                            .input_num = spec->input_num, .output_num = spec->output_num,
                            .stage_num = spec->stage_num, .core_num = spec->cores,
                            .addr_mode = spec->addr_mode};
    describe_tensors(runtime, &network->spec, info);
    describe_stages(runtime, &network->spec, info);
#ifdef OLDER_LAYOUT
    size_t end = offsetof(bm_net_info_t, input_loc_devices);
    memset((char *)info + end, STUB_POISON, sizeof *info - end);
#else
    if (!add_io_memory(&call, object, network)) return false;
#endif
    if (!tsearch(network, &runtime->by_name, compare_names)) abort();
    *(runtime->networks ? &runtime->last_network->next : &runtime->networks) = network;
    runtime->last_network = network;
    runtime->network_count++;
    return true;
}

int bmrt_get_network_number(void *runtime) {
    STUB_CALL(&stub, call, "runtime=%p", runtime);
    const stub_object_t *object = get_object(&call, &RUNTIME, runtime);
    return object ? ((runtime_t *)object->data)->network_count : 0;
}

void bmrt_get_network_names(void *runtime, const char ***names) {
    STUB_CALL(&stub, call, "runtime=%p", runtime);
    if (!check_pointer(&call, names, "names")) return;
    const stub_object_t *object = get_object(&call, &RUNTIME, runtime);
    const runtime_t *self = object ? object->data : NULL;
    const char **name = self && self->networks ? calloc(self->network_count, sizeof *name) : NULL;
    if (!(*names = name)) return;
    for (const network_t *each = self->networks; each; each = each->next) *name++ = each->spec.name;
}

const bm_net_info_t *bmrt_get_network_info(void *runtime, const char *name) {
    STUB_CALL(&stub, call, "runtime=%p network=%s", runtime, name ? name : "");
    const stub_object_t *object = get_object(&call, &RUNTIME, runtime);
    if (!object) return NULL;
    const network_t *network = find_network(object, name);
    if (!network) call.status = FAILURE;
    return network ? &network->info : NULL;
}
