#ifndef HWEXPORT_STORAGE_H
#define HWEXPORT_STORAGE_H

typedef enum hwexport_checkpoint_status {
    HWEXPORT_CHECKPOINT_OK = 0,
    HWEXPORT_CHECKPOINT_MISSING = 1, /* none was saved yet */
    HWEXPORT_CHECKPOINT_DAMAGED = 2,
    HWEXPORT_CHECKPOINT_FOREIGN = 3, /* it belongs to another model, or has a newer version */
    HWEXPORT_CHECKPOINT_FAILED = 4   /* the storage or the device failed */
} hwexport_checkpoint_status;

/* Room for two checkpoints, such as two areas of flash that are erased separately. A save writes the
 * slot, 0 or 1, that does not hold the newest whole checkpoint, so a power cut cannot harm that one.
 *
 * Each function returns 0, or else has failed. A slot is erased, and then written once, in order and
 * in blocks of HWEXPORT_BLOCK_BYTES. A block is aligned to 8 bytes. `erase` may be null. */
#define HWEXPORT_BLOCK_BYTES 256
typedef struct hwexport_storage {
    int (*read)(void *user, int slot, size_t offset, void *block);
    int (*write)(void *user, int slot, size_t offset, const void *block);
    int (*erase)(void *user, int slot);
    void *user;
} hwexport_storage;

#if !defined HWX_NO_FILES && (defined __unix__ || defined __APPLE__ || defined _WIN32)
#define HWEXPORT_HAS_FILES
#endif

#endif
