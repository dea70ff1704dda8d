/* Words are unsigned, so that arithmetic wraps. Memory is reached as through memcpy, so that
 * neither its alignment nor its declared type matters. */

#if defined(__BYTE_ORDER__) && defined(__ORDER_BIG_ENDIAN__)
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
#error "The weights are stored for a little-endian processor."
#endif
#endif

/* gcc 12 can mistake an address that it has optimised for a null pointer. It then finds that the
 * function has no effect, and drops the call. noipa keeps such findings from the caller. */
#if defined(__has_attribute)
#if __has_attribute(noipa)
#define HW_CALLED noipa
#endif
#endif
#ifndef HW_CALLED
#define HW_CALLED noinline
#endif

#if defined(__GNUC__)
#define HW_INLINE static inline __attribute__((always_inline, unused))
#define HW_HELPER static __attribute__((HW_CALLED, unused))
#define HW_KERNEL static __attribute__((HW_CALLED))
#define HW_RESTRICT __restrict
#define HW_COPY __builtin_memcpy /* inlined even with -ffreestanding */
#else
#define HW_INLINE static inline
#define HW_HELPER static inline
#define HW_KERNEL static
#define HW_RESTRICT
#define HW_COPY memcpy
#endif

HW_INLINE int32_t hw_signed(uint32_t a) { return (int32_t)a; }
#if SIZE_MAX > 0xFFFFFFFFu
HW_INLINE int64_t hw_index(uint32_t a) { return hw_signed(a); }
#else
HW_INLINE int32_t hw_index(uint32_t a) { return hw_signed(a); }
#endif

#if defined(__GNUC__) /* where loads must be aligned, as on the Cortex-M0, gcc would call memcpy */
#define HW_LOAD(type, p) typedef type __attribute__((aligned(1), may_alias)) any; return (uint32_t)*(const any *)p
#define HW_STORE(type, p, a) typedef type __attribute__((aligned(1), may_alias)) any; *(any *)p = (type)a
#else
#define HW_LOAD(type, p) type a; HW_COPY(&a, p, sizeof a); return (uint32_t)a
#define HW_STORE(type, p, a) const type b = (type)a; HW_COPY(p, &b, sizeof b)
#endif

HW_INLINE uint32_t hw_load_u8(const uint8_t *p) { return *p; }
HW_INLINE uint32_t hw_load_i8(const uint8_t *p) { HW_LOAD(int8_t, p); }
HW_INLINE uint32_t hw_load_u16(const uint8_t *p) { HW_LOAD(uint16_t, p); }
HW_INLINE uint32_t hw_load_i16(const uint8_t *p) { HW_LOAD(int16_t, p); }
HW_INLINE uint32_t hw_load_i32(const uint8_t *p) { HW_LOAD(uint32_t, p); }
HW_INLINE void hw_store_8(uint8_t *p, uint32_t a) { *p = (uint8_t)a; }
HW_INLINE void hw_store_16(uint8_t *p, uint32_t a) { HW_STORE(uint16_t, p, a); }
HW_INLINE void hw_store_32(uint8_t *p, uint32_t a) { HW_STORE(uint32_t, p, a); }
HW_INLINE void hw_copy(uint8_t *to, const uint8_t *from, uint32_t n) { HW_COPY(to, from, n); }

HW_INLINE uint32_t hw_mul(uint32_t a, uint32_t b) { return a * b; }
HW_INLINE uint32_t hw_mulhi_u(uint32_t a, uint32_t b) { return (uint32_t)((uint64_t)a * b >> 32); }
HW_INLINE uint32_t hw_mulhi(uint32_t a, uint32_t b)
{
    return (uint32_t)((uint64_t)((int64_t)hw_signed(a) * hw_signed(b)) >> 32);
}
HW_INLINE uint32_t hw_shl(uint32_t a, uint32_t n) { return a << (n & 31); }
HW_INLINE uint32_t hw_srl(uint32_t a, uint32_t n) { return a >> (n & 31); }
HW_INLINE uint32_t hw_sra(uint32_t a, uint32_t n) { return (uint32_t)(hw_signed(a) >> (n & 31)); }
HW_INLINE uint32_t hw_equal(uint32_t a, uint32_t b) { return a == b; }
HW_INLINE uint32_t hw_not_equal(uint32_t a, uint32_t b) { return a != b; }
HW_INLINE uint32_t hw_less(uint32_t a, uint32_t b) { return hw_signed(a) < hw_signed(b); }
HW_INLINE uint32_t hw_less_u(uint32_t a, uint32_t b) { return a < b; }
HW_INLINE uint32_t hw_select(uint32_t c, uint32_t a, uint32_t b) { return c ? a : b; }
HW_INLINE uint32_t hw_min(uint32_t a, uint32_t b)
{
    return (uint32_t)(hw_signed(a) < hw_signed(b) ? hw_signed(a) : hw_signed(b));
}
HW_INLINE uint32_t hw_max(uint32_t a, uint32_t b)
{
    return (uint32_t)(hw_signed(a) < hw_signed(b) ? hw_signed(b) : hw_signed(a));
}
HW_INLINE uint32_t hw_min_u(uint32_t a, uint32_t b) { return a < b ? a : b; }

HW_INLINE uint32_t hw_highest_bit(uint32_t a)
{
    uint32_t position = a ? 0u : 0xFFFFFFFFu;
    for (uint32_t step = 16; step; step >>= 1) {
        const uint32_t shift = a >> step ? step : 0u;
        position += shift;
        a >>= shift;
    }
    return position;
}

/* The sum, plus the products of the signed halves of a and b. */
HW_INLINE uint32_t hw_dot2(uint32_t sum, uint32_t a, uint32_t b)
{
    return sum + hw_sra(a << 16, 16) * hw_sra(b << 16, 16) + hw_sra(a, 16) * hw_sra(b, 16);
}
