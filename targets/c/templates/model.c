/* The kernels of {{ name }}. Made by hwexport; {{ stem }}.h tells how to call them. */

#include "{{ stem }}.h"
#include "{{ stem }}_ops.h"

#ifndef HW_AFTER_STEP /* a profiler may define it */
#define HW_AFTER_STEP(number)
#endif

{% for function in functions %}
{{ function }}
{% endfor %}
{% if reloadable %}
HW_INLINE const uint8_t *hw_weights(const uint8_t *arena)
{
    const uint8_t *weights;
    HW_COPY(&weights, arena, sizeof weights);
    return weights;
}

{{ shared("crc32.inc") }}
int {{ name }}_init(void *arena, const void *weights, size_t bytes)
{
    static const uint8_t mark[] = { {{- mark | join(", ") -}} };
    if (bytes != {{ NAME }}_WEIGHTS_BYTES || memcmp(weights, mark, sizeof mark)) return -1;
    uint32_t crc;
    const size_t checked = bytes - sizeof crc;
    HW_COPY(&crc, (const uint8_t *)weights + checked, sizeof crc);
    if (crc != hw_crc32(0, (const uint8_t *)weights, checked)) return -1;
{% if cpu.name == "cortex-m4" %}
    if ((uintptr_t)weights % 4) return -1;
{% endif %}
    memset(arena, 0, {{ NAME }}_ARENA_BYTES);
    HW_COPY(arena, &weights, sizeof weights);
    {{ name }}_reset(arena);
    return 0;
}
{% else %}
#ifdef __cplusplus
extern "C" const uint64_t {{ name }}_weights[{{ weights_bytes // 8 }}];
#else
extern const uint64_t {{ name }}_weights[{{ weights_bytes // 8 }}];
#endif

HW_INLINE const uint8_t *hw_weights(const uint8_t *arena)
{
    (void)arena;
    return (const uint8_t *){{ name }}_weights;
}

void {{ name }}_init(void *arena)
{
    memset(arena, 0, {{ NAME }}_ARENA_BYTES);
{% for x, offset, initial in (training.variables if training else ()) if initial is not none %}
    memcpy((uint8_t *)arena + {{ offset }}, hw_weights(NULL) + {{ initial }}, {{ x.nbytes }});
{% endfor %}
    {{ name }}_reset(arena);
}
{% endif %}

void {{ name }}_reset(void *arena)
{
{% for state in states %}
    for (size_t n = 0; n < {{ state.count }}; n++) {
        const {{ state.type }} code = {{ state.initial }};
        HW_COPY((uint8_t *)arena + {{ state.offset }} + n * sizeof code, &code, sizeof code);
    }
{% else %}
    (void)arena;
{% endfor %}
}

void {{ name }}_run(void *memory)
{
    uint8_t *arena = (uint8_t *)memory;
    const uint8_t *weights = hw_weights(arena);
    (void)weights;
{% for label, lines in steps %}
    /* {{ label }} */
{% for line in lines %}
    {{ line }}
{% endfor %}
    HW_AFTER_STEP({{ loop.index0 }});
{% endfor %}
}
{% for side, ports in sides %}
{% for x in ports %}

{{ "const " if side == "output" }}{{ x.code_type }} *{{ name }}_{{ side }}_{{ x.identifier }}(void *arena)
{
    return ({{ x.code_type }} *)(void *)((uint8_t *)arena + {{ x.offset }});
}
{% endfor %}
{% endfor %}

#ifndef HWX_NO_FLOAT
{% for side, ports in sides %}
{% for x in ports %}

{% if side == "input" %}
HW_KERNEL void hw_encode_{{ loop.index0 }}(uint8_t *HW_RESTRICT codes, const {{ x.value_type }} *HW_RESTRICT values, const uint8_t *HW_RESTRICT weights)
{% else %}
HW_KERNEL void hw_decode_{{ loop.index0 }}(const uint8_t *HW_RESTRICT codes, {{ x.value_type }} *HW_RESTRICT values, const uint8_t *HW_RESTRICT weights)
{% endif %}
{
{% for line in (x.encoder if side == "input" else x.decoder) %}
    {{ line }}
{% endfor %}
    (void)weights;
}
{% endfor %}
{% endfor %}

void {{ name }}_infer({{ infer_parameters }})
{
    uint8_t *bytes = (uint8_t *)arena;
{% for x in inputs %}
    hw_encode_{{ loop.index0 }}(bytes + {{ x.offset }}, in_{{ x.identifier }}, hw_weights(bytes));
{% endfor %}
    {{ name }}_run(arena);
{% for x in outputs %}
    hw_decode_{{ loop.index0 }}(bytes + {{ x.offset }}, out_{{ x.identifier }}, hw_weights(bytes));
{% endfor %}
}

#endif
{% if training %}
{% include "training.c" %}
{% endif %}
