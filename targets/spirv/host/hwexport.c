/* See hwexport.h. The parts, in order: JSON, ports, the device, pacing, buffers, kernels, arrays,
 * conversions, frames, checkpoints, training, the API. */
#if !defined _WIN32 && !defined _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L /* for a clock, which C99 lacks */
#endif
#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <vulkan/vulkan.h>

#include "hwexport.h"

#ifndef VK_VERSION_1_3
#error "The Vulkan headers must be those of version 1.3 or later. The device may be older."
#endif

enum { FORMAT_VERSION = 4, MAX_BINDINGS = 4, MAX_DEPTH = 32, MAX_RANK = 64, MAX_DEVICES = 64 };
enum { MAX_FRAMES = 64 };
enum { ARENA, WEIGHTS, STAGING, VERDICTS, BUFFERS };
enum { INPUTS, OUTPUTS };
#define MAX_ELEMENTS ((int64_t)1 << 28)
#define MAX_BYTES ((int64_t)1 << 32)

#define TRY(call)                               \
    do {                                        \
        hwexport_status tried = (call);         \
        if (tried != HWEXPORT_OK) return tried; \
    } while (0)
#define REQUIRE(condition, error) TRY((condition) ? HWEXPORT_OK : HWEXPORT_ERROR_##error)
#define VK(call) TRY(translated(call))
#define INFO(Type, name, TYPE) Type name = {.sType = VK_STRUCTURE_TYPE_##TYPE}

typedef struct {
    hwexport_port about;
    size_t shape[MAX_RANK];
    size_t order[MAX_RANK];   /* of the ONNX axes, in the matrix of codes */
    size_t strides[MAX_RANK]; /* of each ONNX axis, in that matrix */
    size_t rows, channels, scale_count;
    const double *channel_scales;
    uint32_t *places; /* of each element, among the codes that start at `span.srcOffset` */
    VkBufferCopy span;
    int bits, is_signed, is_interleaved, is_sticky, is_single, is_whole;
    double least, greatest; /* that the ONNX type holds */
} Port;

/* A tensor that lasts from one run to the next. `span` copies its next value over it. */
typedef struct {
    VkBufferCopy span;
    int bits;
    int64_t initial;
} State;

typedef struct {
    VkBuffer handle;
    VkDeviceMemory memory;
    VkDeviceSize size;
    unsigned char *mapped;
} Buffer;

/* A dispatch or, with no pipeline, a copy. */
typedef struct {
    VkPipeline pipeline;
    const char *file; /* only in the first job with this pipeline */
    VkDescriptorSet set;
    uint32_t groups[3];
    VkBuffer source, target;
    VkBufferCopy span;
    uint64_t size;   /* in units: workgroups, or blocks of bytes */
    double capacity; /* the units that fill one submission, or 0 until that is measured */
    size_t repeated; /* so many jobs, from this one on, run `times` times over */
    uint64_t times;
} Job;

/* The jobs of one run, and their command buffers. */
typedef struct {
    Job *jobs;
    size_t job_count;
    int is_measured, is_pending;
    VkCommandBuffer commands;  /* the submission that is being recorded, if any */
    double filled;             /* the share of it that is taken */
    VkCommandBuffer *recorded; /* all submissions, that one included */
    size_t recorded_count;
    VkFence fence;
    struct Slot *slots; /* for the inputs and then the outputs, unless the run has bare codes */
} Frame;

/* Frames that hold their ports' arrays alike. */
typedef struct {
    struct PortArray *arrays;
    Frame *frames;
    size_t count;
} Ring;

/* Memory that lives as long as the model. */
typedef struct Block {
    struct Block *next;
    void *data;
} Block;

/* Vulkan objects that do so. Any of them can be null. */
typedef struct Owned {
    struct Owned *next;
    Buffer buffer;
    VkPipeline pipeline;
    VkDescriptorPool pool;
    Frame *frame;
} Owned;

struct hwexport_model {
    Block *blocks;
    Owned *owned;
    const hwexport_config *config; /* only while it loads */
    const char *manifest, *plan;
    int damaged; /* a field of the JSON was missing or out of range */
    hwexport_status failure; /* of an earlier run, after which the device's state is unknown */
    int addresses, staged, is_borrowed;
    size_t batch, port_count[2], state_count, kernel_count;
    Port *ports[2];
    State *states;
    VkInstance instance;
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    VkExtensionProperties *extensions;
    uint32_t extension_count, queue_family;
    VkDevice device;
    VkQueue queue;
    VkCommandPool command_pool;
    Buffer buffers[BUFFERS];
    VkDescriptorSetLayout set_layout;
    VkDescriptorPool descriptor_pool; /* the latest */
    VkPipelineLayout layout;
    VkPipelineCache cache;
    Job *kernels;
    struct Trainer *trainer; /* null unless the export can be trained */
    Frame chores, codes; /* for uploads, and for a run whose codes the host packs in place */
    Ring floats, stream; /* for hwexport_run on a GPU, and from hwexport_prepare */
    uint64_t pushed[3];  /* the addresses of the weights and the arena, and a repeat's iteration */
};
typedef hwexport_model Model;

static hwexport_status translated(VkResult result) {
    switch (result) {
    case VK_SUCCESS:
    case VK_INCOMPLETE: return HWEXPORT_OK;
    case VK_ERROR_OUT_OF_HOST_MEMORY:
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: return HWEXPORT_ERROR_MEMORY;
    case VK_ERROR_INCOMPATIBLE_DRIVER: return HWEXPORT_ERROR_NO_DEVICE;
    case VK_ERROR_FEATURE_NOT_PRESENT:
    case VK_ERROR_EXTENSION_NOT_PRESENT: return HWEXPORT_ERROR_FEATURE;
    case VK_ERROR_DEVICE_LOST: return HWEXPORT_ERROR_DEVICE_LOST;
    default: return HWEXPORT_ERROR_VULKAN;
    }
}

/* Zeroed, with one element to spare. Null if there is no room. */
static void *allocate(Model *m, size_t count, size_t size) {
    Block *block = malloc(sizeof *block);
    if (!block) return NULL;
    block->next = m->blocks;
    m->blocks = block;
    return block->data = calloc(count + 1, size);
}

static hwexport_status own(Model *m, Owned **owned) {
    REQUIRE(*owned = allocate(m, 0, sizeof **owned), MEMORY);
    (*owned)->next = m->owned;
    m->owned = *owned;
    return HWEXPORT_OK;
}

#include "json.inc"

#include "ports.inc"

#include "device.inc"

#include "pacing.inc"

#include "buffers.inc"

#include "kernels.inc"

#include "arrays.inc"

#include "conversions.inc"

#include "frames.inc"

#include "crc32.inc"

#include "checkpoint.inc"

#include "training.inc"

/* ---- The API ---- */

static hwexport_status load(Model *m) {
    const hwexport_options *options = &m->config->options;
    TRY(read_export(m));
    TRY(m->config->vulkan ? borrow_device(m, m->config->vulkan) : open_device(m, options->device));
    m->staged = options->staged || !is_unified(m) ||
                m->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    TRY(create_command_pool(m));
    TRY(create_frame(m, &m->chores));
    TRY(create_layout(m));
    TRY(create_descriptor_pool(m, 1)); /* for check_doubles */
    TRY(open_cache(m, options->pipeline_cache));
    if (needs(m, "shaderFloat64")) TRY(check_doubles(m));
    TRY(fill_buffers(m));
    if (m->addresses) TRY(find_addresses(m));
    if (member(m->plan, "training")) TRY(create_trainer(m, member(m->plan, "training")));
    TRY(create_kernels(m, m->plan));
    TRY(create_run(m, &m->codes, NULL, 0));
    save_cache(m, options->pipeline_cache);
    return reset_states(m);
}

hwexport_status hwexport_open(const hwexport_config *config, hwexport_model **model) {
    hwexport_status status;
    REQUIRE(model, ARGUMENT);
    *model = NULL;
    REQUIRE(config && config->size == sizeof *config && !config->folder != !config->read, ARGUMENT);
    REQUIRE(*model = calloc(1, sizeof **model), MEMORY);
    (*model)->config = config;
    status = load(*model);
    (*model)->config = NULL;
    if (status != HWEXPORT_OK) {
        hwexport_destroy(*model);
        *model = NULL;
    }
    return status;
}

hwexport_status hwexport_create(const char *folder, const hwexport_options *options,
                                hwexport_model **model) {
    hwexport_config config = {.size = sizeof config, .folder = folder};
    if (options) config.options = *options;
    return hwexport_open(&config, model);
}

/* On a GPU, a copy and a kernel are many times faster than the host's own conversion. */
static hwexport_status run_converted(Model *m, const float *const *inputs, float *const *outputs) {
    size_t i, count = m->port_count[INPUTS];
    Frame *f;
    if (!m->floats.count) TRY(create_float_ring(m));
    f = m->floats.frames;
    for (i = 0; i < count; i++) memcpy(f->slots[i].data, inputs[i], m->floats.arrays[i].bytes);
    convert_on_host(m, &m->floats, f, INPUTS);
    TRY(run_jobs(m, f));
    convert_on_host(m, &m->floats, f, OUTPUTS);
    for (i = 0; i < m->port_count[OUTPUTS]; i++)
        memcpy(outputs[i], f->slots[count + i].data, m->floats.arrays[count + i].bytes);
    return HWEXPORT_OK;
}

hwexport_status hwexport_run(hwexport_model *m, const float *const *inputs, float *const *outputs) {
    const Port *p;
    size_t i, k;
    REQUIRE(m && inputs && outputs, ARGUMENT);
    for (i = 0; i < m->port_count[INPUTS]; i++) REQUIRE(inputs[i], ARGUMENT);
    for (i = 0; i < m->port_count[OUTPUTS]; i++) REQUIRE(outputs[i], ARGUMENT);
    TRY(finish_frames(m));
    if (is_worth_converting(m)) return m->failure = run_converted(m, inputs, outputs);
    for (i = 0, p = m->ports[INPUTS]; i < m->port_count[INPUTS]; i++, p++)
        for (k = 0; k < p->about.elements; k++)
            put(codes_of(m, p), p, k, encode(p, scale_at(p, k), inputs[i][k]));
    TRY(m->failure = run_jobs(m, &m->codes));
    for (i = 0, p = m->ports[OUTPUTS]; i < m->port_count[OUTPUTS]; i++, p++)
        for (k = 0; k < p->about.elements; k++)
            outputs[i][k] = (float)decode(p, scale_at(p, k), get(codes_of(m, p), p, k));
    return HWEXPORT_OK;
}

hwexport_status hwexport_run_codes(hwexport_model *m, const int64_t *const *inputs,
                                   int64_t *const *outputs) {
    const Port *p;
    size_t i, k;
    REQUIRE(m && inputs && outputs, ARGUMENT);
    TRY(finish_frames(m));
    for (i = 0, p = m->ports[INPUTS]; i < m->port_count[INPUTS]; i++, p++) {
        REQUIRE(inputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++)
            put(codes_of(m, p), p, k, clamp(inputs[i][k], p->about.min, p->about.max));
    }
    TRY(m->failure = run_jobs(m, &m->codes));
    for (i = 0, p = m->ports[OUTPUTS]; i < m->port_count[OUTPUTS]; i++, p++) {
        REQUIRE(outputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++) outputs[i][k] = get(codes_of(m, p), p, k);
    }
    return HWEXPORT_OK;
}

hwexport_status hwexport_prepare(hwexport_model *m, size_t frames, const hwexport_format *inputs,
                                 const hwexport_format *outputs) {
    const hwexport_format *formats[] = {inputs, outputs};
    Ring ring;
    REQUIRE(m && !m->stream.count && 1 <= frames && frames <= MAX_FRAMES, ARGUMENT);
    TRY(m->failure);
    TRY(create_ring(m, &ring, frames, formats, 0));
    TRY(m->failure = warm_up(m, &ring));
    m->stream = ring;
    return hwexport_reset(m);
}

hwexport_array hwexport_input_array(const hwexport_model *m, size_t frame, size_t index) {
    return array_of(m, frame, INPUTS, index);
}

hwexport_array hwexport_output_array(const hwexport_model *m, size_t frame, size_t index) {
    return array_of(m, frame, OUTPUTS, index);
}

hwexport_status hwexport_submit(hwexport_model *m, size_t frame) {
    Frame *f;
    REQUIRE(m && frame < m->stream.count, ARGUMENT);
    TRY(m->failure);
    f = &m->stream.frames[frame];
    REQUIRE(!f->is_pending, BUSY);
    convert_on_host(m, &m->stream, f, INPUTS);
    return m->failure = queue_recorded(m, f);
}

hwexport_status hwexport_wait(hwexport_model *m, size_t frame, uint64_t nanoseconds) {
    VkResult result;
    Frame *f;
    REQUIRE(m && frame < m->stream.count, ARGUMENT);
    TRY(m->failure);
    f = &m->stream.frames[frame];
    if (!f->is_pending) return HWEXPORT_OK;
    result = vkWaitForFences(m->device, 1, &f->fence, VK_TRUE, nanoseconds);
    if (result == VK_TIMEOUT) return HWEXPORT_TIMEOUT;
    TRY(m->failure = translated(result ? result : vkResetFences(m->device, 1, &f->fence)));
    f->is_pending = 0;
    convert_on_host(m, &m->stream, f, OUTPUTS);
    return HWEXPORT_OK;
}

hwexport_status hwexport_reset(hwexport_model *m) {
    REQUIRE(m, ARGUMENT);
    TRY(finish_frames(m));
    return m->failure = reset_states(m);
}

static void destroy_buffer(const Model *m, const Buffer *b) {
    vkDestroyBuffer(m->device, b->handle, NULL);
    vkFreeMemory(m->device, b->memory, NULL);
}

void hwexport_destroy(hwexport_model *m) {
    if (!m) return;
    if (m->device) {
        /* The application's work on its queue is waited for only if ours may be unfinished. */
        if (finish_frames(m) != HWEXPORT_OK) vkQueueWaitIdle(m->queue);
        vkDestroyCommandPool(m->device, m->command_pool, NULL);
        for (const Owned *owned = m->owned; owned; owned = owned->next) {
            destroy_buffer(m, &owned->buffer);
            vkDestroyPipeline(m->device, owned->pipeline, NULL);
            vkDestroyDescriptorPool(m->device, owned->pool, NULL);
            if (!owned->frame) continue;
            vkDestroyFence(m->device, owned->frame->fence, NULL);
            free(owned->frame->recorded);
        }
        vkDestroyPipelineCache(m->device, m->cache, NULL);
        vkDestroyPipelineLayout(m->device, m->layout, NULL);
        vkDestroyDescriptorSetLayout(m->device, m->set_layout, NULL);
        for (int i = 0; i < BUFFERS; i++) destroy_buffer(m, &m->buffers[i]);
        if (!m->is_borrowed) vkDestroyDevice(m->device, NULL);
    }
    if (m->instance && !m->is_borrowed) vkDestroyInstance(m->instance, NULL);
    for (Block *block; (block = m->blocks); free(block)) {
        m->blocks = block->next;
        free(block->data);
    }
    free(m);
}

const hwexport_port *hwexport_input(const hwexport_model *m, size_t index) {
    return m && index < m->port_count[INPUTS] ? &m->ports[INPUTS][index].about : NULL;
}

const hwexport_port *hwexport_output(const hwexport_model *m, size_t index) {
    return m && index < m->port_count[OUTPUTS] ? &m->ports[OUTPUTS][index].about : NULL;
}

size_t hwexport_batch(const hwexport_model *m) { return m ? m->batch : 0; }

const char *hwexport_device_name(const hwexport_model *m) { return m ? m->properties.deviceName : ""; }

const char *hwexport_status_text(hwexport_status status) {
    switch (status) {
    case HWEXPORT_OK: return "Done.";
    case HWEXPORT_ERROR_ARGUMENT: return "An argument is null, or out of range.";
    case HWEXPORT_ERROR_FILE: return "A file of the export cannot be read. Check the folder's path.";
    case HWEXPORT_ERROR_FORMAT:
        return "The export is damaged, or newer than this host. Export again, and use its host.";
    case HWEXPORT_ERROR_NO_DEVICE:
#ifdef __APPLE__
        return "No Vulkan 1.1 device was found. On macOS the driver is MoltenVK: install it, or set "
               "VK_DRIVER_FILES to the path of its MoltenVK_icd.json.";
#else
        return "No Vulkan 1.1 device was found.";
#endif
    case HWEXPORT_ERROR_FEATURE:
        return "The device lacks a feature that the kernels need, or the application did not enable "
               "it. Export with --profile portable.";
    case HWEXPORT_ERROR_MEMORY: return "The host or the device is out of memory.";
    case HWEXPORT_ERROR_VULKAN: return "The Vulkan driver failed.";
    case HWEXPORT_ERROR_DEVICE_LOST:
        return "The device was lost. It was removed, or its driver reset it after a fault or a "
               "timeout. Destroy the model, and create it again.";
    case HWEXPORT_ERROR_ROUNDING:
        return "The device rounds the doubles in which the cpu profile keeps exact sums. Export "
               "with another profile, such as --profile portable.";
    case HWEXPORT_ERROR_PORT:
        return "A port cannot have this format. Check its axis, deviations, strides and offsets. An "
               "output has none of those, and a port that the host converts has no buffers.";
    case HWEXPORT_ERROR_BUSY: return "The frame was submitted already. Wait for it first.";
    case HWEXPORT_TIMEOUT: return "The frame is still running.";
    case HWEXPORT_ERROR_NOT_TRAINABLE: return "The export cannot be trained. Export again with --train.";
    case HWEXPORT_ERROR_LABEL: return "A label is out of range, so nothing was trained.";
    }
    return "Unknown status.";
}
