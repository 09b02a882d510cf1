/* `x` as if it had been stored in a dtype: a formula's `cast`, and what fusion puts between ops. */
#ifndef OF_ROUNDED_H
#define OF_ROUNDED_H

#include "vec.h"

/* A product that made it is not contracted with a sum that follows. */
OF_INLINE of_vec v_uncontracted(of_vec x) {
#if defined(OF_PORTABLE)
    const volatile of_vec held = x;
    x = held;
#elif defined(__AVX512F__) || (defined(__AVX__) && OF_VECTOR_BYTES <= 32) || \
    (defined(__x86_64__) && OF_VECTOR_BYTES == 16)
    __asm__("" : "+v"(x));
#elif defined(__aarch64__) && OF_VECTOR_BYTES == 16
    __asm__("" : "+w"(x));
#else
    __asm__("" : "+m"(x));
#endif
    return x;
}
#define v_round_to_float64 v_uncontracted

#if OF_COMPUTE == OF_FLOAT32 && !defined(OF_PORTABLE)
#define v_round_to_float32 v_uncontracted

OF_INLINE of_vec v_round_to_bfloat16(of_vec x) {
    const of_vec_bits bits = (of_vec_bits)x;
    return v_select(v_isnan(x), x, (of_vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

#if defined(__F16C__) && ((OF_VECTOR_BYTES == 64 && defined(__AVX512F__)) || OF_VECTOR_BYTES == 32)
OF_INLINE of_vec v_round_to_float16(of_vec x) {
    uint16_t halves __attribute__((vector_size(OF_VECTOR_BYTES / 2)));
    __asm__("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(x));
    __asm__("vcvtph2ps %1, %0" : "=x"(x) : "x"(halves));
    return x;
}
#elif defined(__aarch64__) && OF_VECTOR_BYTES == 16
OF_INLINE of_vec v_round_to_float16(of_vec x) {
    __asm__("fcvtn %0.4h, %0.4s\n\tfcvtl %0.4s, %0.4h" : "+w"(x));
    return x;
}
#else
/* Adding 2^13 times its power of two leaves 10 bits of its fraction, and fewer of a denormal's. */
OF_INLINE of_vec v_round_to_float16(of_vec x) {
    const of_vec_bits sign = (of_vec_bits)x & 0x80000000;
    const of_vec size = (of_vec)((of_vec_bits)x ^ sign), least = v_splat(0x1p-14f);
    const of_vec power = (of_vec)((of_vec_bits)size & 0x7f800000);
    const of_vec shift = v_select(v_lt(power, least), least, power) * 0x1p13f;
    const of_mask overflows = v_ge(size, v_splat(65520));
    const of_vec rounded = v_select(overflows, v_splat(INFINITY), size + shift - shift);
    return (of_vec)((of_vec_bits)rounded | sign);
}
#endif
#elif OF_IS_FLOAT
/* To a float32 first, as every conversion to 16 bits goes. `lowest` is the exponent, as frexp gives
 * it, below which the dtype has denormals. */
static inline of_real of_rounded_to(of_real x, int digits, int lowest, float largest) {
    const volatile float single = (float)x;
    if (digits == 24 || !isfinite(single)) return single;
    int exponent;
    (void)frexpf(single, &exponent);
    const int unit = (exponent < lowest ? lowest : exponent) - digits;
    const float rounded = ldexpf(rintf(ldexpf(single, -unit)), unit);
    return fabsf(rounded) > largest ? copysignf(INFINITY, rounded) : rounded;
}

#define OF_ROUND_BY_LANE(name, digits, lowest, largest)                                  \
    OF_INLINE of_vec v_round_to_##name(of_vec x) {                                       \
        for (int lane = 0; lane < OF_LANES; lane++)                                      \
            OF_LANE(x, lane) = of_rounded_to(OF_LANE(x, lane), digits, lowest, largest); \
        return x;                                                                        \
    }
#ifdef OF_PORTABLE
OF_ROUND_BY_LANE(float32, 24, -125, INFINITY)
#else
OF_INLINE of_vec v_round_to_float32(of_vec x) {
    typedef float singles __attribute__((vector_size(OF_VECTOR_BYTES / 2)));
    singles narrow = __builtin_convertvector(x, singles);
#if defined(__AVX512F__) && OF_VECTOR_BYTES == 64 && !defined(__clang__)
    __asm__("vcvtps2pd %1, %0" : "=v"(x) : "v"(narrow)); /* gcc would widen it in halves */
    return x;
#else
    __asm__("" : "+m"(narrow)); /* gcc 12 can drop a pair of vector conversions */
    return __builtin_convertvector(narrow, of_vec);
#endif
}
#endif
OF_ROUND_BY_LANE(bfloat16, 8, -125, INFINITY)
OF_ROUND_BY_LANE(float16, 11, -13, 65504)
#endif

#endif
