/* pow. Included by maths_vector.h. */
#ifndef OF_MATHS_POW_H
#define OF_MATHS_POW_H

#if OF_COMPUTE == OF_FLOAT64 && !defined(OF_NATIVE_FMA)
OF_BY_LANE_PAIR(v_pow, pow)
#else
#if OF_COMPUTE == OF_FLOAT32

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

#else

/* A number as the sum of two, of which the tail holds the digits that the head has no room for. */
typedef struct {
    of_vec head, tail;
} of_two_part;

/* The head is not written as a product, which the compiler would fuse with a later sum. */
OF_INLINE of_two_part v_exact_product(of_vec a, of_vec b) {
    const of_vec head = OF_NATIVE_FMA(a, b, v_splat(0));
    return (of_two_part){head, OF_NATIVE_FMA(a, b, -head)};
}

/* `large` is zero, or at least the size of `small`. */
OF_INLINE of_two_part v_exact_sum(of_vec large, of_vec small) {
    const of_vec head = large + small;
    return (of_two_part){head, (large - head) + small};
}

/* To 65 bits: n ln 2 + 2 s + 2/3 s^3 + ..., where s = f / (2 + f). */
OF_INLINE of_two_part v_fine_log(of_vec x) {
    const of_octaves split = v_octaves(x);
    const of_two_part divisor = v_exact_sum(v_splat(2), split.f);
    const of_vec s = split.f / divisor.head;
    const of_vec rest = OF_NATIVE_FMA(-s, divisor.head, split.f) - s * divisor.tail;
    const of_two_part square = v_exact_product(s, s), cube = v_exact_product(square.head, s);
    const of_two_part second = v_exact_product(cube.head, v_splat(2.0 / 3));
    const of_two_part series = v_exact_sum(s + s, second.head);
    /* What s lacks is rest (1 - s) / 2, and the series' slope is 2 / (1 - s^2). */
    const of_vec small =
        rest / (1 + s) + second.tail + (cube.tail + square.tail * s) * (2.0 / 3) +
        cube.head * (0x1.5555555555555p-55 + square.head * v_fine_log_curve(square.head));
    const of_two_part whole = v_exact_sum(split.n * OF_LN_2_HEAD, series.head);
    return v_exact_sum(whole.head, whole.tail + series.tail + split.n * OF_LN_2_TAIL + small);
}

/* exp(y log(x)) for a finite x > 0. The error before the last rounding is below half an ulp, so a
 * result that a double can hold is exact. */
OF_INLINE of_vec v_pow_of_positive(of_vec x, of_vec y) {
    const of_two_part log_x = v_fine_log(x);
    y = v_at_most(v_at_least(y, v_splat(-0x1p64)), v_splat(0x1p64)); /* as good as infinite */
    const of_two_part power = v_exact_product(y, log_x.head);
    const of_vec head =
        v_at_most(v_at_least(power.head, v_splat(OF_EXP_FLOOR)), v_splat(OF_EXP_CEILING));
    const of_vec tail = v_only_where(v_eq(head, power.head), power.tail + y * log_x.tail);
    const of_vec shifted = head * OF_LOG2_E + OF_SCALING_ROUNDER, n = shifted - OF_SCALING_ROUNDER;
    const of_two_part r = v_exact_sum(head - n * OF_LN_2_HEAD, tail - n * OF_LN_2_TAIL);
    const of_two_part line = v_exact_sum(v_splat(1), r.head);
    const of_vec bend = r.head * r.head * v_expm1_curve(r.head);
    return v_scaled(line.head + (line.tail + r.tail * line.head + bend), shifted);
}

#endif

/* Brings in C's rules for a base that is zero, infinite, NaN or negative. */
OF_INLINE of_vec v_pow_edges(of_vec size, of_vec x, of_vec y) {
    const of_vec zero = v_splat(0), infinity = v_splat(INFINITY);
    of_mask at_zero = v_eq(x, zero), extreme = at_zero | v_isinf(x);
    size = v_select(extreme, v_only_where(at_zero ^ v_gt(y, zero), infinity), size);
    const of_mask whole = v_eq(v_trunc(y), y), even = v_eq(v_trunc(y * 0.5f) * 2, y);
    size = v_flip_sign(size, (of_vec_bits)x & (of_vec_bits)(whole & ~even));
    of_mask undefined = (v_lt(x, zero) & ~(whole | extreme)) | v_isnan(x) | v_isnan(y);
    return v_select(v_eq(x, v_splat(1)) | v_eq(y, zero), v_splat(1), v_nan_where(undefined, size));
}

OF_OUT_OF_LINE of_vec v_pow(of_vec x, of_vec y) {
    of_vec size = v_pow_of_positive(v_abs(x), y);
    of_mask plain = v_gt(x, v_splat(0)) & v_lt(x, v_splat(INFINITY)) & v_eq(y, y);
    return v_any(~plain) ? v_pow_edges(size, x, y) : size;
}

#endif
#endif
