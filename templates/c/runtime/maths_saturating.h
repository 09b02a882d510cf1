/* tanh and erf. Included by maths_vector.h. */
#ifndef OF_MATHS_SATURATING_H
#define OF_MATHS_SATURATING_H

#if OF_COMPUTE == OF_FLOAT64

OF_INLINE of_vec v_tanh(of_vec x) {
    const of_vec rise = v_expm1(2 * v_at_most(v_abs(x), v_splat(20)));
    return v_with_sign(rise / (rise + 2), x);
}

OF_INLINE of_vec v_erf(of_vec x) {
    const of_vec a = v_at_most(v_abs(x), v_splat(6));
    const of_vec near = a + a * v_erf_curve(a * a), far = 1 - v_exp(v_log_erfc(a - 1));
    return v_with_sign(v_select(v_lt(a, v_splat(1)), near, far), x);
}

#else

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

#ifdef OF_NATIVE_PICK

/* Where one shuffle picks among 16 floats, a short polynomial round each multiple of 1/4 saves the
 * division and half the multiply-adds. The last is an ulp high, so that it ends at exactly 1. */
OF_INLINE of_vec v_erf(of_vec x) {
    static const of_vec factors[] = {
        {0, 0.2763264f, 0.5204999f, 0.71115565f, 0.8427008f, 0.92290014f, 0.96610516f, 0.9866717f,
         0.9953223f, 0.9985373f, 0.999593f, 0.9998994f, 0.9999779f, 0.9999957f, 0.9999993f,
         0.99999994f},
        {1.1283792f, 1.0600142f, 0.87878263f, 0.6429311f, 0.4151075f, 0.23652112f, 0.11893029f,
         0.052774996f, 0.020666987f, 7.1423193e-3f, 2.178284e-3f, 5.862772e-4f, 1.3925305e-4f,
         2.9189025e-5f, 5.3994268e-6f, 8.8144134e-7f},
        {-1.4476386e-5f, -0.26499897f, -0.4393883f, -0.48220432f, -0.41510135f, -0.29565972f,
         -0.17840593f, -0.09236476f, -0.041345026f, -0.01607913f, -5.4311636e-3f, -1.6166811e-3f,
         -4.062902e-4f, -1.00436395e-4f, -3.2766104e-5f, -3.303299e-6f},
        {-0.37555763f, -0.30919755f, -0.14648053f, 0.026774233f, 0.13837095f, 0.16753398f,
         0.13875222f, 0.09015781f, 0.04822298f, 0.021724537f, 8.350068e-3f, 2.76031e-3f,
         7.890531e-4f, 1.9578858e-4f, 4.228822e-5f, 7.965274e-6f},
        {-7.141385e-3f, 0.12608966f, 0.18211748f, 0.15064591f, 0.0688663f, -5.298713e-3f,
         -0.043630235f, -0.047421042f, -0.033736076f, -0.018563483f, -9.58914e-3f, -3.0038874e-3f,
         -1.783605e-3f, 6.274728e-5f, 8.108174e-4f, -1.426654e-5f},
        {0.14053652f, 0.08111979f, 8.338749e-3f, -0.05209788f, -0.06905127f, -0.047005735f,
         -0.014939662f, 6.500942e-3f, 0.013031454f, 0.010647368f, 6.127427e-3f, 2.771065e-3f,
         1.0256859e-3f, 3.1782154e-4f, 8.3498475e-5f, 1.886744e-5f},
    };
    const of_vec a = v_at_most(v_abs(x), v_splat(3.87f)), shifted = a + OF_ROUNDER / 4;
    const of_vec t = a - (shifted - OF_ROUNDER / 4);
#define OF_FACTOR(k) OF_NATIVE_PICK(factors[k], (of_mask)shifted)
    return v_with_sign(OF_HORNER(t, OF_FACTOR(0), OF_FACTOR(1), OF_FACTOR(2), OF_FACTOR(3),
                                 OF_FACTOR(4) + t * OF_FACTOR(5)),
                       x);
#undef OF_FACTOR
}

#else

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
#endif
#endif
