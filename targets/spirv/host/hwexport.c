/* See hwexport.h. The parts, in order: JSON, ports, the device, pacing, buffers, kernels, the API. */
#if !defined _WIN32 && !defined _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L /* for a clock, which C99 lacks */
#endif
#include "hwexport.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <vulkan/vulkan.h>

#ifndef VK_VERSION_1_3
#error "The Vulkan headers must be those of version 1.3 or later. The device may be older."
#endif

enum { FORMAT_VERSION = 3, MAX_BINDINGS = 4, MAX_DEPTH = 32, MAX_RANK = 64, MAX_DEVICES = 64 };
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
    uint32_t *places; /* of each element, among the codes that start at `span.srcOffset` */
    VkBufferCopy span;
    int bits, is_signed, is_sticky, is_single, is_whole;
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
    const char *file; /* only in the job that owns the pipeline */
    VkDescriptorSet set;
    uint32_t groups[3];
    int source, target;
    VkBufferCopy span;
    uint64_t size;   /* in units: workgroups, or blocks of bytes */
    double capacity; /* the units that fill one submission, or 0 until that is measured */
    size_t repeated; /* so many jobs, from this one on, run `times` times over */
    uint64_t times;
} Job;

/* Memory that lives as long as the model. */
typedef struct Block {
    struct Block *next;
    void *data;
} Block;

struct hwexport_model {
    Block *blocks;
    const char *folder, *manifest, *plan;
    int damaged; /* a field of the JSON was missing or out of range */
    hwexport_status failure; /* of an earlier run, after which the device's state is unknown */
    int addresses, staged, is_measured;
    size_t batch, port_count[2], state_count, job_count;
    Port *ports[2];
    State *states;
    VkInstance instance;
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkPhysicalDeviceMemoryProperties memory;
    VkExtensionProperties *extensions;
    uint32_t extension_count;
    VkDevice device;
    VkQueue queue;
    VkCommandPool command_pool;
    VkCommandBuffer commands;  /* the submission that is being recorded, if any */
    double filled;             /* the share of it that is taken */
    VkCommandBuffer *recorded; /* all submissions, that one included */
    size_t recorded_count;
    VkFence fence;
    Buffer buffers[BUFFERS];
    VkDescriptorSetLayout set_layout;
    VkDescriptorPool descriptor_pool;
    VkPipelineLayout layout;
    VkPipelineCache cache;
    Job *jobs;
    uint64_t pushed[3]; /* the addresses of the weights and the arena, and a repeat's iteration */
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

#include "json.inc"

#include "ports.inc"

#include "device.inc"

#include "pacing.inc"

#include "buffers.inc"

#include "kernels.inc"

/* ---- The API ---- */

static hwexport_status load(Model *m, const hwexport_options *options) {
    TRY(read_export(m));
    TRY(create_instance(m));
    TRY(choose_device(m, options->device));
    m->staged = options->staged || !is_unified(m) ||
                m->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    TRY(create_device(m));
    TRY(create_layout(m));
    TRY(open_cache(m, options->pipeline_cache));
    if (needs(m, "shaderFloat64")) TRY(check_doubles(m));
    TRY(fill_buffers(m));
    if (m->addresses) TRY(find_addresses(m));
    TRY(create_jobs(m));
    if (m->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) merge_jobs(m); /* no watchdog */
    save_cache(m, options->pipeline_cache);
    return reset_states(m);
}

hwexport_status hwexport_create(const char *folder, const hwexport_options *options,
                                hwexport_model **model) {
    static const hwexport_options defaults = {NULL, NULL, 0};
    hwexport_status status;
    REQUIRE(model, ARGUMENT);
    *model = NULL;
    REQUIRE(folder, ARGUMENT);
    REQUIRE(*model = calloc(1, sizeof **model), MEMORY);
    (*model)->folder = folder;
    if ((status = load(*model, options ? options : &defaults)) != HWEXPORT_OK) {
        hwexport_destroy(*model);
        *model = NULL;
    }
    return status;
}

hwexport_status hwexport_run(hwexport_model *m, const float *const *inputs, float *const *outputs) {
    const Port *p;
    size_t i, k;
    REQUIRE(m && inputs && outputs, ARGUMENT);
    TRY(m->failure);
    for (i = 0, p = m->ports[INPUTS]; i < m->port_count[INPUTS]; i++, p++) {
        REQUIRE(inputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++) put(m, p, k, encode(p, k, inputs[i][k]));
    }
    TRY(m->failure = run_jobs(m));
    for (i = 0, p = m->ports[OUTPUTS]; i < m->port_count[OUTPUTS]; i++, p++) {
        REQUIRE(outputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++) outputs[i][k] = decode(p, k, get(m, p, k));
    }
    return HWEXPORT_OK;
}

hwexport_status hwexport_run_codes(hwexport_model *m, const int64_t *const *inputs,
                                   int64_t *const *outputs) {
    const Port *p;
    size_t i, k;
    REQUIRE(m && inputs && outputs, ARGUMENT);
    TRY(m->failure);
    for (i = 0, p = m->ports[INPUTS]; i < m->port_count[INPUTS]; i++, p++) {
        REQUIRE(inputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++)
            put(m, p, k, clamp(inputs[i][k], p->about.min, p->about.max));
    }
    TRY(m->failure = run_jobs(m));
    for (i = 0, p = m->ports[OUTPUTS]; i < m->port_count[OUTPUTS]; i++, p++) {
        REQUIRE(outputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++) outputs[i][k] = get(m, p, k);
    }
    return HWEXPORT_OK;
}

hwexport_status hwexport_reset(hwexport_model *m) {
    REQUIRE(m, ARGUMENT);
    TRY(m->failure);
    return m->failure = reset_states(m);
}

void hwexport_destroy(hwexport_model *m) {
    if (!m) return;
    if (m->device) {
        vkDeviceWaitIdle(m->device);
        vkDestroyCommandPool(m->device, m->command_pool, NULL);
        while (m->job_count--)
            if (m->jobs[m->job_count].file) vkDestroyPipeline(m->device, m->jobs[m->job_count].pipeline, NULL);
        vkDestroyPipelineCache(m->device, m->cache, NULL);
        vkDestroyPipelineLayout(m->device, m->layout, NULL);
        vkDestroyDescriptorPool(m->device, m->descriptor_pool, NULL);
        vkDestroyDescriptorSetLayout(m->device, m->set_layout, NULL);
        for (int i = 0; i < BUFFERS; i++) {
            vkDestroyBuffer(m->device, m->buffers[i].handle, NULL);
            vkFreeMemory(m->device, m->buffers[i].memory, NULL);
        }
        vkDestroyFence(m->device, m->fence, NULL);
        vkDestroyDevice(m->device, NULL);
    }
    if (m->instance) vkDestroyInstance(m->instance, NULL);
    for (Block *block; (block = m->blocks); free(block)) {
        m->blocks = block->next;
        free(block->data);
    }
    free(m->recorded);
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
    case HWEXPORT_ERROR_ARGUMENT: return "An argument is null.";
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
        return "The device lacks a feature that the kernels need. Export with --profile portable.";
    case HWEXPORT_ERROR_MEMORY: return "The host or the device is out of memory.";
    case HWEXPORT_ERROR_VULKAN: return "The Vulkan driver failed.";
    case HWEXPORT_ERROR_DEVICE_LOST:
        return "The device was lost. It was removed, or its driver reset it after a fault or a "
               "timeout. Destroy the model, and create it again.";
    case HWEXPORT_ERROR_ROUNDING:
        return "The device rounds the doubles in which the cpu profile keeps exact sums. Export "
               "with another profile, such as --profile portable.";
    }
    return "Unknown status.";
}
