/* exp, expm1, sinh and cosh on float32 vectors. Included by maths_float32.h. */
#ifndef OF_MATHS_EXP_H
#define OF_MATHS_EXP_H

#define OF_LOG2_E 1.44269504f

/* x - n ln 2. The first part of ln 2 is short enough that its product with n is exact. */
OF_INLINE of_vec v_less_ln2s(of_vec x, of_vec n) {
    return x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
}

/* 2^n for -126 <= n <= 127. Only the low nine bits of n count, so it may hold OF_ROUNDER. */
OF_INLINE of_vec v_two_to(of_vec_bits n) { return (of_vec)((n + 127) << OF_FRACTION_BITS); }

/* For |r| <= ln 2 / 2. */
OF_INLINE of_vec v_exp_near_zero(of_vec r) {
    return OF_HORNER(r, 1, 0.9999995f, 0.4999916f, 0.16668287f, 4.1897e-2f + r * 8.248099e-3f);
}

/* exp(x) = 2^n exp(r), where x = n ln 2 + r and |r| <= ln 2 / 2. */
OF_INLINE of_vec v_exp(of_vec x) {
    const float rounder = OF_ROUNDER + 2 * 127;
    /* At the lower bound n is -254 and both factors below are exactly zero, so a masked score
     * such as -inf never passes through a denormal. */
    x = v_at_most(v_at_least(x, v_splat(-176)), v_splat(89));
    of_vec shifted = x * OF_LOG2_E + rounder, n = shifted - rounder;
    of_vec exp_r = v_exp_near_zero(v_less_ln2s(x, n));
#ifdef OF_NATIVE_SCALE
    return OF_NATIVE_SCALE(exp_r, n);
#else
    /* 2^n in two factors, as it may not be a normal float. Only the last product rounds. */
    of_vec_bits first = (of_vec_bits)shifted >> 1 << OF_FRACTION_BITS;
    of_vec_bits second = ((of_vec_bits)shifted << OF_FRACTION_BITS) - first;
    return exp_r * (of_vec)first * (of_vec)second;
#endif
}

/* expm1(x) = 2^n (expm1(r) + 1 - 2^-n). A factor of 4 moves inside to keep both powers normal. */
OF_INLINE of_vec v_expm1(of_vec x) {
    of_vec bounded = v_at_most(v_at_least(x, v_splat(-20)), v_splat(89));
    of_vec shifted = bounded * OF_LOG2_E + OF_ROUNDER;
    of_vec r = v_less_ln2s(bounded, shifted - OF_ROUNDER);
    of_vec curve =
        OF_HORNER(r, 0.49999997f, 0.16666546f, 4.1667435e-2f, 8.366265e-3f, 1.3870675e-3f);
    of_vec_bits n = (of_vec_bits)shifted;
    of_vec inside = (r + r * r * curve) * 4 + (4 - v_two_to(2 - n));
    return v_with_sign(inside * v_two_to(n - 2), x);
}

/* (exp(a) + sign exp(-a)) / 2 = 2^(n-1) ((1 + q) cosh(r) + (1 - q) sinh(r)), q = sign 4^-n. */
OF_INLINE of_vec v_hyperbolic(of_vec a, float sign) {
    a = v_at_most(a, v_splat(90));
    of_vec shifted = a * OF_LOG2_E + OF_ROUNDER;
    of_vec r = v_less_ln2s(a, shifted - OF_ROUNDER), square = r * r;
    of_vec sinh_r = r + r * square * (0.16666543f + square * 8.366546e-3f);
    of_vec cosh_r_less_1 = square * (0.5f + square * (4.166646e-2f + square * 1.3935432e-3f));
    of_vec q = sign * v_two_to(-2 * (of_vec_bits)v_at_most(shifted, v_splat(OF_ROUNDER + 16)));
    of_vec inside = (1 + q) + (1 - q) * sinh_r + (1 + q) * cosh_r_less_1;
    return inside * 4 * v_two_to((of_vec_bits)shifted - 3);
}

OF_INLINE of_vec v_sinh(of_vec x) { return v_with_sign(v_hyperbolic(v_abs(x), -1), x); }
OF_INLINE of_vec v_cosh(of_vec x) { return v_hyperbolic(v_abs(x), 1); }

#endif
