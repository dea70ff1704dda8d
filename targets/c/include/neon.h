#if defined(__ARM_NEON)
#define HW_HAS_VECTORS

#include <arm_neon.h>

typedef int32x4_t vec;

HW_INLINE uint32x4_t hw_unsigned_lanes(vec a) { return vreinterpretq_u32_s32(a); }
HW_INLINE vec hw_signed_lanes(uint32x4_t a) { return vreinterpretq_s32_u32(a); }

HW_INLINE vec v_splat(uint32_t a) { return vdupq_n_s32(hw_signed(a)); }
HW_INLINE vec v_lane(void) { return vmovl_s16(vcreate_s16(0x0003000200010000u)); }
HW_INLINE vec v_load_u8(const uint8_t *p) { return hw_signed_lanes(vmovl_u16(vget_low_u16(vmovl_u8(vld1_u8(p))))); }
HW_INLINE vec v_load_i8(const uint8_t *p) { return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(p))))); }
HW_INLINE vec v_load_u16(const uint8_t *p) { return hw_signed_lanes(vmovl_u16(vreinterpret_u16_u8(vld1_u8(p)))); }
HW_INLINE vec v_load_i16(const uint8_t *p) { return vmovl_s16(vreinterpret_s16_u8(vld1_u8(p))); }
HW_INLINE vec v_load_i32(const uint8_t *p) { return vreinterpretq_s32_u8(vld1q_u8(p)); }
HW_INLINE vec v_load_i8x2(const uint8_t *p) { return vreinterpretq_s32_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(p)))); }

HW_INLINE void v_store_8(uint8_t *p, vec a, int count)
{
    const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(a), vmovn_s32(a)));
    HW_COPY(p, &bytes, (size_t)count);
}
HW_INLINE void v_store_16(uint8_t *p, vec a, int count)
{
    const int16x4_t halves = vmovn_s32(a);
    HW_COPY(p, &halves, 2 * (size_t)count);
}
HW_INLINE void v_store_32(uint8_t *p, vec a, int count) { HW_COPY(p, &a, 4 * (size_t)count); }

/* gcc defines the signed intrinsics with C's operators, which must not overflow. */
HW_INLINE vec v_add(vec a, vec b) { return hw_signed_lanes(vaddq_u32(hw_unsigned_lanes(a), hw_unsigned_lanes(b))); }
HW_INLINE vec v_mul(vec a, vec b) { return hw_signed_lanes(vmulq_u32(hw_unsigned_lanes(a), hw_unsigned_lanes(b))); }
HW_INLINE vec v_and(vec a, vec b) { return vandq_s32(a, b); }
HW_INLINE vec v_or(vec a, vec b) { return vorrq_s32(a, b); }
HW_INLINE vec v_xor(vec a, vec b) { return veorq_s32(a, b); }
HW_INLINE vec v_shl(vec a, vec n) { return vshlq_s32(a, n); }
HW_INLINE vec v_srl(vec a, vec n) { return hw_signed_lanes(vshlq_u32(hw_unsigned_lanes(a), v_mul(n, vdupq_n_s32(-1)))); }
HW_INLINE vec v_sra(vec a, vec n) { return vshlq_s32(a, v_mul(n, vdupq_n_s32(-1))); }
HW_INLINE vec v_min(vec a, vec b) { return vminq_s32(a, b); }
HW_INLINE vec v_max(vec a, vec b) { return vmaxq_s32(a, b); }
HW_INLINE vec v_min_u(vec a, vec b) { return hw_signed_lanes(vminq_u32(hw_unsigned_lanes(a), hw_unsigned_lanes(b))); }
HW_INLINE vec v_equal(vec a, vec b) { return hw_signed_lanes(vceqq_s32(a, b)); }
HW_INLINE vec v_less(vec a, vec b) { return hw_signed_lanes(vcltq_s32(a, b)); }
HW_INLINE vec v_select(vec c, vec a, vec b) { return vbslq_s32(hw_unsigned_lanes(c), a, b); }

HW_INLINE vec v_mulhi(vec a, vec b)
{
    const int64x2_t low = vmull_s32(vget_low_s32(a), vget_low_s32(b));
    const int64x2_t high = vmull_s32(vget_high_s32(a), vget_high_s32(b));
    return vuzpq_s32(vreinterpretq_s32_s64(low), vreinterpretq_s32_s64(high)).val[1];
}
HW_INLINE vec v_mulhi_u(vec a, vec b)
{
    const uint64x2_t low = vmull_u32(vget_low_u32(hw_unsigned_lanes(a)), vget_low_u32(hw_unsigned_lanes(b)));
    const uint64x2_t high = vmull_u32(vget_high_u32(hw_unsigned_lanes(a)), vget_high_u32(hw_unsigned_lanes(b)));
    return vuzpq_s32(vreinterpretq_s32_u64(low), vreinterpretq_s32_u64(high)).val[1];
}

HW_INLINE int16x8_t hw_narrow(vec a, vec b) { return vcombine_s16(vqmovn_s32(a), vqmovn_s32(b)); }
HW_INLINE vec v_narrow_u8(vec a, vec b, vec c, vec d)
{
    return vreinterpretq_s32_u8(vcombine_u8(vqmovun_s16(hw_narrow(a, b)), vqmovun_s16(hw_narrow(c, d))));
}
HW_INLINE vec v_narrow_i8(vec a, vec b, vec c, vec d)
{
    return vreinterpretq_s32_s8(vcombine_s8(vqmovn_s16(hw_narrow(a, b)), vqmovn_s16(hw_narrow(c, d))));
}

HW_INLINE int16x8_t hw_zip(vec a, vec b, int half)
{
    return vreinterpretq_s16_s8(vzipq_s8(vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b)).val[half]);
}
#define HW_PART(n) \
    HW_INLINE vec v_quarter_##n(vec a) { return vextq_s32(a, a, n); } \
    HW_INLINE vec v_interleave_##n(vec a, vec b, vec c, vec d) \
    { \
        return vreinterpretq_s32_s16(vzipq_s16(hw_zip(a, b, n / 2), hw_zip(c, d, n / 2)).val[n % 2]); \
    }
HW_PART(0) HW_PART(1) HW_PART(2) HW_PART(3)

/* An operand takes part in several products of a tile, and the compiler splits it only once. */
HW_INLINE vec v_dot2(vec sum, vec a, vec b)
{
    sum = vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b));
    return vmlal_s16(sum, vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}

HW_INLINE vec v_dot4_signed(vec sum, vec a, vec b)
{
#if defined(__ARM_FEATURE_DOTPROD)
    return vdotq_s32(sum, vreinterpretq_s8_s32(b), vreinterpretq_s8_s32(a));
#else /* two products of -128 would overflow 16 bits, so each pair is added at 32 */
    const int16x8_t low = vmull_s8(vreinterpret_s8_s16(vmovn_s32(a)), vreinterpret_s8_s16(vmovn_s32(b)));
    const int16x8_t high = vmull_s8(vreinterpret_s8_s16(vshrn_n_s32(a, 16)), vreinterpret_s8_s16(vshrn_n_s32(b, 16)));
    return vpadalq_s16(vpadalq_s16(sum, low), high);
#endif
}

#endif
