/* What nvcc's --default-stream per-thread calls: the null stream is then the thread's own. */
#include "cuda/clients.h"

_Thread_local bool null_is_per_thread;

#define PER_THREAD(name, suffix, parameters, ...)                                                  \
    cudaError_t name parameters;                                                                   \
    cudaError_t name##suffix parameters {                                                          \
        null_is_per_thread = true;                                                                 \
        cudaError_t status = name(__VA_ARGS__);                                                    \
        null_is_per_thread = false;                                                                \
        return status;                                                                             \
    }
#define LIST(...) __VA_ARGS__
#define COPIES(name, parameters, ...)                                                              \
    PER_THREAD(name, _ptds, parameters, __VA_ARGS__)                                               \
    PER_THREAD(name##Async, _ptsz, (LIST parameters, cudaStream_t on), __VA_ARGS__, on)

typedef enum cudaMemcpyKind kind_t;

COPIES(cudaMemcpy, (void *dst, const void *src, size_t count, kind_t kind), dst, src, count, kind)
COPIES(cudaMemcpy2D,
       (void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height,
        kind_t kind),
       dst, dpitch, src, spitch, width, height, kind)
COPIES(cudaMemcpyToSymbol, (const void *dst, const void *src, size_t count, size_t at, kind_t kind),
       dst, src, count, at, kind)
COPIES(cudaMemcpyFromSymbol, (void *dst, const void *src, size_t count, size_t at, kind_t kind), dst,
       src, count, at, kind)
COPIES(cudaMemset, (void *dst, int value, size_t count), dst, value, count)

PER_THREAD(cudaMallocAsync, _ptsz, (void **place, size_t size, cudaStream_t on), place, size, on)
PER_THREAD(cudaFreeAsync, _ptsz, (void *pointer, cudaStream_t on), pointer, on)
PER_THREAD(cudaStreamSynchronize, _ptsz, (cudaStream_t on), on)
PER_THREAD(cudaStreamQuery, _ptsz, (cudaStream_t on), on)
PER_THREAD(cudaStreamGetFlags, _ptsz, (cudaStream_t on, unsigned *flags), on, flags)
PER_THREAD(cudaStreamWaitEvent, _ptsz, (cudaStream_t on, cudaEvent_t event, unsigned flags), on,
           event, flags)
PER_THREAD(cudaEventRecord, _ptsz, (cudaEvent_t event, cudaStream_t on), event, on)
PER_THREAD(cudaLaunchHostFunc, _ptsz, (cudaStream_t on, cudaHostFn_t function, void *data), on,
           function, data)
PER_THREAD(cudaStreamAddCallback, _ptsz,
           (cudaStream_t on, stream_callback_t function, void *data, unsigned flags), on, function,
           data, flags)
PER_THREAD(cudaStreamBeginCapture, _ptsz, (cudaStream_t on, enum cudaStreamCaptureMode mode), on,
           mode)
PER_THREAD(cudaStreamEndCapture, _ptsz, (cudaStream_t on, cudaGraph_t *graph), on, graph)
PER_THREAD(cudaStreamIsCapturing, _ptsz, (cudaStream_t on, enum cudaStreamCaptureStatus *state), on,
           state)
PER_THREAD(cudaGraphLaunch, _ptsz, (cudaGraphExec_t graph, cudaStream_t on), graph, on)
PER_THREAD(cudaLaunchKernel, _ptsz,
           (const void *kernel, dim3 grid, dim3 block, void **values, size_t bytes, cudaStream_t on),
           kernel, grid, block, values, bytes, on)

__typeof__(cudaLaunchKernel) __cudaLaunchKernel_ptsz __attribute__((alias("cudaLaunchKernel_ptsz")));
