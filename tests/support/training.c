/* Trains an export of either target from C, and saves it through power cuts.
 *
 *     training SAMPLES LABELS OUT FOREIGN [EXPORT STAGED]
 *
 * It takes STEPS steps, prints each loss and then the first sample's outputs, and writes the
 * checkpoint OUT. FOREIGN is the checkpoint of another model. */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef VULKAN
#include "hwexport.h"
static hwexport_model *model;
#define CALL(name, argument) hwexport_##name(model, argument)
#define RATE (hwexport_training_of(model)->rate * BATCH / 16)
#define BYTES hwexport_training_of(model)->checkpoint_bytes
static float train(size_t count, const float *x, const LABEL *y, float rate) {
    float loss = -1;
    return hwexport_train(model, count, &x, y, rate, &loss) ? -1 : loss;
}
static void infer(const float *x, float *y) { hwexport_run(model, &x, &y); }
#else
#include "hwx_model.h"
static void *arena;
#define CALL(name, argument) model_##name(arena, argument)
#define RATE (MODEL_RATE * BATCH / 16)
#define BYTES MODEL_CHECKPOINT_BYTES
static float train(size_t count, const float *x, const LABEL *y, float rate) {
    return model_train(arena, count, x, y, rate);
}
static void infer(const float *x, float *y) { model_infer(arena, x, y); }
#endif

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d\n", __LINE__), exit(1)))
enum { ROOM = 1 << 15, BLOCK = HWEXPORT_BLOCK_BYTES, HEADER = 52 };

/* NOR flash: an erase sets bits, and a write clears them. The power lasts for `left` operations, and
 * the last of them is half done. */
typedef struct {
    unsigned char slots[2][ROOM];
    long left;
} Flash;

static size_t share(Flash *flash, size_t size) {
    flash->left--;
    return flash->left > 0 ? size : flash->left == 0 ? size / 2 : 0;
}

static int flash_read(void *user, int slot, size_t offset, void *block) {
    memcpy(block, ((Flash *)user)->slots[slot] + offset, BLOCK);
    return 0;
}

static int flash_write(void *user, int slot, size_t offset, const void *block) {
    Flash *flash = user;
    for (size_t n = share(flash, BLOCK); n--;) flash->slots[slot][offset + n] &= ((const unsigned char *)block)[n];
    return 0; /* only reading back can tell */
}

static int flash_erase(void *user, int slot) {
    Flash *flash = user;
    const size_t count = share(flash, BYTES);
    memset(flash->slots[slot] + BYTES - count, 0xFF, count);
    return count < BYTES;
}

static hwexport_storage storage_of(Flash *flash) {
    const hwexport_storage storage = {flash_read, flash_write, flash_erase, flash};
    return storage;
}

static void blank(Flash *flash) {
    memset(flash->slots, 0xFF, sizeof flash->slots);
    flash->left = 1 << 30;
}

/* A hash of all the variables. */
static unsigned long state(void) {
    static Flash flash;
    const hwexport_storage storage = storage_of(&flash);
    unsigned long hash = 0;
    blank(&flash);
    CHECK(!CALL(save, &storage));
    for (size_t n = HEADER; n < BYTES - 4; n++) hash = hash * 1000003 + flash.slots[0][n];
    return hash;
}

static void transfer(const char *path, const char *mode, void *data, size_t size) {
    FILE *file = fopen(path, mode);
    CHECK(file && (*mode == 'r' ? fread(data, 1, size, file) : fwrite(data, 1, size, file) + 1));
    fclose(file);
}

static void check_power_cuts(const float *x, const LABEL *y) {
    static Flash flash, before;
    const hwexport_storage storage = storage_of(&flash);
    blank(&flash);
    CHECK(CALL(restore, &storage) == HWEXPORT_CHECKPOINT_MISSING);
    CHECK(!CALL(save, &storage));
    for (int generation = 0; generation < 3; generation++) {
        const unsigned long old = state();
        long operations = 0;
        before = flash;
        for (int failed = 1; failed;) {
            CHECK(train(BATCH, x, y, RATE) >= 0);
            const unsigned long next = state();
            CHECK(next != old);
            flash = before;
            flash.left = ++operations;
            failed = CALL(save, &storage) != HWEXPORT_CHECKPOINT_OK;
            CHECK(!CALL(restore, &storage) && state() == (failed ? old : next));
        }
        CHECK(operations > (long)(BYTES / BLOCK));
    }
    const unsigned long newest = state();
    flash.slots[1][BYTES / 2] ^= 1;
    CHECK(!CALL(restore, &storage) && state() != newest); /* the one before it */
    flash.slots[0][20] ^= 1;
    CHECK(CALL(restore, &storage) == HWEXPORT_CHECKPOINT_DAMAGED);
}

static void check_files(const char *good, const char *foreign) {
    static unsigned char bytes[ROOM];
    const unsigned long now = state();
    CHECK(CALL(restore_file, "absent") == HWEXPORT_CHECKPOINT_MISSING);
    CHECK(CALL(restore_file, foreign) == HWEXPORT_CHECKPOINT_FOREIGN);
    CHECK(CALL(save_file, "absent/file") == HWEXPORT_CHECKPOINT_FAILED);
    transfer(good, "rb", bytes, BYTES);
    for (size_t at = 0; at < BYTES; at += at < HEADER ? 3 : 101) {
        transfer("bad", "wb", bytes, at);
        CHECK(CALL(restore_file, "bad") == HWEXPORT_CHECKPOINT_DAMAGED);
        bytes[at] ^= 4;
        transfer("bad", "wb", bytes, BYTES);
        bytes[at] ^= 4;
        CHECK(CALL(restore_file, "bad") == HWEXPORT_CHECKPOINT_DAMAGED);
    }
    CHECK(state() == now);
}

int main(int argc, char **argv) {
    static float x[STEPS * BATCH * IN_COUNT], outputs[OUT_COUNT];
    static LABEL y[STEPS * BATCH * LABELS];
    CHECK(argc > 4);
#ifdef VULKAN
    const hwexport_options options = {NULL, NULL, atoi(argv[6])};
    CHECK(!hwexport_create(argv[5], &options, &model));
#else
    arena = malloc(MODEL_ARENA_BYTES);
    model_init(arena);
#endif
    CHECK(BYTES <= ROOM);
    transfer(argv[1], "rb", x, sizeof x);
    transfer(argv[2], "rb", y, sizeof y);

    const unsigned long first = state();
    const LABEL kept = y[BATCH * LABELS - 1];
    y[BATCH * LABELS - 1] = BAD_LABEL;
    CHECK(train(BATCH, x, y, RATE) < 0);
    y[BATCH * LABELS - 1] = kept;
    CHECK(train(BATCH, x, y, -RATE) < 0 && train(BATCH, x, y, NAN) < 0 && train(BATCH, x, y, 1e9f) < 0);
    CHECK(train(0, x, y, RATE) < 0 && state() == first);

    for (size_t n = 0; n < STEPS * BATCH; n += BATCH) printf("%.9g ", (double)train(BATCH, x + n * IN_COUNT, y + n * LABELS, RATE));
    CHECK(!CALL(save_file, argv[3]));
    check_power_cuts(x, y);
    check_files(argv[3], argv[4]);
    CHECK(!CALL(restore_file, argv[3]));
    infer(x, outputs);
    for (int n = 0; n < OUT_COUNT; n++) printf("%.9g ", (double)outputs[n]);
#ifdef VULKAN
    hwexport_destroy(model);
#endif
    return 0;
}
