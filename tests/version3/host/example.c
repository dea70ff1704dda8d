/* Runs an export on files of raw float32 values, one file for each input and then each output:
 *
 *     cc -std=c99 -O2 host/example.c host/hwexport.c -lvulkan -lm -o example
 *     ./example . input.f32 output.f32
 *
 * It goes on, a batch at a time, until an input ends. With no files it lists the ports. */
#include <stdio.h>
#include <stdlib.h>

#include "hwexport.h"

static void *checked(void *pointer, const char *what) {
    if (!pointer) {
        perror(what);
        exit(2);
    }
    return pointer;
}

static void require(hwexport_status status) {
    if (status != HWEXPORT_OK) {
        fprintf(stderr, "%s\n", hwexport_status_text(status));
        exit(status >= HWEXPORT_ERROR_NO_DEVICE ? 3 : 2);
    }
}

static const hwexport_port *port(const hwexport_model *model, size_t inputs, size_t index) {
    return index < inputs ? hwexport_input(model, index) : hwexport_output(model, index - inputs);
}

static void run_files(hwexport_model *model, size_t inputs, size_t ports, char **paths) {
    FILE **files = checked(calloc(ports, sizeof *files), "calloc");
    float **values = checked(calloc(ports, sizeof *values), "calloc");
    size_t batch = hwexport_batch(model), samples = batch, i;
    for (i = 0; i < ports; i++) {
        files[i] = checked(fopen(paths[i], i < inputs ? "rb" : "wb"), paths[i]);
        values[i] = checked(calloc(port(model, inputs, i)->elements, sizeof(float)), "calloc");
    }
    while (samples == batch) {
        for (i = 0; i < inputs; i++) {
            size_t bytes = port(model, inputs, i)->elements / batch * sizeof(float);
            samples = fread(values[i], bytes, samples, files[i]);
        }
        if (!samples) break;
        require(hwexport_run(model, (const float *const *)values, values + inputs));
        for (i = inputs; i < ports; i++) {
            size_t bytes = port(model, inputs, i)->elements / batch * sizeof(float);
            if (fwrite(values[i], bytes, samples, files[i]) != samples) checked(NULL, paths[i]);
        }
    }
    for (i = 0; i < ports; i++) {
        if (fclose(files[i])) checked(NULL, paths[i]);
        free(values[i]);
    }
    free(values);
    free(files);
}

int main(int argc, char **argv) {
    hwexport_model *model;
    size_t inputs = 0, ports, i, given = argc > 2 ? (size_t)argc - 2 : 0;
    if (argc < 2) {
        fprintf(stderr, "usage: %s FOLDER [INPUT.f32 ... OUTPUT.f32 ...]\n", argv[0]);
        return 2;
    }
    require(hwexport_create(argv[1], NULL, &model));
    while (hwexport_input(model, inputs)) inputs++;
    for (ports = inputs; port(model, inputs, ports);) ports++;
    if (given == ports) {
        run_files(model, inputs, ports, argv + 2);
    } else {
        printf("%s, batch %zu. Give a file for each of:\n", hwexport_device_name(model),
               hwexport_batch(model));
        for (i = 0; i < ports; i++) {
            const hwexport_port *p = port(model, inputs, i);
            printf("%s %s: %zu values a batch\n", i < inputs ? "input" : "output", p->name,
                   p->elements);
        }
    }
    hwexport_destroy(model);
    return given && given != ports ? 2 : 0;
}
