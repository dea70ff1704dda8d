/* The DSP instructions of the Cortex-M4, which work on the halves of a word.
 *
 * hw_mla_* add the product of the low halves, of the high halves, or both, to a sum.
 * hw_even_* and hw_odd_* widen bytes 0 and 2, or 1 and 3, and add them to the halves of `to`.
 *
 * hw_multiply_N multiplies the patches of N pixels with the weights of pairs of channels:
 *   sums:    [channel][pixel], a word.
 *   patches: [step][pixel], a word of two inputs. The steps are a multiple of four.
 *   weights: [pair][step], a word of four bytes. The even ones are the pair's first channel. */

#define HW_MULTIPLY(pixels) \
    HW_HELPER void hw_multiply_##pixels( \
        uint8_t *sums, const uint8_t *patches, const uint8_t *weights, uint32_t steps, uint32_t pairs)

#if defined(__ARM_FEATURE_SIMD32) && defined(__GNUC__)

#define HW_ACCUMULATE(name, instruction) \
    HW_INLINE uint32_t name(uint32_t sum, uint32_t a, uint32_t b) \
    { \
        __asm__(instruction " %0, %1, %2, %3" : "=r"(sum) : "r"(a), "r"(b), "r"(sum)); \
        return sum; \
    }
HW_ACCUMULATE(hw_mla_low, "smlabb")
HW_ACCUMULATE(hw_mla_high, "smlatt")
HW_ACCUMULATE(hw_mla_both, "smlad")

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

/* The loop needs all 14 registers, and compilers spill some. It saves them itself, so that it also
 * builds with a frame pointer. r1 walks the patches, and r2 the weights up to r3. The sums are in r4
 * and up, and `first` starts them where `others` would add to them. */
#define HW_MULTIPLY_LOOP(pixels, totals, first, again, others) \
    HW_MULTIPLY(pixels) \
    { \
        register uint8_t *to __asm__("r0") = sums; \
        register uint8_t *end __asm__("r1") = sums + 8 * pixels * pairs; \
        register const uint8_t *factors __asm__("r2") = weights; \
        register const uint8_t *inputs __asm__("r3") = patches; \
        register uint32_t bytes __asm__("r12") = 4 * steps; \
        __asm__ volatile( \
            "push {r4-r11, lr}\n push {r0, r1, r3, r12}\n" \
            "1: ldr r1, [sp, #8]\n ldr r3, [sp, #12]\n add r3, r3, r2\n" first "b 3f\n" \
            "2:" again "3:" others "cmp r2, r3\n bne 2b\n" \
            "ldm sp, {r0, r1}\n stm r0!, {" totals "}\n str r0, [sp]\n cmp r0, r1\n bne 1b\n" \
            "add sp, sp, #16\n pop {r4-r11, lr}" \
            : "+r"(to), "+r"(end), "+r"(factors), "+r"(inputs), "+r"(bytes) : : "cc", "memory"); \
    }
#define HW_START(sum, a, b) "smuad " #sum ", " #a ", " #b "\n"
#define HW_ADD(sum, a, b) "smlad " #sum ", " #a ", " #b ", " #sum "\n"
#define HW_SPLIT(word) "sxtb16 lr, " #word "\n sxtb16 " #word ", " #word ", ror #8\n"

#define HW_STEP_1(op, x, word) HW_SPLIT(word) op(r4, x, lr) op(r5, x, word)
#define HW_FIRST_OF_1(op) "ldm r2!, {r0, r6-r8}\n ldm r1!, {r9-r12}\n" HW_STEP_1(op, r9, r0)
HW_MULTIPLY_LOOP(1, "r4, r5", HW_FIRST_OF_1(HW_START), HW_FIRST_OF_1(HW_ADD),
                 HW_STEP_1(HW_ADD, r10, r6) HW_STEP_1(HW_ADD, r11, r7) HW_STEP_1(HW_ADD, r12, r8))

#define HW_STEP_2(op, x, y, word) HW_SPLIT(word) op(r4, x, lr) op(r5, y, lr) op(r6, x, word) op(r7, y, word)
#define HW_FIRST_OF_2(op) "ldm r2!, {r0, r8}\n ldm r1!, {r9-r12}\n" HW_STEP_2(op, r9, r10, r0)
#define HW_SECOND_OF_2 HW_STEP_2(HW_ADD, r11, r12, r8)
HW_MULTIPLY_LOOP(2, "r4-r7", HW_FIRST_OF_2(HW_START), HW_FIRST_OF_2(HW_ADD),
                 HW_SECOND_OF_2 HW_FIRST_OF_2(HW_ADD) HW_SECOND_OF_2)

#define HW_STEP_3(op) \
    "ldr r0, [r2], #4\n ldm r1!, {r10-r12}\n" HW_SPLIT(r0) \
    op(r4, r10, lr) op(r5, r11, lr) op(r6, r12, lr) op(r7, r10, r0) op(r8, r11, r0) op(r9, r12, r0)
HW_MULTIPLY_LOOP(3, "r4-r9", HW_STEP_3(HW_START), HW_STEP_3(HW_ADD),
                 HW_STEP_3(HW_ADD) HW_STEP_3(HW_ADD) HW_STEP_3(HW_ADD))

#else

HW_INLINE uint32_t hw_mla_low(uint32_t sum, uint32_t a, uint32_t b) { return sum + hw_sra(a << 16, 16) * hw_sra(b << 16, 16); }
HW_INLINE uint32_t hw_mla_high(uint32_t sum, uint32_t a, uint32_t b) { return sum + hw_sra(a, 16) * hw_sra(b, 16); }
HW_INLINE uint32_t hw_mla_both(uint32_t sum, uint32_t a, uint32_t b) { return hw_mla_high(hw_mla_low(sum, a, b), a, b); }

HW_INLINE uint32_t hw_add_halves(uint32_t to, uint32_t low, uint32_t high) { return ((to + low) & 0xFFFFu) | ((to >> 16) + high) << 16; }
HW_INLINE uint32_t hw_even_u8(uint32_t to, uint32_t a) { return hw_add_halves(to, a & 0xFFu, a >> 16 & 0xFFu); }
HW_INLINE uint32_t hw_even_i8(uint32_t to, uint32_t a) { return hw_add_halves(to, hw_sra(a << 24, 24), hw_sra(a << 8, 24)); }
HW_INLINE uint32_t hw_odd_u8(uint32_t to, uint32_t a) { return hw_even_u8(to, a >> 8); }
HW_INLINE uint32_t hw_odd_i8(uint32_t to, uint32_t a) { return hw_even_i8(to, a >> 8); }

#define HW_MULTIPLY_PLAINLY(pixels) \
    HW_MULTIPLY(pixels) \
    { \
        for (size_t channel = 0; channel < 2 * (size_t)pairs; channel++) { \
            const uint8_t *w = weights + channel / 2 * 4 * steps + channel % 2; \
            const uint8_t *x = patches; \
            uint32_t totals[pixels] = {0}; \
            for (size_t step = 0; step < steps; step++) { \
                const uint32_t low = hw_load_i8(w + 4 * step); \
                const uint32_t high = hw_load_i8(w + 4 * step + 2); \
                for (int n = 0; n < pixels; n++, x += 4) \
                    totals[n] += hw_load_i16(x) * low + hw_load_i16(x + 2) * high; \
            } \
            HW_COPY(sums + channel * sizeof totals, totals, sizeof totals); \
        } \
    }
HW_MULTIPLY_PLAINLY(1)
HW_MULTIPLY_PLAINLY(2)
HW_MULTIPLY_PLAINLY(3)

#endif
