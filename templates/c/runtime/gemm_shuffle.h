/* Masks, shuffles and transposes of float32 vectors of any width. */
#ifndef OF_GEMM_SHUFFLE_H
#define OF_GEMM_SHUFFLE_H

#include "gemm_tile.h"

#if GEMM_TUNED_FLOAT32
#if OF_LANES == 4
#define GEMM_EACH_LANE(f) f(0), f(1), f(2), f(3)
#elif OF_LANES == 8
#define GEMM_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define GEMM_EACH_LANE(f)                                                                          \
    f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
        f(15)
#endif
#define GEMM_SAME(lane) (lane)
#define GEMM_TWICE(lane) (2 * (lane))

/* Selects the lanes from `low` up to `high`. */
OF_INLINE of_mask gemm_lane_mask(int64_t low, int64_t high) {
    const of_mask lanes = {GEMM_EACH_LANE(GEMM_SAME)};
    return (lanes >= (of_signed)low) & (lanes < (of_signed)high);
}

OF_INLINE of_vec gemm_masked(of_vec v, of_mask mask) { return (of_vec)((of_mask)v & mask); }

/* AVX2 shuffles cheaply only within halves, which leaves the lanes in the order 0 1 4 5 2 3 6 7. */
#if OF_LANES == 8
#define GEMM_LOOSE(lane) (((lane) & 1) | ((lane) & 2) << 1 | ((lane) & 4) >> 1)
#else
#define GEMM_LOOSE(lane) (lane)
#endif
#define GEMM_LOOSE_EVEN(lane) (2 * GEMM_LOOSE(lane))
#define GEMM_LOOSE_ODD(lane) (2 * GEMM_LOOSE(lane) + 1)
#define GEMM_MIX(a, b, pattern) GEMM_SHUFFLE(of_mask, a, b, GEMM_EACH_LANE(pattern))

/* Puts loose lanes in order. */
OF_INLINE of_vec gemm_sort_lanes(of_vec v) {
#if OF_LANES == 8
    typedef double pairs __attribute__((vector_size(32)));
    typedef int64_t pair_mask __attribute__((vector_size(32), unused));
    return (of_vec)GEMM_SHUFFLE(pair_mask, (pairs)v, (pairs)v, 0, 2, 1, 3);
#else
    return v;
#endif
}

/* The even and the odd ones of 2 * OF_LANES elements. */
OF_INLINE void gemm_load_pairs(of_vec *to, const of_real *from) {
    const of_vec low = v_load(from), high = v_load(from + OF_LANES);
    to[0] = gemm_sort_lanes(GEMM_MIX(low, high, GEMM_LOOSE_EVEN));
    to[1] = gemm_sort_lanes(GEMM_MIX(low, high, GEMM_LOOSE_ODD));
}

/* Touches 2 * OF_LANES elements. */
OF_INLINE of_vec gemm_load_every_other(const of_real *from) {
    of_vec pair[2];
    gemm_load_pairs(pair, from);
    return pair[0];
}

OF_INLINE gemm_quad gemm_load_quad(const of_real *from) {
    gemm_quad quad;
    memcpy(&quad, from, sizeof quad);
    return quad;
}

/* Four elements from each of OF_LANES / 4 places, `stride` apart. */
OF_INLINE of_vec gemm_load_quads(const of_real *from, int64_t stride) {
#if OF_LANES > 4 && (defined(__clang__) || __GNUC__ >= 12)
#define GEMM_TWO_QUADS(at) \
    __builtin_shufflevector(gemm_load_quad(at), gemm_load_quad(at + stride), 0, 1, 2, 3, 4, 5, 6, 7)
#if OF_LANES == 8
    return GEMM_TWO_QUADS(from);
#else
    return __builtin_shufflevector(GEMM_TWO_QUADS(from), GEMM_TWO_QUADS(from + 2 * stride),
                                   GEMM_EACH_LANE(GEMM_SAME));
#endif
#else
    union {
        gemm_quad quads[OF_LANES / 4];
        of_vec whole;
    } parts;
    GEMM_UNROLL for (int i = 0; i < OF_LANES / 4; i++) parts.quads[i] =
        gemm_load_quad(from + i * stride);
    return parts.whole;
#endif
}

/* Shuffles within each group of four lanes, which every instruction set does cheaply. */
#define GEMM_LOW_ONES(lane) (((lane) & ~3) + (lane) % 4 / 2 + (lane) % 2 * OF_LANES)
#define GEMM_HIGH_ONES(lane) (GEMM_LOW_ONES(lane) + 2)
#define GEMM_LOW_TWOS(lane) (((lane) & ~2) + (lane) % 4 / 2 * OF_LANES)
#define GEMM_HIGH_TWOS(lane) (GEMM_LOW_TWOS(lane) + 2)
#define GEMM_FIRST_HALVES(lane) ((lane) / 2 + (lane) % 2 * OF_LANES)
#define GEMM_SECOND_HALVES(lane) (GEMM_FIRST_HALVES(lane) + OF_LANES / 2)

/* Lane `j` of `to[i]` becomes `from[j * stride + i]`, for four values of `i`. */
OF_INLINE void gemm_load_transposed(of_vec *to, const of_real *from, int64_t stride) {
    of_vec in[4];
    GEMM_UNROLL for (int j = 0; j < 4; j++) in[j] = gemm_load_quads(from + j * stride, 4 * stride);
    const of_vec low01 = GEMM_MIX(in[0], in[1], GEMM_LOW_ONES);
    const of_vec low23 = GEMM_MIX(in[2], in[3], GEMM_LOW_ONES);
    const of_vec high01 = GEMM_MIX(in[0], in[1], GEMM_HIGH_ONES);
    const of_vec high23 = GEMM_MIX(in[2], in[3], GEMM_HIGH_ONES);
    to[0] = GEMM_MIX(low01, low23, GEMM_LOW_TWOS);
    to[1] = GEMM_MIX(low01, low23, GEMM_HIGH_TWOS);
    to[2] = GEMM_MIX(high01, high23, GEMM_LOW_TWOS);
    to[3] = GEMM_MIX(high01, high23, GEMM_HIGH_TWOS);
}

/* `to[i * pitch + j] = from[j * stride + i]` for `i` below `rows`, which is 4 or more, and `j`
 * below OF_LANES. */
GEMM_OUTLINE void gemm_transpose(of_real *to, int64_t pitch, const of_real *from, int64_t stride,
                                 int64_t rows) {
    for (int64_t done = 0; done < rows; done += 4) {
        const int64_t i = of_min(done, rows - 4);
        of_vec four[4];
        GEMM_UNROLL for (int j = 0; j < OF_LANES / 4; j++)
            GEMM_PREFETCH(from + i, (OF_LANES + done / 4 % 4 + 4 * j) * stride * OF_REAL_BYTES);
        gemm_load_transposed(four, from + i, stride);
        GEMM_UNROLL for (int j = 0; j < 4; j++) v_store(to + (i + j) * pitch, four[j]);
    }
}
#endif

/* The same for any number of rows, in any build. */
static inline void gemm_transpose_lines(of_real *to, int64_t pitch, const of_real *from,
                                        int64_t stride, int64_t rows) {
#if GEMM_TUNED_FLOAT32
    if (rows >= 4) {
        gemm_transpose(to, pitch, from, stride, rows);
        return;
    }
#endif
    for (int64_t i = 0; i < rows; i++)
        for (int j = 0; j < OF_LANES; j++)
            memcpy(to + i * pitch + j, from + j * stride + i, sizeof *to);
}

#endif
