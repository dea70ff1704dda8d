/* Adapts a classifier to new samples on the device, and keeps what it learns in a checkpoint.
 *
 *     hwexport c model.onnx --calib calib.npz --train '*' --loss cross-entropy --name model -o device
 *     cc -O2 -march=native -Idevice/src examples/adapt.c device/src/hwx_*.c -o adapt
 *     ./adapt samples.f32 labels.i32 model.ckpt 5
 *
 * The first two files have float32 samples and int32 class numbers, as numpy's tofile writes them.
 * They stand in for a sensor and its user, so one sample is in memory at a time. The last argument is
 * the number of epochs. Each run goes on from the checkpoint, and may be cut off at any moment.
 *
 * It serves any model with one float input, and an output with a score for each class. */

#include <stdio.h>
#include <stdlib.h>

#include "hwx_model.h"

enum { BATCH = 16, HELD_OUT_EVERY = 5 };

static uint64_t arena[MODEL_ARENA_BYTES / 8];

static int fail(const char *what, const char *why)
{
    fprintf(stderr, "%s %s\n", what, why);
    return 2;
}

static int classify(const float *sample)
{
    float scores[MODEL_CLASSES];
    int best = 0;
    model_infer(arena, sample, scores);
    for (int n = 1; n < MODEL_CLASSES; n++) {
        if (scores[n] > scores[best]) best = n;
    }
    return best;
}

/* Scores every fifth sample or, if `learns`, learns from the others. Returns -1 for bad files. */
static int pass(FILE *samples, FILE *labels, int learns)
{
    static float sample[MODEL_SAMPLE_COUNT];
    int32_t label;
    long seen = 0, learnt = 0, right = 0;
    double total = 0;
    rewind(samples);
    rewind(labels);
    while (fread(&label, sizeof label, 1, labels)) {
        if (!fread(sample, sizeof sample, 1, samples) || label < 0 || label >= MODEL_CLASSES) return -1;
        if (++seen % HELD_OUT_EVERY == 0) {
            right += !learns && classify(sample) == label;
        } else if (learns) {
            total += (double)model_accumulate(arena, 1, sample, &label);
            if (++learnt % BATCH == 0) model_update(arena, MODEL_RATE);
        }
    }
    if (fgetc(samples) != EOF) return -1;
    /* A smaller batch takes a smaller step. */
    if (learnt % BATCH) model_update(arena, MODEL_RATE * (float)(learnt % BATCH) / BATCH);
    if (learnt) printf("loss %.4f, ", total / (double)learnt);
    if (!learns) printf("%ld of %ld held-out samples right\n", right, seen / HELD_OUT_EVERY);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc != 5) return fail("Usage:", "adapt SAMPLES LABELS CHECKPOINT EPOCHS");
    FILE *samples = fopen(argv[1], "rb");
    FILE *labels = fopen(argv[2], "rb");
    const char *checkpoint = argv[3];
    if (!samples || !labels) return fail(argv[samples ? 2 : 1], "cannot be read.");

    model_init(arena);
    switch (model_restore_file(arena, checkpoint)) {
    case HWEXPORT_CHECKPOINT_OK: printf("From the checkpoint: "); break;
    case HWEXPORT_CHECKPOINT_MISSING: printf("As exported: "); break;
    case HWEXPORT_CHECKPOINT_DAMAGED: return fail(checkpoint, "is damaged. Remove it to start afresh.");
    case HWEXPORT_CHECKPOINT_FOREIGN: return fail(checkpoint, "belongs to another model.");
    case HWEXPORT_CHECKPOINT_FAILED: return fail(checkpoint, "cannot be read.");
    }

    for (int n = 0; n <= atoi(argv[4]); n++) {
        if (n) printf("Epoch %d: ", n);
        if ((n && pass(samples, labels, 1)) || pass(samples, labels, 0))
            return fail(argv[2], "needs one class number for each sample.");
        if (n && model_save_file(arena, checkpoint)) return fail(checkpoint, "cannot be written.");
    }
    printf("%llu numbers saturated\n", (unsigned long long)model_saturated(arena));
    return 0;
}
