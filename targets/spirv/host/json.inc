/* ---- Files ---- */

static char *joined(Model *m, const char *a, const char *b, const char *c) {
    char *text = allocate(m, strlen(a) + strlen(b) + strlen(c), 1);
    return text ? strcat(strcat(strcpy(text, a), b), c) : NULL;
}

/* The content ends in an extra zero byte. */
static hwexport_status read_file(Model *m, const char *path, char **content, size_t *size) {
    FILE *file;
    long length;
    hwexport_status status = HWEXPORT_ERROR_FILE;
    REQUIRE(path, MEMORY);
    REQUIRE(file = fopen(path, "rb"), FILE);
    if (fgetc(file) != EOF && !fseek(file, 0, SEEK_END) && (length = ftell(file)) > 0 &&
        !fseek(file, 0, SEEK_SET)) {
        *size = (size_t)length;
        if (!(*content = allocate(m, *size, 1))) status = HWEXPORT_ERROR_MEMORY;
        else if (fread(*content, 1, *size, file) == *size) status = HWEXPORT_OK;
    }
    fclose(file);
    return status;
}

/* A file of the export. The copy is aligned, and ends in a zero byte. */
static hwexport_status read_part(Model *m, const char *name, char **content, size_t *size) {
    const void *found;
    REQUIRE(name, MEMORY);
    if (!m->config->read) return read_file(m, joined(m, m->config->folder, "/", name), content, size);
    REQUIRE(found = m->config->read(m->config->user, name, size), FILE);
    REQUIRE(*content = allocate(m, *size, 1), MEMORY);
    memcpy(*content, found, *size);
    return HWEXPORT_OK;
}

/* Straight to their buffer, since they can be large. */
static hwexport_status read_weights(Model *m, void *target, size_t expected) {
    const char *name = "kernels/weights.bin", *path;
    FILE *file;
    int complete;
    if (m->config->read) {
        size_t size = 0;
        const void *found = m->config->read(m->config->user, name, &size);
        REQUIRE(found, FILE);
        REQUIRE(size == expected, FORMAT);
        memcpy(target, found, size);
        return HWEXPORT_OK;
    }
    REQUIRE(path = joined(m, m->config->folder, "/", name), MEMORY);
    REQUIRE(file = fopen(path, "rb"), FILE);
    complete = fread(target, expected, 1, file) == 1 && fgetc(file) == EOF;
    fclose(file);
    return complete ? HWEXPORT_OK : HWEXPORT_ERROR_FORMAT;
}

/* ---- JSON. A value is a pointer to its first character, and null stands for a missing one. ---- */

static const char *space(const char *at) { return at + strspn(at, " \t\r\n"); }

/* What follows a value, or null if the value is not well formed. */
static const char *skip(const char *at, int depth) {
    if (*at == '"') {
        for (at++; *at != '"'; at++)
            if (!*at || (*at == '\\' && !*++at)) return NULL;
        return space(at + 1);
    }
    if (*at == '[' || *at == '{') {
        char close = *at == '[' ? ']' : '}';
        if (depth == MAX_DEPTH) return NULL;
        for (at = space(at + 1); *at != close;) {
            if (close == '}') {
                if (*at != '"' || !(at = skip(at, depth)) || *at != ':') return NULL;
                at = space(at + 1);
            }
            if (!(at = skip(at, depth + 1))) return NULL;
            if (*at != close && (*at != ',' || *(at = space(at + 1)) == close)) return NULL;
        }
        return space(at + 1);
    }
    size_t length = strspn(at, "0123456789+-.Eaeflnrstu");
    return length ? space(at + length) : NULL;
}

static const char *first(const char *array) {
    return array && *array == '[' && *space(array + 1) != ']' ? space(array + 1) : NULL;
}

static const char *next(const char *value) {
    const char *after = value ? skip(value, 0) : NULL;
    return after && *after == ',' ? space(after + 1) : NULL;
}

static size_t length_of(const char *array) {
    size_t count = 0;
    for (const char *item = first(array); item; item = next(item)) count++;
    return count;
}

static int is(const char *value, const char *text) {
    size_t length = strlen(text);
    return value && *value == '"' && !strncmp(value + 1, text, length) && value[length + 1] == '"';
}

static const char *member(const char *object, const char *name) {
    const char *key = object && *object == '{' ? space(object + 1) : NULL;
    while (key && *key == '"') {
        const char *value = space(skip(key, 0) + 1);
        if (is(key, name)) return *value == 'n' ? NULL : value;
        key = next(value);
    }
    return NULL;
}

static int flag(const char *value) { return value && *value == 't'; }

static int64_t integer(Model *m, const char *value, int64_t least, int64_t greatest) {
    char *end = NULL;
    int64_t number = value ? strtoll(value, &end, 10) : 0;
    if (value && end != value && least <= number && number <= greatest) return number;
    m->damaged = 1;
    return least;
}

static double real(Model *m, const char *value) {
    char text[64] = "", *point, *end;
    double number;
    if (value) strncat(text, value, sizeof text - 1);
    text[strcspn(text, ",}]")] = 0;
    if ((point = strchr(text, '.'))) *point = *localeconv()->decimal_point;
    number = strtod(text, &end);
    m->damaged |= end == text || !isfinite(number);
    return number;
}

/* hwexport escapes only ASCII characters. */
static char *string(Model *m, const char *value) {
    char *text, *out;
    if (!value || *value != '"') m->damaged = 1, value = "\"\"";
    if (!(out = text = allocate(m, (size_t)(skip(value, 0) - value), 1))) return NULL;
    for (value++; *value != '"'; value++) {
        const char *letters = "bfnrt", *letter;
        if (*value != '\\') *out++ = *value;
        else if ((letter = strchr(letters, *++value))) *out++ = "\b\f\n\r\t"[letter - letters];
        else if (*value != 'u' || strspn(value + 1, "0123456789abcdefABCDEF") < 4) *out++ = *value;
        else {
            char digits[] = {value[3], value[4], 0};
            *out++ = (char)strtol(digits, NULL, 16);
            value += 4;
        }
    }
    return text;
}

static hwexport_status read_json(Model *m, const char *name, const char **document) {
    char *text;
    size_t size;
    TRY(read_part(m, name, &text, &size));
    *document = space(text);
    REQUIRE(skip(*document, 0) == text + size, FORMAT);
    return HWEXPORT_OK;
}
