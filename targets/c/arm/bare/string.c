/* Plain versions that move a word at a time. Instruction counts include them. */
#include <stdint.h>
#include <string.h>

#define PLAIN __attribute__((no_builtin))

typedef uint32_t __attribute__((aligned(1), may_alias)) word;

PLAIN void *memmove(void *to, const void *from, size_t bytes) {
    char *target = to;
    const char *source = from;
    if ((uintptr_t)to - (uintptr_t)from < bytes) {
        while (bytes--) target[bytes] = source[bytes];
        return to;
    }
    for (; bytes >= 4; bytes -= 4, target += 4, source += 4) *(word *)target = *(const word *)source;
    while (bytes--) *target++ = *source++;
    return to;
}

PLAIN void *memcpy(void *to, const void *from, size_t bytes) { return memmove(to, from, bytes); }

PLAIN void *memset(void *to, int byte, size_t bytes) {
    char *target = to;
    for (; bytes >= 4; bytes -= 4, target += 4) *(word *)target = (uint8_t)byte * 0x01010101u;
    while (bytes--) *target++ = (char)byte;
    return to;
}

PLAIN int memcmp(const void *a, const void *b, size_t bytes) {
    for (const uint8_t *x = a, *y = b; bytes--; x++, y++)
        if (*x != *y) return *x - *y;
    return 0;
}

#ifdef __ARM_EABI__
/* The compiler calls these names on 32-bit Arm. The suffix is the alignment that it knows. */
#define HELPERS(n)                                                                               \
    PLAIN void __aeabi_memcpy##n(void *to, const void *from, size_t k) { memmove(to, from, k); }  \
    PLAIN void __aeabi_memmove##n(void *to, const void *from, size_t k) { memmove(to, from, k); } \
    PLAIN void __aeabi_memset##n(void *to, size_t k, int byte) { memset(to, byte, k); }           \
    PLAIN void __aeabi_memclr##n(void *to, size_t k) { memset(to, 0, k); }
HELPERS()
HELPERS(4)
HELPERS(8)
#endif
