/* ---- Training ----
 *
 * The variables start the arena, and every phase reads them there. After a phase's dispatches, its
 * copies put the new values in their place. */

typedef struct {
    Port *ports[2];
    size_t count[2];
    Frame frame;
} Phase;

typedef struct Trainer {
    hwexport_training about;
    Phase step, update;
    Port *variables;
    uint8_t identity[HW_IDENTITY_BYTES];
    hw_trained trained; /* its memory has the variables only while a checkpoint is made or read */
} Trainer;

static hwexport_status read_ports(Model *m, const char *list, Port **ports, size_t *count) {
    Port *p;
    REQUIRE(p = *ports = allocate(m, *count = length_of(list), sizeof *p), MEMORY);
    for (const char *entry = first(list); entry; entry = next(entry)) TRY(read_port(m, p++, entry, entry));
    return HWEXPORT_OK;
}

static hwexport_status add_variable_copy(Model *m, Frame *f, const char *copy) {
    int64_t room = (int64_t)m->buffers[ARENA].size / 4, words = integer(m, member(copy, "words"), 1, room);
    VkBufferCopy span;
    span.size = 4 * (VkDeviceSize)words;
    span.srcOffset = 4 * (VkDeviceSize)integer(m, member(copy, "source"), 0, room - words);
    span.dstOffset = 4 * (VkDeviceSize)integer(m, member(copy, "target"), 0, room - words);
    REQUIRE(!m->damaged, FORMAT);
    add_job(f, copy_job(&m->buffers[ARENA], &m->buffers[ARENA], span));
    return HWEXPORT_OK;
}

static hwexport_status create_phase(Model *m, Phase *phase, const char *plan, size_t inputs, size_t outputs) {
    const char *copies = member(plan, "copies");
    Frame *f = &phase->frame;
    TRY(read_ports(m, member(plan, "inputs"), &phase->ports[INPUTS], &phase->count[INPUTS]));
    TRY(read_ports(m, member(plan, "outputs"), &phase->ports[OUTPUTS], &phase->count[OUTPUTS]));
    REQUIRE(phase->count[INPUTS] == inputs && phase->count[OUTPUTS] == outputs, FORMAT);
    TRY(create_kernels(m, plan));
    TRY(create_frame(m, f));
    REQUIRE(f->jobs = allocate(m, inputs + m->kernel_count + outputs + length_of(copies), sizeof(Job)), MEMORY);
    for (int side = INPUTS; side <= OUTPUTS; side++) {
        for (const Port *p = phase->ports[side]; m->staged && p < phase->ports[side] + phase->count[side]; p++)
            add_copy(m, f, p, side, &m->buffers[STAGING], p->span.srcOffset);
        for (size_t i = 0; side == INPUTS && i < m->kernel_count; i++) add_job(f, m->kernels[i]);
    }
    for (const char *copy = first(copies); copy; copy = next(copy)) TRY(add_variable_copy(m, f, copy));
    if (m->properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU) merge_jobs(m, f); /* no watchdog */
    return HWEXPORT_OK;
}

/* Lays the variables out as a checkpoint has them: each in the narrowest type that holds its range. */
static hwexport_status list_variables(Model *m, Trainer *t, const char *plan) {
    const char *byte = first(member(plan, "identity"));
    hw_variable *v;
    size_t offset = 0;
    for (int i = 0; i < HW_IDENTITY_BYTES; i++, byte = next(byte)) t->identity[i] = (uint8_t)integer(m, byte, 0, 255);
    TRY(read_ports(m, member(plan, "variables"), &t->variables, &t->trained.count));
    REQUIRE(t->trained.variables = v = allocate(m, t->trained.count, sizeof *v), MEMORY);
    for (const Port *p = t->variables; p < t->variables + t->trained.count; p++, v++) {
        const int64_t lo = p->about.min, hi = p->about.max;
        size_t width = 1;
        while (width < 4 && (lo < 0 ? (~lo > hi ? ~lo : hi) >> (8 * width - 1) : hi >> 8 * width)) width *= 2;
        *v = (hw_variable){offset, p->about.elements, width, lo, hi};
        offset += (v->count * width + 3) / 4 * 4;
    }
    t->trained.identity = t->identity;
    t->trained.bytes = (HW_HEADER_BYTES + offset + 4 + sizeof(hw_block) - 1) / sizeof(hw_block) * sizeof(hw_block);
    REQUIRE(t->trained.memory = allocate(m, offset, 1), MEMORY);
    return HWEXPORT_OK;
}

static hwexport_status download_variables(Model *m) {
    const hw_variable *v = m->trainer->trained.variables;
    TRY(finish_frames(m));
    for (const Port *p = m->trainer->variables; p < m->trainer->variables + m->trainer->trained.count; p++, v++) {
        if (m->staged) TRY(copy_now(m, &m->buffers[ARENA], &m->buffers[STAGING], p->span));
        for (size_t k = 0; k < v->count; k++) {
            int64_t code = get(codes_of(m, p), p, k);
            memcpy(m->trainer->trained.memory + v->offset + k * v->width, &code, v->width);
        }
    }
    return HWEXPORT_OK;
}

static hwexport_status upload_variables(Model *m) {
    const hw_variable *v = m->trainer->trained.variables;
    TRY(finish_frames(m));
    for (const Port *p = m->trainer->variables; p < m->trainer->variables + m->trainer->trained.count; p++, v++) {
        for (size_t k = 0; k < v->count; k++)
            put(codes_of(m, p), p, k, hw_code_at(v, m->trainer->trained.memory + v->offset + k * v->width));
        if (m->staged) TRY(copy_now(m, &m->buffers[STAGING], &m->buffers[ARENA], p->span));
    }
    return HWEXPORT_OK;
}

static int read_memory(void *bytes, int slot, size_t offset, void *block) {
    (void)slot;
    memcpy(block, (char *)bytes + offset, HWEXPORT_BLOCK_BYTES);
    return 0;
}

/* It must come before the kernels of inference are created, which then stay in the model. */
static hwexport_status create_trainer(Model *m, const char *plan) {
    Trainer *t;
    char *initial;
    size_t size;
    uint32_t sequence;
    hwexport_storage storage = {read_memory, NULL, NULL, NULL};
    REQUIRE(t = m->trainer = allocate(m, 0, sizeof *t), MEMORY);
    TRY(list_variables(m, t, plan));
    TRY(create_phase(m, &t->step, member(plan, "step"), m->port_count[INPUTS] + 1, 2));
    TRY(create_phase(m, &t->update, member(plan, "update"), 1, 1));
    t->about.labels = &t->step.ports[INPUTS][m->port_count[INPUTS]].about;
    t->about.classes = (size_t)integer(m, member(plan, "classes"), 0, MAX_ELEMENTS);
    t->about.rate = (float)real(m, member(plan, "rate"));
    t->about.checkpoint_bytes = t->trained.bytes;
    TRY(read_part(m, "kernels/variables.bin", &initial, &size));
    storage.user = initial;
    REQUIRE(!m->damaged && size == t->trained.bytes, FORMAT);
    REQUIRE(!hw_read_slot(&t->trained, HW_LOAD, &storage, 0, &sequence), FORMAT);
    return upload_variables(m);
}

static double label_at(const Trainer *t, const void *labels, size_t index) {
    return t->about.classes ? (double)((const int32_t *)labels)[index] : (double)((const float *)labels)[index];
}

static int is_label(const Port *p, double x) {
    const hwexport_port *about = &p->about;
    return x > ((double)about->min - 0.5 - about->zero_point) * about->scale &&
           x < ((double)about->max + 0.5 - about->zero_point) * about->scale;
}

static int is_rate(const Trainer *t, float rate) {
    const Port *p = t->update.ports[INPUTS];
    return rate >= 0 && rate <= (float)decode(p, p->about.scale, p->about.max);
}

static hwexport_status run_phase(Model *m, Phase *phase) {
    const Port *saturated = &phase->ports[OUTPUTS][phase->count[OUTPUTS] - 1];
    TRY(m->failure = run_jobs(m, &phase->frame));
    m->trainer->about.saturated += (uint64_t)get(codes_of(m, saturated), saturated, 0);
    return HWEXPORT_OK;
}

const hwexport_training *hwexport_training_of(const hwexport_model *m) {
    return m && m->trainer ? &m->trainer->about : NULL;
}

hwexport_status hwexport_accumulate(hwexport_model *m, size_t count, const float *const *inputs,
                                    const void *labels, float *loss) {
    Trainer *t = m ? m->trainer : NULL;
    const Port *p, *label_port, *loss_port;
    size_t i, k;
    double total = 0;
    REQUIRE(m && count && inputs && labels, ARGUMENT);
    REQUIRE(t, NOT_TRAINABLE);
    label_port = &t->step.ports[INPUTS][m->port_count[INPUTS]];
    loss_port = t->step.ports[OUTPUTS];
    for (i = 0; i < m->port_count[INPUTS]; i++) REQUIRE(inputs[i], ARGUMENT);
    for (k = 0; k < count * label_port->about.elements; k++) REQUIRE(is_label(label_port, label_at(t, labels, k)), LABEL);
    TRY(finish_frames(m));
    for (size_t sample = 0; sample < count; sample++) {
        for (i = 0, p = t->step.ports[INPUTS]; p <= label_port; i++, p++)
            for (k = 0; k < p->about.elements; k++) {
                size_t at = sample * p->about.elements + k;
                put(codes_of(m, p), p, k, encode(p, scale_at(p, k), p < label_port ? inputs[i][at] : label_at(t, labels, at)));
            }
        TRY(run_phase(m, &t->step));
        total += (double)get(codes_of(m, loss_port), loss_port, 0);
    }
    if (loss) *loss = (float)((total / (double)count - loss_port->about.zero_point) * loss_port->about.scale);
    return HWEXPORT_OK;
}

hwexport_status hwexport_update(hwexport_model *m, float rate) {
    const Port *p;
    REQUIRE(m, ARGUMENT);
    REQUIRE(m->trainer, NOT_TRAINABLE);
    REQUIRE(is_rate(m->trainer, rate), ARGUMENT);
    TRY(finish_frames(m));
    p = m->trainer->update.ports[INPUTS];
    put(codes_of(m, p), p, 0, encode(p, p->about.scale, rate));
    return run_phase(m, &m->trainer->update);
}

hwexport_status hwexport_train(hwexport_model *m, size_t count, const float *const *inputs, const void *labels,
                               float rate, float *loss) {
    REQUIRE(!m || !m->trainer || is_rate(m->trainer, rate), ARGUMENT);
    TRY(hwexport_accumulate(m, count, inputs, labels, loss));
    return hwexport_update(m, rate);
}

hwexport_checkpoint_status hwexport_save(hwexport_model *m, const hwexport_storage *storage) {
    if (!m || !m->trainer || !storage || download_variables(m)) return HWEXPORT_CHECKPOINT_FAILED;
    return hw_save(&m->trainer->trained, storage);
}

static hwexport_checkpoint_status after_restoring(Model *m, hwexport_checkpoint_status status) {
    return !status && upload_variables(m) ? HWEXPORT_CHECKPOINT_FAILED : status;
}

hwexport_checkpoint_status hwexport_restore(hwexport_model *m, const hwexport_storage *storage) {
    if (!m || !m->trainer || !storage) return HWEXPORT_CHECKPOINT_FAILED;
    return after_restoring(m, hw_restore(&m->trainer->trained, storage));
}

#ifdef HWEXPORT_HAS_FILES

hwexport_checkpoint_status hwexport_save_file(hwexport_model *m, const char *path) {
    if (!m || !m->trainer || !path || download_variables(m)) return HWEXPORT_CHECKPOINT_FAILED;
    return hw_save_file(&m->trainer->trained, path);
}

hwexport_checkpoint_status hwexport_restore_file(hwexport_model *m, const char *path) {
    if (!m || !m->trainer || !path) return HWEXPORT_CHECKPOINT_FAILED;
    return after_restoring(m, hw_restore_file(&m->trainer->trained, path));
}

#endif
