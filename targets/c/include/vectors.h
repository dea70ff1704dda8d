/* Vectors of HW_LANES words. A condition has all bits of a lane set, or none.
 *
 * An instruction set's header comes before this one. If the compiler has its instructions, it
 * defines HW_HAS_VECTORS, `vec` and the functions of the first part below, though of those after
 * v_select only the ones that it uses.
 * With HW_HAS_GATHER it also has v_gather_i32, v_sum_across and v_max_across.
 * Otherwise these functions in plain C give the same bits from the same weights. */

#define HW_EACH for (int i = 0; i < HW_LANES; i++)

#ifndef HW_HAS_VECTORS

typedef struct { uint32_t w[HW_LANES]; } vec;

#define HW_LANEWISE(declaration, lane) \
    HW_HELPER vec declaration { vec r; HW_EACH r.w[i] = lane; return r; }
#define HW_BINARY(name, lane) HW_LANEWISE(name(vec a, vec b), lane)

HW_LANEWISE(v_splat(uint32_t a), a)
HW_LANEWISE(v_lane(void), (uint32_t)i)
HW_LANEWISE(v_load_u8(const uint8_t *p), hw_load_u8(p + i))
HW_LANEWISE(v_load_i8(const uint8_t *p), hw_load_i8(p + i))
HW_LANEWISE(v_load_u16(const uint8_t *p), hw_load_u16(p + 2 * i))
HW_LANEWISE(v_load_i16(const uint8_t *p), hw_load_i16(p + 2 * i))
HW_LANEWISE(v_load_i32(const uint8_t *p), hw_load_i32(p + 4 * i))
HW_LANEWISE(v_load_i8x2(const uint8_t *p),
            (hw_load_i8(p + 2 * i) & 0xFFFFu) | hw_load_i8(p + 2 * i + 1) << 16)
HW_HELPER void v_store_8(uint8_t *p, vec a, int count)
{
    for (int i = 0; i < count; i++) hw_store_8(p + i, a.w[i]);
}
HW_HELPER void v_store_16(uint8_t *p, vec a, int count)
{
    for (int i = 0; i < count; i++) hw_store_16(p + 2 * i, a.w[i]);
}
HW_HELPER void v_store_32(uint8_t *p, vec a, int count)
{
    for (int i = 0; i < count; i++) hw_store_32(p + 4 * i, a.w[i]);
}
HW_BINARY(v_add, a.w[i] + b.w[i])
HW_BINARY(v_mul, a.w[i] * b.w[i])
HW_BINARY(v_mulhi, hw_mulhi(a.w[i], b.w[i]))
HW_BINARY(v_mulhi_u, hw_mulhi_u(a.w[i], b.w[i]))
HW_BINARY(v_and, a.w[i] & b.w[i])
HW_BINARY(v_or, a.w[i] | b.w[i])
HW_BINARY(v_xor, a.w[i] ^ b.w[i])
HW_BINARY(v_shl, hw_shl(a.w[i], b.w[i]))
HW_BINARY(v_srl, hw_srl(a.w[i], b.w[i]))
HW_BINARY(v_sra, hw_sra(a.w[i], b.w[i]))
HW_BINARY(v_min, hw_min(a.w[i], b.w[i]))
HW_BINARY(v_max, hw_max(a.w[i], b.w[i]))
HW_BINARY(v_min_u, hw_min_u(a.w[i], b.w[i]))
HW_BINARY(v_equal, 0u - hw_equal(a.w[i], b.w[i]))
HW_BINARY(v_less, 0u - hw_less(a.w[i], b.w[i]))
HW_LANEWISE(v_select(vec c, vec a, vec b), c.w[i] ? a.w[i] : b.w[i])

HW_LANEWISE(v_permute(vec a, vec b, vec n), (n.w[i] & HW_LANES ? b.w : a.w)[n.w[i] % HW_LANES])

/* The lanes of four vectors, in order, saturated to bytes. v_quarter_N starts with part N of those. */
#define HW_NARROW(name, lo, hi) \
    HW_HELPER vec name(vec a, vec b, vec c, vec d) \
    { \
        const vec parts[4] = {a, b, c, d}; \
        uint8_t bytes[4 * HW_LANES]; \
        for (int i = 0; i < 4 * HW_LANES; i++) \
            bytes[i] = (uint8_t)hw_min(hw_max(parts[i / HW_LANES].w[i % HW_LANES], lo), hi); \
        return v_load_i32(bytes); \
    }
HW_NARROW(v_narrow_u8, 0u, 255u)
HW_NARROW(v_narrow_i8, 0xFFFFFF80u, 127u)

/* In v_interleave_N, lane i has byte N * HW_LANES + i of each operand. */
HW_INLINE uint32_t hw_byte(const vec *a, int n) { return a->w[n / 4] >> (n % 4 * 8) & 0xFFu; }
#define HW_PART(n) \
    HW_LANEWISE(v_quarter_##n(vec a), a.w[(n * HW_LANES / 4 + i) % HW_LANES]) \
    HW_LANEWISE(v_interleave_##n(vec a, vec b, vec c, vec d), \
                hw_byte(&a, n * HW_LANES + i) | hw_byte(&b, n * HW_LANES + i) << 8 | \
                hw_byte(&c, n * HW_LANES + i) << 16 | hw_byte(&d, n * HW_LANES + i) << 24)
HW_PART(0) HW_PART(1) HW_PART(2) HW_PART(3)

/* The sum, plus the products of the bytes of a with the signed bytes of b. */
HW_INLINE uint32_t hw_dot4(uint32_t sum, uint32_t a, uint32_t b, int is_signed)
{
    for (uint32_t n = 0; n < 32; n += 8)
        sum += (is_signed ? hw_sra(a << n, 24) : a << n >> 24) * hw_sra(b << n, 24);
    return sum;
}
HW_LANEWISE(v_dot2(vec sum, vec a, vec b), hw_dot2(sum.w[i], a.w[i], b.w[i]))
HW_LANEWISE(v_dot4_mixed(vec sum, vec a, vec b), hw_dot4(sum.w[i], a.w[i], b.w[i], 0))
HW_LANEWISE(v_dot4_signed(vec sum, vec a, vec b), hw_dot4(sum.w[i], a.w[i], b.w[i], 1))

#endif

/* The rest is built from those. */

#define HW_UNPACK(words, a) uint32_t words[HW_LANES]; v_store_32((uint8_t *)words, a, HW_LANES)

#ifndef HW_HAS_GATHER

HW_HELPER vec v_gather_i32(const uint8_t *p, vec distances)
{
    HW_UNPACK(w, distances);
    HW_EACH w[i] = hw_load_i32(p + w[i]);
    return v_load_i32((const uint8_t *)w);
}

HW_INLINE uint32_t v_sum_across(vec a)
{
    uint32_t sum = 0;
    HW_UNPACK(w, a);
    HW_EACH sum += w[i];
    return sum;
}

HW_INLINE uint32_t v_max_across(vec a)
{
    uint32_t most = 0x80000000u;
    HW_UNPACK(w, a);
    HW_EACH most = hw_max(most, w[i]);
    return most;
}

#endif

HW_INLINE vec v_gather_u8(const uint8_t *p, vec at) { return v_and(v_gather_i32(p, at), v_splat(0xFFu)); }
HW_INLINE vec v_gather_u16(const uint8_t *p, vec at) { return v_and(v_gather_i32(p, at), v_splat(0xFFFFu)); }
HW_INLINE vec v_gather_i8(const uint8_t *p, vec at)
{
    return v_sra(v_shl(v_gather_i32(p, at), v_splat(24)), v_splat(24));
}
HW_INLINE vec v_gather_i16(const uint8_t *p, vec at)
{
    return v_sra(v_shl(v_gather_i32(p, at), v_splat(16)), v_splat(16));
}

HW_INLINE void v_scatter(uint8_t *p, vec distances, vec a, size_t size, int count)
{
    HW_UNPACK(at, distances);
    HW_UNPACK(w, a);
    for (int i = 0; i < count; i++) HW_COPY(p + at[i], &w[i], size);
}

HW_INLINE vec v_not_equal(vec a, vec b) { return v_xor(v_equal(a, b), v_splat(0xFFFFFFFFu)); }
HW_INLINE vec v_less_u(vec a, vec b) { return v_not_equal(v_min_u(a, b), b); }

HW_HELPER vec v_highest_bit(vec a)
{
    vec position = v_equal(a, v_splat(0));
    for (uint32_t step = 16; step; step >>= 1) {
        const vec shift = v_and(v_not_equal(v_srl(a, v_splat(step)), v_splat(0)), v_splat(step));
        position = v_add(position, shift);
        a = v_srl(a, shift);
    }
    return position;
}

HW_HELPER vec v_divide(vec a, vec b)
{
    HW_UNPACK(w, a);
    HW_UNPACK(divisors, b);
    HW_EACH w[i] /= divisors[i];
    return v_load_i32((const uint8_t *)w);
}
