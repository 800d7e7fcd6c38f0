/* What nvcc's --default-stream per-thread calls: the null stream is then the thread's own. */
#include "cuda/clients.h"

#define OWN(stream) ((stream) ? (stream) : (cudaStream_t)PER_THREAD_HANDLE)
#define PER_THREAD(name, parameters, ...)                                                          \
    cudaError_t name##_ptsz parameters { return name(__VA_ARGS__); }

cudaError_t cudaMemcpy_ptds(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind) {
    CUDA_CALL_AS(call, "cudaMemcpy", "dst=%p src=%p count=%zu kind=%d", dst, src, count, kind);
    return copy(&call, dst, src, count, kind, OWN(NULL), false);
}

cudaError_t cudaMemset_ptds(void *dst, int value, size_t count) {
    CUDA_CALL_AS(call, "cudaMemset", "dst=%p value=%d count=%zu", dst, value, count);
    return fill_items(&call, dst, (uint32_t)value, 1, count, OWN(NULL), false);
}

PER_THREAD(cudaMemcpyAsync,
           (void *dst, const void *src, size_t count, enum cudaMemcpyKind kind, cudaStream_t on),
           dst, src, count, kind, OWN(on))
PER_THREAD(cudaMemsetAsync, (void *dst, int value, size_t count, cudaStream_t on), dst, value, count,
           OWN(on))
PER_THREAD(cudaMallocAsync, (void **place, size_t size, cudaStream_t on), place, size, OWN(on))
PER_THREAD(cudaFreeAsync, (void *pointer, cudaStream_t on), pointer, OWN(on))
PER_THREAD(cudaStreamSynchronize, (cudaStream_t on), OWN(on))
PER_THREAD(cudaStreamQuery, (cudaStream_t on), OWN(on))
PER_THREAD(cudaStreamGetFlags, (cudaStream_t on, unsigned *flags), OWN(on), flags)
PER_THREAD(cudaStreamWaitEvent, (cudaStream_t on, cudaEvent_t event, unsigned flags), OWN(on), event,
           flags)
PER_THREAD(cudaEventRecord, (cudaEvent_t event, cudaStream_t on), event, OWN(on))
PER_THREAD(cudaLaunchHostFunc, (cudaStream_t on, cudaHostFn_t function, void *data), OWN(on),
           function, data)
PER_THREAD(cudaStreamAddCallback,
           (cudaStream_t on, stream_callback_t function, void *data, unsigned flags), OWN(on),
           function, data, flags)
PER_THREAD(cudaStreamBeginCapture, (cudaStream_t on, enum cudaStreamCaptureMode mode), OWN(on), mode)
PER_THREAD(cudaStreamEndCapture, (cudaStream_t on, cudaGraph_t *graph), OWN(on), graph)
PER_THREAD(cudaStreamIsCapturing, (cudaStream_t on, enum cudaStreamCaptureStatus *status), OWN(on),
           status)
PER_THREAD(cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t on), graph, OWN(on))
PER_THREAD(cudaLaunchKernel,
           (const void *kernel, dim3 grid, dim3 block, void **values, size_t bytes, cudaStream_t on),
           kernel, grid, block, values, bytes, OWN(on))

__typeof__(cudaLaunchKernel) __cudaLaunchKernel_ptsz __attribute__((alias("cudaLaunchKernel_ptsz")));
