/* Loads an export for each byte of its input, and prints the status. After a "v" it goes on to
 * Vulkan. After anything else it stops short of that, which is quick, and converts each port in
 * every way that the host has. */
#include "hwexport.c"

static hwexport_status convert(Model *m, const Port *p, int side) {
    const hwexport_format format = {.type = HWEXPORT_OWN_TYPE};
    PortArray a = {.port = p, .side = side};
    PortArguments k = {0};
    uint32_t *table;
    void *data;
    TRY(read_format(m, &a, &format));
    REQUIRE(data = allocate(m, a.bytes - 1, 1), MEMORY);
    unpack_on_host(&a, data, codes_of(m, p));
    pack_on_host(&a, data, codes_of(m, p));
    if (!fit_arguments(m, &a, &k) || k.levels > 256) return HWEXPORT_OK;
    REQUIRE(table = allocate(m, k.tables * k.levels * (k.element_bits == 64 ? 2 : 1) - 1, 4), MEMORY);
    fill_table(&a, &k, table);
    return HWEXPORT_OK;
}

static hwexport_status read_only(Model *m) {
    TRY(read_export(m));
    if (m->buffers[ARENA].size > 1 << 20) return HWEXPORT_OK;
    REQUIRE(m->buffers[ARENA].mapped = allocate(m, (size_t)m->buffers[ARENA].size - 1, 1), MEMORY);
    m->properties.limits.maxStorageBufferRange = 1 << 27;
    for (int side = INPUTS; side <= OUTPUTS; side++)
        for (size_t i = 0; i < m->port_count[side]; i++) TRY(convert(m, &m->ports[side][i], side));
    return HWEXPORT_OK;
}

int main(int count, char **arguments) {
    for (int mode; count == 2 && (mode = getchar()) != EOF; fflush(stdout)) {
        const hwexport_config config = {.size = sizeof config, .folder = arguments[1]};
        Model *m = NULL;
        if (mode == 'v') printf("%d\n", hwexport_open(&config, &m));
        else if ((m = calloc(1, sizeof *m))) m->config = &config, printf("%d\n", read_only(m));
        hwexport_destroy(m);
    }
    return 0;
}
