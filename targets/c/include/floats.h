/* Conversions between real values and codes. They need IEEE 754 arithmetic in its default mode. */

#ifdef __FAST_MATH__
#error "-ffast-math changes how inputs are rounded. Compile this file without it."
#endif

#if defined(__FLT_EVAL_METHOD__) && __FLT_EVAL_METHOD__ == 2
#define HW_ROUNDED volatile /* the x87 keeps more bits, until it stores a number */
#else
#define HW_ROUNDED const
#endif

/* From 2^23 and 2^52 on, there are no fractions. */
#define HW_WHOLE_FLOAT 8388608.0f
#define HW_WHOLE_DOUBLE 4503599627370496.0

HW_INLINE double hw_load_double(const uint8_t *p) { double a; HW_COPY(&a, p, 8); return a; }
HW_INLINE int64_t hw_clamp(int64_t a, int64_t lo, int64_t hi) { return a < lo ? lo : a > hi ? hi : a; }
HW_INLINE int hw_is_identity(double scale, double zero) { return scale >= 1 && scale <= 1 && zero >= 0 && zero <= 0; }

/* To the nearest integer, a tie to the even one: a sum this large has no fraction. */
HW_INLINE double hw_round(double a)
{
    const double large = a < 0 ? -HW_WHOLE_DOUBLE : HW_WHOLE_DOUBLE;
    HW_ROUNDED double sum = a + large;
    return a > -HW_WHOLE_DOUBLE && a < HW_WHOLE_DOUBLE ? sum - large : a;
}

/* NaN gives lo. */
HW_INLINE int64_t hw_saturate(double a, int64_t lo, int64_t hi)
{
    return a > (double)lo ? a < (double)hi ? (int64_t)a : hi : lo;
}

HW_INLINE int64_t hw_encode_double(double steps, double fraction, double whole, int64_t lo, int64_t hi)
{
    return hw_saturate(hw_round(steps + fraction) + whole, lo, hi);
}

HW_INLINE int64_t hw_encode_sticky(double code, int64_t lo, int64_t hi)
{
    const double half = code / 2;
    const double nearest = hw_round(half);
    return hw_saturate(2 * nearest + (nearest < half) - (nearest > half), lo, hi);
}

HW_INLINE int32_t hw_encode_float(float steps, float fraction, float whole, int32_t lo, int32_t hi)
{
    HW_ROUNDED float quotient = steps;
    HW_ROUNDED float moved = quotient + fraction;
    const float large = moved < 0 ? -HW_WHOLE_FLOAT : HW_WHOLE_FLOAT;
    HW_ROUNDED float sum = moved + large;
    const float rounded = moved > -HW_WHOLE_FLOAT && moved < HW_WHOLE_FLOAT ? sum - large : moved;
    HW_ROUNDED float code = rounded + whole;
    return (int32_t)(code > (float)lo ? code < (float)hi ? code : (float)hi : (float)lo);
}

/* The sum has the rounded number in its low bits, and floats compare as their bits do. */
HW_INLINE int32_t hw_encode_quickly(float steps, float fraction, int32_t whole, int32_t lo, int32_t hi)
{
    HW_ROUNDED float quotient = steps;
    HW_ROUNDED float moved = fraction > 0 ? quotient + fraction : quotient;
    HW_ROUNDED float sum = moved + 1.5f * HW_WHOLE_FLOAT;
    const int32_t origin = 0x4B400000 - whole;
    const float stored = sum;
    int32_t bits;
    HW_COPY(&bits, &stored, 4);
    bits = bits < origin + lo ? origin + lo : bits;
    bits = bits > origin + hi ? origin + hi : bits;
    return bits - origin;
}

HW_INLINE int64_t hw_decode_integer(int64_t code, double scale, double zero)
{
    if (hw_is_identity(scale, zero)) return code;
    return hw_saturate(hw_round(((double)code - zero) * scale), INT64_MIN, INT64_MAX);
}
