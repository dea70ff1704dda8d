/* ---- Conversions: the kernels between an array and a port's codes ----
 *
 * The two kernels serve every port, and are fitted to one by specialization constants. They know no
 * real numbers: their tables hold what code_of and bits_of give, so the bits are the host's. */

#include "port_kernels.inc"

enum { MAX_TABLE = 1 << 18, INFINITY_KEY = 0x7f800000, BINDING_ALIGNMENT = 256 };

static uint32_t words_in(size_t bytes) { return (uint32_t)((bytes + 3) / 4); }

/* The part of the arena to bind. */
static VkDescriptorBufferInfo codes_binding(const Model *m, const Port *p) {
    VkDeviceSize lead = p->span.srcOffset % BINDING_ALIGNMENT;
    VkDescriptorBufferInfo span = {m->buffers[ARENA].handle, p->span.srcOffset - lead, lead + p->span.size};
    return span;
}

/* Adds a slower axis, or lengthens the last one. Returns whether there was room. */
static int add_axis(PortArguments *k, size_t *count, size_t size, int64_t stride) {
    if (size == 1) return 1;
    if (*count && k->sizes[*count - 1] * k->strides[*count - 1] == (uint32_t)stride) {
        k->sizes[*count - 1] *= (uint32_t)size;
        return 1;
    }
    if (*count == MAX_AXES) return 0;
    k->sizes[*count] = (uint32_t)size;
    k->strides[(*count)++] = (uint32_t)stride;
    return 1;
}

static int fit_axes(const Model *m, const PortArray *a, PortArguments *k) {
    const Port *p = a->port;
    int is_input = a->side == INPUTS;
    size_t count = 0, i;
    for (i = 0; i < MAX_AXES; i++) k->sizes[i] = 1;
    for (i = p->about.rank; i--;) {
        size_t axis = is_input ? p->order[i] : i;
        if (!add_axis(k, &count, p->shape[axis], is_input ? a->strides[axis] : (int64_t)p->strides[axis]))
            return 0;
    }
    k->origin = (uint32_t)a->origin;
    return add_axis(k, &count, m->batch, a->sample_stride);
}

static int fit_method(const PortArray *a, PortArguments *k) {
    const Port *p = a->port;
    uint64_t codes = (uint64_t)(p->about.max - p->about.min) + 1, levels = 1;
    int is_whole = types[a->type].kind == 'i' || types[a->type].kind == 'u';
    k->tables = (uint32_t)p->scale_count;
    k->table_stride = 1;
    if (a->channels > 1) { /* the tables can follow only one axis */
        k->tables = (uint32_t)a->channels;
        k->table_stride = (uint32_t)p->strides[a->axis];
        if (p->scale_count > 1 && (p->scale_count != k->tables || k->table_stride != 1)) return 0;
    }
    k->method = LOOK_UP;
    if (a->side == OUTPUTS) {
        int holds = is_whole && least_in(a->type) <= p->about.min && p->about.max <= greatest_of(a->type);
        int saturates = p->is_whole && ((double)p->about.min < p->least || (double)p->about.max > p->greatest);
        if (is_plain(p) && holds && !saturates) k->method = COPY;
        else levels = codes;
    } else if (is_whole && is_plain(p) && !p->is_sticky && !a->mean) {
        k->method = COPY;
    } else if (k->element_bits <= 16) {
        levels <<= k->element_bits;
    } else {
        k->method = SEARCH;
        while (levels < codes) levels *= 2;
        if (a->type != HWEXPORT_FLOAT32 || levels > 1 << MAX_LEVEL_BITS) return 0;
        for (size_t i = 0; i < p->scale_count; i++)
            if (!(p->channel_scales[i] > 0)) return 0;
    }
    k->levels = (uint32_t)levels;
    return levels * k->tables <= MAX_TABLE;
}

/* Returns whether a kernel can convert the array. */
static int fit_arguments(const Model *m, const PortArray *a, PortArguments *k) {
    const Port *p = a->port;
    uint64_t most = m->properties.limits.maxStorageBufferRange;
    if (p->bits > 32 || (uint64_t)a->bytes + 3 > most || codes_binding(m, p).range > most) return 0;
    k->words = words_in(a->side == INPUTS ? (size_t)p->span.size : a->bytes);
    k->element_bits = 8 * (uint32_t)types[a->type].bytes;
    k->element_signed = types[a->type].kind == 'i';
    k->code_bits = (uint32_t)p->bits;
    k->code_signed = (uint32_t)p->is_signed;
    k->first_word = (uint32_t)(p->span.srcOffset % BINDING_ALIGNMENT / 4);
    k->rows = (uint32_t)p->rows;
    k->channels = (uint32_t)p->channels;
    k->interleaved = (uint32_t)p->is_interleaved;
    k->least = (uint32_t)p->about.min;
    k->greatest = (uint32_t)p->about.max;
    return INT32_MIN <= p->about.min && p->about.max <= INT32_MAX && fit_axes(m, a, k) && fit_method(a, k);
}

/* The least key of a float whose code is at least `code`. Keys sort as their floats do. */
static uint32_t threshold(const PortArray *a, double scale, size_t channel, int64_t code) {
    int64_t low = -INFINITY_KEY - 1, high = INFINITY_KEY + 1;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        uint32_t bits = (uint32_t)(middle < 0 ? middle ^ INT32_MAX : middle);
        if (code_of(a, scale, channel, bits) >= code) high = middle;
        else low = middle + 1;
    }
    return (uint32_t)high;
}

static void fill_table(const PortArray *a, const PortArguments *k, uint32_t *entry) {
    const Port *p = a->port;
    for (size_t table = 0; table < k->tables; table++) {
        double scale = p->channel_scales[table % p->scale_count];
        size_t channel = table % a->channels;
        for (uint32_t level = 0; level < k->levels; level++) {
            if (a->side == OUTPUTS) {
                uint64_t bits = bits_of(a, scale, p->about.min + level);
                *entry++ = (uint32_t)bits;
                if (k->element_bits == 64) *entry++ = (uint32_t)(bits >> 32);
            } else if (k->method == SEARCH) {
                *entry++ = threshold(a, scale, channel, p->about.min + level);
            } else {
                *entry++ = (uint32_t)code_of(a, scale, channel, level);
            }
        }
    }
}

static hwexport_status create_table(Model *m, PortArray *a, const PortArguments *k) {
    VkBufferCopy whole = {0, 0, (VkDeviceSize)k->tables * k->levels * (k->element_bits == 64 ? 8 : 4)};
    Buffer *upload;
    TRY(add_buffer(m, (size_t)whole.size, m->staged ? SHARED : UPLOADED, &upload));
    fill_table(a, k, (uint32_t *)(void *)upload->mapped);
    a->table = upload;
    if (!m->staged) return HWEXPORT_OK;
    TRY(add_buffer(m, (size_t)whole.size, DEVICE_ONLY, &a->table));
    return copy_now(m, upload, a->table, whole);
}

/* Gives the array a kernel, if one can convert it. */
static hwexport_status create_conversion(Model *m, PortArray *a) {
    enum { COUNT = sizeof(PortArguments) / 4 };
    PortArguments k = {0};
    VkSpecializationMapEntry entries[COUNT];
    VkSpecializationInfo constants = {COUNT, entries, sizeof k, &k};
    Job *job = &a->kernel;
    uint32_t workgroups;
    if (!fit_arguments(m, a, &k)) return HWEXPORT_OK;
    for (uint32_t i = 0; i < COUNT; i++) entries[i] = (VkSpecializationMapEntry){i, 4 * i, 4};
    TRY(create_table(m, a, &k));
    workgroups = (k.words + WORKGROUP_SIZE - 1) / WORKGROUP_SIZE;
    job->groups[0] = (uint32_t)least_of(workgroups, GRID_WIDTH);
    job->groups[1] = (workgroups + GRID_WIDTH - 1) / GRID_WIDTH;
    job->groups[2] = 1;
    job->size = (uint64_t)job->groups[0] * job->groups[1];
    job->times = job->repeated = 1;
    if (a->side == OUTPUTS)
        return create_pipeline(m, unpack_kernel, sizeof unpack_kernel, 0, &constants, &job->pipeline);
    /* Scattered reads over a bus are slow. The writes of an output are in order. */
    if (m->staged && !a->buffers) TRY(add_buffer(m, a->bytes, DEVICE_ONLY, &a->scratch));
    return create_pipeline(m, pack_kernel, sizeof pack_kernel, 0, &constants, &job->pipeline);
}
