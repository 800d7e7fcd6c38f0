/* Device, pinned and registered memory. */
#include "cuda/gpu.h"

const stub_kind_t DEVICE_MEMORY = {"device memory", STUB_REMOTE, true, NULL};
const stub_kind_t PINNED_MEMORY = {"pinned memory", STUB_MAPPED, false, NULL};
const stub_kind_t REGISTERED_MEMORY = {"registered memory", STUB_BORROWED, false, NULL};

bool resolve(stub_call_t *call, range_t *range, bool must_be_known) {
    range->memory = NULL;
    if (!must_be_known && !stub_is_made_up(range->address) && !stub_find(&stub, range->address))
        return true;
    range->memory = stub_get_range(call, NULL, range->address, range->size);
    return range->memory != NULL;
}

bool is_pinned(const range_t *range) {
    return range->memory && range->memory->kind != &DEVICE_MEMORY;
}

bool overlap(const range_t *a, const range_t *b) {
    return a->address < b->address + b->size && b->address < a->address + a->size;
}

char *bytes_of(const range_t *range, bool overwrites) {
    if (!range->memory) return (char *)(uintptr_t)range->address;
    return stub_bytes(range->memory, range->address, range->size, overwrites);
}

static cudaError_t allocate(stub_call_t *call, const stub_kind_t *kind, void **place, size_t size) {
    if (!place || answer(call, check_unsafe_call())) return answer(call, cudaErrorInvalidValue);
    *place = NULL;
    if (!size) return cudaSuccess;
    stub_object_t *memory = stub_new(call, kind, this_thread()->device, size);
    if (!memory) return answer(call, cudaErrorMemoryAllocation);
    *place = (void *)(uintptr_t)memory->address;
    stub_note(call, "address=%p", *place);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    CUDA_CALL(call, "size=%zu", size);
    return allocate(&call, &DEVICE_MEMORY, devPtr, size);
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    CUDA_CALL(call, "size=%zu", size);
    return allocate(&call, &PINNED_MEMORY, ptr, size);
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned int flags) {
    CUDA_CALL(call, "size=%zu flags=%u", size, flags);
    if (flags >= 2 * cudaHostAllocWriteCombined) return answer(&call, cudaErrorInvalidValue);
    return allocate(&call, &PINNED_MEMORY, pHost, size);
}

/* An injected failure still frees, as when a real one reports an earlier, asynchronous error. */
static cudaError_t release(stub_call_t *call, const stub_kind_t *kind, void *pointer) {
    cudaError_t refusal = check_unsafe_call();
    if (refusal || !pointer) return answer(call, refusal);
    stub_object_t *memory = stub_get_to_free(call, kind, (uintptr_t)pointer);
    if (!memory) return answer(call, cudaErrorInvalidValue);
    /* The real cudaFree waits for the device, and programs rely on that. */
    if (kind == &DEVICE_MEMORY) finish_device(call, memory->device);
    /* Waiting lets other threads in, and one of them may have freed it. */
    if ((memory = stub_find(&stub, (uintptr_t)pointer))) finish_users(call, memory);
    if ((memory = stub_get_to_free(call, kind, (uintptr_t)pointer))) stub_free(call, memory);
    return answer(call, memory ? cudaSuccess : cudaErrorInvalidValue);
}

cudaError_t cudaFree(void *devPtr) {
    CUDA_CALL(call, "address=%p", devPtr);
    return release(&call, &DEVICE_MEMORY, devPtr);
}

cudaError_t cudaFreeHost(void *ptr) {
    CUDA_CALL(call, "address=%p", ptr);
    return release(&call, &PINNED_MEMORY, ptr);
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned int flags) {
    CUDA_CALL(call, "address=%p size=%zu flags=%u", ptr, size, flags);
    range_t wanted = {.address = (uintptr_t)ptr, .size = size};
    if (!ptr || !size || size > UINT64_MAX - wanted.address || stub_is_made_up(wanted.address) ||
        flags >= 2 * cudaHostRegisterReadOnly || answer(&call, check_unsafe_call()))
        return answer(&call, cudaErrorInvalidValue);
    for (stub_object_t *other = NULL; (other = stub_next(&stub, other));)
        if (overlap(&wanted, &(range_t){.address = other->address, .size = other->size}))
            return answer(&call, other->kind == &REGISTERED_MEMORY
                                     ? cudaErrorHostMemoryAlreadyRegistered
                                     : cudaErrorInvalidValue);
    stub_borrow(&call, &REGISTERED_MEMORY, this_thread()->device, ptr, size);
    return cudaSuccess;
}

static stub_object_t *live_memory(const void *pointer) {
    stub_object_t *found = stub_find(&stub, (uintptr_t)pointer);
    return found && !found->freed_by && found->kind->storage != STUB_HANDLE ? found : NULL;
}

cudaError_t cudaHostUnregister(void *ptr) {
    CUDA_CALL(call, "address=%p", ptr);
    stub_object_t *memory = live_memory(ptr);
    if (!memory)
        return answer(&call, ptr ? cudaErrorHostMemoryNotRegistered : cudaErrorInvalidValue);
    return release(&call, &REGISTERED_MEMORY, ptr);
}

cudaError_t cudaHostGetDevicePointer(void **pDevice, void *pHost, unsigned int flags) {
    CUDA_CALL(call, "address=%p", pHost);
    stub_object_t *memory = live_memory(pHost);
    if (call.status || !pDevice || flags || !memory || memory->kind == &DEVICE_MEMORY)
        return answer(&call, cudaErrorInvalidValue);
    *pDevice = pHost;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    CUDA_CALL(call, " ");
    if (call.status) return (cudaError_t)call.status;
    uint64_t used = stub.used[this_thread()->device];
    if (free_bytes) *free_bytes = used < stub.memory ? stub.memory - used : 0;
    if (total) *total = stub.memory;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    CUDA_CALL(call, "address=%p", ptr);
    if (call.status || !attributes) return answer(&call, cudaErrorInvalidValue);
    stub_object_t *memory = live_memory(ptr);
    bool on_device = memory && memory->kind == &DEVICE_MEMORY;
    /* Field by field, because CUDA 12's struct ends before `reserved`. */
    attributes->type = on_device ? cudaMemoryTypeDevice
                       : memory  ? cudaMemoryTypeHost
                                 : cudaMemoryTypeUnregistered;
    attributes->device = memory ? memory->device : -2;
    attributes->devicePointer = memory ? (void *)ptr : NULL;
    attributes->hostPointer = on_device ? NULL : (void *)ptr;
    return cudaSuccess;
}
