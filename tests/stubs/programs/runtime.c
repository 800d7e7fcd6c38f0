/* A CUDA program, in which the host code that nvcc would generate is written out. */
#include <assert.h>
#include <cuda_runtime_api.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call) assert((call) == cudaSuccess)
#define IS(name) !strcmp(mode, name)
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define __cudaLaunchKernel __cudaLaunchKernel_ptsz
#endif

void **__cudaRegisterFatBinary(void *image);
void __cudaRegisterFunction(void **binary, void *host, char *device, const char *name);
void __cudaRegisterVar(void **binary, void *host, char *device, const char *name, int, size_t size);
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream);
cudaError_t __cudaPopCallConfiguration(dim3 *, dim3 *, size_t *, cudaStream_t *);
cudaError_t __cudaGetKernel(void **kernel, void *host);
cudaError_t __cudaLaunchKernel(void *kernel, dim3, dim3, void **, size_t, cudaStream_t);

static int table[4];

static void scale(void) {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
    void *kernel;
    OK(__cudaPopCallConfiguration(&grid, &block, &shared, &stream));
    OK(__cudaGetKernel(&kernel, scale));
    __cudaLaunchKernel(kernel, grid, block, NULL, shared, stream);
}

static cudaError_t launch(unsigned threads) {
    if (!__cudaPushCallConfiguration((dim3){2, 1, 1}, (dim3){threads, 1, 1}, 0, NULL)) scale();
    return cudaGetLastError();
}

static void free_twice(void) {
    void *memory;
    OK(cudaMalloc(&memory, 64));
    OK(cudaFree(memory));
    assert(cudaFree(memory) == cudaErrorInvalidValue);
}

static void post(void *semaphore) { sem_post(semaphore); }

static void check_properties(int device) {
    struct {
        struct cudaDeviceProp p;
        char after[64];
    } all;
    memset(&all, 1, sizeof all);
    OK(cudaGetDeviceProperties(&all.p, device));
    assert(all.after[0] == 1 && all.p.tccDriver == 0 && all.p.pciBusID == 1 + device);
#define SAME(field, attribute)                                                                     \
    OK(cudaDeviceGetAttribute(&value, cudaDevAttr##attribute, device));                            \
    assert(value > 0 && all.p.field == value)
    int value;
    SAME(sharedMemPerBlock, MaxSharedMemoryPerBlock);
    SAME(regsPerBlock, MaxRegistersPerBlock);
    SAME(maxThreadsDim[2], MaxBlockDimZ);
    SAME(maxGridSize[0], MaxGridDimX);
    SAME(totalConstMem, TotalConstantMemory);
    SAME(multiProcessorCount, MultiProcessorCount);
    SAME(asyncEngineCount, AsyncEngineCount);
    SAME(l2CacheSize, L2CacheSize);
    SAME(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
    SAME(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
    SAME(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
    SAME(managedMemory, ManagedMemory);
    SAME(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
    SAME(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
    SAME(hostRegisterReadOnlySupported, HostRegisterReadOnlySupported);
    printf("%s %zu\n", all.p.name, all.p.totalGlobalMem);
}

static void move_data(void) {
    int given[4] = {1, 2, 3, 4}, got[4], *managed;
    OK(cudaMemcpyToSymbol(table, given, 8, 4, cudaMemcpyHostToDevice));
    OK(cudaMemcpyFromSymbol(got, table, sizeof got, 0, cudaMemcpyDeviceToHost));
    printf("%d %d %d %d\n", got[0], got[1], got[2], got[3]);

    void *rows;
    size_t pitch;
    OK(cudaMallocPitch(&rows, &pitch, 8, 2));
    OK(cudaMallocManaged((void **)&managed, 8, cudaMemAttachGlobal));
    OK(cudaMemcpy2D(rows, pitch, given, 8, 8, 2, cudaMemcpyHostToDevice));
    OK(cudaMemcpy2DAsync(managed, 4, rows, pitch, 4, 2, cudaMemcpyDefault, NULL));
    OK(cudaFreeAsync(rows, NULL));
    OK(cudaDeviceSynchronize());
    printf("%d %d\n", managed[0], managed[1]);
    OK(cudaFree(managed));
}

int main(int count, char **arguments) {
    void **binary = __cudaRegisterFatBinary(NULL), *memory;
    __cudaRegisterFunction(binary, scale, NULL, "scale");
    __cudaRegisterVar(binary, table, NULL, "table", 0, sizeof table);
    for (int i = 1, status; i < count; i++) {
        const char *mode = arguments[i];
        if (IS("devices")) {
            cudaGetDeviceCount(&status);
            for (int device = 0; device < status; device++) check_properties(device);
        } else if (IS("data")) {
            move_data();
        } else if (IS("kernel")) {
            OK(launch(32));
            assert(cudaStreamQuery(NULL) == cudaErrorNotReady);
        } else if (IS("huge-block")) {
            assert(launch(2048) == cudaErrorInvalidConfiguration);
        } else if (IS("double-free")) {
            free_twice();
        } else if (IS("leak")) {
            OK(cudaMalloc(&memory, 100));
        } else if (IS("reset")) {
            OK(cudaDeviceReset());
        } else if (IS("scribble")) {
            OK(cudaMallocHost(&memory, 8));
            ((char *)memory)[8] = 0;
        } else if (IS("callback")) {
            sem_t done;
            sem_init(&done, 0, 0);
            OK(cudaLaunchHostFunc(NULL, post, &done));
            sem_wait(&done);
        } else if (IS("texture")) {
            assert(cudaFreeArray(NULL) == cudaErrorNotSupported);
        } else if (IS("unusable")) {
            assert(cudaMalloc(&memory, 8) == cudaErrorInitializationError);
        } else if (IS("fork")) { /* the child does the rest */
            if (fork()) return wait(&status) < 0 || status;
        } else if (IS("_exit")) {
            _exit(0);
        } else if (IS("crash")) {
            abort();
        } else {
            return atoi(mode);
        }
    }
}
