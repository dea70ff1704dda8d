/* {{ name }}: a neural network in integers, tuned for {{ cpu.title }}. Made by hwexport.
 *
 * All that a run changes lies in an arena, which the caller owns. Any number of arenas can be in use
 * at once, each by one thread at a time. */

#ifndef HWX_{{ name }}_H
#define HWX_{{ name }}_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define {{ NAME }}_ARENA_BYTES {{ arena_bytes }}
#define {{ NAME }}_ARENA_ALIGNMENT {{ alignment }} /* the fastest; the codes of the ports need 8 */
#define {{ NAME }}_WEIGHTS_BYTES {{ weights_bytes }}

{% if reloadable %}
/* Prepares an arena. `weights` holds a weights.bin, and must last while the arena is used.
 * Returns 0, or -1 if the file is damaged or for other code. Call it again to change the weights. */
{% if cpu.name == "cortex-m4" %}
/* It also returns -1 unless the address of the weights is a multiple of 4. */
{% endif %}
int {{ name }}_init(void *arena, const void *weights, size_t bytes);
{% else %}
/* Prepares an arena. */
void {{ name }}_init(void *arena);
{% endif %}

/* Returns the states, if the model has any, to their initial values. */
void {{ name }}_reset(void *arena);

/* Computes the codes of the outputs from those of the inputs, in integers only. It overwrites the
 * inputs, and writing an input overwrites the outputs. */
void {{ name }}_run(void *arena);

/* Codes stand for scale * (code - zero point). They are row-major in the stated shape. */
{% for side, ports in sides %}
{% for x in ports %}
{% set PORT = (name ~ "_" ~ side ~ "_" ~ x.identifier).upper() %}

/* ONNX shape {{ x.port.shape | list }}, codes as {{ x.value.shape | list }} */
#define {{ PORT }}_COUNT {{ x.value.size }}
#define {{ PORT }}_MIN ({{ x.value.bounds.min }})
#define {{ PORT }}_MAX ({{ x.value.bounds.max }})
{% if x.numbers is none %}
#define {{ PORT }}_SCALE {{ x.port.scale | float }}
#define {{ PORT }}_ZERO_POINT ({{ x.port.zero_point }})
{% endif %}
{{ "const " if side == "output" }}{{ x.code_type }} *{{ name }}_{{ side }}_{{ x.identifier }}(void *arena);
{% endfor %}
{% endfor %}

#ifndef HWX_NO_FLOAT

/* Quantizes the inputs, runs, and dequantizes the outputs. All are row-major in their ONNX shapes. */
void {{ name }}_infer({{ infer_parameters }});

#endif
{% if training %}
{% include "training.h" %}
{% endif %}

#ifdef __cplusplus
}
#endif

#endif
