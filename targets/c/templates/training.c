{% set t = training %}

/* ---- Training ---- */
{% for phase, (calls, saturated) in t.phases.items() %}

static void hw_{{ phase }}(uint8_t *arena)
{
    const uint8_t *weights = hw_weights(arena);
    {{ saturated.code_type }} saturated;
    uint64_t total;
    (void)weights;
{% for label, lines in calls %}
    /* {{ label }} */
{% for line in lines %}
    {{ line }}
{% endfor %}
{% endfor %}
    HW_COPY(&saturated, arena + {{ saturated.offset }}, sizeof saturated);
    total = {{ name }}_saturated(arena) + (uint64_t)saturated;
    HW_COPY(arena, &total, sizeof total);
}
{% endfor %}

uint64_t {{ name }}_saturated(const void *arena)
{
    uint64_t total;
    HW_COPY(&total, arena, sizeof total);
    return total;
}
{% for x in t.inputs + [t.labels] %}

{{ x.code_type }} *{{ name }}_{{ "" if loop.last else "sample_" }}{{ x.identifier }}(void *arena)
{
    return ({{ x.code_type }} *)(void *)((uint8_t *)arena + {{ x.offset }});
}
{% endfor %}

static int hw_is_within(int64_t code, int64_t lo, int64_t hi) { return lo <= code && code <= hi; }

int64_t {{ name }}_accumulate_codes(void *memory)
{
    uint8_t *arena = (uint8_t *)memory;
    {{ t.loss.code_type }} loss;
    for (size_t n = 0; n < {{ NAME }}_LABELS_COUNT; n++) {
        {{ t.labels.code_type }} label;
        HW_COPY(&label, arena + {{ t.labels.offset }} + n * sizeof label, sizeof label);
        if (!hw_is_within(label, {{ t.labels.value.bounds.min }}, {{ t.labels.value.bounds.max }})) return -1;
    }
    hw_step(arena);
    HW_COPY(&loss, arena + {{ t.loss.offset }}, sizeof loss);
    return (int64_t)loss;
}

int {{ name }}_update_codes(void *arena, int32_t rate)
{
    const {{ t.rate.code_type }} code = ({{ t.rate.code_type }})rate;
    if (!hw_is_within(rate, {{ NAME }}_RATE_MIN, {{ NAME }}_RATE_MAX)) return -1;
    HW_COPY((uint8_t *)arena + {{ t.rate.offset }}, &code, sizeof code);
    hw_update((uint8_t *)arena);
    return 0;
}

#ifndef HWX_NO_FLOAT
{% for x in t.inputs + [t.labels, t.rate] %}

HW_KERNEL void hw_encode_for_training_{{ loop.index0 }}(uint8_t *HW_RESTRICT codes, const {{ x.value_type }} *HW_RESTRICT values, const uint8_t *HW_RESTRICT weights)
{
{% for line in x.encoder %}
    {{ line }}
{% endfor %}
    (void)weights;
}
{% endfor %}

{% set samples %}void *arena, size_t count{% for x in t.inputs %}, const {{ x.value_type }} *in_{{ x.identifier }}{% endfor %}, const {{ t.labels.value_type }} *labels{% endset %}
float {{ name }}_accumulate({{ samples }})
{
    uint8_t *bytes = (uint8_t *)arena;
    double total = 0;
    if (!count) return -1;
    for (size_t n = 0; n < count * {{ NAME }}_LABELS_COUNT; n++) {
        if (!((double)labels[n] > {{ t.label_limits[0] }} && (double)labels[n] < {{ t.label_limits[1] }})) return -1;
    }
    for (size_t n = 0; n < count; n++) {
{% for x in t.inputs + [t.labels] %}
        hw_encode_for_training_{{ loop.index0 }}(bytes + {{ x.offset }}, {{ "" if loop.last else "in_" }}{{ x.identifier }} + n * {{ x.value.size }}, hw_weights(bytes));
{% endfor %}
        total += (double){{ name }}_accumulate_codes(arena);
    }
    return (float)((total / (double)count - {{ NAME }}_LOSS_ZERO_POINT) * {{ NAME }}_LOSS_SCALE);
}

static int hw_is_rate(float rate)
{
    return rate >= 0 && rate <= (float)(({{ NAME }}_RATE_MAX - {{ NAME }}_RATE_ZERO_POINT) * {{ NAME }}_RATE_SCALE);
}

int {{ name }}_update(void *arena, float rate)
{
    uint8_t *bytes = (uint8_t *)arena;
    if (!hw_is_rate(rate)) return -1;
    hw_encode_for_training_{{ t.inputs | length + 1 }}(bytes + {{ t.rate.offset }}, &rate, hw_weights(bytes));
    hw_update(bytes);
    return 0;
}

float {{ name }}_train({{ samples }}, float rate)
{
    float loss = -1;
    if (hw_is_rate(rate)) loss = {{ name }}_accumulate(arena, count{% for x in t.inputs %}, in_{{ x.identifier }}{% endfor %}, labels);
    if (loss >= 0) {{ name }}_update(arena, rate);
    return loss;
}

#endif

{{ shared("crc32.inc") }}
{{ shared("checkpoint.inc") }}
static hw_trained hw_trained_in(void *arena)
{
    static const uint8_t identity[] = { {{- t.identity | join(", ") -}} };
    static const hw_variable variables[] = {
{% for x, offset, _ in t.variables %}
        { {{- offset }}, {{ x.codes.size }}, {{ x.bounds.dtype.itemsize }}, INT64_C({{ x.lo }}), INT64_C({{ x.hi }})},
{% endfor %}
    };
    const hw_trained trained = {identity, variables, {{ t.variables | length }}, {{ NAME }}_CHECKPOINT_BYTES, (uint8_t *)arena};
    return trained;
}
{% for action in ("save", "restore") %}

hwexport_checkpoint_status {{ name }}_{{ action }}(void *arena, const hwexport_storage *storage)
{
    const hw_trained trained = hw_trained_in(arena);
    return hw_{{ action }}(&trained, storage);
}

#ifdef HWEXPORT_HAS_FILES
hwexport_checkpoint_status {{ name }}_{{ action }}_file(void *arena, const char *path)
{
    const hw_trained trained = hw_trained_in(arena);
    return hw_{{ action }}_file(&trained, path);
}
#endif
{% endfor %}
