/* Logarithms and inverse hyperbolics. Included by maths_vector.h. */
#ifndef OF_MATHS_LOG_H
#define OF_MATHS_LOG_H

#define OF_ROOT_HALF_BITS OF_BY_WIDTH(0x3f3504f3u, UINT64_C(0x3fe6a09e667f3bcd))
#define OF_FRACTION_MASK (((of_bits)1 << OF_FRACTION_BITS) - 1)

/* The number 2^n (1 + f), where n is whole and sqrt(1/2) <= 1 + f < sqrt(2). */
typedef struct {
    of_vec n, f;
} of_octaves;

OF_INLINE of_octaves v_octaves(of_vec x) {
    /* A denormal's bits, read as an integer, are x * 2^149 or x * 2^1074. */
    of_mask denormal = v_lt(x, v_splat(OF_BY_WIDTH(0x1p-126f, 0x1p-1022)));
    of_vec as_integer =
        OF_BY_WIDTH(v_from_whole((of_mask)x),
                    (of_vec)((of_mask)x | (of_mask)v_splat(OF_ALL_WHOLE)) - OF_ALL_WHOLE);
    of_vec normal = v_select(denormal, as_integer, x);
    of_vec_bits above = (of_vec_bits)normal - OF_ROOT_HALF_BITS;
    of_mask n = ((of_mask)above >> OF_FRACTION_BITS) - (denormal & OF_BY_WIDTH(149, 1074));
    of_vec f = (of_vec)((above & OF_FRACTION_MASK) + OF_ROOT_HALF_BITS) - 1;
    return (of_octaves){v_from_whole(n), f};
}

/* Splits 1 + x, keeping the digits of x that the sum would lose: f = x 2^-n + (2^-n - 1). */
OF_INLINE of_octaves v_octaves_of_one_plus(of_vec x) {
    of_vec_bits exponent = ((of_vec_bits)(1 + x) - OF_ROOT_HALF_BITS) & ~OF_FRACTION_MASK;
    of_vec scaled_x = (of_vec)((of_vec_bits)x - exponent);
    of_vec scaled_4 = (of_vec)((of_vec_bits)v_splat(4) - exponent); /* 2^-n may be denormal */
    of_vec n = v_from_whole((of_mask)exponent >> OF_FRACTION_BITS);
    return (of_octaves){n, scaled_x + (scaled_4 * 0.25f - 1)};
}

OF_INLINE of_vec v_log_of(of_octaves x) { return x.n * OF_LN_2 + v_log_within_octave(x.f); }

/* y, except where x is infinite, NaN, or not above the logarithm's pole. */
OF_INLINE of_vec v_log_edges(of_vec y, of_vec x, of_real pole) {
    y = v_select(v_lt(x, v_splat(INFINITY)), y, x);
    y = v_select(v_eq(x, v_splat(pole)), v_splat(-INFINITY), y);
    return v_nan_where(v_lt(x, v_splat(pole)), y);
}

OF_INLINE of_vec v_log(of_vec x) { return v_log_edges(v_log_of(v_octaves(x)), x, 0); }

OF_INLINE of_vec v_log2(of_vec x) {
    of_octaves split = v_octaves(x);
    return v_log_edges(split.n + v_log_within_octave(split.f) * OF_LOG2_E, x, 0);
}

/* The first part of log10(2) has an exact product with n, so powers of ten come out whole. */
OF_INLINE of_vec v_log10(of_vec x) {
    of_octaves split = v_octaves(x);
    of_vec small = v_log_within_octave(split.f) * OF_BY_WIDTH(0.43429448f, 0.4342944819032518) +
                   split.n * OF_BY_WIDTH(0x1.3509f8p-18f, -0x1.80433b83b532ap-44);
    return v_log_edges(split.n * OF_BY_WIDTH(0x1.344p-2f, 0x1.34413509f8p-2) + small, x, 0);
}

OF_INLINE of_vec v_log1p(of_vec x) {
    return v_with_sign(v_log_edges(v_log_of(v_octaves_of_one_plus(x)), x, -1), x);
}

/* log(1 + excess), or log(2 a) once a is large: they agree, and a^2 in `excess` may overflow. */
OF_INLINE of_vec v_inverse_hyperbolic(of_vec a, of_vec excess) {
    of_mask large = v_gt(a, v_splat(OF_BY_WIDTH(0x1p30f, 0x1p60)));
    of_octaves split = v_octaves_of_one_plus(v_select(large, a, excess));
    split.n += v_only_where(large, v_splat(1));
    return v_select(v_lt(a, v_splat(INFINITY)), v_log_of(split), a);
}

OF_INLINE of_vec v_asinh(of_vec x) {
    of_vec a = v_abs(x), square = a * a;
    return v_with_sign(v_inverse_hyperbolic(a, a + square / (1 + v_sqrt(1 + square))), x);
}

OF_INLINE of_vec v_acosh(of_vec x) {
    of_vec t = x - 1;
    return v_nan_where(v_lt(x, v_splat(1)), v_inverse_hyperbolic(x, t + v_sqrt(t * t + (t + t))));
}

OF_INLINE of_vec v_atanh(of_vec x) {
    of_vec a = v_abs(x), excess = (a + a) / (1 - a);
    of_vec y = 0.5f * v_log_of(v_octaves_of_one_plus(excess));
    y = v_select(v_lt(a, v_splat(1)), y, excess);
    return v_with_sign(v_nan_where(v_gt(a, v_splat(1)), y), x);
}

#endif
