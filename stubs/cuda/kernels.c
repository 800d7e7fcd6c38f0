/* Kernels that are written in Python, for stand-ins of the libraries that launch real ones. */
#include "cuda/gpu.h"
#include "stub_cuda.h"

static kernel_t *finished;

void release_kernel(kernel_t *kernel) {
    if (--kernel->references) return;
    kernel->next_finished = finished;
    finished = kernel;
}

static uint64_t pop_finished(void) {
    kernel_t *kernel = finished;
    if (!kernel) return 0;
    uint64_t id = kernel->id;
    finished = kernel->next_finished;
    free(kernel);
    return id;
}

void reset_kernels(void) {
    while (finished) pop_finished();
}

uint64_t stub_cuda_take_finished(void) {
    STUB_QUIET_CALL(&stub, call, __func__);
    return pop_finished();
}

int stub_cuda_launch(uint64_t handle, const char *name, uint64_t id,
                     const stub_cuda_range_t *ranges, size_t count) {
    STUB_QUIET_CALL(&stub, call, name);
    int device = this_thread()->device;
    stream_t *stream = get_stream(&call, (cudaStream_t)(uintptr_t)handle);
    if (stream && stream->device != device) {
        stub_violation(&call, "wrong device", "on device %d was given a stream of device %d",
                       device, stream->device);
        answer(&call, cudaErrorInvalidResourceHandle);
    }
    range_t *resolved = zeroed((count + 1) * sizeof *resolved), *next = resolved;
    for (const stub_cuda_range_t *range = ranges; range < ranges + count; range++) {
        *next = (range_t){.address = range->address, .size = range->size, .write = range->write};
        if (!range->size) continue;
        if (resolve(&call, next, true) &&
            (is_pinned(next) || stub_check_device(&call, next->memory, device)))
            next++;
        else
            answer(&call, cudaErrorIllegalAddress);
    }
    work_t *work = new_work(name, KERNEL, resolved, (size_t)(next - resolved));
    free(resolved);
    work->kernel = zeroed(sizeof *work->kernel);
    *work->kernel = (kernel_t){.id = id, .references = 1};
    if (call.status) free_work(work);
    else submit(&call, stream, work, NULL);
    return call.status;
}

bool stub_cuda_access(uint64_t address, void *bytes, uint64_t size, bool write) {
    STUB_QUIET_CALL(&stub, call, write ? "write" : "read");
    range_t range = {.address = address, .size = size};
    if (!size) return true;
    if (!resolve(&call, &range, true)) return false;
    if (write) memcpy(bytes_of(&range, true), bytes, size);
    else memcpy(bytes, bytes_of(&range, false), size);
    return true;
}

bool stub_cuda_holds(uint64_t address, uint64_t size) {
    STUB_QUIET_CALL(&stub, call, __func__);
    const stub_object_t *memory = stub_find(&stub, address);
    return memory && !memory->freed_by && memory->kind->storage != STUB_HANDLE &&
           size <= memory->size - (address - memory->address) &&
           (memory->kind != &DEVICE_MEMORY || memory->device == this_thread()->device);
}

bool stub_cuda_is_capturing(uint64_t handle) {
    STUB_QUIET_CALL(&stub, call, "is_capturing");
    const stream_t *stream = get_stream(&call, (cudaStream_t)(uintptr_t)handle);
    return stream && stream->capture;
}

int stub_cuda_current_device(void) {
    STUB_QUIET_CALL(&stub, call, __func__);
    return this_thread()->device;
}

size_t stub_cuda_pending(void) {
    STUB_QUIET_CALL(&stub, call, __func__);
    size_t count = 0;
    for (size_t i = 0; i < pending.count; i++) count += pending.items[i]->kind != MARKER;
    return count;
}
