/* What hwexport adds to an export in order to call it from Python. */

#include <time.h>

static double *hw_clock;

static void hw_mark(int number)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    hw_clock[number] = (double)(now.tv_sec % 1000) * 1e3 + (double)now.tv_nsec / 1e6;
}

#define HW_AFTER_STEP(number) if (hw_clock) hw_mark(number + 1)
#include "{{ source }}"

/* The rest is hidden, so that no function of the process can take the place of the export's. */
#pragma GCC visibility push(default)

size_t hwexport_arena_bytes(void) { return {{ name.upper() }}_ARENA_BYTES; }
void hwexport_reset(void *arena) { {{ name }}_reset(arena); }
void hwexport_run(void *arena) { {{ name }}_run(arena); }

int hwexport_init(void *arena, const void *weights, size_t bytes)
{
{% if reloadable %}
    return {{ name }}_init(arena, weights, bytes);
{% else %}
    {{ name }}_init(arena);
    return 0;
{% endif %}
}

/* Gives the milliseconds at the start, and after each step. */
void hwexport_profile(void *arena, double *times)
{
    hw_clock = times;
    hw_mark(0);
    {{ name }}_run(arena);
    hw_clock = 0;
}

/* The pointers are the arena, the limits, and the values of each port. Does nothing, and returns 1,
 * if a value of input n is not from limits[2n] to limits[2n + 1]. */
int hwexport_infer(void **pointers)
{
    const double *limits = pointers[1];
    int outside = 0;
{% for type, count in inputs %}
{% set wide = "float" if type == "float" else "double" %}
    for (size_t n = 0; n < {{ count }}; n++) {
        const {{ wide }} x = ((const {{ type }} *)pointers[{{ loop.index + 1 }}])[n];
        outside |= !(x >= ({{ wide }})limits[{{ 2 * loop.index0 }}]) | !(x <= ({{ wide }})limits[{{ 2 * loop.index0 + 1 }}]);
    }
{% endfor %}
    if (outside) return 1;
    {{ name }}_infer(pointers[0]{% for _ in inputs + outputs %}, pointers[{{ loop.index + 1 }}]{% endfor %});
    return 0;
}
{% if samples %}

int hwexport_update(void *arena, int32_t rate) { return {{ name }}_update_codes(arena, rate); }

/* `codes` has those of each input, and then the labels, for `count` samples. */
void hwexport_accumulate(void *arena, size_t count, int64_t *losses, void **codes)
{
    for (size_t n = 0; n < count; n++) {
{% for offset, size in samples %}
        memcpy((char *)arena + {{ offset }}, (char *)codes[{{ loop.index0 }}] + n * {{ size }}, {{ size }});
{% endfor %}
        losses[n] = {{ name }}_accumulate_codes(arena);
    }
}
{% endif %}
