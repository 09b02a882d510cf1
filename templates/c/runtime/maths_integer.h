/* The functions that formulas may call on integers and bool. Included by maths.h. */
#ifndef OF_MATHS_INTEGER_H
#define OF_MATHS_INTEGER_H

#include "maths_int64.h"

OF_INLINE of_vec v_max(of_vec a, of_vec b) { return v_select(v_gt(b, a), b, a); }
OF_INLINE of_vec v_min(of_vec a, of_vec b) { return v_select(v_lt(b, a), b, a); }
OF_INLINE of_vec v_abs(of_vec a) { return v_select(v_lt(a, v_splat(0)), v_neg(a), a); }
OF_INLINE of_mask v_isinf(of_vec a) { return v_ne(a, a); }
OF_INLINE of_vec v_floor(of_vec a) { return a; }
OF_INLINE of_vec v_ceil(of_vec a) { return a; }
OF_INLINE of_vec v_trunc(of_vec a) { return a; }
OF_INLINE of_vec v_round(of_vec a) { return a; }

OF_BY_LANE_PAIR(v_divide_by_lane, of_trunc_div)

/* Below 2^52, a quotient of doubles is never rounded across a whole number. */
#if !defined(OF_PORTABLE) && (OF_REAL_BYTES == 4 || (OF_REAL_BYTES == 8 && defined(__AVX512DQ__)))
OF_INLINE of_vec v_divide(of_vec a, of_vec b) {
#if OF_REAL_BYTES == 8
    const of_vec_bits beyond = (of_vec_bits)(v_abs(a) | v_abs(b)) >> 52;
    of_bits any = 0;
    for (int i = 0; i < OF_LANES; i++) any |= beyond[i];
    if (__builtin_expect(any != 0, 0)) return v_divide_by_lane(a, b);
#endif
    /* One register of doubles at a time: at -O0, gcc 12 crashes on converting int32 to two. */
    typedef double doubles __attribute__((vector_size(OF_VECTOR_BYTES)));
    typedef of_real part __attribute__((vector_size(OF_VECTOR_BYTES / 8 * OF_REAL_BYTES)));
    const of_mask is_small = v_eq(b, v_splat(0)) | v_eq(b, v_splat(-1));
    union {
        of_vec whole;
        part parts[8 / OF_REAL_BYTES];
    } x = {a}, y = {v_select(is_small, v_splat(1), b)};
    for (int i = 0; i < 8 / OF_REAL_BYTES; i++)
        x.parts[i] = __builtin_convertvector(__builtin_convertvector(x.parts[i], doubles) /
                                                 __builtin_convertvector(y.parts[i], doubles),
                                             part);
    return v_select(is_small, v_neg(a) & b, x.whole);
}

OF_INLINE of_vec v_fmod(of_vec a, of_vec b) {
    return v_sub(a, v_mul(v_divide(a, b), b)) & v_nonzero(b);
}

/* Where the remainder came from rounding a negative quotient up. */
OF_INLINE of_mask v_opposes(of_vec rest, of_vec b) {
    return v_nonzero(rest) & v_lt(rest ^ b, v_splat(0));
}

OF_INLINE of_vec v_mod(of_vec a, of_vec b) {
    const of_vec rest = v_fmod(a, b);
    return rest + (b & v_opposes(rest, b));
}

OF_INLINE of_vec v_floor_div(of_vec a, of_vec b) {
    const of_vec whole = v_divide(a, b);
    return whole + (v_opposes(v_sub(a, v_mul(whole, b)), b) & v_nonzero(b));
}
#else
#define v_divide v_divide_by_lane
OF_BY_LANE_PAIR(v_fmod, of_fmod)
OF_BY_LANE_PAIR(v_mod, of_mod)
OF_BY_LANE_PAIR(v_floor_div, of_floor_div)
#endif
OF_BY_LANE_PAIR(v_pow, of_pow)
OF_INLINE of_vec v_exp2(of_vec a) { return v_pow(v_splat((of_real)2), a); }

OF_INLINE of_vec v_bit_and(of_vec a, of_vec b) { return a & b; }
OF_INLINE of_vec v_bit_or(of_vec a, of_vec b) { return a | b; }
OF_INLINE of_vec v_bit_xor(of_vec a, of_vec b) { return a ^ b; }
OF_INLINE of_vec v_bit_not(of_vec a) { return OF_COMPUTE == OF_BOOL ? a ^ 1 : ~a; }

/* A count that is negative or past the top bit shifts every bit out. Bool is one bit wide. */
#define OF_TOP_BIT (OF_COMPUTE == OF_BOOL ? 0 : 8 * OF_REAL_BYTES - 1)

OF_INLINE of_mask v_count_fits(of_vec count) { return v_eq(count & OF_TOP_BIT, count); }

/* Bytes have no shifts of their own, and bool needs none. */
OF_INLINE of_vec v_shift_left(of_vec a, of_vec count) {
    if (OF_COMPUTE == OF_BOOL) return v_select(v_nonzero(count), v_splat(0), a);
    return v_select(v_count_fits(count), OF_WRAPPING(a, <<, count & OF_TOP_BIT), v_splat(0));
}

OF_INLINE of_vec v_shift_right(of_vec a, of_vec count) {
    if (OF_COMPUTE == OF_BOOL) return v_shift_left(a, count);
    of_vec sign = (of_vec)v_lt(a, v_splat(0));
    return v_select(v_count_fits(count), a >> (count & OF_TOP_BIT), sign);
}

#endif
