/* ---- Arrays: a port's values as the application holds them ---- */

typedef struct PortArray {
    const Port *port;
    int side;
    hwexport_type type;
    size_t bytes, used_bytes; /* the second leaves out the padding after the last element */
    int is_dense;
    int64_t origin, strides[MAX_RANK], sample_stride; /* in elements */
    float *mean, *deviation;
    size_t axis, channels, channel_stride; /* of those two; the stride is the ONNX shape's */
    const hwexport_buffer *buffers;        /* only while the frames are made */
    Job kernel;                            /* with no pipeline, the host converts */
    Buffer *table, *scratch;
} PortArray;

static hwexport_status read_strides(const Model *m, PortArray *a, const hwexport_format *format) {
    const Port *p = a->port;
    const int64_t size = (int64_t)types[a->type].bytes, most = INT32_MAX;
    int64_t dense = 1, used, padded = 0;
    REQUIRE(format->offset < (size_t)most, PORT);
    a->origin = (int64_t)format->offset;
    used = a->origin + 1;
    a->is_dense = !format->strides && !format->offset;
    for (size_t i = p->about.rank; i--; dense *= (int64_t)p->shape[i]) {
        int64_t length = (int64_t)p->shape[i], stride = format->strides ? format->strides[i] : dense;
        if (i == a->axis) a->channel_stride = (size_t)dense;
        if (length == 1) continue;
        REQUIRE(-most < stride && stride < most, PORT);
        a->strides[i] = stride;
        if (stride < 0) a->origin += (length - 1) * (stride = -stride);
        used += (length - 1) * stride;
        if (padded < length * stride) padded = length * stride;
        REQUIRE(used < most && padded < most, PORT);
    }
    a->sample_stride = used > padded ? used : padded;
    REQUIRE((uint64_t)a->sample_stride * m->batch <= SIZE_MAX / 16, PORT);
    a->bytes = (size_t)(a->sample_stride * size) * m->batch;
    a->used_bytes = a->bytes - (size_t)((a->sample_stride - used) * size);
    return HWEXPORT_OK;
}

static hwexport_status read_format(Model *m, PortArray *a, const hwexport_format *format) {
    const Port *p = a->port;
    int is_normalised = format->mean || format->deviation;
    REQUIRE((unsigned)format->type <= HWEXPORT_BOOL, PORT);
    REQUIRE(a->side == INPUTS || !(format->strides || format->offset || is_normalised), PORT);
    REQUIRE(!format->buffers || m->is_borrowed, PORT);
    a->type = format->type ? format->type : p->about.type;
    a->buffers = format->buffers;
    a->channels = a->channel_stride = 1;
    if (is_normalised) {
        REQUIRE((a->axis = format->channel_axis) < p->about.rank, PORT);
        a->channels = p->shape[a->axis];
        REQUIRE(a->mean = allocate(m, 2 * a->channels, sizeof(float)), MEMORY);
        a->deviation = a->mean + a->channels;
        for (size_t c = 0; c < a->channels; c++) {
            a->mean[c] = format->mean ? format->mean[c] : 0;
            a->deviation[c] = format->deviation ? format->deviation[c] : 1;
            REQUIRE(isfinite(a->mean[c]) && isfinite(a->deviation[c]) && a->deviation[c] > 0, PORT);
        }
    }
    return read_strides(m, a, format);
}

/* An element's bits, extended with zeros. Vulkan's hosts are little-endian. */
static uint64_t load_bits(const PortArray *a, const void *data, size_t index) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + index * types[a->type].bytes, types[a->type].bytes);
    return bits;
}

static double from_half(uint64_t bits) {
    int exponent = (int)(bits >> 10 & 31);
    double fraction = (double)(bits & 1023), x = ldexp(fraction + 1024, exponent - 25);
    if (exponent == 0) x = ldexp(fraction, -24);
    if (exponent == 31) x = bits & 1023 ? NAN : HUGE_VAL;
    return bits >> 15 ? -x : x;
}

static uint64_t to_half(double x) {
    uint64_t sign = signbit(x) ? 0x8000 : 0;
    int exponent = -13; /* that of the least normal number, which subnormal ones share */
    if ((x = fabs(x)) >= 65520) return sign | 0x7c00;
    if (x >= 0x1p-14) frexp(x, &exponent);
    return sign | (uint64_t)((exponent + 13) * 1024 + rint(ldexp(x, 11 - exponent)));
}

static double from_bits(hwexport_type type, uint64_t bits) {
    uint64_t sign = (uint64_t)1 << (8 * types[type].bytes - 1);
    uint32_t word = (uint32_t)bits;
    float single;
    double wide;
    switch (type) {
    case HWEXPORT_FLOAT16: return from_half(bits);
    case HWEXPORT_FLOAT32: return memcpy(&single, &word, 4), single;
    case HWEXPORT_FLOAT64: return memcpy(&wide, &bits, 8), wide;
    case HWEXPORT_BOOL: return bits != 0;
    default: return types[type].kind == 'i' ? (double)(int64_t)((bits ^ sign) - sign) : (double)bits;
    }
}

static int64_t greatest_of(hwexport_type type) {
    size_t bits = 8 * types[type].bytes - (types[type].kind == 'i');
    return bits >= 63 ? INT64_MAX : ((int64_t)1 << bits) - 1;
}

static int64_t least_in(hwexport_type type) { return types[type].kind == 'i' ? -greatest_of(type) - 1 : 0; }

/* Whether the port's codes are its values. */
static int is_plain(const Port *p) { return p->about.scale == 1 && p->about.zero_point == 0; }

static int64_t code_of(const PortArray *a, double scale, size_t channel, uint64_t bits) {
    double x = from_bits(a->type, bits);
    if (a->mean) {
        float centred = (float)x - a->mean[channel];
        x = (float)(centred / a->deviation[channel]);
    }
    return encode(a->port, scale, x);
}

static uint64_t bits_of(const PortArray *a, double scale, int64_t code) {
    double x = decode(a->port, scale, code);
    float single = (float)x;
    uint64_t bits = 0;
    switch (a->type) {
    case HWEXPORT_FLOAT16: return to_half(x);
    case HWEXPORT_FLOAT32: return memcpy(&bits, &single, 4), bits;
    case HWEXPORT_FLOAT64: return memcpy(&bits, &x, 8), bits;
    case HWEXPORT_BOOL: return rint(x) != 0;
    default:
        if (!is_plain(a->port) || x != (double)code) /* or else the code has more bits than x */
            code = x >= 0x1p63 ? INT64_MAX : (int64_t)rint(fmax(x, -0x1p63));
        return (uint64_t)clamp(code, least_in(a->type), greatest_of(a->type));
    }
}

/* Where an element of the ONNX shape lies in the array. */
static size_t index_of(const PortArray *a, size_t element) {
    const Port *p = a->port;
    int64_t index = a->origin;
    if (a->is_dense) return element;
    for (size_t i = p->about.rank; i--; element /= p->shape[i])
        index += (int64_t)(element % p->shape[i]) * a->strides[i];
    return (size_t)(index + (int64_t)element * a->sample_stride);
}

static void pack_on_host(const PortArray *a, const void *data, unsigned char *codes) {
    const Port *p = a->port;
    for (size_t k = 0; k < p->about.elements; k++) {
        size_t channel = a->mean ? k / a->channel_stride % a->channels : 0;
        put(codes, p, k, code_of(a, scale_at(p, k), channel, load_bits(a, data, index_of(a, k))));
    }
}

static void unpack_on_host(const PortArray *a, void *data, const unsigned char *codes) {
    const Port *p = a->port;
    for (size_t k = 0, size = types[a->type].bytes; k < p->about.elements; k++) {
        uint64_t bits = bits_of(a, scale_at(p, k), get(codes, p, k));
        memcpy((char *)data + k * size, &bits, size);
    }
}
