/* Runs a hwexport SPIR-V export through Vulkan. C99; it needs the Vulkan loader and nothing else.
 *
 * A model may be used by one thread at a time. Different models do not share anything. */
#ifndef HWEXPORT_H
#define HWEXPORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum hwexport_status {
    HWEXPORT_OK = 0,
    HWEXPORT_ERROR_ARGUMENT = 1,    /* a pointer is null */
    HWEXPORT_ERROR_FILE = 2,        /* a file of the export cannot be read */
    HWEXPORT_ERROR_FORMAT = 3,      /* a file is damaged, or from a newer hwexport */
    HWEXPORT_ERROR_NO_DEVICE = 4,   /* there is no Vulkan 1.1 device, or none by that name */
    HWEXPORT_ERROR_FEATURE = 5,     /* the device lacks something that the kernels need */
    HWEXPORT_ERROR_MEMORY = 6,      /* the host or the device is out of memory */
    HWEXPORT_ERROR_VULKAN = 7,      /* the driver failed in another way */
    HWEXPORT_ERROR_DEVICE_LOST = 8, /* the device was reset or removed; create the model again */
    HWEXPORT_ERROR_ROUNDING = 9     /* the device's doubles are not exact enough for the kernels */
} hwexport_status;

/* Zeros give the defaults. */
typedef struct hwexport_options {
    const char *device;         /* an index or part of a name; by default, the best kind */
    const char *pipeline_cache; /* a file in which to keep compiled kernels between runs */
    int staged;                 /* copy through a host buffer, as on a discrete GPU */
} hwexport_options;

/* An ONNX input or output: real = scale * (code - zero_point). */
typedef struct hwexport_port {
    const char *name;
    size_t rank;
    const size_t *shape; /* of one sample */
    size_t elements;     /* of one run: a sample's, times hwexport_batch() */
    double scale, zero_point;
    int64_t min, max; /* the range of the codes */
    /* Null, unless the port has a scale for each channel. Then `scale` is NaN, and here is the
     * scale of each of the port's `elements`. */
    const double *scales;
} hwexport_port;

typedef struct hwexport_model hwexport_model;

/* Loads the export in `folder`. `options` may be null. After a failure, `*model` is null. */
hwexport_status hwexport_create(const char *folder, const hwexport_options *options,
                                hwexport_model **model);

/* Runs one batch. Each port has an array of its `elements` real values, row-major in the ONNX
 * shape, sample after sample. Inputs saturate, and NaN counts as the least value.
 *
 * On a GPU the first run is slower, since it measures how to cut the work into short submissions.
 * Once the device has failed in a run, every later run of the model gives the same status. */
hwexport_status hwexport_run(hwexport_model *model, const float *const *inputs,
                             float *const *outputs);

/* The same with integer codes, which are exact for every type of port. */
hwexport_status hwexport_run_codes(hwexport_model *model, const int64_t *const *inputs,
                                   int64_t *const *outputs);

/* An export that was made with --state or --continuous keeps a state from each run to the next.
 * This returns it to its start, as after hwexport_create. For any other export it does nothing. */
hwexport_status hwexport_reset(hwexport_model *model);

/* Frees everything. `model` may be null. */
void hwexport_destroy(hwexport_model *model);

/* The port with this index, or null past the last one. */
const hwexport_port *hwexport_input(const hwexport_model *model, size_t index);
const hwexport_port *hwexport_output(const hwexport_model *model, size_t index);

size_t hwexport_batch(const hwexport_model *model);
const char *hwexport_device_name(const hwexport_model *model);
const char *hwexport_status_text(hwexport_status status);

#ifdef __cplusplus
}
#endif
#endif
