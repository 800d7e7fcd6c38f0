/* The C face of paddle-mobile's C++ API (paddle_mobile::wrap), as paddle_mobile_shim.cpp gives it.
 *
 * Nothing here validates a model or a shape: fdhw.paddle_mobile.Net does that first.
 */
#ifndef FDHW_PADDLE_MOBILE_H
#define FDHW_PADDLE_MOBILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    PM_OK = 0,
    PM_FAILED = 1,        /* the library returned false, or nothing */
    PM_EXCEPTION = 2,     /* the library threw */
    PM_OUT_OF_MEMORY = 3, /* it threw for want of memory */
    PM_WRONG_SHAPE = 4,   /* a result does not have the shape that the caller made room for */
    PM_NO_LIBRARY = 5,    /* the file does not load, or lacks the API */
    PM_OTHER_ABI = 6      /* it was built against another C++ standard library */
} pm_status;

typedef enum { PM_CPU = 0, PM_OPENCL = 1 } pm_device;

typedef struct pm_library pm_library;
typedef struct pm_net pm_net;

typedef struct {
    bool optimize;
    bool quantification;
    int batch_size;
    bool lod_mode;
} pm_load_options;

typedef struct {
    const char *name;
    const int64_t *dims;
    size_t rank;
} pm_tensor;

/* Why this thread's last failing call failed. */
const char *pm_last_error(void);

/* A library stays open until the process ends. Opening it again gives the same handle. */
pm_status pm_open(const char *path, const pm_library **library);

pm_status pm_create(const pm_library *library, pm_device device, pm_net **net);
void pm_destroy(pm_net *net);

/* The library keeps the count per calling thread, so predictions repeat this where they must. */
pm_status pm_set_threads(pm_net *net, int count);
pm_status pm_set_cl_path(pm_net *net, const char *path);

pm_status pm_load_folder(pm_net *net, const char *folder, const pm_load_options *options);
pm_status pm_load_files(pm_net *net, const char *program, const char *params,
                        const pm_load_options *options);
pm_status pm_load_memory(pm_net *net, const uint8_t *program, size_t program_size,
                         const uint8_t *params, size_t params_size, const pm_load_options *options);

/* The library borrows data until the next prediction ends. Its kernels read a little past the end,
 * so data that unreadable memory follows is copied. */
pm_status pm_feed(pm_net *net, const char *name, const float *data, const int64_t *dims,
                  size_t rank);
pm_status pm_predict(pm_net *net);
pm_status pm_predict_tensor(pm_net *net, const float *data, const int64_t *dims, size_t rank);
pm_status pm_predict_vector(pm_net *net, const float *data, const int64_t *dims, size_t rank,
                            float *result, size_t result_count);

/* Copies an output into result, provided that its shape is dims. */
pm_status pm_fetch(pm_net *net, const char *name, float *result, const int64_t *dims, size_t rank);

/* The rows of a matrix that is an output. It is 0 for the lone -1 that stands for no boxes. */
pm_status pm_count_rows(pm_net *net, const char *name, int64_t *rows);

/* Feeds, predicts and fetches in one call. Both arrays list the inputs, then the outputs. */
pm_status pm_infer(pm_net *net, const pm_tensor *tensors, float *const *data, size_t input_count,
                   size_t output_count);
/* The member function at which this net's last pm_infer stopped. */
const char *pm_last_step(const pm_net *net);

#ifdef __cplusplus
}
#endif

#endif
