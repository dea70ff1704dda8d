/* See hwexport.h. The parts, in order: files, JSON, ports, the device, buffers, kernels, the API. */
#include "hwexport.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vulkan/vulkan.h>

#ifndef VK_VERSION_1_3
#error "The Vulkan headers must be those of version 1.3 or later. The device may be older."
#endif

enum { FORMAT_VERSION = 3, MAX_BINDINGS = 4, MAX_DEPTH = 32, MAX_RANK = 64, MAX_DEVICES = 64 };
enum { ARENA, WEIGHTS, STAGING, BUFFERS };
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

typedef struct {
    VkBuffer handle;
    VkDeviceMemory memory;
    VkDeviceSize size;
    unsigned char *mapped;
} Buffer;

typedef struct {
    VkPipeline pipeline;
    VkDescriptorSet set;
    uint32_t groups[3];
} Kernel;

/* Memory that lives as long as the model. */
typedef struct Block {
    struct Block *next;
    void *data;
} Block;

struct hwexport_model {
    Block *blocks;
    const char *folder, *manifest, *plan;
    int damaged; /* a field of the JSON was missing or out of range */
    int addresses, staged;
    size_t batch, port_count[2], kernel_count;
    Port *ports[2];
    VkInstance instance;
    VkPhysicalDevice physical;
    VkPhysicalDeviceProperties properties;
    VkExtensionProperties *extensions;
    uint32_t extension_count;
    VkDevice device;
    VkQueue queue;
    VkCommandPool command_pool;
    VkCommandBuffer commands;
    VkFence fence;
    Buffer buffers[BUFFERS];
    VkDescriptorSetLayout set_layout;
    VkDescriptorPool descriptor_pool;
    VkPipelineLayout layout;
    VkPipelineCache cache;
    Kernel *kernels;
    uint64_t pushed[3]; /* the addresses of the weights and the arena, and a repeat's turn */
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

/* ---- Files ---- */

static char *joined(Model *m, const char *a, const char *b, const char *c) {
    char *text = allocate(m, strlen(a) + strlen(b) + strlen(c), 1);
    return text ? strcat(strcat(strcpy(text, a), b), c) : NULL;
}

/* The content ends in an extra zero byte. */
static hwexport_status read_file(Model *m, const char *path, char **content, size_t *size) {
    FILE *file;
    long length;
    hwexport_status status = HWEXPORT_ERROR_FILE;
    REQUIRE(path, MEMORY);
    REQUIRE(file = fopen(path, "rb"), FILE);
    if (fgetc(file) != EOF && !fseek(file, 0, SEEK_END) && (length = ftell(file)) > 0 &&
        !fseek(file, 0, SEEK_SET)) {
        *size = (size_t)length;
        if (!(*content = allocate(m, *size, 1))) status = HWEXPORT_ERROR_MEMORY;
        else if (fread(*content, 1, *size, file) == *size) status = HWEXPORT_OK;
    }
    fclose(file);
    return status;
}

/* ---- JSON. A value is a pointer to its first character, and null stands for a missing one. ---- */

static const char *space(const char *at) { return at + strspn(at, " \t\r\n"); }

/* What follows a value, or null if the value is not well formed. */
static const char *skip(const char *at, int depth) {
    if (*at == '"') {
        for (at++; *at != '"'; at++)
            if (!*at || (*at == '\\' && !*++at)) return NULL;
        return space(at + 1);
    }
    if (*at == '[' || *at == '{') {
        char close = *at == '[' ? ']' : '}';
        if (depth == MAX_DEPTH) return NULL;
        for (at = space(at + 1); *at != close;) {
            if (close == '}') {
                if (*at != '"' || !(at = skip(at, depth)) || *at != ':') return NULL;
                at = space(at + 1);
            }
            if (!(at = skip(at, depth + 1))) return NULL;
            if (*at != close && (*at != ',' || *(at = space(at + 1)) == close)) return NULL;
        }
        return space(at + 1);
    }
    size_t length = strspn(at, "0123456789+-.Eaeflnrstu");
    return length ? space(at + length) : NULL;
}

static const char *first(const char *array) {
    return array && *array == '[' && *space(array + 1) != ']' ? space(array + 1) : NULL;
}

static const char *next(const char *value) {
    const char *after = value ? skip(value, 0) : NULL;
    return after && *after == ',' ? space(after + 1) : NULL;
}

static size_t length_of(const char *array) {
    size_t count = 0;
    for (const char *item = first(array); item; item = next(item)) count++;
    return count;
}

static int is(const char *value, const char *text) {
    size_t length = strlen(text);
    return value && *value == '"' && !strncmp(value + 1, text, length) && value[length + 1] == '"';
}

static const char *member(const char *object, const char *name) {
    const char *key = object && *object == '{' ? space(object + 1) : NULL;
    while (key && *key == '"') {
        const char *value = space(skip(key, 0) + 1);
        if (is(key, name)) return *value == 'n' ? NULL : value;
        key = next(value);
    }
    return NULL;
}

static int flag(const char *value) { return value && *value == 't'; }

static int64_t integer(Model *m, const char *value, int64_t least, int64_t greatest) {
    char *end = NULL;
    int64_t number = value ? strtoll(value, &end, 10) : 0;
    if (value && end != value && least <= number && number <= greatest) return number;
    m->damaged = 1;
    return least;
}

static double real(Model *m, const char *value) {
    char text[64] = "", *point, *end;
    double number;
    if (value) strncat(text, value, sizeof text - 1);
    text[strcspn(text, ",}]")] = 0;
    if ((point = strchr(text, '.'))) *point = *localeconv()->decimal_point;
    number = strtod(text, &end);
    m->damaged |= end == text || !isfinite(number);
    return number;
}

/* hwexport escapes only ASCII characters. */
static char *string(Model *m, const char *value) {
    char *text, *out;
    if (!value || *value != '"') m->damaged = 1, value = "\"\"";
    if (!(out = text = allocate(m, (size_t)(skip(value, 0) - value), 1))) return NULL;
    for (value++; *value != '"'; value++) {
        const char *letters = "bfnrt", *letter;
        if (*value != '\\') *out++ = *value;
        else if ((letter = strchr(letters, *++value))) *out++ = "\b\f\n\r\t"[letter - letters];
        else if (*value != 'u' || strspn(value + 1, "0123456789abcdefABCDEF") < 4) *out++ = *value;
        else {
            char digits[] = {value[3], value[4], 0};
            *out++ = (char)strtol(digits, NULL, 16);
            value += 4;
        }
    }
    return text;
}

static hwexport_status read_json(Model *m, const char *name, const char **document) {
    char *text;
    size_t size;
    TRY(read_file(m, joined(m, m->folder, "/", name), &text, &size));
    *document = space(text);
    REQUIRE(skip(*document, 0) == text + size, FORMAT);
    return HWEXPORT_OK;
}

/* ---- Ports ---- */

static int64_t clamp(int64_t x, int64_t lo, int64_t hi) { return x < lo ? lo : x > hi ? hi : x; }

/* Works out where each element of the ONNX array lies in the arena, and which scale it has. */
static hwexport_status place_port(Model *m, Port *p, const char *entry, const char *region) {
    const char *layout = member(entry, "layout"), *listed = first(member(entry, "scale"));
    const char *packing = member(region, "packing"), *axis = first(layout);
    size_t scale_count = length_of(member(entry, "scale"));
    double *by_channel = NULL, *scales = NULL;
    size_t rows = (size_t)integer(m, member(packing, "rows"), 1, MAX_ELEMENTS);
    size_t channels = (size_t)integer(m, member(packing, "channels"), 1, MAX_ELEMENTS);
    size_t lanes = p->bits < 32 ? 32 / (size_t)p->bits : 1, planes = (channels + lanes - 1) / lanes;
    size_t rank = p->about.rank, order[MAX_RANK], strides[MAX_RANK] = {0}, stride = 1, i;
    int interleaved = flag(member(packing, "interleaved"));
    p->span.srcOffset = 4 * (VkDeviceSize)integer(m, member(region, "offset_words"), 0, MAX_BYTES);
    p->span.dstOffset = p->span.srcOffset;
    p->span.size = (VkDeviceSize)rows * planes * lanes * (VkDeviceSize)p->bits / 8;
    REQUIRE((uint64_t)rows * channels == p->about.elements && length_of(layout) == rank, FORMAT);
    REQUIRE(p->span.srcOffset + p->span.size <= m->buffers[ARENA].size, FORMAT);
    for (i = 0; i < rank; i++, axis = next(axis))
        order[i] = (size_t)integer(m, axis, 0, (int64_t)rank - 1);
    for (i = rank; i--; stride *= p->shape[order[i]]) {
        REQUIRE(!strides[order[i]], FORMAT);
        strides[order[i]] = stride;
    }
    REQUIRE(p->places = allocate(m, p->about.elements, sizeof *p->places), MEMORY);
    if (scale_count) {
        REQUIRE(by_channel = allocate(m, scale_count, sizeof *by_channel), MEMORY);
        REQUIRE(p->about.scales = scales = allocate(m, p->about.elements, sizeof *scales), MEMORY);
        for (i = 0; listed; listed = next(listed)) by_channel[i++] = real(m, listed);
    }
    for (size_t element = 0; element < p->about.elements; element++) {
        size_t rest = element, at = 0, row, plane;
        for (i = rank; i--; rest /= p->shape[i]) at += rest % p->shape[i] * strides[i];
        at += rest * stride;
        row = at / channels, plane = at % channels / lanes;
        size_t cell = interleaved ? row * planes + plane : plane * rows + row;
        p->places[element] = (uint32_t)(cell * lanes + at % channels % lanes);
        if (scales) scales[element] = by_channel[at % scale_count];
    }
    return HWEXPORT_OK;
}

static hwexport_status read_port(Model *m, Port *p, const char *entry, const char *region) {
    hwexport_port *about = &p->about;
    const char *dtype = string(m, member(entry, "dtype")), *packing = member(region, "packing");
    REQUIRE(dtype && (about->name = string(m, member(entry, "name"))), MEMORY);
    about->shape = p->shape;
    about->elements = m->batch;
    for (const char *n = first(member(entry, "shape")); n; n = next(n)) {
        REQUIRE(about->rank < MAX_RANK, FORMAT);
        p->shape[about->rank] = (size_t)integer(m, n, 1, MAX_ELEMENTS / (int64_t)about->elements);
        about->elements *= p->shape[about->rank++];
    }
    about->scale = first(member(entry, "scale")) ? NAN : real(m, member(entry, "scale"));
    about->zero_point = real(m, member(entry, "zero_point"));
    about->min = integer(m, member(entry, "min"), INT64_MIN, INT64_MAX);
    about->max = integer(m, member(entry, "max"), about->min, INT64_MAX);
    p->bits = (int)integer(m, member(packing, "bits"), 8, 64);
    REQUIRE(!(p->bits & (p->bits - 1)), FORMAT);
    p->is_signed = flag(member(packing, "signed"));
    p->is_sticky = is(member(entry, "rounding"), "sticky");
    p->is_single = (!strcmp(dtype, "float32") || !strcmp(dtype, "float16")) && p->bits <= 16;
    if ((p->is_whole = strstr(dtype, "int") != NULL)) {
        double size = pow(2, strtod(strstr(dtype, "int") + 3, NULL));
        p->least = *dtype == 'u' ? 0 : -size / 2;
        p->greatest = p->least + size - 1;
    }
    return place_port(m, p, entry, region);
}

static hwexport_status read_export(Model *m) {
    TRY(read_json(m, "manifest.json", &m->manifest));
    integer(m, member(m->manifest, "version"), 1, FORMAT_VERSION);
    REQUIRE(!m->damaged && is(member(m->manifest, "target"), "spirv"), FORMAT);
    TRY(read_json(m, "kernels/plan.json", &m->plan));
    const char *batch = member(m->plan, "batch");
    m->batch = batch ? (size_t)integer(m, batch, 1, MAX_ELEMENTS) : 1;
    m->addresses = flag(member(m->plan, "device_addresses"));
    m->buffers[ARENA].size = (VkDeviceSize)integer(m, member(m->plan, "arena_bytes"), 4, MAX_BYTES);
    m->buffers[WEIGHTS].size =
        (VkDeviceSize)integer(m, member(m->plan, "weights_bytes"), 4, MAX_BYTES);
    for (int side = INPUTS; side <= OUTPUTS; side++) {
        const char *key = side == INPUTS ? "inputs" : "outputs";
        const char *entry = first(member(m->manifest, key)), *region = first(member(m->plan, key));
        size_t count = m->port_count[side] = length_of(member(m->manifest, key));
        REQUIRE(count && count == length_of(member(m->plan, key)), FORMAT);
        REQUIRE(m->ports[side] = allocate(m, count, sizeof(Port)), MEMORY);
        for (Port *p = m->ports[side]; entry; entry = next(entry), region = next(region))
            TRY(read_port(m, p++, entry, region));
    }
    REQUIRE(!m->damaged && member(m->plan, "dispatches"), FORMAT);
    return HWEXPORT_OK;
}

static double scale_at(const Port *p, size_t element) {
    return p->about.scales ? p->about.scales[element] : p->about.scale;
}

/* The steps and their precision are those of the reference, so that the codes are too. */
static int64_t encode(const Port *p, size_t element, float x) {
    const hwexport_port *about = &p->about;
    double scale = scale_at(p, element), whole = floor(about->zero_point), code;
    if (p->is_sticky) {
        double half = (x / scale + about->zero_point) / 2;
        code = floor(half) + ceil(half);
    } else if (p->is_single) {
        float steps = x / (float)scale;
        steps += (float)(about->zero_point - whole);
        code = (float)(rintf(steps) + (float)whole);
    } else {
        code = rint(x / scale + (about->zero_point - whole)) + whole;
    }
    if (code >= (double)about->max) return about->max;
    return code > (double)about->min ? (int64_t)code : about->min;
}

static float decode(const Port *p, size_t element, int64_t code) {
    double x = ((double)code - p->about.zero_point) * scale_at(p, element);
    return (float)(p->is_whole ? fmin(fmax(rint(x), p->least), p->greatest) : x);
}

static unsigned char *code_at(const Model *m, const Port *p, size_t element) {
    unsigned char *codes = m->buffers[m->staged ? STAGING : ARENA].mapped + p->span.srcOffset;
    return codes + (size_t)p->places[element] * (size_t)p->bits / 8;
}

static void put(const Model *m, const Port *p, size_t element, int64_t code) {
    unsigned char *bytes = code_at(m, p, element);
    for (int at = 0; at < p->bits; at += 8) *bytes++ = (unsigned char)((uint64_t)code >> at);
}

static int64_t get(const Model *m, const Port *p, size_t element) {
    const unsigned char *bytes = code_at(m, p, element);
    uint64_t code = 0, sign = (uint64_t)p->is_signed << (p->bits - 1);
    for (int at = 0; at < p->bits; at += 8) code |= (uint64_t)*bytes++ << at;
    return (int64_t)((code ^ sign) - sign);
}

/* ---- The device ---- */

static int listed(const VkExtensionProperties *list, uint32_t count, const char *name) {
    while (count--)
        if (!strcmp(list[count].extensionName, name)) return 1;
    return 0;
}

static hwexport_status create_instance(Model *m) {
    const char *portability = "VK_KHR_portability_enumeration"; /* MoltenVK hides without it */
    VkExtensionProperties *extensions;
    uint32_t count;
    INFO(VkApplicationInfo, application, APPLICATION_INFO);
    INFO(VkInstanceCreateInfo, info, INSTANCE_CREATE_INFO);
    VK(vkEnumerateInstanceExtensionProperties(NULL, &count, NULL));
    REQUIRE(extensions = allocate(m, count, sizeof *extensions), MEMORY);
    VK(vkEnumerateInstanceExtensionProperties(NULL, &count, extensions));
    application.pEngineName = "hwexport";
    application.apiVersion = VK_API_VERSION_1_3;
    info.pApplicationInfo = &application;
    info.flags = info.enabledExtensionCount = (uint32_t)listed(extensions, count, portability);
    info.ppEnabledExtensionNames = &portability;
    return translated(vkCreateInstance(&info, NULL, &m->instance));
}

static int is_wanted(const char *wanted, uint32_t index, const char *name) {
    if (!wanted[strspn(wanted, "0123456789")]) return *wanted && strtoul(wanted, NULL, 10) == index;
    for (; *name; name++) {
        size_t i = 0;
        while (wanted[i] && tolower((unsigned char)wanted[i]) == tolower((unsigned char)name[i])) i++;
        if (!wanted[i]) return 1;
    }
    return 0;
}

/* The best kind's newest driver. */
static hwexport_status choose_device(Model *m, const char *wanted) {
    static const uint64_t merit[] = {0, 3, 4, 2, 1}; /* other, integrated, discrete, virtual, CPU */
    VkPhysicalDevice devices[MAX_DEVICES];
    uint32_t count = MAX_DEVICES;
    uint64_t best = 0;
    REQUIRE(vkEnumeratePhysicalDevices(m->instance, &count, devices) >= 0, NO_DEVICE);
    for (uint32_t i = 0; i < count; i++) {
        VkPhysicalDeviceProperties p;
        vkGetPhysicalDeviceProperties(devices[i], &p);
        uint64_t score = merit[(unsigned)p.deviceType < 5 ? p.deviceType : 0] << 32 | p.apiVersion;
        if (p.apiVersion >= VK_API_VERSION_1_1 && score > best &&
            (!wanted || is_wanted(wanted, i, p.deviceName)))
            best = score, m->physical = devices[i], m->properties = p;
    }
    REQUIRE(best, NO_DEVICE);
    /* Old software drivers silently cut long loops short. */
    REQUIRE(!flag(member(m->plan, "long_loops")) ||
                m->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU ||
                m->properties.apiVersion >= VK_MAKE_API_VERSION(0, 1, 4, 0),
            FEATURE);
    VK(vkEnumerateDeviceExtensionProperties(m->physical, NULL, &m->extension_count, NULL));
    REQUIRE(m->extensions = allocate(m, m->extension_count, sizeof *m->extensions), MEMORY);
    VK(vkEnumerateDeviceExtensionProperties(m->physical, NULL, &m->extension_count, m->extensions));
    return HWEXPORT_OK;
}

static int needs(const Model *m, const char *feature) {
    for (const char *name = first(member(m->plan, "features")); name; name = next(name))
        if (is(name, feature)) return 1;
    return m->addresses && (!strcmp(feature, "shaderInt64") || !strcmp(feature, "bufferDeviceAddress"));
}

/* VK_KHR_cooperative_matrix is spelled out here, since many systems' headers are older than it. */
enum { MATRIX_FEATURES = 1000506000, MATRIX_PROPERTIES = 1000506001 };
enum { SINT8 = 3, SINT32 = 5, SUBGROUP_SCOPE = 3 };
typedef struct { uint32_t m, n, k, a, b, c, result, saturates, scope; } Matrix;
typedef struct { int type; void *next; Matrix matrix; } MatrixProperties;
typedef VkResult(VKAPI_PTR *MatrixQuery)(VkPhysicalDevice, uint32_t *, MatrixProperties *);

static hwexport_status check_matrix(Model *m) {
    const char *shape = member(member(m->plan, "traits"), "matrix");
    Matrix wanted = {0, 0, 0, SINT8, SINT8, SINT32, SINT32, 0, SUBGROUP_SCOPE};
    MatrixQuery query = (MatrixQuery)vkGetInstanceProcAddr(
        m->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
    MatrixProperties *list;
    uint32_t count, i;
    INFO(VkPhysicalDeviceSubgroupProperties, subgroup, PHYSICAL_DEVICE_SUBGROUP_PROPERTIES);
    INFO(VkPhysicalDeviceProperties2, properties, PHYSICAL_DEVICE_PROPERTIES_2);
    wanted.m = (uint32_t)integer(m, member(shape, "m"), 1, 1024);
    wanted.n = (uint32_t)integer(m, member(shape, "n"), 1, 1024);
    wanted.k = (uint32_t)integer(m, member(shape, "k"), 1, 1024);
    properties.pNext = &subgroup;
    vkGetPhysicalDeviceProperties2(m->physical, &properties);
    REQUIRE(query && subgroup.subgroupSize == integer(m, member(shape, "subgroup"), 1, 128), FEATURE);
    VK(query(m->physical, &count, NULL));
    REQUIRE(list = allocate(m, count, sizeof *list), MEMORY);
    for (i = 0; i < count; i++) list[i].type = MATRIX_PROPERTIES;
    VK(query(m->physical, &count, list));
    for (i = 0; i < count; i++)
        if (!memcmp(&list[i].matrix, &wanted, sizeof wanted)) return HWEXPORT_OK;
    return HWEXPORT_ERROR_FEATURE;
}

static hwexport_status create_device(Model *m) {
    /* Each structure of features is a list of flags after the usual two fields. */
    typedef struct { VkStructureType sType; void *pNext; VkBool32 flags[4]; } Features;
    static const struct { int type; uint32_t since; const char *extension, *names[2]; } groups[] = {
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_BUFFER_DEVICE_ADDRESS_FEATURES, VK_API_VERSION_1_2, "",
         {"bufferDeviceAddress", ""}},
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_FLOAT16_INT8_FEATURES, VK_API_VERSION_1_2, "",
         {"", "shaderInt8"}},
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_MEMORY_MODEL_FEATURES, VK_API_VERSION_1_2, "",
         {"vulkanMemoryModel", ""}},
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES, VK_API_VERSION_1_3, "",
         {"subgroupSizeControl", "computeFullSubgroups"}},
        {VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES, VK_API_VERSION_1_3,
         "VK_KHR_shader_integer_dot_product", {"shaderIntegerDotProduct", ""}},
        {MATRIX_FEATURES, UINT32_MAX, "VK_KHR_cooperative_matrix", {"cooperativeMatrix", ""}},
    };
    enum { GROUPS = sizeof groups / sizeof *groups };
    Features chain[GROUPS];
    VkPhysicalDeviceFeatures core = {0};
    VkQueueFamilyProperties *families;
    const char *extensions[GROUPS + 1] = {"VK_KHR_portability_subset"};
    const float priority = 1;
    uint32_t count;
    INFO(VkDeviceQueueCreateInfo, queue, DEVICE_QUEUE_CREATE_INFO);
    INFO(VkDeviceCreateInfo, info, DEVICE_CREATE_INFO);
    INFO(VkCommandPoolCreateInfo, pool, COMMAND_POOL_CREATE_INFO);
    INFO(VkFenceCreateInfo, fence, FENCE_CREATE_INFO);
    void *head = NULL;

    info.enabledExtensionCount = (uint32_t)listed(m->extensions, m->extension_count, extensions[0]);
    for (size_t i = 0; i < GROUPS; i++) {
        Features wanted = {(VkStructureType)groups[i].type, head, {0}};
        int extended = listed(m->extensions, m->extension_count, groups[i].extension);
        for (size_t k = 0; k < 2; k++) wanted.flags[k] = (VkBool32)needs(m, groups[i].names[k]);
        if (!wanted.flags[0] && !wanted.flags[1]) continue;
        REQUIRE(extended || m->properties.apiVersion >= groups[i].since, FEATURE);
        if (extended) extensions[info.enabledExtensionCount++] = groups[i].extension;
        chain[i] = wanted;
        head = &chain[i];
    }
    if (needs(m, "cooperativeMatrix")) TRY(check_matrix(m));
    core.shaderInt64 = (VkBool32)needs(m, "shaderInt64");
    core.shaderFloat64 = (VkBool32)needs(m, "shaderFloat64");

    vkGetPhysicalDeviceQueueFamilyProperties(m->physical, &count, NULL);
    REQUIRE(families = allocate(m, count, sizeof *families), MEMORY);
    vkGetPhysicalDeviceQueueFamilyProperties(m->physical, &count, families);
    while (!(families[queue.queueFamilyIndex].queueFlags & VK_QUEUE_COMPUTE_BIT))
        REQUIRE(++queue.queueFamilyIndex < count, FEATURE);
    queue.queueCount = 1;
    queue.pQueuePriorities = &priority;
    info.pNext = head;
    info.queueCreateInfoCount = 1;
    info.pQueueCreateInfos = &queue;
    info.ppEnabledExtensionNames = extensions;
    info.pEnabledFeatures = &core;
    VK(vkCreateDevice(m->physical, &info, NULL, &m->device));
    vkGetDeviceQueue(m->device, queue.queueFamilyIndex, 0, &m->queue);
    pool.queueFamilyIndex = queue.queueFamilyIndex;
    VK(vkCreateCommandPool(m->device, &pool, NULL, &m->command_pool));
    return translated(vkCreateFence(m->device, &fence, NULL, &m->fence));
}

static hwexport_status begin_commands(Model *m) {
    INFO(VkCommandBufferAllocateInfo, request, COMMAND_BUFFER_ALLOCATE_INFO);
    INFO(VkCommandBufferBeginInfo, begin, COMMAND_BUFFER_BEGIN_INFO);
    request.commandPool = m->command_pool;
    request.commandBufferCount = 1;
    VK(vkAllocateCommandBuffers(m->device, &request, &m->commands));
    return translated(vkBeginCommandBuffer(m->commands, &begin));
}

/* What was written is seen by all that follows, the host included. */
static void barrier(const Model *m) {
    VkPipelineStageFlags stages = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    INFO(VkMemoryBarrier, memory, MEMORY_BARRIER);
    memory.srcAccessMask = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    memory.dstAccessMask = memory.srcAccessMask | VK_ACCESS_SHADER_READ_BIT |
                           VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_HOST_READ_BIT;
    vkCmdPipelineBarrier(m->commands, stages, stages | VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &memory, 0,
                         NULL, 0, NULL);
}

static void copy(const Model *m, int source, int target, const VkBufferCopy *span) {
    vkCmdCopyBuffer(m->commands, m->buffers[source].handle, m->buffers[target].handle, 1, span);
    barrier(m);
}

static hwexport_status submit(const Model *m) {
    INFO(VkSubmitInfo, info, SUBMIT_INFO);
    info.commandBufferCount = 1;
    info.pCommandBuffers = &m->commands;
    VK(vkQueueSubmit(m->queue, 1, &info, m->fence));
    VK(vkWaitForFences(m->device, 1, &m->fence, VK_TRUE, UINT64_MAX));
    return translated(vkResetFences(m->device, 1, &m->fence));
}

/* ---- Buffers ---- */

static uint32_t memory_type(const Model *m, uint32_t allowed, VkMemoryPropertyFlags flags) {
    VkPhysicalDeviceMemoryProperties memory;
    vkGetPhysicalDeviceMemoryProperties(m->physical, &memory);
    for (uint32_t i = 0; i < memory.memoryTypeCount; i++)
        if (allowed >> i & 1 && (memory.memoryTypes[i].propertyFlags & flags) == flags) return i;
    return flags & VK_MEMORY_PROPERTY_HOST_CACHED_BIT
               ? memory_type(m, allowed, flags ^ VK_MEMORY_PROPERTY_HOST_CACHED_BIT)
               : UINT32_MAX;
}

static hwexport_status create_buffer(const Model *m, Buffer *b, int on_host) {
    const VkMemoryPropertyFlags host = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT |
                                       VK_MEMORY_PROPERTY_HOST_COHERENT_BIT |
                                       VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
    VkMemoryRequirements required;
    void *mapped = NULL;
    INFO(VkBufferCreateInfo, info, BUFFER_CREATE_INFO);
    INFO(VkMemoryAllocateFlagsInfo, extra, MEMORY_ALLOCATE_FLAGS_INFO);
    INFO(VkMemoryAllocateInfo, request, MEMORY_ALLOCATE_INFO);
    info.size = b->size;
    info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                 VK_BUFFER_USAGE_TRANSFER_DST_BIT;
    if (m->addresses) {
        info.usage |= VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
        extra.flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT;
    }
    VK(vkCreateBuffer(m->device, &info, NULL, &b->handle));
    vkGetBufferMemoryRequirements(m->device, b->handle, &required);
    request.pNext = &extra;
    request.allocationSize = required.size;
    request.memoryTypeIndex = memory_type(m, required.memoryTypeBits,
                                          on_host ? host : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    REQUIRE(request.memoryTypeIndex != UINT32_MAX, FEATURE);
    VK(vkAllocateMemory(m->device, &request, NULL, &b->memory));
    VK(vkBindBufferMemory(m->device, b->handle, b->memory, 0));
    if (on_host) VK(vkMapMemory(m->device, b->memory, 0, b->size, 0, &mapped));
    b->mapped = mapped;
    return HWEXPORT_OK;
}

static hwexport_status fill_buffers(Model *m) {
    Buffer *b = m->buffers;
    VkBufferCopy whole = {0, 0, b[WEIGHTS].size};
    const char *path = joined(m, m->folder, "/", "kernels/weights.bin");
    FILE *file;
    int complete;
    b[STAGING].size = b[ARENA].size > whole.size ? b[ARENA].size : whole.size;
    for (int i = 0; i < STAGING + m->staged; i++)
        TRY(create_buffer(m, &b[i], i == STAGING || !m->staged));
    REQUIRE(path, MEMORY);
    REQUIRE(file = fopen(path, "rb"), FILE);
    complete = fread(b[m->staged ? STAGING : WEIGHTS].mapped, (size_t)whole.size, 1, file) == 1 &&
               fgetc(file) == EOF;
    fclose(file);
    REQUIRE(complete, FORMAT);
    if (m->staged) {
        TRY(begin_commands(m));
        copy(m, STAGING, WEIGHTS, &whole);
        VK(vkEndCommandBuffer(m->commands));
        TRY(submit(m));
    }
    memset(b[m->staged ? STAGING : ARENA].mapped, 0, (size_t)b[ARENA].size);
    return HWEXPORT_OK;
}

/* ---- Kernels ---- */

/* FNV-1a. Drivers trust a pipeline cache's contents, so a damaged one must not reach them. */
static uint64_t checksum(const char *data, size_t size) {
    uint64_t sum = 0xcbf29ce484222325u;
    while (size--) sum = (sum ^ (unsigned char)*data++) * 0x100000001b3u;
    return sum;
}

static hwexport_status open_cache(Model *m, const char *path) {
    char *content;
    size_t size;
    INFO(VkPipelineCacheCreateInfo, info, PIPELINE_CACHE_CREATE_INFO);
    if (path && read_file(m, path, &content, &size) == HWEXPORT_OK && size > 8) {
        uint64_t sum = checksum(content + 8, size - 8);
        if (!memcmp(content, &sum, 8)) info.pInitialData = content + 8, info.initialDataSize = size - 8;
    }
    return translated(vkCreatePipelineCache(m->device, &info, NULL, &m->cache));
}

/* A cache that cannot be written is done without. */
static void save_cache(Model *m, const char *path) {
    char *data;
    size_t size;
    FILE *file;
    if (path && !vkGetPipelineCacheData(m->device, m->cache, &size, NULL) &&
        (data = allocate(m, size, 1)) && !vkGetPipelineCacheData(m->device, m->cache, &size, data) &&
        (file = fopen(path, "wb"))) {
        uint64_t sum = checksum(data, size);
        if (fwrite(&sum, 8, 1, file)) fwrite(data, 1, size, file);
        fclose(file);
    }
}

static hwexport_status create_layout(Model *m) {
    VkDescriptorSetLayoutBinding slots[MAX_BINDINGS] = {{0}};
    VkPushConstantRange pushed = {VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof m->pushed};
    VkDescriptorPoolSize size = {VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 0};
    INFO(VkDescriptorSetLayoutCreateInfo, set, DESCRIPTOR_SET_LAYOUT_CREATE_INFO);
    INFO(VkPipelineLayoutCreateInfo, layout, PIPELINE_LAYOUT_CREATE_INFO);
    INFO(VkDescriptorPoolCreateInfo, pool, DESCRIPTOR_POOL_CREATE_INFO);
    for (uint32_t i = 0; i < MAX_BINDINGS; i++) {
        slots[i].binding = i;
        slots[i].descriptorType = size.type;
        slots[i].descriptorCount = 1;
        slots[i].stageFlags = pushed.stageFlags;
    }
    set.bindingCount = MAX_BINDINGS;
    set.pBindings = slots;
    VK(vkCreateDescriptorSetLayout(m->device, &set, NULL, &m->set_layout));
    layout.setLayoutCount = layout.pushConstantRangeCount = 1;
    layout.pSetLayouts = &m->set_layout;
    layout.pPushConstantRanges = &pushed;
    VK(vkCreatePipelineLayout(m->device, &layout, NULL, &m->layout));
    pool.maxSets = (uint32_t)length_of(member(m->plan, "dispatches")) + 1;
    size.descriptorCount = MAX_BINDINGS * pool.maxSets;
    pool.poolSizeCount = 1;
    pool.pPoolSizes = &size;
    REQUIRE(m->kernels = allocate(m, pool.maxSets, sizeof *m->kernels), MEMORY);
    return translated(vkCreateDescriptorPool(m->device, &pool, NULL, &m->descriptor_pool));
}

static hwexport_status create_pipeline(Model *m, const char *dispatch, VkPipeline *pipeline) {
    const char *name = string(m, member(dispatch, "file")), *subgroup = member(dispatch, "subgroup_size");
    VkResult result;
    char *code;
    INFO(VkShaderModuleCreateInfo, module, SHADER_MODULE_CREATE_INFO);
    INFO(VkPipelineShaderStageRequiredSubgroupSizeCreateInfo, size,
         PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO);
    INFO(VkComputePipelineCreateInfo, info, COMPUTE_PIPELINE_CREATE_INFO);
    REQUIRE(name, MEMORY);
    if (subgroup) {
        size.requiredSubgroupSize = (uint32_t)integer(m, subgroup, 1, 128);
        info.stage.pNext = &size;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    REQUIRE(!m->damaged && !strpbrk(name, "/\\"), FORMAT);
    TRY(read_file(m, joined(m, m->folder, "/kernels/", name), &code, &module.codeSize));
    /* A whole module starts with the magic number and ends with OpFunctionEnd. */
    REQUIRE(module.codeSize >= 20 && module.codeSize % 4 == 0 && !memcmp(code, "\3\2\43\7", 4) &&
                !memcmp(code + module.codeSize - 4, "\70\0\1\0", 4),
            FORMAT);
    module.pCode = (const uint32_t *)(void *)code;
    VK(vkCreateShaderModule(m->device, &module, NULL, &info.stage.module));
    info.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
    info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
    info.stage.pName = "main";
    info.layout = m->layout;
    result = vkCreateComputePipelines(m->device, m->cache, 1, &info, NULL, pipeline);
    vkDestroyShaderModule(m->device, info.stage.module, NULL);
    return translated(result);
}

static hwexport_status describe_buffers(Model *m, const char *dispatch, VkDescriptorSet *set) {
    const char *bindings = member(dispatch, "bindings"), *binding = first(bindings);
    size_t count = bindings ? length_of(bindings) : m->addresses ? 1 : 2;
    VkDescriptorBufferInfo span;
    INFO(VkDescriptorSetAllocateInfo, request, DESCRIPTOR_SET_ALLOCATE_INFO);
    INFO(VkWriteDescriptorSet, write, WRITE_DESCRIPTOR_SET);
    if (!count) return HWEXPORT_OK;
    REQUIRE(count <= MAX_BINDINGS, FORMAT);
    request.descriptorPool = m->descriptor_pool;
    request.descriptorSetCount = write.descriptorCount = 1;
    request.pSetLayouts = &m->set_layout;
    VK(vkAllocateDescriptorSets(m->device, &request, &write.dstSet));
    write.descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
    write.pBufferInfo = &span;
    for (; write.dstBinding < count; write.dstBinding++, binding = next(binding)) {
        int weights = binding ? is(member(binding, "buffer"), "weights") : write.dstBinding == 1;
        const Buffer *b = &m->buffers[weights ? WEIGHTS : ARENA];
        int64_t size = (int64_t)b->size;
        int64_t offset = binding ? integer(m, member(binding, "offset"), 0, size - 1) : 0;
        span.buffer = b->handle;
        span.offset = (VkDeviceSize)offset;
        span.range = (VkDeviceSize)(binding ? integer(m, member(binding, "bytes"), 1, size - offset) : size);
        REQUIRE(!m->damaged && offset % 256 == 0, FORMAT);
        REQUIRE(span.range <= m->properties.limits.maxStorageBufferRange, FEATURE);
        vkUpdateDescriptorSets(m->device, 1, &write, 0, NULL);
    }
    *set = write.dstSet;
    return HWEXPORT_OK;
}

static hwexport_status find_addresses(Model *m) {
    /* Looked up, since the loaders of some Vulkan 1.1 systems do not export it. */
    PFN_vkGetBufferDeviceAddress address =
        (PFN_vkGetBufferDeviceAddress)vkGetDeviceProcAddr(m->device, "vkGetBufferDeviceAddress");
    INFO(VkBufferDeviceAddressInfo, info, BUFFER_DEVICE_ADDRESS_INFO);
    REQUIRE(address, FEATURE);
    for (int i = 0; i < 2; i++) {
        info.buffer = m->buffers[i ? ARENA : WEIGHTS].handle;
        m->pushed[i] = address(m->device, &info);
    }
    return HWEXPORT_OK;
}

static hwexport_status create_kernel(Model *m, const char *dispatch) {
    Kernel *kernel = &m->kernels[m->kernel_count++];
    const char *count = first(member(dispatch, "groups"));
    for (int i = 0; i < 3; i++, count = next(count)) kernel->groups[i] = (uint32_t)integer(m, count, 1, 65535);
    TRY(create_pipeline(m, dispatch, &kernel->pipeline));
    return describe_buffers(m, dispatch, &kernel->set);
}

static void dispatch_kernel(Model *m, const Kernel *kernel) {
    vkCmdPushConstants(m->commands, m->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof m->pushed, m->pushed);
    vkCmdBindPipeline(m->commands, VK_PIPELINE_BIND_POINT_COMPUTE, kernel->pipeline);
    if (kernel->set)
        vkCmdBindDescriptorSets(m->commands, VK_PIPELINE_BIND_POINT_COMPUTE, m->layout, 0, 1,
                                &kernel->set, 0, NULL);
    vkCmdDispatch(m->commands, kernel->groups[0], kernel->groups[1], kernel->groups[2]);
    barrier(m);
}

static hwexport_status record_inference(Model *m) {
    size_t i;
    TRY(begin_commands(m));
    for (i = 0; m->staged && i < m->port_count[INPUTS]; i++)
        copy(m, STAGING, ARENA, &m->ports[INPUTS][i].span);
    if (m->addresses) TRY(find_addresses(m));
    for (const char *d = first(member(m->plan, "dispatches")); d;) {
        const char *repeat = member(d, "repeat");
        int64_t left = repeat ? integer(m, member(repeat, "dispatches"), 1, INT32_MAX) : 1;
        uint64_t times = repeat ? (uint64_t)integer(m, member(repeat, "times"), 1, 65536) : 1;
        size_t start = m->kernel_count;
        for (; d && left--; d = next(d)) TRY(create_kernel(m, d));
        for (m->pushed[2] = 0; m->pushed[2] < times; m->pushed[2]++)
            for (i = start; i < m->kernel_count; i++) dispatch_kernel(m, &m->kernels[i]);
    }
    for (i = 0; m->staged && i < m->port_count[OUTPUTS]; i++)
        copy(m, ARENA, STAGING, &m->ports[OUTPUTS][i].span);
    return translated(vkEndCommandBuffer(m->commands));
}

/* ---- The API ---- */

static hwexport_status load(Model *m, const hwexport_options *options) {
    TRY(read_export(m));
    TRY(create_instance(m));
    TRY(choose_device(m, options->device));
    m->staged = options->staged || m->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
    TRY(create_device(m));
    TRY(fill_buffers(m));
    TRY(create_layout(m));
    TRY(open_cache(m, options->pipeline_cache));
    TRY(record_inference(m));
    save_cache(m, options->pipeline_cache);
    return HWEXPORT_OK;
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
    for (i = 0, p = m->ports[INPUTS]; i < m->port_count[INPUTS]; i++, p++) {
        REQUIRE(inputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++) put(m, p, k, encode(p, k, inputs[i][k]));
    }
    TRY(submit(m));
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
    for (i = 0, p = m->ports[INPUTS]; i < m->port_count[INPUTS]; i++, p++) {
        REQUIRE(inputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++)
            put(m, p, k, clamp(inputs[i][k], p->about.min, p->about.max));
    }
    TRY(submit(m));
    for (i = 0, p = m->ports[OUTPUTS]; i < m->port_count[OUTPUTS]; i++, p++) {
        REQUIRE(outputs[i], ARGUMENT);
        for (k = 0; k < p->about.elements; k++) outputs[i][k] = get(m, p, k);
    }
    return HWEXPORT_OK;
}

void hwexport_destroy(hwexport_model *m) {
    if (!m) return;
    if (m->device) {
        vkDeviceWaitIdle(m->device);
        vkDestroyCommandPool(m->device, m->command_pool, NULL);
        while (m->kernel_count--) vkDestroyPipeline(m->device, m->kernels[m->kernel_count].pipeline, NULL);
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
    case HWEXPORT_ERROR_NO_DEVICE: return "No Vulkan 1.1 device was found.";
    case HWEXPORT_ERROR_FEATURE:
        return "The device lacks a feature that the kernels need. Export with --profile portable.";
    case HWEXPORT_ERROR_MEMORY: return "The host or the device is out of memory.";
    case HWEXPORT_ERROR_VULKAN: return "The Vulkan driver failed.";
    }
    return "Unknown status.";
}
