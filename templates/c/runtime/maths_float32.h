/* exp, log, tanh and erf on float32 vectors, without branches. Included by maths.h.
 * The coefficients are minimax fits. Each function is within 4 ulp, with or without FMA. */
#ifndef OF_MATHS_FLOAT32_H
#define OF_MATHS_FLOAT32_H

#define OF_FRACTION_BITS 23

/* c0 + c1 x + c2 x^2 + c3 x^3 + rest x^4, which nests for higher degrees. */
#define OF_HORNER(x, c0, c1, c2, c3, rest) (c0 + x * (c1 + x * (c2 + x * (c3 + x * (rest)))))

/* exp(x) = 2^n exp(r), where x = n ln 2 + r and |r| <= ln 2 / 2. */
OF_INLINE of_vec v_exp(of_vec x) {
    /* Adding this rounds to a whole number n, and leaves n + 2 * 127 in the low bits. */
    const float rounder = 0x1.8p23f + 2 * 127;
    /* At the lower bound n is -254 and both factors below are exactly zero, so a masked score
     * such as -inf never passes through a denormal. */
    x = v_at_most(v_at_least(x, v_splat(-176)), v_splat(89));
    of_vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    /* The first part of ln 2 is short enough that its product with n is exact. */
    of_vec r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
    of_vec exp_r =
        OF_HORNER(r, 1, 0.9999995f, 0.4999916f, 0.16668287f, 4.1897e-2f + r * 8.248099e-3f);
#ifdef OF_NATIVE_SCALE
    return OF_NATIVE_SCALE(exp_r, n);
#else
    /* 2^n in two factors, as it may not be a normal float. Only the last product rounds. */
    of_vec_bits first = (of_vec_bits)shifted >> 1 << OF_FRACTION_BITS;
    of_vec_bits second = ((of_vec_bits)shifted << OF_FRACTION_BITS) - first;
    return exp_r * (of_vec)first * (of_vec)second;
#endif
}

/* log(x) = n ln 2 + log(1 + f), where x = 2^n (1 + f) and sqrt(1/2) <= 1 + f < sqrt(2). */
OF_INLINE of_vec v_log(of_vec x) {
    const uint32_t root_half = 0x3f3504f3, fraction = (1u << OF_FRACTION_BITS) - 1;
    /* A denormal's bits, read as an integer, are x * 2^149. */
    of_mask denormal = v_lt(x, v_splat(0x1p-126f));
    of_vec normal = v_select(denormal, __builtin_convertvector((of_mask)x, of_vec), x);
    of_vec_bits above = (of_vec_bits)normal - root_half;
    of_mask exponent = ((of_mask)above >> OF_FRACTION_BITS) - (denormal & 149);
    of_vec f = (of_vec)((above & fraction) + root_half) - 1;
    of_vec curve =
        OF_HORNER(f, -0.4999999f, 0.3333395f, -0.25001755f, 0.19962071f,
                  -0.16570504f + f * (0.14917986f + f * (-0.14307564f + f * 8.73486e-2f)));
    of_vec y = __builtin_convertvector(exponent, of_vec) * 0.69314718f + (f + f * f * curve);
    y = v_select(v_lt(x, v_splat(INFINITY)), y, x);
    y = v_select(v_eq(x, v_splat(0)), v_splat(-INFINITY), y);
    return (of_vec)((of_mask)y | v_lt(x, v_splat(0))); /* all ones is a NaN */
}

/* tanh and erf are both p / (p + q) of |x|, with the sign of x. Unlike a plain ratio, this damps
 * the rounding errors of p and q as the result nears 1, and is exactly 1 once q is lost in p. */
OF_INLINE of_vec v_saturating_ratio(of_vec p, of_vec q, of_vec x) {
    of_vec_bits sign = (of_vec_bits)x & 0x80000000u;
    return (of_vec)((of_vec_bits)(p / (p + q)) | sign);
}

OF_INLINE of_vec v_tanh(of_vec x) {
    of_vec a = v_at_most(v_abs(x), v_splat(9.1f)), square = a * a;
    of_vec p =
        a * OF_HORNER(square, 1.7457983f, 0.215788f, 4.6328288e-3f, 1.5218362e-4f, 5.1064007e-6f);
    of_vec q = OF_HORNER(
        a, 1.7457983f, -1.7457954f, 0.79768765f, -0.21564859f,
        OF_HORNER(a, 3.7467264e-2f, -4.2594005e-3f, 3.0786448e-4f, -1.2877369e-5f, 2.3770605e-7f));
    return v_saturating_ratio(p, q, x);
}

OF_INLINE of_vec v_erf(of_vec x) {
    of_vec a = v_at_most(v_abs(x), v_splat(3.95f)), square = a * a;
    of_vec p =
        a * OF_HORNER(square, 1.9341748f, 0.36618376f, 0.10314124f, 8.759762e-3f, 8.3133887e-4f);
    of_vec q = OF_HORNER(
        a, 1.7141176f, -1.9341639f, 0.8957192f, -0.36508256f,
        OF_HORNER(a, 0.21510346f, -9.660318e-2f, 2.4311807e-2f, -3.136252e-3f, 1.6349347e-4f));
    return v_saturating_ratio(p, q, x);
}

#endif
