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

OF_BY_LANE_PAIR(v_fmod, of_fmod)
OF_BY_LANE_PAIR(v_divide, of_trunc_div)
OF_BY_LANE_PAIR(v_mod, of_mod)
OF_BY_LANE_PAIR(v_floor_div, of_floor_div)
OF_BY_LANE_PAIR(v_pow, of_pow)

OF_INLINE of_vec v_bit_and(of_vec a, of_vec b) { return a & b; }
OF_INLINE of_vec v_bit_or(of_vec a, of_vec b) { return a | b; }
OF_INLINE of_vec v_bit_xor(of_vec a, of_vec b) { return a ^ b; }
OF_INLINE of_vec v_bit_not(of_vec a) { return OF_COMPUTE == OF_BOOL ? a ^ 1 : ~a; }

/* A count that is negative or past the top bit shifts every bit out. Bool is one bit wide. */
#define OF_TOP_BIT (OF_COMPUTE == OF_BOOL ? 0 : 8 * OF_REAL_BYTES - 1)

OF_INLINE of_mask v_count_fits(of_vec count) { return v_eq(count & OF_TOP_BIT, count); }

OF_INLINE of_vec v_shift_left(of_vec a, of_vec count) {
    return v_select(v_count_fits(count), OF_WRAPPING(a, <<, count & OF_TOP_BIT), v_splat(0));
}

OF_INLINE of_vec v_shift_right(of_vec a, of_vec count) {
    of_vec sign = (of_vec)v_lt(a, v_splat(0));
    return v_select(v_count_fits(count), a >> (count & OF_TOP_BIT), sign);
}

#endif
