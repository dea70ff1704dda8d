/* Runs a hwexport SPIR-V export through Vulkan. C99; it needs the Vulkan loader and nothing else.
 *
 * hwexport_create and hwexport_run are enough to start with. For a stream of frames in the
 * application's own types, see hwexport_prepare. To load from memory, or to use the application's
 * device, see hwexport_open.
 *
 * A model may be used by one thread at a time. Different models share nothing, unless they were
 * given the same queue. */
#ifndef HWEXPORT_H
#define HWEXPORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum hwexport_status {
    HWEXPORT_OK = 0,
    HWEXPORT_ERROR_ARGUMENT = 1,    /* a pointer is null, or a number is out of range */
    HWEXPORT_ERROR_FILE = 2,        /* a file of the export cannot be read */
    HWEXPORT_ERROR_FORMAT = 3,      /* a file is damaged, or from a newer hwexport */
    HWEXPORT_ERROR_NO_DEVICE = 4,   /* there is no Vulkan 1.1 device, or none by that name */
    HWEXPORT_ERROR_FEATURE = 5,     /* the device lacks something that the kernels need */
    HWEXPORT_ERROR_MEMORY = 6,      /* the host or the device is out of memory */
    HWEXPORT_ERROR_VULKAN = 7,      /* the driver failed in another way */
    HWEXPORT_ERROR_DEVICE_LOST = 8, /* the device was reset or removed; create the model again */
    HWEXPORT_ERROR_ROUNDING = 9,    /* the device's doubles are not exact enough for the kernels */
    HWEXPORT_ERROR_PORT = 10,       /* a port cannot have this hwexport_format */
    HWEXPORT_ERROR_BUSY = 11,       /* the frame was submitted, and has not been waited for */
    HWEXPORT_TIMEOUT = 12,          /* the frame is still running; wait again */
    HWEXPORT_ERROR_NOT_TRAINABLE = 13, /* the export was made without --train */
    HWEXPORT_ERROR_LABEL = 14          /* a label is out of range */
} hwexport_status;

/* The type of an array's elements, in the machine's byte order. A bool takes one byte. */
typedef enum hwexport_type {
    HWEXPORT_OWN_TYPE = 0, /* the port's type in the ONNX model */
    HWEXPORT_FLOAT16,
    HWEXPORT_FLOAT32,
    HWEXPORT_FLOAT64,
    HWEXPORT_INT8,
    HWEXPORT_INT16,
    HWEXPORT_INT32,
    HWEXPORT_INT64,
    HWEXPORT_UINT8,
    HWEXPORT_UINT16,
    HWEXPORT_UINT32,
    HWEXPORT_UINT64,
    HWEXPORT_BOOL
} hwexport_type;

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
    hwexport_type type; /* in the ONNX model */
} hwexport_port;

typedef struct hwexport_model hwexport_model;

/* Loads the export in `folder`. `options` may be null. After a failure, `*model` is null. */
hwexport_status hwexport_create(const char *folder, const hwexport_options *options,
                                hwexport_model **model);

/* Gives the contents and the size of a file of the export, such as "kernels/plan.json", or null if
 * there is none. They must last until the next call, or until hwexport_open returns. */
typedef const void *hwexport_reader(void *user, const char *name, size_t *size);

/* Zero it, set `size`, and give either `folder` or `read`. */
typedef struct hwexport_config {
    size_t size; /* sizeof(hwexport_config), so that later versions can add fields */
    const char *folder;
    hwexport_reader *read;
    void *user; /* for `read` */
    hwexport_options options;
    const struct hwexport_vulkan *vulkan; /* the application's device: see the end of this file */
} hwexport_config;

/* hwexport_create, with more choices. Nothing that `config` points to is used after it returns,
 * except the Vulkan objects. */
hwexport_status hwexport_open(const hwexport_config *config, hwexport_model **model);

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

/* How the application holds a port's values. Zeros give the ONNX type, row-major in the ONNX shape.
 * An output may set only `type` and `buffers`. Its values round and saturate to an integer type. */
typedef struct hwexport_format {
    hwexport_type type;
    /* The elements from one index to the next, along each ONNX axis. A negative stride reverses its
     * axis. For a port [1, 3, H, W], RGB pixels have {0, 1, 3 * W, 3} and BGRA {0, -1, 4 * W, 4}. */
    const ptrdiff_t *strides;
    size_t offset; /* the elements before the first one that is read */
    /* If these are set, the model gets (value - mean[c]) / deviation[c], worked out in float32,
     * where c is the index along `channel_axis`. Deviations must be positive. */
    const float *mean, *deviation;
    size_t channel_axis;
    /* The application's own buffer for each frame, in place of a mapped array. */
    const struct hwexport_buffer *buffers;
} hwexport_format;

/* Sets up `frames` frames, from 1 to 64, each with an array for every port. `inputs` and `outputs`
 * have a format for each port, or are null. Call it once for a model.
 *
 * It compiles the conversions and runs the model on what the arrays hold, so that no later
 * hwexport_submit has to wait. Then it does what hwexport_reset does. */
hwexport_status hwexport_prepare(hwexport_model *model, size_t frames, const hwexport_format *inputs,
                                 const hwexport_format *outputs);

/* A frame's array for one port. It lasts as long as the model. The samples of a batch follow each
 * other, in equal parts of it. From hwexport_submit until hwexport_wait succeeds, leave it alone. */
typedef struct hwexport_array {
    void *data; /* null if there is no such array, or if the port has the application's buffers */
    size_t bytes;
    int on_device; /* whether a kernel converts it. If not, hwexport_submit or hwexport_wait does */
} hwexport_array;

hwexport_array hwexport_input_array(const hwexport_model *model, size_t frame, size_t index);
hwexport_array hwexport_output_array(const hwexport_model *model, size_t frame, size_t index);

/* Starts a run on a frame's inputs, and returns at once. Frames run in the order of these calls. */
hwexport_status hwexport_submit(hwexport_model *model, size_t frame);

/* Waits until a frame's outputs are ready, or gives HWEXPORT_TIMEOUT. Zero only asks. */
#define HWEXPORT_FOREVER (~(uint64_t)0)
hwexport_status hwexport_wait(hwexport_model *model, size_t frame, uint64_t nanoseconds);

/* An export that was made with --state or --continuous keeps a state from each run to the next.
 * This returns it to its start, as after hwexport_create. For any other export it does nothing. */
hwexport_status hwexport_reset(hwexport_model *model);

/* An export that was made with --train keeps its weights on the device, and runs with them as they
 * are now. hwexport_reset leaves them alone. */
typedef struct hwexport_training {
    const hwexport_port *labels; /* of one sample */
    size_t classes;              /* labels are int32_t from 0 to classes - 1 or, if this is 0, float */
    float rate;                  /* the default; for fewer than 16 samples, use rate * count / 16 */
    size_t checkpoint_bytes;
    uint64_t saturated; /* how many numbers have hit their limit in training so far */
} hwexport_training;

/* Null if the export cannot be trained. It lasts as long as the model. */
const hwexport_training *hwexport_training_of(const hwexport_model *model);

/* One step of SGD with momentum on a batch of `count` samples, which follow each other in each array.
 * `loss` gets their mean loss before the step, and may be null. If a label or the rate is out of
 * range, nothing changes. */
hwexport_status hwexport_train(hwexport_model *model, size_t count, const float *const *inputs,
                               const void *labels, float rate, float *loss);

/* Its two halves, for a batch that is not in memory all at once: add samples to it, and end it. */
hwexport_status hwexport_accumulate(hwexport_model *model, size_t count, const float *const *inputs,
                                    const void *labels, float *loss);
hwexport_status hwexport_update(hwexport_model *model, float rate);

#include "storage.inc"

/* A checkpoint has all that training changes. Restoring takes the newest whole one, or changes nothing. */
hwexport_checkpoint_status hwexport_save(hwexport_model *model, const hwexport_storage *storage);
hwexport_checkpoint_status hwexport_restore(hwexport_model *model, const hwexport_storage *storage);

#ifdef HWEXPORT_HAS_FILES
/* The file is replaced only once PATH.new is whole and on the disk. */
hwexport_checkpoint_status hwexport_save_file(hwexport_model *model, const char *path);
hwexport_checkpoint_status hwexport_restore_file(hwexport_model *model, const char *path);
#endif

/* Lets submitted frames finish, and frees everything. `model` may be null. */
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

/* To use the application's own Vulkan objects, include vulkan.h before this file. */
#if defined VK_VERSION_1_0 && !defined HWEXPORT_VULKAN_H
#define HWEXPORT_VULKAN_H

/* They must outlive the model. While a function of the model runs, no other thread may use the
 * queue. A run sees all that was submitted to it before, and later commands see the results. */
typedef struct hwexport_vulkan {
    VkInstance instance; /* with an apiVersion of 1.1, or of 1.3 if the export needs any feature */
    VkPhysicalDevice physical_device;
    VkDevice device;
    VkQueue queue; /* one that can compute */
    uint32_t queue_family;
    /* The names of the device's enabled features, such as "shaderInt64", and then a null. Vulkan
     * cannot be asked for them. The export's README lists those that it needs. */
    const char *const *features;
} hwexport_vulkan;

/* A storage buffer that holds a port's array, rounded up to four bytes. The offset is a multiple of
 * minStorageBufferOffsetAlignment. */
typedef struct hwexport_buffer {
    VkBuffer buffer;
    VkDeviceSize offset;
} hwexport_buffer;
#endif
