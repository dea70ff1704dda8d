{% set t = training %}

/* ---- Training ----
 *
 * The arena holds the weights that are trained, and {{ name }}_init gives them their exported values.
 * Training overwrites the inputs and outputs above. */

{% if t.classes %}
#define {{ NAME }}_CLASSES {{ t.classes }}
{% endif %}
{% if t.inputs | length == 1 %}
#define {{ NAME }}_SAMPLE_COUNT {{ t.inputs[0].value.size }} /* the values of the only input */
{% endif %}
#define {{ NAME }}_LABELS_COUNT {{ t.labels.value.size }} /* for each sample, in the shape {{ t.labels.port.shape | list }} */
/* The default learning rate. For a batch of fewer than 16 samples, multiply it by count / 16. */
#define {{ NAME }}_RATE {{ t.default_rate | float }}f
#define {{ NAME }}_CHECKPOINT_BYTES {{ t.checkpoint_bytes }}

#ifndef HWX_NO_FLOAT

{% set samples %}void *arena, size_t count{% for x in t.inputs %}, const {{ x.value_type }} *in_{{ x.identifier }}{% endfor %}, const {{ t.labels.value_type }} *labels{% endset %}
/* One step of SGD with momentum on a batch of `count` samples, which follow each other in each array.
 * Returns their mean loss before the step. If a label or the rate is out of range, or `count` is zero,
 * it changes nothing and returns -1. */
float {{ name }}_train({{ samples }}, float rate);

/* Its two halves, for a batch that is not in memory all at once. The first adds samples to the batch.
 * The second ends it, and returns 0 or -1. */
float {{ name }}_accumulate({{ samples }});
int {{ name }}_update(void *arena, float rate);

#endif

/* The same in integers only, for one sample at a time. Its inputs have the codes of those above.
 * {{ name }}_accumulate_codes returns the code of the loss. Both return -1 for a label or a rate
 * that is out of range. */
{% for x in t.inputs %}
{{ x.code_type }} *{{ name }}_sample_{{ x.identifier }}(void *arena);
{% endfor %}
{{ t.labels.code_type }} *{{ name }}_labels(void *arena);
int64_t {{ name }}_accumulate_codes(void *arena);
int {{ name }}_update_codes(void *arena, int32_t rate);
{% for x in ([] if t.classes else [t.labels]) + [t.loss, t.rate] %}
{% set PORT = (name ~ "_" ~ x.identifier).upper() %}

#define {{ PORT }}_MIN ({{ x.value.bounds.min }})
#define {{ PORT }}_MAX ({{ x.value.bounds.max }})
#define {{ PORT }}_SCALE {{ x.port.scale | float }}
#define {{ PORT }}_ZERO_POINT ({{ x.port.zero_point }})
{% endfor %}

/* How many numbers have hit their limit in training, since {{ name }}_init. */
uint64_t {{ name }}_saturated(const void *arena);

{{ shared("storage.inc") }}
/* A checkpoint has all that training changes. Restoring takes the newest whole one. It changes nothing
 * if there is none, but after HWEXPORT_CHECKPOINT_FAILED the weights can be a mixture of old and new. */
hwexport_checkpoint_status {{ name }}_save(void *arena, const hwexport_storage *storage);
hwexport_checkpoint_status {{ name }}_restore(void *arena, const hwexport_storage *storage);

#ifdef HWEXPORT_HAS_FILES
/* The file is replaced only once PATH.new is whole and on the disk. */
hwexport_checkpoint_status {{ name }}_save_file(void *arena, const char *path);
hwexport_checkpoint_status {{ name }}_restore_file(void *arena, const char *path);
#endif
