#if defined(__AVX2__)
#define HW_HAS_VECTORS
#define HW_HAS_GATHER

#include <immintrin.h>

typedef __m256i vec;

HW_INLINE __m128i hw_load_64(const uint8_t *p) { return _mm_loadl_epi64((const __m128i *)(const void *)p); }
HW_INLINE __m128i hw_load_128(const uint8_t *p) { return _mm_loadu_si128((const __m128i *)(const void *)p); }

HW_INLINE vec v_splat(uint32_t a) { return _mm256_set1_epi32(hw_signed(a)); }
HW_INLINE vec v_lane(void) { return _mm256_set_epi32(7, 6, 5, 4, 3, 2, 1, 0); }
HW_INLINE vec v_load_u8(const uint8_t *p) { return _mm256_cvtepu8_epi32(hw_load_64(p)); }
HW_INLINE vec v_load_i8(const uint8_t *p) { return _mm256_cvtepi8_epi32(hw_load_64(p)); }
HW_INLINE vec v_load_u16(const uint8_t *p) { return _mm256_cvtepu16_epi32(hw_load_128(p)); }
HW_INLINE vec v_load_i16(const uint8_t *p) { return _mm256_cvtepi16_epi32(hw_load_128(p)); }
HW_INLINE vec v_load_i32(const uint8_t *p) { return _mm256_loadu_si256((const __m256i *)(const void *)p); }
HW_INLINE vec v_load_i8x2(const uint8_t *p) { return _mm256_cvtepi8_epi16(hw_load_128(p)); }

/* A byte shuffle stays within each half of the vector, so the halves are joined afterwards. */
HW_INLINE void v_store_8(uint8_t *p, vec a, int count)
{
    const vec low = _mm256_shuffle_epi8(a, v_splat(0x0C080400u));
    const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    HW_COPY(p, &bytes, (size_t)count);
}
HW_INLINE void v_store_16(uint8_t *p, vec a, int count)
{
    const vec low = _mm256_shuffle_epi8(a, _mm256_set1_epi64x(0x0D0C090805040100));
    const __m128i halves = _mm_unpacklo_epi64(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    HW_COPY(p, &halves, 2 * (size_t)count);
}
HW_INLINE void v_store_32(uint8_t *p, vec a, int count)
{
    if (count == 8) _mm256_storeu_si256((__m256i *)(void *)p, a);
    else if (count == 2) _mm_storel_epi64((__m128i *)(void *)p, _mm256_castsi256_si128(a));
    else HW_COPY(p, &a, 4 * (size_t)count);
}

HW_INLINE vec v_add(vec a, vec b) { return _mm256_add_epi32(a, b); }
HW_INLINE vec v_mul(vec a, vec b) { return _mm256_mullo_epi32(a, b); }
HW_INLINE vec v_and(vec a, vec b) { return _mm256_and_si256(a, b); }
HW_INLINE vec v_or(vec a, vec b) { return _mm256_or_si256(a, b); }
HW_INLINE vec v_xor(vec a, vec b) { return _mm256_xor_si256(a, b); }
HW_INLINE vec v_shl(vec a, vec n) { return _mm256_sllv_epi32(a, n); }
HW_INLINE vec v_srl(vec a, vec n) { return _mm256_srlv_epi32(a, n); }
HW_INLINE vec v_sra(vec a, vec n) { return _mm256_srav_epi32(a, n); }
HW_INLINE vec v_min(vec a, vec b) { return _mm256_min_epi32(a, b); }
HW_INLINE vec v_max(vec a, vec b) { return _mm256_max_epi32(a, b); }
HW_INLINE vec v_min_u(vec a, vec b) { return _mm256_min_epu32(a, b); }
HW_INLINE vec v_equal(vec a, vec b) { return _mm256_cmpeq_epi32(a, b); }
HW_INLINE vec v_less(vec a, vec b) { return _mm256_cmpgt_epi32(b, a); }
HW_INLINE vec v_select(vec c, vec a, vec b) { return v_or(v_and(c, a), _mm256_andnot_si256(c, b)); }

HW_INLINE vec hw_odd_lanes(vec a) { return _mm256_srli_epi64(a, 32); }
HW_INLINE vec hw_high_words(vec even, vec odd) { return _mm256_blend_epi32(hw_odd_lanes(even), odd, 0xAA); }
HW_INLINE vec v_mulhi(vec a, vec b)
{
    return hw_high_words(_mm256_mul_epi32(a, b), _mm256_mul_epi32(hw_odd_lanes(a), hw_odd_lanes(b)));
}
HW_INLINE vec v_mulhi_u(vec a, vec b)
{
    return hw_high_words(_mm256_mul_epu32(a, b), _mm256_mul_epu32(hw_odd_lanes(a), hw_odd_lanes(b)));
}

/* The product of bytes, vpmaddubsw, saturates, so bytes are widened to halves. */
HW_INLINE vec v_dot2(vec sum, vec a, vec b)
{
    vec products = _mm256_madd_epi16(a, b);
#if defined(__GNUC__) && !defined(__clang__) /* or gcc reorders the sums, and spills the products */
    __asm__("vpaddd {%1, %0, %0|%0, %0, %1}" : "+x"(sum) : "x"(products));
    return sum;
#else
    return v_add(sum, products);
#endif
}

HW_INLINE vec hw_transposed(vec a) { return _mm256_permutevar8x32_epi32(a, _mm256_set_epi32(7, 3, 6, 2, 5, 1, 4, 0)); }
HW_INLINE vec v_narrow_u8(vec a, vec b, vec c, vec d)
{
    return hw_transposed(_mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d)));
}
HW_INLINE vec v_narrow_i8(vec a, vec b, vec c, vec d)
{
    return hw_transposed(_mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d)));
}
HW_INLINE vec v_quarter_0(vec a) { return a; }
HW_INLINE vec v_quarter_1(vec a) { return _mm256_unpackhi_epi64(a, a); }
HW_INLINE vec v_quarter_2(vec a) { return _mm256_permute4x64_epi64(a, 2); }
HW_INLINE vec v_quarter_3(vec a) { return _mm256_permute4x64_epi64(a, 3); }

HW_INLINE vec v_gather_i32(const uint8_t *p, vec distances)
{
    return _mm256_i32gather_epi32((const int *)(const void *)p, distances, 1);
}

/* Each step combines the lanes that differ in one bit of their number. */
#define HW_ACROSS(combine, a) \
    for (uint32_t bit = 4; bit; bit >>= 1) \
        a = combine(a, _mm256_permutevar8x32_epi32(a, v_xor(v_lane(), v_splat(bit)))); \
    return (uint32_t)_mm_cvtsi128_si32(_mm256_castsi256_si128(a))
HW_INLINE uint32_t v_sum_across(vec a) { HW_ACROSS(v_add, a); }
HW_INLINE uint32_t v_max_across(vec a) { HW_ACROSS(v_max, a); }

#endif
