/* A client that knows only NVIDIA's headers. With the argument "race" it leaves out one wait. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <string.h>

#define CHECK(call)                                                                                \
    do {                                                                                           \
        cudaError_t status = (call);                                                               \
        if (status) return printf("%s: %s\n", #call, cudaGetErrorName(status)), 1;                 \
    } while (0)

enum { COUNT = 1000, BYTES = COUNT * sizeof(int) };

int main(int argc, char **argv) {
    struct cudaDeviceProp properties;
    struct cudaPointerAttributes attributes;
    cudaStream_t in, out;
    cudaEvent_t uploaded;
    cudaGraph_t graph;
    cudaGraphExec_t download;
    int *source, *result, *memory, major;

    CHECK(cudaGetDeviceProperties(&properties, 0));
    CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    CHECK(cudaMallocHost((void **)&source, BYTES));
    CHECK(cudaHostAlloc((void **)&result, BYTES, cudaHostAllocPortable));
    CHECK(cudaMalloc((void **)&memory, BYTES));
    CHECK(cudaPointerGetAttributes(&attributes, memory + 1));
    if (properties.major != major || attributes.type != cudaMemoryTypeDevice) return 2;
    CHECK(cudaStreamCreateWithFlags(&in, cudaStreamNonBlocking));
    CHECK(cudaStreamCreate(&out));
    CHECK(cudaEventCreateWithFlags(&uploaded, cudaEventDisableTiming));

    CHECK(cudaStreamBeginCapture(out, cudaStreamCaptureModeGlobal));
    CHECK(cudaMemsetAsync(memory, 0, 10 * sizeof(int), out));
    CHECK(cudaMemcpyAsync(result, memory, BYTES, cudaMemcpyDeviceToHost, out));
    CHECK(cudaStreamEndCapture(out, &graph));
    CHECK(cudaGraphInstantiate(&download, graph, 0));

    for (int round = 1; round <= 2; round++) {
        for (int i = 0; i < COUNT; i++) source[i] = i * round;
        CHECK(cudaMemcpyAsync(memory, source, BYTES, cudaMemcpyDefault, in));
        CHECK(cudaEventRecord(uploaded, in));
        if (argc < 2 || strcmp(argv[1], "race")) CHECK(cudaStreamWaitEvent(out, uploaded, 0));
        CHECK(cudaGraphLaunch(download, out));
        CHECK(cudaStreamSynchronize(out));
        long sum = 0;
        for (int i = 0; i < COUNT; i++) sum += result[i];
        printf("%ld\n", sum);
    }

    CHECK(cudaGraphExecDestroy(download));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaEventDestroy(uploaded));
    CHECK(cudaStreamDestroy(in));
    CHECK(cudaStreamDestroy(out));
    CHECK(cudaFree(memory));
    CHECK(cudaFreeHost(source));
    CHECK(cudaFreeHost(result));
    return cudaGetLastError();
}
