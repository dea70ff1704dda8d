/* Times the C host on one image: host FOLDER IMAGE.u8 IMAGE.f32 SCORES.f32 RUNS [MEAN DEVIATION]
 *
 * The bytes are interleaved RGB, the floats are what the port takes, and every result must equal
 * the scores. The ways take turns. Each line has a way's name and three medians in milliseconds: the
 * frame, the time outside any wait for the device, and the calling thread's processor time. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <vulkan/vulkan.h>

#include "hwexport.h"

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d failed\n", __LINE__), exit(1)))

enum { FLOATS, BYTES, OVERLAPPED, WAYS, BURST = 4, MAX_RUNS = 1000 };
static hwexport_model *model;
static size_t pixel_bytes, score_bytes;
static void *pixels, *floats, *expected, *scores;
static double waited, times[WAYS][3][MAX_RUNS];

static double ms(clockid_t which) {
    struct timespec now;
    clock_gettime(which, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

/* Takes the place of the loader's, to time the waits. */
VkResult vkWaitForFences(VkDevice device, uint32_t count, const VkFence *fences, VkBool32 all,
                         uint64_t timeout) {
    static PFN_vkWaitForFences real;
    double start = ms(CLOCK_MONOTONIC);
    if (!real) real = __extension__(PFN_vkWaitForFences) dlsym(RTLD_NEXT, "vkWaitForFences");
    VkResult result = real(device, count, fences, all, timeout);
    waited += ms(CLOCK_MONOTONIC) - start;
    return result;
}

static void *contents(const char *path, size_t size) {
    void *data = malloc(size);
    FILE *file = fopen(path, "rb");
    CHECK(data && file && fread(data, size, 1, file) && !fclose(file));
    return data;
}

static void start_frame(size_t frame) {
    memcpy(hwexport_input_array(model, frame, 0).data, pixels, pixel_bytes);
    CHECK(!hwexport_submit(model, frame));
}

static void end_frame(size_t frame) {
    void *found = hwexport_output_array(model, frame, 0).data;
    CHECK(!hwexport_wait(model, frame, HWEXPORT_FOREVER) && !memcmp(found, expected, score_bytes));
    memset(found, 0, score_bytes);
}

static void run_burst(int way) {
    const float *in = floats;
    float *out = scores;
    for (size_t i = 0; i < BURST; i++) {
        if (way == FLOATS) CHECK(!hwexport_run(model, &in, &out) && !memcmp(out, expected, score_bytes));
        else start_frame(i % 2);
        if (way == BYTES) end_frame(i % 2);
        if (way == OVERLAPPED && i) end_frame((i - 1) % 2);
    }
    if (way == OVERLAPPED) end_frame((BURST - 1) % 2);
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    static const char *const names[] = {"floats", "bytes", "overlapped"};
    hwexport_format format = {.type = HWEXPORT_UINT8, .channel_axis = 1};
    float mean[3], deviation[3];
    CHECK(argc >= 6 && !hwexport_create(argv[1], NULL, &model));
    const hwexport_port *image = hwexport_input(model, 0);
    const ptrdiff_t strides[] = {0, 1, 3 * (ptrdiff_t)image->shape[3], 3};
    size_t runs = strtoul(argv[5], NULL, 10);
    CHECK(runs && runs <= MAX_RUNS);
    format.strides = strides;
    for (int c = 0; argc == 8 && c < 3; c++) {
        mean[c] = strtof(argv[6], NULL);
        deviation[c] = strtof(argv[7], NULL);
        format.mean = mean;
        format.deviation = deviation;
    }
    pixels = contents(argv[2], pixel_bytes = image->elements);
    floats = contents(argv[3], 4 * image->elements);
    expected = contents(argv[4], score_bytes = 4 * hwexport_output(model, 0)->elements);
    CHECK((scores = malloc(score_bytes)) && !hwexport_prepare(model, 2, &format, NULL));
    run_burst(FLOATS);
    for (size_t run = 0; run < runs; run++)
        for (int way = 0; way < WAYS; way++) {
            double start = ms(CLOCK_MONOTONIC), used = ms(CLOCK_THREAD_CPUTIME_ID);
            waited = 0;
            run_burst(way);
            times[way][0][run] = ms(CLOCK_MONOTONIC) - start;
            times[way][1][run] = times[way][0][run] - waited;
            times[way][2][run] = ms(CLOCK_THREAD_CPUTIME_ID) - used;
        }
    for (int way = 0; way < WAYS; way++) {
        printf("%s", names[way]);
        for (int i = 0; i < 3; i++) {
            qsort(times[way][i], runs, sizeof(double), compare);
            printf(" %f", times[way][i][runs / 2] / BURST);
        }
        printf("\n");
    }
    puts(hwexport_device_name(model));
    hwexport_destroy(model);
    return 0;
}
