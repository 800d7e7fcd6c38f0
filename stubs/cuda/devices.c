/* Versions, errors, devices, and what each thread has of its own. */
#include <stdio.h>

#include "cuda/gpu.h"

enum { VERSION = 13000, MAJOR = 8, MINOR = 9 };

static void reset(stub_t *unused) {
    (void)unused;
    clear_work(&pending);
    reset_captures();
    reset_streams();
    reset_kernels();
}

static void audit(stub_call_t *call) {
    for (size_t i = 0; i < pending.count; i++) check_host(call, pending.items[i]);
}

STUB_DEFINE(stub, reset, audit)

thread_t *this_thread(void) {
    static _Thread_local thread_t state;
    static uint64_t threads;
    if (state.epoch != stub.epoch) state = (thread_t){.epoch = stub.epoch, .id = ++threads};
    return &state;
}

void remember_error(stub_call_t **call) {
    int status = (*call)->status;
    if (status && status != cudaErrorNotReady) this_thread()->last_error = (cudaError_t)status;
}

cudaError_t answer(stub_call_t *call, cudaError_t status) {
    if (!call->status) call->status = (int)status;
    return (cudaError_t)call->status;
}

void *zeroed(size_t size) {
    void *memory = calloc(1, size);
    if (!memory) {
        fputs("fdhw stub: the host is out of memory\n", stderr);
        abort();
    }
    return memory;
}

#define ERROR(name, text) {name, #name, text}
static const struct {
    cudaError_t code;
    const char *name, *text;
} ERRORS[] = {
    ERROR(cudaSuccess, "no error"),
    ERROR(cudaErrorInvalidValue, "invalid argument"),
    ERROR(cudaErrorMemoryAllocation, "out of memory"),
    ERROR(cudaErrorInitializationError, "initialization error"),
    ERROR(cudaErrorCudartUnloading, "the runtime is shutting down"),
    ERROR(cudaErrorInvalidPitchValue, "invalid pitch"),
    ERROR(cudaErrorInvalidMemcpyDirection, "invalid direction of copy"),
    ERROR(cudaErrorInsufficientDriver, "the driver is missing or too old"),
    ERROR(cudaErrorDevicesUnavailable, "the devices are busy"),
    ERROR(cudaErrorNoDevice, "there is no device"),
    ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    ERROR(cudaErrorIllegalState, "not possible in this state"),
    ERROR(cudaErrorNotReady, "device not ready"),
    ERROR(cudaErrorIllegalAddress, "illegal memory access"),
    ERROR(cudaErrorHostMemoryAlreadyRegistered, "the range is already registered"),
    ERROR(cudaErrorHostMemoryNotRegistered, "the range is not registered"),
    ERROR(cudaErrorLaunchFailure, "a launch failed"),
    ERROR(cudaErrorNotPermitted, "operation not permitted"),
    ERROR(cudaErrorNotSupported, "operation not supported"),
    ERROR(cudaErrorStreamCaptureUnsupported, "not permitted during a capture"),
    ERROR(cudaErrorStreamCaptureInvalidated, "an earlier error invalidated the capture"),
    ERROR(cudaErrorStreamCaptureMerge, "two captures would merge"),
    ERROR(cudaErrorStreamCaptureUnmatched, "the capture began on another stream"),
    ERROR(cudaErrorStreamCaptureUnjoined, "the capture has work that was not joined"),
    ERROR(cudaErrorStreamCaptureIsolation, "a dependency would cross the capture's edge"),
    ERROR(cudaErrorStreamCaptureImplicit, "the default stream would depend on a capture"),
    ERROR(cudaErrorCapturedEvent, "the event was last recorded in a capture"),
    ERROR(cudaErrorStreamCaptureWrongThread, "the capture began on another thread"),
    ERROR(cudaErrorUnknown, "unknown error"),
};

static const char *describe(cudaError_t error, bool name) {
    for (size_t i = 0; i < sizeof ERRORS / sizeof *ERRORS; i++)
        if (ERRORS[i].code == error) return name ? ERRORS[i].name : ERRORS[i].text;
    return "unrecognized error code";
}

const char *cudaGetErrorName(cudaError_t error) { return describe(error, true); }
const char *cudaGetErrorString(cudaError_t error) { return describe(error, false); }

cudaError_t cudaGetLastError(void) {
    STUB_CALL(&stub, call, " ");
    answer(&call, this_thread()->last_error);
    this_thread()->last_error = cudaSuccess;
    return (cudaError_t)call.status;
}

cudaError_t cudaPeekAtLastError(void) {
    STUB_CALL(&stub, call, " ");
    return answer(&call, this_thread()->last_error);
}

static cudaError_t give(stub_call_t *call, int *place, int value) {
    if (!answer(call, place ? cudaSuccess : cudaErrorInvalidValue)) *place = value;
    remember_error(&call);
    return (cudaError_t)call->status;
}

cudaError_t cudaRuntimeGetVersion(int *runtimeVersion) {
    STUB_CALL(&stub, call, " ");
    return give(&call, runtimeVersion, VERSION);
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    STUB_CALL(&stub, call, " ");
    return give(&call, driverVersion, VERSION);
}

cudaError_t cudaGetDeviceCount(int *count) {
    CUDA_CALL(call, " ");
    if (count) *count = 0;
    return give(&call, count, stub.devices);
}

cudaError_t cudaGetDevice(int *device) {
    CUDA_CALL(call, " ");
    return give(&call, device, this_thread()->device);
}

static cudaError_t check_device(stub_call_t *call, int device) {
    bool exists = device >= 0 && device < stub.devices;
    return answer(call, exists ? cudaSuccess : cudaErrorInvalidDevice);
}

cudaError_t cudaSetDevice(int device) {
    CUDA_CALL(call, "device=%d", device);
    if (!check_device(&call, device)) this_thread()->device = device;
    return (cudaError_t)call.status;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device) {
    CUDA_CALL(call, "device=%d", device);
    if (!prop || check_device(&call, device)) return answer(&call, cudaErrorInvalidValue);
    struct cudaDeviceProp known = {
        .name = "fdhw stub GPU",
        .uuid = {'f', 'd', 'h', 'w', (char)device},
        .totalGlobalMem = stub.memory,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .major = MAJOR,
        .minor = MINOR,
    };
    memcpy(prop, &known, offsetof(struct cudaDeviceProp, rest)); /* the caller's is smaller */
    return cudaSuccess;
}

/* The name that CUDA 12's headers give it. */
cudaError_t cudaGetDeviceProperties_v2(struct cudaDeviceProp *prop, int device) {
    return cudaGetDeviceProperties(prop, device);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device) {
    CUDA_CALL(call, "attr=%d device=%d", attr, device);
    check_device(&call, device);
    switch (attr) {
    case cudaDevAttrMaxThreadsPerBlock: return give(&call, value, 1024);
    case cudaDevAttrWarpSize: return give(&call, value, 32);
    case cudaDevAttrIntegrated: return give(&call, value, 0);
    case cudaDevAttrComputeCapabilityMajor: return give(&call, value, MAJOR);
    case cudaDevAttrComputeCapabilityMinor: return give(&call, value, MINOR);
    case cudaDevAttrMultiProcessorCount:
    case cudaDevAttrCanMapHostMemory:
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrHostRegisterSupported: return give(&call, value, 1);
    }
    return answer(&call, cudaErrorInvalidValue);
}

cudaError_t cudaDeviceSynchronize(void) {
    CUDA_CALL(call, " ");
    int device = this_thread()->device;
    cudaError_t refusal = check_device_not_capturing(device);
    if (!refusal) refusal = check_unsafe_call();
    if (!refusal) finish_device(&call, device); /* a wait that fails has still waited */
    return answer(&call, refusal);
}
