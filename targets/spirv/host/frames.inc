/* ---- Frames ----
 *
 * Each frame has its own arrays and command buffers. All share the arena, since the queue runs one
 * after another. */

/* With fewer elements, a port is converted sooner by the host than by one more dispatch. */
enum { FEWEST_CONVERTED = 512 };

/* One port of one frame. */
typedef struct Slot {
    void *data;
    Buffer *buffer; /* holds `data` or, if the host converts, the codes */
} Slot;

static void add_job(Frame *f, Job job) { f->jobs[f->job_count++] = job; }

/* Copies a port's codes between the arena and a place in another buffer. */
static void add_copy(Model *m, Frame *f, const Port *p, int side, const Buffer *b, VkDeviceSize offset) {
    VkBufferCopy span = p->span;
    *(side == INPUTS ? &span.srcOffset : &span.dstOffset) = offset;
    add_job(f, side == INPUTS ? copy_job(b, &m->buffers[ARENA], span) : copy_job(&m->buffers[ARENA], b, span));
}

static hwexport_status add_port(Model *m, Frame *f, const PortArray *a, Slot *slot, size_t frame) {
    VkDescriptorBufferInfo spans[3] = {{VK_NULL_HANDLE, 0, 4 * (VkDeviceSize)words_in(a->used_bytes)}};
    Job job = a->kernel;
    if (!job.pipeline) {
        REQUIRE(slot->data = allocate(m, a->bytes, 1), MEMORY);
        TRY(add_buffer(m, (size_t)a->port->span.size, SHARED, &slot->buffer));
        add_copy(m, f, a->port, a->side, slot->buffer, 0);
        return HWEXPORT_OK;
    }
    if (a->buffers) {
        spans[0].buffer = a->buffers[frame].buffer;
        spans[0].offset = a->buffers[frame].offset;
    } else {
        TRY(add_buffer(m, a->bytes, SHARED, &slot->buffer));
        slot->data = slot->buffer->mapped;
        spans[0].buffer = (a->scratch ? a->scratch : slot->buffer)->handle;
        if (a->scratch) add_job(f, copy_job(slot->buffer, a->scratch, (VkBufferCopy){0, 0, spans[0].range}));
    }
    spans[1] = codes_binding(m, a->port);
    spans[2] = (VkDescriptorBufferInfo){a->table->handle, 0, a->table->size};
    TRY(create_set(m, spans, 3, &job.set));
    add_job(f, job);
    return HWEXPORT_OK;
}

/* Lists a frame's jobs. With no `arrays`, the host packs the codes where codes_of says. */
static hwexport_status create_run(Model *m, Frame *f, const PortArray *arrays, size_t frame) {
    size_t ports = m->port_count[INPUTS] + m->port_count[OUTPUTS], port = 0, i;
    TRY(create_frame(m, f));
    REQUIRE(f->jobs = allocate(m, m->kernel_count + 2 * ports + m->state_count, sizeof(Job)), MEMORY);
    REQUIRE(f->slots = allocate(m, ports, sizeof(Slot)), MEMORY);
    for (int side = INPUTS; side <= OUTPUTS; side++) {
        for (const Port *p = m->ports[side]; p < m->ports[side] + m->port_count[side]; p++, port++) {
            if (arrays) TRY(add_port(m, f, &arrays[port], &f->slots[port], frame));
            else if (m->staged) add_copy(m, f, p, side, &m->buffers[STAGING], p->span.srcOffset);
        }
        for (i = 0; side == INPUTS && i < m->kernel_count; i++) add_job(f, m->kernels[i]);
    }
    for (i = 0; i < m->state_count; i++)
        add_job(f, copy_job(&m->buffers[ARENA], &m->buffers[ARENA], m->states[i].span));
    if (m->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) merge_jobs(m, f); /* no watchdog */
    return HWEXPORT_OK;
}

static hwexport_status check_buffers(const Model *m, const PortArray *a, size_t frames) {
    PortArguments k = {0};
    REQUIRE(fit_arguments(m, a, &k), PORT);
    for (const hwexport_buffer *b = a->buffers; b < a->buffers + frames; b++)
        REQUIRE(b->buffer && b->offset % m->properties.limits.minStorageBufferOffsetAlignment == 0, PORT);
    return HWEXPORT_OK;
}

/* `formats` has a list for each side, or null. Only ports of `fewest` elements get a kernel. */
static hwexport_status create_ring(Model *m, Ring *ring, size_t frames,
                                   const hwexport_format *const *formats, size_t fewest) {
    static const hwexport_format as_in_onnx = {.type = HWEXPORT_OWN_TYPE};
    size_t ports = m->port_count[INPUTS] + m->port_count[OUTPUTS], i;
    PortArray *a;
    REQUIRE(a = ring->arrays = allocate(m, ports, sizeof *a), MEMORY);
    for (int side = INPUTS; side <= OUTPUTS; side++)
        for (i = 0; i < m->port_count[side]; i++, a++) {
            a->port = &m->ports[side][i];
            a->side = side;
            TRY(read_format(m, a, formats[side] ? &formats[side][i] : &as_in_onnx));
            if (a->buffers) TRY(check_buffers(m, a, frames));
        }
    for (a = ring->arrays; a < ring->arrays + ports; a++)
        if (a->port->about.elements >= fewest) TRY(create_conversion(m, a));
    TRY(create_descriptor_pool(m, frames * ports));
    REQUIRE(ring->frames = allocate(m, frames, sizeof(Frame)), MEMORY);
    for (i = 0; i < frames; i++) TRY(create_run(m, &ring->frames[i], ring->arrays, i));
    ring->count = frames;
    return HWEXPORT_OK;
}

/* Whether hwexport_run should use the kernels. A software driver runs them on the same cores. */
static int is_worth_converting(const Model *m) {
    for (int side = INPUTS; side <= OUTPUTS; side++)
        for (size_t i = 0; i < m->port_count[side]; i++)
            if (m->ports[side][i].about.elements >= FEWEST_CONVERTED)
                return m->properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;
    return 0;
}

static hwexport_status create_float_ring(Model *m) {
    size_t count = m->port_count[INPUTS] + m->port_count[OUTPUTS];
    hwexport_format *floats = allocate(m, count, sizeof *floats);
    const hwexport_format *formats[] = {floats, floats};
    REQUIRE(floats, MEMORY);
    while (count--) floats[count].type = HWEXPORT_FLOAT32;
    return create_ring(m, &m->floats, 1, formats, FEWEST_CONVERTED);
}

/* Does all that would make a submission wait: the driver's compiling, measuring and recording. */
static hwexport_status warm_up(Model *m, const Ring *ring) {
    Frame *leader = ring->frames;
    int is_paced = !leader->is_measured;
    TRY(run_jobs(m, leader));
    if (is_paced) TRY(run_jobs(m, leader)); /* shows whether one submission will do */
    for (Frame *f = leader; f < leader + ring->count; f++) {
        for (size_t i = 0; i < f->job_count; i++) f->jobs[i].capacity = leader->jobs[i].capacity;
        f->is_measured = 1;
        if (!f->recorded_count) TRY(record_jobs(m, f));
        TRY(end_commands(m, f));
    }
    return HWEXPORT_OK;
}

static void convert_on_host(const Model *m, const Ring *ring, const Frame *f, int side) {
    for (size_t i = 0; i < m->port_count[INPUTS] + m->port_count[OUTPUTS]; i++) {
        const PortArray *a = &ring->arrays[i];
        if (a->side != side || a->kernel.pipeline) continue;
        if (side == INPUTS) pack_on_host(a, f->slots[i].data, f->slots[i].buffer->mapped);
        else unpack_on_host(a, f->slots[i].data, f->slots[i].buffer->mapped);
    }
}

/* Leaves the arena to the host. The frames stay pending, so hwexport_wait still gives their results. */
static hwexport_status finish_frames(Model *m) {
    TRY(m->failure);
    for (size_t i = 0; i < m->stream.count; i++) {
        const Frame *f = &m->stream.frames[i];
        if (f->is_pending)
            TRY(m->failure = translated(vkWaitForFences(m->device, 1, &f->fence, VK_TRUE, UINT64_MAX)));
    }
    return HWEXPORT_OK;
}

static hwexport_array array_of(const Model *m, size_t frame, int side, size_t index) {
    hwexport_array found = {NULL, 0, 0};
    if (!m || frame >= m->stream.count || index >= m->port_count[side]) return found;
    if (side == OUTPUTS) index += m->port_count[INPUTS];
    found.data = m->stream.frames[frame].slots[index].data;
    found.bytes = m->stream.arrays[index].bytes;
    found.on_device = m->stream.arrays[index].kernel.pipeline != VK_NULL_HANDLE;
    return found;
}
