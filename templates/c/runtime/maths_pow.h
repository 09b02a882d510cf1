/* pow on float32 vectors. Included by maths_float32.h. */
#ifndef OF_MATHS_POW_H
#define OF_MATHS_POW_H

typedef uint64_t of_doubles_bits __attribute__((vector_size(2 * OF_VECTOR_BYTES)));

/* 2^(y log2(x)) for a finite x > 0. Doubles keep the error to a twentieth of an ulp before the one
 * rounding to float, so a result that a float can hold is exact. */
OF_INLINE of_vec v_pow_of_positive(of_vec x, of_vec y) {
    const double rounder = 0x1.8p52;
    of_octaves split = v_octaves(x);
    /* n + f is within a factor of 2 of log2(x), so a bounded power is far outside the range of
     * floats and well inside that of doubles. */
    of_vec bound = 400 / v_at_least(v_abs(split.n + split.f), v_splat(0x1p-30f));
    y = v_at_most(v_at_least(y, -bound), bound);
    of_doubles f = OF_WIDEN(split.f), s = f / (2 + f), square = s * s;
    of_doubles log2_x =
        OF_WIDEN(split.n) + s * OF_HORNER(square, 2.88539008179, 0.9617966732784, 0.5770835957414,
                                          0.4116721349226, 0.3407399904845);
    of_doubles power = OF_WIDEN(y) * log2_x, shifted = power + rounder;
    of_doubles r = power - (shifted - rounder);
    of_doubles exp2_r =
        OF_HORNER(r, 1, 0.6931472028552, 0.2402264791365, 5.550332470958e-2,
                  9.618437355582e-3 + r * (1.339887446299e-3 + r * 1.535336249678e-4));
    return OF_TO_FLOATS(exp2_r * (of_doubles)(((of_doubles_bits)shifted + 1023) << 52));
}

/* Brings in C's rules for a base that is zero, infinite, NaN or negative. */
OF_INLINE of_vec v_pow_edges(of_vec size, of_vec x, of_vec y) {
    const of_vec zero = v_splat(0), infinity = v_splat(INFINITY);
    of_mask at_zero = v_eq(x, zero), extreme = at_zero | v_isinf(x);
    size = v_select(extreme, v_only_where(at_zero ^ v_gt(y, zero), infinity), size);
    /* From 2^24 on, every float is even, as zero is. */
    of_vec small_y = v_only_where(v_lt(v_abs(y), v_splat(0x1p24f)), y);
    of_mask truncated = __builtin_convertvector(small_y, of_mask);
    of_mask whole = v_eq(OF_TO_FLOATS(truncated), small_y);
    size = v_flip_sign(size, (of_vec_bits)x & (of_vec_bits)(truncated & whole) << 31);
    of_mask undefined = (v_lt(x, zero) & ~(whole | extreme)) | v_isnan(x) | v_isnan(y);
    return v_select(v_eq(x, v_splat(1)) | v_eq(y, zero), v_splat(1), v_nan_where(undefined, size));
}

OF_OUT_OF_LINE of_vec v_pow(of_vec x, of_vec y) {
    of_vec size = v_pow_of_positive(v_abs(x), y);
    of_mask plain = v_gt(x, v_splat(0)) & v_lt(x, v_splat(INFINITY)) & v_eq(y, y);
    return v_any(~plain) ? v_pow_edges(size, x, y) : size;
}

#endif
