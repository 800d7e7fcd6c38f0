/* A program on CUDA's driver API, compiled against NVIDIA's header. */
#include <assert.h>
#include <cuda.h>
#include <stdio.h>
#include <string.h>

#define OK(call) assert((call) == CUDA_SUCCESS)

static void count_up(void *counter) { ++*(int *)counter; }

static void use_contexts(void) {
    CUdeviceptr memory;
    CUcontext first, second, current;
    CUdevice device;
    assert(cuDeviceGet(&device, 0) == CUDA_ERROR_NOT_INITIALIZED);
    OK(cuInit(0));
    assert(cuMemAlloc(&memory, 8) == CUDA_ERROR_INVALID_CONTEXT);
    OK(cuDevicePrimaryCtxRetain(&first, 0));
    OK(cuCtxSetCurrent(first));
    OK(cuCtxCreate(&second, NULL, 0, 1));
    OK(cuMemAlloc(&memory, 8));
    OK(cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, memory));
    OK(cuPointerGetAttribute(&current, CU_POINTER_ATTRIBUTE_CONTEXT, memory));
    assert(device == 1 && current == second);
    OK(cuCtxDestroy(second)); /* and its memory */
    assert(cuMemGetAddressRange(NULL, NULL, memory) == CUDA_ERROR_NOT_FOUND);
    OK(cuCtxGetCurrent(&current));
    OK(cuCtxGetDevice(&device));
    assert(device == 0 && current == first);
}

static void find_functions(void) {
    void *function;
    const char *name;
    CUdriverProcAddressQueryResult found;
    OK(cuGetProcAddress("cuMemAlloc", &function, 13000, 0, &found));
    assert(function == cuMemAlloc);
    OK(cuGetProcAddress("cuCtxGetDevice", &function, 12000, 0, &found));
    assert(function == cuCtxGetDevice);
    OK(cuGetProcAddress("cuCtxCreate", &function, 13000, 0, &found));
    assert(function == cuCtxCreate);
    OK(cuGetProcAddress("cuNothing", &function, 13000, 0, &found));
    assert(!function && found == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    OK(cuGetErrorName(CUDA_ERROR_OUT_OF_MEMORY, &name));
    assert(!strcmp(name, "CUDA_ERROR_OUT_OF_MEMORY"));
}

int main(int count, char **arguments) {
    const char *mode = count > 1 ? arguments[1] : "";
    use_contexts();
    find_functions();

    CUlinkState linker;
    CUmodule module;
    CUfunction kernel;
    void *image;
    OK(cuLinkCreate(0, NULL, NULL, &linker));
    OK(cuLinkAddData(linker, CU_JIT_INPUT_PTX, "", 1, "empty", 0, NULL, NULL));
    OK(cuLinkComplete(linker, &image, NULL));
    OK(cuModuleLoadData(&module, image));
    OK(cuLinkDestroy(linker));
    OK(cuModuleGetFunction(&kernel, module, "blur\033[2J"));

    CUstream stream, other;
    CUevent event;
    CUdeviceptr memory;
    unsigned *host;
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
    OK(cuEventCreate(&event, 0));
    OK(cuMemAlloc(&memory, 8));
    OK(cuMemAllocHost((void **)&host, 8));
    OK(cuMemsetD32Async(memory, 1234567, 2, stream));
    OK(cuEventRecord(event, stream));
    if (strcmp(mode, "race")) OK(cuStreamWaitEvent(other, event, 0));
    OK(cuMemcpyDtoHAsync(host, memory, 8, other));
    OK(cuCtxSynchronize());
    printf("%u\n", host[1]);

    CUgraph graph;
    CUgraphExec executable;
    CUuserObject object;
    int destroyed = 0;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, NULL, NULL));
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuUserObjectCreate(&object, &destroyed, count_up, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    OK(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    OK(cuGraphInstantiate(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    OK(cuGraphLaunch(executable, stream));
    OK(cuStreamSynchronize(stream));
    assert(!destroyed);
    OK(cuGraphExecDestroy(executable));
    assert(destroyed == 1);

    OK(cuModuleUnload(module));
    if (!strcmp(mode, "unloaded"))
        assert(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
    OK(cuDevicePrimaryCtxRelease(0)); /* which frees the rest */
}
