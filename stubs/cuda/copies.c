/* Copies and fills, which wait or do not as "API synchronization behavior" says. */
#include "cuda/gpu.h"

static bool locate(stub_call_t *call, range_t *range, enum cudaMemcpyKind kind, bool on_device) {
    bool is_stated = kind != cudaMemcpyDefault;
    if (!resolve(call, range, is_stated && on_device)) return false;
    if (!is_stated || on_device || !range->memory || is_pinned(range)) return true;
    stub_violation(call, "invalid address", "was told that %s is on the host",
                   stub_describe(range->memory));
    return false;
}

static cudaError_t copy(stub_call_t *call, void *dst, const void *src, size_t count,
                        enum cudaMemcpyKind kind, cudaStream_t handle, bool is_async) {
    if ((unsigned)kind > cudaMemcpyDefault) return answer(call, cudaErrorInvalidMemcpyDirection);
    stream_t *stream = get_stream(call, handle);
    if (call->status || !count) return (cudaError_t)call->status;
    range_t ranges[] = {{.address = (uintptr_t)dst, .size = count, .write = true},
                        {.address = (uintptr_t)src, .size = count}};
    range_t *target = &ranges[0], *source = &ranges[1];
    bool within = kind == cudaMemcpyDeviceToDevice;
    if (!dst || !src || !locate(call, target, kind, within || kind == cudaMemcpyHostToDevice) ||
        !locate(call, source, kind, within || kind == cudaMemcpyDeviceToHost))
        return answer(call, cudaErrorInvalidValue);
    if (dst != src && overlap(target, source))
        stub_violation(call, "race", "was given ranges that overlap");

    bool to_host = !target->memory || is_pinned(target);
    bool from_host = !source->memory || is_pinned(source);
    bool waits = !stream->capture && (!target->memory || (to_host && from_host) ||
                                      (!is_async && (to_host || is_pinned(source))));
    work_t *work = new_work(call->function, COPY, ranges, 2);
    if (!source->memory && !waits && !stream->capture) {
        /* The source is free on return, although the device may not have the bytes yet. */
        if (!is_async && !answer(call, check_legacy_use(stream))) finish_stream(call, stream);
        if (call->status || !(work->staged = malloc(count))) {
            free_work(work);
            return answer(call, cudaErrorMemoryAllocation);
        }
        memcpy(work->staged, src, count);
    }
    uint64_t id;
    if (!submit(call, stream, work, &id) && waits) finish(call, id);
    return (cudaError_t)call->status;
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    CUDA_CALL(call, "dst=%p src=%p count=%zu kind=%d", dst, src, count, kind);
    return copy(&call, dst, src, count, kind, NULL, false);
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    CUDA_CALL(call, "dst=%p src=%p count=%zu kind=%d stream=%p", dst, src, count, kind,
              (void *)stream);
    return copy(&call, dst, src, count, kind, stream, true);
}

static cudaError_t fill(stub_call_t *call, void *pointer, int value, size_t count,
                        cudaStream_t handle, bool is_async) {
    stream_t *stream = get_stream(call, handle);
    if (call->status || !count) return (cudaError_t)call->status;
    range_t target = {.address = (uintptr_t)pointer, .size = count, .write = true};
    if (!pointer || !resolve(call, &target, true)) return answer(call, cudaErrorInvalidValue);
    work_t *work = new_work(call->function, FILL, &target, 1);
    work->value = value;
    bool waits = !is_async && is_pinned(&target);
    uint64_t id;
    if (!submit(call, stream, work, &id) && waits) finish(call, id);
    return (cudaError_t)call->status;
}

cudaError_t cudaMemset(void *devPtr, int value, size_t count) {
    CUDA_CALL(call, "dst=%p value=%d count=%zu", devPtr, value, count);
    return fill(&call, devPtr, value, count, NULL, false);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
    CUDA_CALL(call, "dst=%p value=%d count=%zu stream=%p", devPtr, value, count, (void *)stream);
    return fill(&call, devPtr, value, count, stream, true);
}
