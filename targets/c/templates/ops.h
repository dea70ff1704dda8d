/* What the kernels of {{ name }} are made of. Only {{ stem }}.c includes this. */

#include <stdint.h>
#include <string.h>

{{ include("scalars.h") }}
{% if cpu.lanes > 1 %}
#define HW_LANES {{ cpu.lanes }}

{% endif %}
{% if cpu.header %}
{{ include(cpu.header) }}
{% endif %}
{% if cpu.lanes > 1 %}
{{ include("vectors.h") }}
{% endif %}
#ifndef HWX_NO_FLOAT

{{ include("floats.h") }}
#endif
