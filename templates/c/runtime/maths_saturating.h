/* tanh and erf on float32 vectors. Included by maths_float32.h. */
#ifndef OF_MATHS_SATURATING_H
#define OF_MATHS_SATURATING_H

/* Both are p / (p + q) of |x|, with the sign of x. Unlike a plain ratio, this damps
 * the rounding errors of p and q as the result nears 1, and is exactly 1 once q is lost in p. */
OF_INLINE of_vec v_saturating_ratio(of_vec p, of_vec q, of_vec x) {
    return v_with_sign(p / (p + q), x);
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
