/* ---- Checkpoints ----
 *
 * A header, each variable's codes from a multiple of four bytes on, zeros, and a CRC-32 that ends a
 * block. Numbers are little-endian, as the processor is. One block is in memory at a time. */

enum { HW_CHECKPOINT_VERSION = 1, HW_IDENTITY_BYTES = 32 };
enum { HW_AT_VERSION = 4, HW_AT_SEQUENCE = 8, HW_AT_SIZE = 12, HW_AT_IDENTITY = 16, HW_AT_CRC = 48 };
enum { HW_HEADER_BYTES = 52 };

/* Its codes lie in memory as they do in a checkpoint, `width` bytes each. */
typedef struct {
    size_t offset, count, width;
    int64_t lo, hi;
} hw_variable;

typedef struct {
    const uint8_t *identity;
    const hw_variable *variables;
    size_t count;
    size_t bytes; /* of a checkpoint */
    uint8_t *memory;
} hw_trained;

typedef union {
    uint8_t bytes[HWEXPORT_BLOCK_BYTES];
    uint32_t words[HWEXPORT_BLOCK_BYTES / 4];
    uint64_t alignment;
} hw_block;

typedef enum { HW_CHECK, HW_LOAD, HW_SAVE } hw_action;

static int64_t hw_code_at(const hw_variable *v, const uint8_t *bytes)
{
    const int64_t sign = v->lo < 0 ? (int64_t)1 << (8 * v->width - 1) : 0;
    uint32_t bits = 0;
    memcpy(&bits, bytes, v->width);
    return (bits ^ sign) - sign;
}

/* Acts on the codes in the block at `offset`. Returns 0 if one of them is outside its range. */
static int hw_visit_block(const hw_trained *t, hw_action action, size_t offset, hw_block *block)
{
    size_t start = HW_HEADER_BYTES;
    for (const hw_variable *v = t->variables; v < t->variables + t->count; v++) {
        const size_t stop = start + v->count * v->width;
        const size_t from = start > offset ? start : offset;
        const size_t to = stop < offset + sizeof *block ? stop : offset + sizeof *block;
        if (from < to) {
            uint8_t *stored = block->bytes + (from - offset);
            uint8_t *held = t->memory + v->offset + (from - start);
            if (action == HW_SAVE) memcpy(stored, held, to - from);
            for (size_t at = 0; at < to - from; at += v->width) {
                const int64_t code = hw_code_at(v, stored + at);
                if (code < v->lo || code > v->hi) return 0;
            }
            if (action == HW_LOAD) memcpy(held, stored, to - from);
        }
        start = (stop + 3) / 4 * 4;
    }
    return 1;
}

static hwexport_checkpoint_status hw_check_header(const hw_trained *t, const hw_block *block)
{
    if (block->words[0] == 0 || block->words[0] == UINT32_MAX) return HWEXPORT_CHECKPOINT_MISSING;
    if (memcmp(block->bytes, "HWXC", 4) || block->words[HW_AT_CRC / 4] != hw_crc32(0, block->bytes, HW_AT_CRC))
        return HWEXPORT_CHECKPOINT_DAMAGED;
    if (block->words[HW_AT_VERSION / 4] != HW_CHECKPOINT_VERSION || block->words[HW_AT_SIZE / 4] != t->bytes ||
        memcmp(block->bytes + HW_AT_IDENTITY, t->identity, HW_IDENTITY_BYTES))
        return HWEXPORT_CHECKPOINT_FOREIGN;
    return HWEXPORT_CHECKPOINT_OK;
}

/* Checks a slot, or loads it. `sequence` gets the number that tells which of two is newer. */
static hwexport_checkpoint_status hw_read_slot(const hw_trained *t, hw_action action,
                                               const hwexport_storage *storage, int slot, uint32_t *sequence)
{
    hw_block block;
    uint32_t crc = 0;
    for (size_t offset = 0;; offset += sizeof block) {
        const int is_last = offset + sizeof block == t->bytes;
        if (storage->read(storage->user, slot, offset, block.bytes)) return HWEXPORT_CHECKPOINT_FAILED;
        if (!offset) {
            const hwexport_checkpoint_status status = hw_check_header(t, &block);
            if (status) return status;
            *sequence = block.words[HW_AT_SEQUENCE / 4];
        }
        if (!hw_visit_block(t, action, offset, &block)) return HWEXPORT_CHECKPOINT_DAMAGED;
        crc = hw_crc32(crc, block.bytes, sizeof block - (is_last ? 4 : 0));
        if (is_last)
            return crc == block.words[sizeof block / 4 - 1] ? HWEXPORT_CHECKPOINT_OK : HWEXPORT_CHECKPOINT_DAMAGED;
    }
}

/* It reads the slot back, since worn flash can fail silently. */
static hwexport_checkpoint_status hw_write_slot(const hw_trained *t, const hwexport_storage *storage, int slot,
                                                uint32_t sequence)
{
    hw_block block;
    uint32_t crc = 0;
    uint32_t found = 0;
    if (storage->erase && storage->erase(storage->user, slot)) return HWEXPORT_CHECKPOINT_FAILED;
    for (size_t offset = 0; offset < t->bytes; offset += sizeof block) {
        const int is_last = offset + sizeof block == t->bytes;
        memset(&block, 0, sizeof block);
        if (!offset) {
            memcpy(block.bytes, "HWXC", 4);
            block.words[HW_AT_VERSION / 4] = HW_CHECKPOINT_VERSION;
            block.words[HW_AT_SEQUENCE / 4] = sequence;
            block.words[HW_AT_SIZE / 4] = (uint32_t)t->bytes;
            memcpy(block.bytes + HW_AT_IDENTITY, t->identity, HW_IDENTITY_BYTES);
            block.words[HW_AT_CRC / 4] = hw_crc32(0, block.bytes, HW_AT_CRC);
        }
        if (!hw_visit_block(t, HW_SAVE, offset, &block)) return HWEXPORT_CHECKPOINT_DAMAGED;
        crc = hw_crc32(crc, block.bytes, sizeof block - (is_last ? 4 : 0));
        if (is_last) block.words[sizeof block / 4 - 1] = crc;
        if (storage->write(storage->user, slot, offset, block.bytes)) return HWEXPORT_CHECKPOINT_FAILED;
    }
    if (hw_read_slot(t, HW_CHECK, storage, slot, &found) || found != sequence) return HWEXPORT_CHECKPOINT_FAILED;
    return HWEXPORT_CHECKPOINT_OK;
}

/* The slot that is more worth keeping. Of two that hold no checkpoint of ours, that is the one whose
 * status is further down the list. */
static int hw_best_slot(const hw_trained *t, const hwexport_storage *storage, hwexport_checkpoint_status *status,
                        uint32_t *sequence)
{
    hwexport_checkpoint_status found[2];
    uint32_t numbers[2] = {0, 0};
    int best;
    for (int slot = 0; slot < 2; slot++) found[slot] = hw_read_slot(t, HW_CHECK, storage, slot, &numbers[slot]);
    if (found[0] && found[1]) best = found[1] >= found[0];
    else if (found[0] || found[1]) best = !found[1];
    else best = (uint32_t)(numbers[1] - numbers[0]) < 0x80000000u;
    *status = found[best];
    *sequence = numbers[best];
    return best;
}

static hwexport_checkpoint_status hw_save(const hw_trained *t, const hwexport_storage *storage)
{
    hwexport_checkpoint_status status;
    uint32_t sequence;
    const int kept = hw_best_slot(t, storage, &status, &sequence);
    return hw_write_slot(t, storage, !kept, sequence + 1);
}

static hwexport_checkpoint_status hw_restore(const hw_trained *t, const hwexport_storage *storage)
{
    hwexport_checkpoint_status status;
    uint32_t sequence;
    const int slot = hw_best_slot(t, storage, &status, &sequence);
    if (status) return status;
    return hw_read_slot(t, HW_LOAD, storage, slot, &sequence) ? HWEXPORT_CHECKPOINT_FAILED : HWEXPORT_CHECKPOINT_OK;
}

#ifdef HWEXPORT_HAS_FILES

#include <errno.h>
#include <stdio.h>

#ifdef _WIN32

#ifdef __cplusplus
extern "C"
#endif
__declspec(dllimport) int __stdcall MoveFileExA(const char *from, const char *to, unsigned long flags);

#define HW_NEW_FILE "w+bc" /* a flush reaches the disk */

static int hw_replace_file(char *from, const char *to)
{
    enum { REPLACING = 1, WRITING_THROUGH = 8 };
    return !MoveFileExA(from, to, REPLACING | WRITING_THROUGH);
}

#else

#include <fcntl.h>
#include <unistd.h>

#define HW_NEW_FILE "w+b"

static int hw_sync(const char *path)
{
    const int file = open(path, O_RDONLY);
    int failed;
    if (file < 0) return 1;
    failed = fsync(file);
#ifdef F_FULLFSYNC
    fcntl(file, F_FULLFSYNC); /* on macOS, only this empties the drive's cache */
#endif
    return close(file) || failed;
}

/* It overwrites the text `from`. Not every file system can sync a folder. */
static int hw_replace_file(char *from, const char *to)
{
    char *slash = strrchr(from, '/');
    if (hw_sync(from) || rename(from, to)) return 1;
    if (slash) slash[1] = 0;
    hw_sync(slash ? from : ".");
    return 0;
}

#endif

static int hw_read_file(void *file, int slot, size_t offset, void *block)
{
    (void)slot;
    if (!offset && fseek((FILE *)file, 0, SEEK_SET)) return 1;
    return fread(block, HWEXPORT_BLOCK_BYTES, 1, (FILE *)file) != 1;
}

static int hw_write_file(void *file, int slot, size_t offset, const void *block)
{
    (void)slot;
    (void)offset;
    return fwrite(block, HWEXPORT_BLOCK_BYTES, 1, (FILE *)file) != 1;
}

/* It writes PATH.new, and renames that once it is whole and on the disk. */
static hwexport_checkpoint_status hw_save_file(const hw_trained *t, const char *path)
{
    char beside[FILENAME_MAX];
    hwexport_storage storage = {hw_read_file, hw_write_file, NULL, NULL};
    hwexport_checkpoint_status status;
    if (strlen(path) + sizeof ".new" > sizeof beside) return HWEXPORT_CHECKPOINT_FAILED;
    strcat(strcpy(beside, path), ".new");
    storage.user = fopen(beside, HW_NEW_FILE);
    if (!storage.user) return HWEXPORT_CHECKPOINT_FAILED;
    status = hw_write_slot(t, &storage, 0, 0);
    if (fflush((FILE *)storage.user)) status = HWEXPORT_CHECKPOINT_FAILED;
    if (fclose((FILE *)storage.user)) status = HWEXPORT_CHECKPOINT_FAILED;
    if (!status && hw_replace_file(beside, path)) status = HWEXPORT_CHECKPOINT_FAILED;
    if (status) remove(beside);
    return status;
}

static hwexport_checkpoint_status hw_restore_file(const hw_trained *t, const char *path)
{
    FILE *file = fopen(path, "rb");
    const hwexport_storage storage = {hw_read_file, NULL, NULL, file};
    hwexport_checkpoint_status status;
    uint32_t sequence;
    if (!file) return errno == ENOENT ? HWEXPORT_CHECKPOINT_MISSING : HWEXPORT_CHECKPOINT_FAILED;
    status = hw_read_slot(t, HW_CHECK, &storage, 0, &sequence);
    if (status == HWEXPORT_CHECKPOINT_MISSING || (status && feof(file))) status = HWEXPORT_CHECKPOINT_DAMAGED;
    if (!status && hw_read_slot(t, HW_LOAD, &storage, 0, &sequence)) status = HWEXPORT_CHECKPOINT_FAILED;
    fclose(file);
    return status;
}

#endif
