/* hw_multiply_N multiplies the patches of N pixels with the weights of pairs of channels:
 *   sums:    [channel][pixel], a word.
 *   patches: [pixel][input], of 16 bits. A step is two inputs, and the steps are a multiple of four.
 *   weights: [channel][input], a byte.
 * These are plain dot products, which a compiler can vectorize for whatever the processor has. */

HW_INLINE uint32_t hw_mla(uint32_t sum, uint32_t a, uint32_t b) { return sum + a * b; }

HW_INLINE void hw_multiply(
    uint8_t *sums, const uint8_t *patches, const uint8_t *weights, size_t inputs, size_t pairs, size_t pixels)
{
    for (size_t pair = 0; pair < pairs; pair++, weights += 2 * inputs, sums += 8 * pixels) {
        uint32_t first[3] = {0, 0, 0};
        uint32_t second[3] = {0, 0, 0};
        for (size_t i = 0; i < inputs; i++) {
            const int32_t a = hw_signed(hw_load_i8(weights + i));
            const int32_t b = hw_signed(hw_load_i8(weights + inputs + i));
#define HW_PIXEL(n) \
            if (n < pixels) { \
                const int32_t x = hw_signed(hw_load_i16(patches + 2 * (n * inputs + i))); \
                first[n] += (uint32_t)(x * a); \
                second[n] += (uint32_t)(x * b); \
            }
            HW_PIXEL(0) HW_PIXEL(1) HW_PIXEL(2)
        }
        for (size_t n = 0; n < pixels; n++) {
            hw_store_32(sums + 4 * n, first[n]);
            hw_store_32(sums + 4 * (pixels + n), second[n]);
        }
    }
}

#define HW_MULTIPLY(pixels) \
    HW_INLINE void hw_multiply_##pixels( \
        uint8_t *sums, const uint8_t *patches, const uint8_t *weights, uint32_t steps, uint32_t pairs) \
    { \
        hw_multiply(sums, patches, weights, 2 * (size_t)steps, pairs, pixels); \
    }
HW_MULTIPLY(1)
HW_MULTIPLY(2)
HW_MULTIPLY(3)
