/* What the CUDA stub offers beyond libcudart: kernels that are written in Python. */
#ifndef FDHW_STUB_CUDA_H
#define FDHW_STUB_CUDA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t address;
    uint64_t size;
    bool write;
} stub_cuda_range_t;

/* Enqueues a callback whose data points to `id`, and returns a cudaError_t. */
int stub_cuda_launch(uint64_t stream, const char *name, uint64_t id,
                     const stub_cuda_range_t *ranges, size_t count);

/* Returns the id of a kernel that can never run again, or 0 when there is no more. */
uint64_t stub_cuda_take_finished(void);

/* Copies from or to memory as it is now. Returns false, with a violation, for a bad range. */
bool stub_cuda_access(uint64_t address, void *bytes, uint64_t size, bool write);

bool stub_cuda_holds(uint64_t address, uint64_t size);
bool stub_cuda_is_capturing(uint64_t stream);
int stub_cuda_current_device(void);
size_t stub_cuda_pending(void);

#endif
