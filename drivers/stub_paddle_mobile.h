/* What the paddle-mobile stub hands to Python's `compute` in a prediction. */
#ifndef FDHW_STUB_PADDLE_MOBILE_H
#define FDHW_STUB_PADDLE_MOBILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *name;
    float *data;
    const int64_t *dims;
    size_t rank;
    bool has_boxes; /* then dims[0] is the room for rows, */
    int64_t rows;   /* and `compute` says here how many it wrote */
} stub_paddle_tensor_t;

typedef struct {
    stub_paddle_tensor_t *tensors; /* the inputs, then the outputs */
    size_t input_count;
    size_t output_count;
    /* What the net loaded, with the parameters in their combined form. */
    const char *program, *params;
    size_t program_size, params_size;
    bool quantised;
} stub_paddle_prediction_t;

#endif
