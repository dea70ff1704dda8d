{% if reloadable %}
    void *weights = malloc({{ NAME }}_WEIGHTS_BYTES + 1);
    FILE *file = argc > 1 ? fopen(argv[1], "rb") : NULL;
    if (!arena || !weights || !file) {
        fprintf(stderr, "Give the path of weights.bin as the first argument.\n");
        exit(2);
    }
    const size_t bytes = fread(weights, 1, {{ NAME }}_WEIGHTS_BYTES + 1, file);
    fclose(file);
    if ({{ name }}_init(arena, weights, bytes)) {
        fprintf(stderr, "%s is damaged, or holds no weights for this code.\n", argv[1]);
        exit(2);
    }
{% else %}
    if (!arena) return 2;
    {{ name }}_init(arena);
{% endif %}
