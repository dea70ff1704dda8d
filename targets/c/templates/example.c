/* Runs {{ name }} once, and prints the first values of each output.
 *
 *     example{{ " weights.bin" if reloadable }} [FILE...]
 *
 * A file holds an input's values, as numpy's tofile writes them. An input with no file is zeros. */

#include <stdio.h>
#include <stdlib.h>

#include "{{ stem }}.h"

{% for side, ports in sides %}
{% for x in ports %}
static {{ x.value_type }} {{ side[:-3] }}_{{ x.identifier }}[{{ NAME }}_{{ side.upper() }}_{{ x.identifier.upper() }}_COUNT];
{% endfor %}
{% endfor %}

static void load(void *values, size_t bytes, const char *path)
{
    FILE *file = fopen(path, "rb");
    if (!file || fread(values, 1, bytes, file) != bytes || fgetc(file) != EOF) {
        fprintf(stderr, "%s must be a file of %lu bytes.\n", path, (unsigned long)bytes);
        exit(2);
    }
    fclose(file);
}

int main(int argc, char **argv)
{
    void *arena = malloc({{ NAME }}_ARENA_BYTES);
{% include "opening.c" %}
{% for x in inputs %}
{% set argument = loop.index + reloadable %}
    if (argc > {{ argument }}) load(in_{{ x.identifier }}, sizeof in_{{ x.identifier }}, argv[{{ argument }}]);
{% endfor %}

    {{ name }}_infer(arena{% for x in inputs %}, in_{{ x.identifier }}{% endfor %}{% for x in outputs %}, out_{{ x.identifier }}{% endfor %});

{% for x in outputs %}
    printf("{{ x.identifier }}:");
    for (int n = 0; n < {{ [x.value.size, 16] | min }}; n++) printf(" %.9g", (double)out_{{ x.identifier }}[n]);
    printf("\n");
{% endfor %}
{% if reloadable %}
    free(weights);
{% endif %}
    free(arena);
    return 0;
}
