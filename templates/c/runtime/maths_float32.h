/* The polynomials of maths_vector.h for float32. They are minimax fits. */
#ifndef OF_MATHS_FLOAT32_H
#define OF_MATHS_FLOAT32_H

/* c0 + c1 x + c2 x^2 + c3 x^3 + rest x^4, which nests for higher degrees. */
#define OF_HORNER(x, c0, c1, c2, c3, rest) (c0 + x * (c1 + x * (c2 + x * (c3 + x * (rest)))))

/* Twice as wide as a register. Only convert and do arithmetic: gcc compares these lane by lane. */
typedef double of_doubles __attribute__((vector_size(2 * OF_VECTOR_BYTES)));
#define OF_WIDEN(a) __builtin_convertvector(a, of_doubles)
#define OF_TO_FLOATS(a) __builtin_convertvector(a, of_vec)

/* exp(r), for |r| <= ln 2 / 2. */
OF_INLINE of_vec v_exp_near_zero(of_vec r) {
    return OF_HORNER(r, 1, 0.9999995f, 0.4999916f, 0.16668287f, 4.1897e-2f + r * 8.248099e-3f);
}

/* A function's curve is what multiplies the first power after its leading terms. So expm1(r) is
 * r + r^2 curve(r), and sinh(r) is r + r^3 curve(r^2). */
OF_INLINE of_vec v_expm1_curve(of_vec r) {
    return OF_HORNER(r, 0.49999997f, 0.16666546f, 4.1667435e-2f, 8.366265e-3f, 1.3870675e-3f);
}
OF_INLINE of_vec v_sinh_curve(of_vec square) { return 0.16666543f + square * 8.366546e-3f; }
OF_INLINE of_vec v_cosh_curve(of_vec square) { return 4.166646e-2f + square * 1.3935432e-3f; }

/* log(1 + f), for sqrt(1/2) <= 1 + f < sqrt(2). */
OF_INLINE of_vec v_log_within_octave(of_vec f) {
    of_vec curve =
        OF_HORNER(f, -0.4999999f, 0.3333395f, -0.25001755f, 0.19962071f,
                  -0.16570504f + f * (0.14917986f + f * (-0.14307564f + f * 8.73486e-2f)));
    return f + f * f * curve;
}

/* These three are for |r| < 0.8. */
OF_INLINE of_vec v_sin_curve(of_vec square) {
    return -0.16666654f + square * (8.332095e-3f + square * -1.950554e-4f);
}
OF_INLINE of_vec v_cos_near_zero(of_vec square) {
    return OF_HORNER(square, 1, -0.5f, 4.166664e-2f, -1.388713e-3f, 2.441208e-5f);
}
OF_INLINE of_vec v_tan_curve(of_vec square) {
    return OF_HORNER(square, 0.33333355f, 0.13332468f, 5.408268e-2f, 2.1161972e-2f,
                     1.1153055e-2f + square * (-3.185465e-4f + square * 4.5800116e-3f));
}

/* Up to a sine of 1/2, and a tangent of 1. */
OF_INLINE of_vec v_asin_curve(of_vec square) {
    return OF_HORNER(square, 0.16666752f, 7.4953094e-2f, 4.546915e-2f, 2.4184778e-2f,
                     4.2158306e-2f);
}
OF_INLINE of_vec v_atan_curve(of_vec square) {
    return OF_HORNER(square, -0.33333153f, 0.19993769f, -0.14211024f, 0.10665893f,
                     -7.5519934e-2f + square * (4.3209426e-2f +
                                                square * (-1.636652e-2f + square * 2.9203598e-3f)));
}

#endif
