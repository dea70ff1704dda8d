/* Loads an export for each byte of its input, and prints the status. After a "v" it goes on to
 * Vulkan. After anything else it stops short of that, which is quick, and tries each port's places. */
#include "hwexport.c"

static hwexport_status read_only(Model *m) {
    TRY(read_export(m));
    if (m->buffers[ARENA].size > 1 << 20) return HWEXPORT_OK;
    REQUIRE(m->buffers[ARENA].mapped = allocate(m, (size_t)m->buffers[ARENA].size - 1, 1), MEMORY);
    for (int side = INPUTS; side <= OUTPUTS; side++)
        for (const Port *p = m->ports[side]; p < m->ports[side] + m->port_count[side]; p++)
            for (size_t k = 0; k < p->about.elements; k++)
                put(m, p, k, encode(p, k, decode(p, k, get(m, p, k)) + 1));
    return HWEXPORT_OK;
}

int main(int count, char **arguments) {
    for (int mode; count == 2 && (mode = getchar()) != EOF; fflush(stdout)) {
        Model *m = NULL;
        if (mode == 'v') printf("%d\n", hwexport_create(arguments[1], NULL, &m));
        else if ((m = calloc(1, sizeof *m))) m->folder = arguments[1], printf("%d\n", read_only(m));
        hwexport_destroy(m);
    }
    return 0;
}
