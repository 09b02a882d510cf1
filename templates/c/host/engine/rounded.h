/* What fused formulas put between two steps: `x` as if it had been stored in a dtype. */
#ifndef OF_ROUNDED_H
#define OF_ROUNDED_H

#include "vec.h"

/* A product that made it is not contracted with a sum that follows. */
OF_INLINE of_vec v_round_to_float32(of_vec x) {
#if defined(__AVX512F__) || (defined(__AVX__) && OF_VECTOR_BYTES <= 32) || \
    (defined(__x86_64__) && OF_VECTOR_BYTES == 16)
    __asm__("" : "+v"(x));
#elif defined(__aarch64__) && OF_VECTOR_BYTES == 16
    __asm__("" : "+w"(x));
#else
    __asm__("" : "+m"(x));
#endif
    return x;
}
#define v_round_to_float64 v_round_to_float32

#if OF_COMPUTE == OF_FLOAT32
OF_INLINE of_vec v_round_to_bfloat16(of_vec x) {
    const of_vec_bits bits = (of_vec_bits)x;
    return v_select(v_isnan(x), x, (of_vec)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000));
}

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

#endif
