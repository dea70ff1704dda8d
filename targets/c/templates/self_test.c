/* Checks that {{ name }} gives the reference's codes for {{ samples }} sample{{ "s" if samples > 1 }}.
 *
 * On a device with no standard library, define HWX_NO_MAIN and call {{ name }}_self_test. */

#include "{{ stem }}.h"

{% for x, numbers in vectors %}
static const {{ x.code_type }} codes_{{ loop.index0 }}[] = {
{{ numbers }}
};
{% endfor %}

#ifdef __cplusplus
extern "C"
#endif
int {{ name }}_self_test(void *arena);

/* The arena has been through {{ name }}_init. Returns the number of wrong outputs. */
int {{ name }}_self_test(void *arena)
{
    int wrong = 0;
    {{ name }}_reset(arena);
    for (size_t n = 0; n < {{ samples }}; n++) {
{% for x in inputs %}
        memcpy({{ name }}_input_{{ x.identifier }}(arena), codes_{{ loop.index0 }} + n * {{ x.value.size }}, sizeof codes_{{ loop.index0 }} / {{ samples }});
{% endfor %}
        {{ name }}_run(arena);
{% for x in outputs %}
{% set codes = "codes_" ~ (inputs | length + loop.index0) %}
        wrong += memcmp({{ name }}_output_{{ x.identifier }}(arena), {{ codes }} + n * {{ x.value.size }}, sizeof {{ codes }} / {{ samples }}) != 0;
{% endfor %}
    }
    {{ name }}_reset(arena);
    return wrong;
}

#ifndef HWX_NO_MAIN

#include <stdio.h>
#include <stdlib.h>

int main({{ "int argc, char **argv" if reloadable else "void" }})
{
    void *arena = malloc({{ NAME }}_ARENA_BYTES);
{% include "opening.c" %}
    const int wrong = {{ name }}_self_test(arena);
    if (wrong) printf("FAIL: %d outputs differ from the reference\n", wrong);
    else printf("PASS\n");
{% if reloadable %}
    free(weights);
{% endif %}
    free(arena);
    return wrong != 0;
}

#endif
