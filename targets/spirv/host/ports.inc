/* ---- Ports ---- */

static const struct { const char *name; size_t bytes; char kind; } types[] = {
    {"", 0, 0},        {"float16", 2, 'f'}, {"float32", 4, 'f'}, {"float64", 8, 'f'}, {"int8", 1, 'i'},
    {"int16", 2, 'i'}, {"int32", 4, 'i'},   {"int64", 8, 'i'},   {"uint8", 1, 'u'},   {"uint16", 2, 'u'},
    {"uint32", 4, 'u'}, {"uint64", 8, 'u'}, {"bool", 1, 'b'},
};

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
    size_t rank = p->about.rank, *order = p->order, *strides = p->strides, stride = 1, i;
    p->rows = rows;
    p->channels = channels;
    p->is_interleaved = flag(member(packing, "interleaved"));
    p->scale_count = scale_count ? scale_count : 1;
    p->channel_scales = &p->about.scale;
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
        REQUIRE(p->channel_scales = by_channel = allocate(m, scale_count, sizeof *by_channel), MEMORY);
        REQUIRE(p->about.scales = scales = allocate(m, p->about.elements, sizeof *scales), MEMORY);
        for (i = 0; listed; listed = next(listed)) by_channel[i++] = real(m, listed);
    }
    for (size_t element = 0; element < p->about.elements; element++) {
        size_t rest = element, at = 0, row, plane;
        for (i = rank; i--; rest /= p->shape[i]) at += rest % p->shape[i] * strides[i];
        at += rest * stride;
        row = at / channels, plane = at % channels / lanes;
        size_t cell = p->is_interleaved ? row * planes + plane : plane * rows + row;
        p->places[element] = (uint32_t)(cell * lanes + at % channels % lanes);
        if (scales) scales[element] = by_channel[at % scale_count];
    }
    return HWEXPORT_OK;
}

static hwexport_status read_port(Model *m, Port *p, const char *entry, const char *region) {
    hwexport_port *about = &p->about;
    const char *dtype = string(m, member(entry, "dtype")), *packing = member(region, "packing");
    REQUIRE(dtype && (about->name = string(m, member(entry, "name"))), MEMORY);
    for (int type = HWEXPORT_FLOAT16; type <= HWEXPORT_BOOL; type++)
        if (!strcmp(dtype, types[type].name)) about->type = (hwexport_type)type;
    if (!about->type) about->type = HWEXPORT_FLOAT32;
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

/* The regions of the states follow those of the ports. */
static hwexport_status read_states(Model *m, const char *const *regions) {
    const char *initial = first(member(m->plan, "states"));
    const char *before = regions[INPUTS], *after = regions[OUTPUTS];
    REQUIRE(m->states = allocate(m, m->state_count, sizeof(State)), MEMORY);
    for (State *s = m->states; initial; s++) {
        const char *packing = member(before, "packing");
        VkDeviceSize rows = (VkDeviceSize)integer(m, member(packing, "rows"), 1, MAX_ELEMENTS);
        int64_t channels = integer(m, member(packing, "channels"), 1, MAX_ELEMENTS);
        s->bits = (int)integer(m, member(packing, "bits"), 8, 64);
        s->initial = integer(m, initial, INT32_MIN, UINT32_MAX);
        s->span.size = 4 * rows * (VkDeviceSize)((channels * s->bits + 31) / 32);
        s->span.dstOffset = 4 * (VkDeviceSize)integer(m, member(before, "offset_words"), 0, MAX_BYTES);
        s->span.srcOffset = 4 * (VkDeviceSize)integer(m, member(after, "offset_words"), 0, MAX_BYTES);
        REQUIRE(!m->damaged && !(s->bits & (s->bits - 1)), FORMAT);
        REQUIRE(s->span.dstOffset + s->span.size <= m->buffers[ARENA].size, FORMAT);
        REQUIRE(s->span.srcOffset + s->span.size <= m->buffers[ARENA].size, FORMAT);
        initial = next(initial), before = next(before), after = next(after);
    }
    return HWEXPORT_OK;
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
    const char *state_regions[2];
    m->state_count = length_of(member(m->plan, "states"));
    for (int side = INPUTS; side <= OUTPUTS; side++) {
        const char *key = side == INPUTS ? "inputs" : "outputs";
        const char *entry = first(member(m->manifest, key)), *region = first(member(m->plan, key));
        size_t count = m->port_count[side] = length_of(member(m->manifest, key));
        REQUIRE(count && count + m->state_count == length_of(member(m->plan, key)), FORMAT);
        REQUIRE(m->ports[side] = allocate(m, count, sizeof(Port)), MEMORY);
        for (Port *p = m->ports[side]; entry; entry = next(entry), region = next(region))
            TRY(read_port(m, p++, entry, region));
        state_regions[side] = region;
    }
    TRY(read_states(m, state_regions));
    REQUIRE(!m->damaged && member(m->plan, "dispatches"), FORMAT);
    return HWEXPORT_OK;
}

static double scale_at(const Port *p, size_t element) {
    return p->about.scales ? p->about.scales[element] : p->about.scale;
}

/* The steps and their precision are those of the reference, so that the codes are too. */
static int64_t encode(const Port *p, double scale, double x) {
    const hwexport_port *about = &p->about;
    double whole = floor(about->zero_point), code;
    if (p->is_sticky) {
        double half = (x / scale + about->zero_point) / 2;
        code = floor(half) + ceil(half);
    } else if (p->is_single) {
        float steps = (float)x / (float)scale;
        steps += (float)(about->zero_point - whole);
        code = (float)(rintf(steps) + (float)whole);
    } else {
        code = rint(x / scale + (about->zero_point - whole)) + whole;
    }
    if (code >= (double)about->max) return about->max;
    return code > (double)about->min ? (int64_t)code : about->min;
}

static double decode(const Port *p, double scale, int64_t code) {
    double x = ((double)code - p->about.zero_point) * scale;
    return p->is_whole ? fmin(fmax(rint(x), p->least), p->greatest) : x;
}

/* Where the host packs a port's codes for `Model.codes`. */
static unsigned char *codes_of(const Model *m, const Port *p) {
    return m->buffers[m->staged ? STAGING : ARENA].mapped + p->span.srcOffset;
}

static void put(unsigned char *codes, const Port *p, size_t element, int64_t code) {
    unsigned char *bytes = codes + (size_t)p->places[element] * (size_t)(p->bits / 8);
    for (int at = 0; at < p->bits; at += 8) *bytes++ = (unsigned char)((uint64_t)code >> at);
}

static int64_t get(const unsigned char *codes, const Port *p, size_t element) {
    const unsigned char *bytes = codes + (size_t)p->places[element] * (size_t)(p->bits / 8);
    uint64_t code = 0, sign = (uint64_t)p->is_signed << (p->bits - 1);
    for (int at = 0; at < p->bits; at += 8) code |= (uint64_t)*bytes++ << at;
    return (int64_t)((code ^ sign) - sign);
}
