/* Loads the memory image of @@top. For C99 or C++.
 *
 * 1. Reserve @@{top}_MEMORY_BYTES of contiguous memory that the core's m_axi port can reach, at a
 *    multiple of @@{top}_MEMORY_ALIGNMENT, and wholly below 4 GiB.
 * 2. Call @@{top}_load_memory. With no file system, copy @@image there, and call @@{top}_holds_image.
 * 3. Flush the processor's cache for the whole region, and drive dram_base with its address on the bus.
 * 4. Send samples. If dram_error is high after a result, discard that result and reset the core. */
#ifndef @@{top}_MEMORY_H
#define @@{top}_MEMORY_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#define @@{top}_MEMORY_BYTES @@{size}u
#define @@{top}_MEMORY_ALIGNMENT @@{alignment}u
#define @@{top}_IMAGE_BYTES @@{image_bytes}u
#define @@{top}_IMAGE_CRC32 @@{checksum}u

/* Whether the region begins with this export's image. */
static inline int @@{top}_holds_image(const void *region) {
  const uint8_t *bytes = (const uint8_t *)region;
  uint32_t crc = 0xFFFFFFFFu;
  for (size_t n = 0; n != @@{top}_IMAGE_BYTES; n++) {
    crc ^= bytes[n];
    for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  return ~crc == @@{top}_IMAGE_CRC32;
}

/* Reads the file at `path` into a region of `size` bytes. Returns NULL, or what went wrong. */
static inline const char *@@{top}_load_memory(void *region, size_t size, const char *path) {
  if (size < @@{top}_MEMORY_BYTES) return "The region is smaller than the core's memory.";
  FILE *file = fopen(path, "rb");
  if (!file) return "The image cannot be opened.";
  int is_whole = fread(region, 1, @@{top}_IMAGE_BYTES, file) == @@{top}_IMAGE_BYTES && fgetc(file) == EOF;
  fclose(file);
  return is_whole && @@{top}_holds_image(region) ? NULL : "The image is damaged, or is another export's.";
}

#endif
