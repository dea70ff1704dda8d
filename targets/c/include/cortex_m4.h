/* The DSP instructions of the Cortex-M4, M7, M33 and M55, which work on the halves of a word.
 * hw_even_* and hw_odd_* widen bytes 0 and 2, or 1 and 3, and add them to the halves of `to`. */

#if defined(__ARM_FEATURE_SIMD32) && (defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 10))

#include <arm_acle.h>

#define HW_ALIGNED(p) __builtin_assume_aligned(p, 4)
/* Keeps the loads of later steps from moving up, for which there are no registers. */
#define HW_FENCE(a, b) __asm__ volatile("" : "+r"(a), "+r"(b) : : "memory")

#define HW_MULTIPLY(name, instruction) \
    HW_INLINE uint32_t name(uint32_t sum, uint32_t a, uint32_t b) \
    { \
        return (uint32_t)instruction(hw_signed(a), hw_signed(b), hw_signed(sum)); \
    }
HW_MULTIPLY(hw_mla_both, __smlad)
HW_MULTIPLY(hw_mla_low, __smlabb)
HW_MULTIPLY(hw_mla_high, __smlatt)

/* In assembly, since gcc does not fold a rotation into these. */
#define HW_WIDEN(name, sign, rotation) \
    HW_INLINE uint32_t name(uint32_t to, uint32_t a) \
    { \
        uint32_t halves; \
        if (__builtin_constant_p(to) && to == 0) \
            __asm__(sign "xtb16 %0, %1" rotation : "=r"(halves) : "r"(a)); \
        else \
            __asm__(sign "xtab16 %0, %1, %2" rotation : "=r"(halves) : "r"(to), "r"(a)); \
        return halves; \
    }
HW_WIDEN(hw_even_u8, "u", "")
HW_WIDEN(hw_even_i8, "s", "")
HW_WIDEN(hw_odd_u8, "u", ", ror #8")
HW_WIDEN(hw_odd_i8, "s", ", ror #8")

#else

#define HW_ALIGNED(p) (p)
#define HW_FENCE(a, b) (void)0

HW_INLINE uint32_t hw_mla_low(uint32_t sum, uint32_t a, uint32_t b) { return sum + hw_sra(a << 16, 16) * hw_sra(b << 16, 16); }
HW_INLINE uint32_t hw_mla_high(uint32_t sum, uint32_t a, uint32_t b) { return sum + hw_sra(a, 16) * hw_sra(b, 16); }
HW_INLINE uint32_t hw_mla_both(uint32_t sum, uint32_t a, uint32_t b) { return hw_mla_high(hw_mla_low(sum, a, b), a, b); }

HW_INLINE uint32_t hw_add_halves(uint32_t to, uint32_t low, uint32_t high) { return ((to + low) & 0xFFFFu) | ((to >> 16) + high) << 16; }
HW_INLINE uint32_t hw_even_u8(uint32_t to, uint32_t a) { return hw_add_halves(to, a & 0xFFu, a >> 16 & 0xFFu); }
HW_INLINE uint32_t hw_even_i8(uint32_t to, uint32_t a) { return hw_add_halves(to, hw_sra(a << 24, 24), hw_sra(a << 8, 24)); }
HW_INLINE uint32_t hw_odd_u8(uint32_t to, uint32_t a) { return hw_even_u8(to, a >> 8); }
HW_INLINE uint32_t hw_odd_i8(uint32_t to, uint32_t a) { return hw_even_i8(to, a >> 8); }

#endif

/* hw_multiply_N multiplies the patches of N pixels with the weights of pairs of channels.
 *
 * patches: [step][pixel], a word of two inputs. There are a multiple of four steps.
 * weights: [pair][step], a word of four bytes. The even ones are the pair's first channel.
 * sums:    [channel][pixel], a word. */

#define HW_STEP_PIXEL(pixels, step, p) \
    if (p < pixels) { \
        const uint32_t inputs = hw_load_i32(x + 4 * (pixels * step + p)); \
        first##p = hw_mla_both(first##p, inputs, even); \
        second##p = hw_mla_both(second##p, inputs, odd); \
    }
#define HW_STEP(pixels, step) \
    { \
        const uint32_t word = hw_load_i32(w + 4 * step); \
        const uint32_t even = hw_even_i8(0, word); \
        const uint32_t odd = hw_odd_i8(0, word); \
        HW_STEP_PIXEL(pixels, step, 0) \
        HW_STEP_PIXEL(pixels, step, 1) \
        HW_STEP_PIXEL(pixels, step, 2) \
        if (pixels > 1 || step == 1) HW_FENCE(first0, second0); \
        if (pixels > 1) HW_FENCE(first1, second1); \
        if (pixels > 2) HW_FENCE(first2, second2); \
    }
#define HW_STORE_SUMS(pixels, p) \
    if (p < pixels) { \
        hw_store_32(to + 4 * p, first##p); \
        hw_store_32(to + 4 * (pixels + p), second##p); \
    }
#define HW_MULTIPLY_PATCHES(pixels) \
    HW_HELPER void hw_multiply_##pixels( \
        uint8_t *sums, const uint8_t *patches, const uint8_t *weights, uint32_t steps, uint32_t pairs) \
    { \
        do { \
            const uint8_t *const end = weights + 4 * steps; \
            const uint8_t *inputs_at = patches; \
            uint32_t first0 = 0, first1 = 0, first2 = 0, second0 = 0, second1 = 0, second2 = 0; \
            do { \
                const uint8_t *const x = (const uint8_t *)HW_ALIGNED(inputs_at); \
                const uint8_t *const w = (const uint8_t *)HW_ALIGNED(weights); \
                HW_STEP(pixels, 0) HW_STEP(pixels, 1) HW_STEP(pixels, 2) HW_STEP(pixels, 3) \
                inputs_at += 16 * pixels; \
                weights += 16; \
            } while (weights != end); \
            uint8_t *const to = (uint8_t *)HW_ALIGNED(sums); \
            HW_STORE_SUMS(pixels, 0) HW_STORE_SUMS(pixels, 1) HW_STORE_SUMS(pixels, 2) \
            sums += 8 * pixels; \
        } while (--pairs); \
    }
HW_MULTIPLY_PATCHES(1)
HW_MULTIPLY_PATCHES(2)
HW_MULTIPLY_PATCHES(3)
