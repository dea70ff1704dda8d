#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512VNNI__)
#define HW_HAS_VECTORS
#define HW_HAS_GATHER

#if defined(__GNUC__) && !defined(__clang__) /* gcc 12 warns of its own undefined vectors */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#if defined(__GNUC__) && !defined(__clang__) && !defined(__OPTIMIZE__)
#pragma GCC diagnostic ignored "-Wsign-conversion" /* of its own macros */
#endif

typedef __m512i vec;

HW_INLINE __m128i hw_load_128(const uint8_t *p) { __m128i a; HW_COPY(&a, p, 16); return a; }
HW_INLINE __m256i hw_load_256(const uint8_t *p) { return _mm256_loadu_si256((const __m256i *)(const void *)p); }
HW_INLINE __mmask16 hw_first(int count) { return (__mmask16)((1u << count) - 1u); }

HW_INLINE vec v_splat(uint32_t a) { return _mm512_set1_epi32(hw_signed(a)); }
HW_INLINE vec v_lane(void) { return _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0); }
HW_INLINE vec v_load_u8(const uint8_t *p) { return _mm512_cvtepu8_epi32(hw_load_128(p)); }
HW_INLINE vec v_load_i8(const uint8_t *p) { return _mm512_cvtepi8_epi32(hw_load_128(p)); }
HW_INLINE vec v_load_u16(const uint8_t *p) { return _mm512_cvtepu16_epi32(hw_load_256(p)); }
HW_INLINE vec v_load_i16(const uint8_t *p) { return _mm512_cvtepi16_epi32(hw_load_256(p)); }
HW_INLINE vec v_load_i32(const uint8_t *p) { return _mm512_loadu_si512(p); }
HW_INLINE vec v_load_i8x2(const uint8_t *p) { return _mm512_cvtepi8_epi16(hw_load_256(p)); }

HW_INLINE void v_store_8(uint8_t *p, vec a, int count)
{
    const __m128i bytes = _mm512_cvtepi32_epi8(a);
    if (count & (count - 1)) _mm_mask_storeu_epi8(p, hw_first(count), bytes);
    else HW_COPY(p, &bytes, (size_t)count);
}
HW_INLINE void v_store_16(uint8_t *p, vec a, int count)
{
    const __m256i halves = _mm512_cvtepi32_epi16(a);
    if (count == 16) _mm256_storeu_si256((__m256i *)(void *)p, halves);
    else _mm256_mask_storeu_epi16(p, hw_first(count), halves);
}
HW_INLINE void v_store_32(uint8_t *p, vec a, int count)
{
    if (count == 16) _mm512_storeu_si512(p, a);
    else if (count == 8) _mm256_storeu_si256((__m256i *)(void *)p, _mm512_castsi512_si256(a));
    else if (count == 1 || count == 2 || count == 4) {
        const __m128i low = _mm512_castsi512_si128(a);
        HW_COPY(p, &low, count < 4 ? 4 * (size_t)count : 16);
    } else _mm512_mask_storeu_epi32(p, hw_first(count), a);
}

HW_INLINE vec v_add(vec a, vec b) { return _mm512_add_epi32(a, b); }
HW_INLINE vec v_mul(vec a, vec b) { return _mm512_mullo_epi32(a, b); }
HW_INLINE vec v_and(vec a, vec b) { return _mm512_and_si512(a, b); }
HW_INLINE vec v_or(vec a, vec b) { return _mm512_or_si512(a, b); }
HW_INLINE vec v_xor(vec a, vec b) { return _mm512_xor_si512(a, b); }
HW_INLINE vec v_shl(vec a, vec n) { return _mm512_sllv_epi32(a, n); }
HW_INLINE vec v_srl(vec a, vec n) { return _mm512_srlv_epi32(a, n); }
HW_INLINE vec v_sra(vec a, vec n) { return _mm512_srav_epi32(a, n); }
HW_INLINE vec v_min(vec a, vec b) { return _mm512_min_epi32(a, b); }
HW_INLINE vec v_max(vec a, vec b) { return _mm512_max_epi32(a, b); }
HW_INLINE vec v_min_u(vec a, vec b) { return _mm512_min_epu32(a, b); }
HW_INLINE vec v_equal(vec a, vec b) { return _mm512_maskz_set1_epi32(_mm512_cmpeq_epi32_mask(a, b), -1); }
HW_INLINE vec v_less(vec a, vec b) { return _mm512_maskz_set1_epi32(_mm512_cmplt_epi32_mask(a, b), -1); }
HW_INLINE vec v_select(vec c, vec a, vec b) { return _mm512_ternarylogic_epi32(c, a, b, 0xCA); }

HW_INLINE vec hw_odd_lanes(vec a) { return _mm512_srli_epi64(a, 32); }
HW_INLINE vec hw_high_words(vec even, vec odd) { return _mm512_mask_blend_epi32(0xAAAA, hw_odd_lanes(even), odd); }
HW_INLINE vec v_mulhi(vec a, vec b)
{
    return hw_high_words(_mm512_mul_epi32(a, b), _mm512_mul_epi32(hw_odd_lanes(a), hw_odd_lanes(b)));
}
HW_INLINE vec v_mulhi_u(vec a, vec b)
{
    return hw_high_words(_mm512_mul_epu32(a, b), _mm512_mul_epu32(hw_odd_lanes(a), hw_odd_lanes(b)));
}

#if defined(__GNUC__) && !defined(__clang__) /* with the intrinsics, gcc copies each accumulator */
HW_INLINE vec v_dot2(vec sum, vec a, vec b)
{
    __asm__("vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
HW_INLINE vec v_dot4_mixed(vec sum, vec a, vec b)
{
    __asm__("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
HW_INLINE vec v_dot2(vec sum, vec a, vec b) { return _mm512_dpwssd_epi32(sum, a, b); }
HW_INLINE vec v_dot4_mixed(vec sum, vec a, vec b) { return _mm512_dpbusd_epi32(sum, a, b); }
#endif

/* Packing and unpacking stay within blocks of four words, so the words are transposed. */
HW_INLINE vec hw_transposed(vec a)
{
    return _mm512_permutexvar_epi32(_mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0), a);
}
HW_INLINE vec v_narrow_u8(vec a, vec b, vec c, vec d)
{
    return hw_transposed(_mm512_packus_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d)));
}
HW_INLINE vec v_narrow_i8(vec a, vec b, vec c, vec d)
{
    return hw_transposed(_mm512_packs_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d)));
}
#define HW_PART(n, bytes, halves) \
    HW_INLINE vec v_quarter_##n(vec a) { return _mm512_castsi128_si512(_mm512_extracti32x4_epi32(a, n)); } \
    HW_INLINE vec v_interleave_##n(vec a, vec b, vec c, vec d) \
    { \
        return _mm512_unpack##halves##_epi16(_mm512_unpack##bytes##_epi8(hw_transposed(a), hw_transposed(b)), \
                                             _mm512_unpack##bytes##_epi8(hw_transposed(c), hw_transposed(d))); \
    }
HW_PART(0, lo, lo) HW_PART(1, lo, hi) HW_PART(2, hi, lo) HW_PART(3, hi, hi)

HW_INLINE vec v_permute(vec a, vec b, vec n) { return _mm512_permutex2var_epi32(a, n, b); }

HW_INLINE vec v_gather_i32(const uint8_t *p, vec distances)
{
    return _mm512_mask_i32gather_epi32(v_splat(0), 0xFFFF, distances, p, 1);
}

/* Each step combines the lanes that differ in one bit of their number. */
#define HW_ACROSS(combine, a) \
    for (uint32_t bit = 8; bit; bit >>= 1) \
        a = combine(a, _mm512_permutexvar_epi32(v_xor(v_lane(), v_splat(bit)), a)); \
    return (uint32_t)_mm_cvtsi128_si32(_mm512_castsi512_si128(a))
HW_INLINE uint32_t v_sum_across(vec a) { HW_ACROSS(v_add, a); }
HW_INLINE uint32_t v_max_across(vec a) { HW_ACROSS(v_max, a); }

#endif
