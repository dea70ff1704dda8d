/* A camera loop. It classifies raw RGB frames from standard input, or grey ones if the model has one
 * channel. The bytes are read straight into memory that the GPU sees, a kernel normalises and
 * transposes them, and the next frame is read while this one runs.
 *
 *     ffmpeg -v error -f v4l2 -i /dev/video0 -s 224x224 -pix_fmt rgb24 -f rawvideo - |
 *         ./camera . 123.675 116.28 103.53 58.395 57.12 57.375
 *
 * The numbers are a mean for each channel and then a deviation for each, here ImageNet's. Leave them
 * out if the model takes pixels from 0 to 255. */
#include <stdio.h>
#include <stdlib.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "hwexport.h"

enum { FRAMES = 2, MAX_CHANNELS = 3 };
#define PATIENCE_NANOSECONDS 10000000000u

static void fail(const char *message, int code) {
    fprintf(stderr, "%s\n", message);
    exit(code);
}

static void require(hwexport_status status) {
    if (status != HWEXPORT_OK) fail(hwexport_status_text(status), status >= HWEXPORT_ERROR_NO_DEVICE ? 3 : 2);
}

static int is_channels(size_t length) { return length == 1 || length == MAX_CHANNELS; }

/* Describes a camera's interleaved bytes to a port that is [1, C, H, W] or [1, H, W, C]. */
static hwexport_format pixel_format(const hwexport_port *image, ptrdiff_t *strides) {
    hwexport_format format = {.type = HWEXPORT_UINT8, .channel_axis = 3};
    const size_t *shape = image->shape;
    if (image->rank != 4 || shape[0] != 1 || !(is_channels(shape[1]) || is_channels(shape[3])))
        fail("The model's input is not one image with 1 or 3 channels.", 2);
    if (!is_channels(shape[3])) {
        format.channel_axis = 1;
        format.strides = strides;
        strides[0] = 0;
        strides[1] = 1;
        strides[2] = (ptrdiff_t)(shape[3] * shape[1]);
        strides[3] = (ptrdiff_t)shape[1];
    }
    return format;
}

static void show(hwexport_model *model, size_t number) {
    const float *scores = hwexport_output_array(model, number % FRAMES, 0).data;
    size_t best = 0;
    require(hwexport_wait(model, number % FRAMES, PATIENCE_NANOSECONDS));
    for (size_t i = 1; i < hwexport_output(model, 0)->elements; i++)
        if (scores[i] > scores[best]) best = i;
    printf("frame %zu: class %zu, score %.9g\n", number, best, scores[best]);
    fflush(stdout);
}

int main(int argc, char **argv) {
    hwexport_model *model;
    hwexport_format pixels, scores = {.type = HWEXPORT_FLOAT32};
    ptrdiff_t strides[4];
    float numbers[2 * MAX_CHANNELS];
    size_t channels, count, got;
    if (argc < 2) fail("usage: camera FOLDER [MEAN ... DEVIATION ...] < FRAMES", 2);
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY); /* or some bytes would count as line ends */
#endif
    require(hwexport_create(argv[1], NULL, &model));
    if (hwexport_input(model, 1) || hwexport_output(model, 1) || hwexport_batch(model) > 1)
        fail("This example needs an export with one input, one output and no --batch.", 2);

    pixels = pixel_format(hwexport_input(model, 0), strides);
    channels = hwexport_input(model, 0)->shape[pixels.channel_axis];
    if (argc > 2) {
        if ((size_t)argc != 2 + 2 * channels) fail("Give a mean and a deviation for each channel.", 2);
        for (size_t i = 0; i < 2 * channels; i++) {
            char *end;
            numbers[i] = strtof(argv[2 + i], &end);
            if (end == argv[2 + i] || *end) fail("A mean or a deviation is not a number.", 2);
        }
        pixels.mean = numbers;
        pixels.deviation = numbers + channels;
    }
    require(hwexport_prepare(model, FRAMES, &pixels, &scores));

    for (count = 0;; count++) {
        hwexport_array image = hwexport_input_array(model, count % FRAMES, 0);
        if ((got = fread(image.data, 1, image.bytes, stdin)) < image.bytes) break;
        require(hwexport_submit(model, count % FRAMES));
        if (count) show(model, count - 1);
    }
    if (count) show(model, count - 1);
    hwexport_destroy(model);
    if (got) fail("The last frame is cut short. Check that the frames have the model's size.", 2);
    return 0;
}
