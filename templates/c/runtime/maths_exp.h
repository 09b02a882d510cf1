/* exp, exp2, expm1, sinh and cosh. Included by maths_vector.h. */
#ifndef OF_MATHS_EXP_H
#define OF_MATHS_EXP_H

/* The first part of ln 2 is short enough that its product with an exponent is exact. */
#define OF_LN_2_HEAD OF_BY_WIDTH(0x1.62e4p-1f, 0x1.62e42fefa4p-1)
#define OF_LN_2_TAIL OF_BY_WIDTH(0x1.7f7d1cp-20f, -0x1.8432a1b0e2634p-43)
/* exp overflows before the first. At the second, the power of two is -2 OF_BIAS, which makes the
 * result exactly zero, so a masked score such as -inf never passes through a denormal. */
#define OF_EXP_CEILING OF_BY_WIDTH(89, 710)
#define OF_EXP_FLOOR OF_BY_WIDTH(-176, -1418)
#define OF_SCALING_ROUNDER (OF_ROUNDER + 2 * OF_BIAS)

OF_INLINE of_vec v_less_ln2s(of_vec x, of_vec n) { return x - n * OF_LN_2_HEAD - n * OF_LN_2_TAIL; }

/* 2^n, if that is a normal float. Only the low bits of n count, so it may hold OF_ROUNDER. */
OF_INLINE of_vec v_two_to(of_vec_bits n) { return (of_vec)((n + OF_BIAS) << OF_FRACTION_BITS); }

/* y 2^n, where `shifted` is n + OF_SCALING_ROUNDER. */
OF_INLINE of_vec v_scaled(of_vec y, of_vec shifted) {
#ifdef OF_NATIVE_SCALE
    return OF_NATIVE_SCALE(y, shifted - OF_SCALING_ROUNDER);
#else
    /* 2^n in two factors, as it may not be a normal float. Only the last product rounds. */
    of_vec_bits first = (of_vec_bits)shifted >> 1 << OF_FRACTION_BITS;
    of_vec_bits second = ((of_vec_bits)shifted << OF_FRACTION_BITS) - first;
    return y * (of_vec)first * (of_vec)second;
#endif
}

/* exp(x) = 2^n exp(r), where x = n ln 2 + r and |r| <= ln 2 / 2. */
OF_INLINE of_vec v_exp(of_vec x) {
    x = v_at_most(v_at_least(x, v_splat(OF_EXP_FLOOR)), v_splat(OF_EXP_CEILING));
    of_vec shifted = x * OF_LOG2_E + OF_SCALING_ROUNDER;
    return v_scaled(v_exp_near_zero(v_less_ln2s(x, shifted - OF_SCALING_ROUNDER)), shifted);
}

OF_INLINE of_vec v_exp2(of_vec x) {
    x = v_at_most(v_at_least(x, v_splat(-2 * OF_BIAS)), v_splat(OF_BIAS + 2));
    of_vec shifted = x + OF_SCALING_ROUNDER;
    return v_scaled(v_exp_near_zero((x - (shifted - OF_SCALING_ROUNDER)) * OF_LN_2), shifted);
}

/* expm1(x) = 2^n (expm1(r) + 1 - 2^-n). A factor of 4 moves inside to keep both powers normal. */
OF_INLINE of_vec v_expm1(of_vec x) {
    of_vec bounded =
        v_at_most(v_at_least(x, v_splat(OF_BY_WIDTH(-20, -40))), v_splat(OF_EXP_CEILING));
    of_vec shifted = bounded * OF_LOG2_E + OF_ROUNDER;
    of_vec r = v_less_ln2s(bounded, shifted - OF_ROUNDER);
    of_vec_bits n = (of_vec_bits)shifted;
    of_vec inside = (r + r * r * v_expm1_curve(r)) * 4 + (4 - v_two_to(2 - n));
    return v_with_sign(inside * v_two_to(n - 2), x);
}

/* (exp(a) + sign exp(-a)) / 2 = 2^(n-1) ((1 + q) cosh(r) + (1 - q) sinh(r)), q = sign 4^-n. */
OF_INLINE of_vec v_hyperbolic(of_vec a, of_real sign) {
    a = v_at_most(a, v_splat(OF_EXP_CEILING + 1));
    of_vec shifted = a * OF_LOG2_E + OF_ROUNDER;
    of_vec r = v_less_ln2s(a, shifted - OF_ROUNDER), square = r * r;
    of_vec sinh_r = r + r * square * v_sinh_curve(square);
    of_vec cosh_r_less_1 = square * (0.5f + square * v_cosh_curve(square));
    of_vec bounded = v_at_most(shifted, v_splat(OF_ROUNDER + OF_BY_WIDTH(16, 32)));
    of_vec q = sign * v_two_to(-2 * (of_vec_bits)bounded);
    of_vec inside = (1 + q) + (1 - q) * sinh_r + (1 + q) * cosh_r_less_1;
    return inside * 4 * v_two_to((of_vec_bits)shifted - 3);
}

OF_INLINE of_vec v_sinh(of_vec x) { return v_with_sign(v_hyperbolic(v_abs(x), -1), x); }
OF_INLINE of_vec v_cosh(of_vec x) { return v_hyperbolic(v_abs(x), 1); }

#endif
