/* What the paddle-mobile stub hands to Python's `compute` in a prediction. */
#ifndef FDHW_STUB_PADDLE_MOBILE_H
#define FDHW_STUB_PADDLE_MOBILE_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *name;
    float *data;
    const int64_t *dims;
    size_t rank;
} stub_paddle_tensor_t;

typedef struct {
    const stub_paddle_tensor_t *tensors; /* the inputs, then the outputs */
    size_t input_count;
    size_t output_count;
} stub_paddle_prediction_t;

#endif
