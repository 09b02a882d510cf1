/* Which outputs of Winograd's F(2x2, 3x3) may be kept: those for which an upper bound of the
 * method's error is within a lower bound of the tolerance. docs/engine.md derives both.
 *
 * Two more planes go through the same product as the 16 of the transform. SQUARES sums to at least
 * the squares of all products behind any output of a tile, and SIZES to at most its sum of |w x|.
 */
#ifndef OF_WINOGRAD_BOUND_H
#define OF_WINOGRAD_BOUND_H

#include "winograd_sums.h"

#if GEMM_TUNED_FLOAT32
#include "maths.h"

enum { WINOGRAD_SQUARES = 16, WINOGRAD_SIZES, WINOGRAD_PLANES };

/* How many roundings of a product the transform of the weights is worth. */
enum { WINOGRAD_ROUNDED_ONCE = 1, WINOGRAD_ROUNDED_IN_STEPS = 9 };

/* Weights and sums are lifted before they are squared: trained layers have dead channels whose
 * weights are near 1e-14. The floors have a product that cannot underflow, and that is larger than
 * whatever else does. */
#define WINOGRAD_LIFT 0x1p28f
#define WINOGRAD_KERNEL_FLOOR 0x1p-56f
#define WINOGRAD_INPUT_FLOOR 0x1p-68f

/* In units of 2^-24. */
typedef struct {
    float of_squares, of_sums; /* the squared error, by SQUARES and by the planes' squared sums */
    float of_sizes, of_result; /* the lifted tolerance, by SIZES and by the output */
} winograd_bound;

static inline winograd_bound winograd_bound_of(int64_t channels, int weight_roundings) {
    const float blocks = (float)of_ceil_div(channels, WINOGRAD_BLOCK), input_roundings = 3;
    const float additions = (WINOGRAD_BLOCK + 1) / 2.0f + blocks / 6;
    const float independent = 9 * ((float)weight_roundings + input_roundings + additions);
    const float repeated = 2 * (float)channels, leaning = 0.75f * (WINOGRAD_BLOCK + blocks);
    /* What is held back pays for the rounding of the bounds themselves, and of adding the bias. */
    const float tolerance = 0.99f * 12 * WINOGRAD_LIFT;
    return (winograd_bound){independent > repeated ? independent : repeated, leaning * leaning,
                            tolerance * log2f(9 * (float)channels) / 8,
                            tolerance * (float)of_min(9 * channels, 4096) / 40};
}

/* The sums of the four 3x3 corners of a 4x4 square. */
OF_INLINE void winograd_corners(of_vec *to, const of_vec *square) {
    of_vec rows[4][2];
    GEMM_UNROLL for (int i = 0; i < 4; i++) {
        const of_vec *row = square + 4 * i, middle = row[1] + row[2];
        rows[i][0] = middle + row[0], rows[i][1] = middle + row[3];
    }
    GEMM_UNROLL for (int j = 0; j < 2; j++) {
        const of_vec middle = rows[1][j] + rows[2][j];
        to[j] = middle + rows[0][j], to[2 + j] = middle + rows[3][j];
    }
}

OF_INLINE of_vec winograd_largest(const of_vec *four) {
    return v_at_least(v_at_least(four[0], four[1]), v_at_least(four[2], four[3]));
}

/* 0 only where `size` is, so that zeros in the data put nothing in doubt. */
OF_INLINE of_vec winograd_floored(of_vec square, float least, of_vec size) {
    return v_select(v_nonzero(size), square + least, v_splat(0));
}

/* Completes the planes of a kernel. */
OF_INLINE void winograd_bound_kernel(of_vec *planes, const of_vec *taps) {
    of_vec least = v_abs(taps[0]), total = least, largest = v_abs(planes[0]);
    GEMM_UNROLL for (int t = 1; t < 9; t++) {
        least = v_at_most(least, v_abs(taps[t]));
        total += v_abs(taps[t]);
    }
    GEMM_UNROLL for (int p = 1; p < 16; p++) largest = v_at_least(largest, v_abs(planes[p]));
    largest *= WINOGRAD_LIFT;
    planes[WINOGRAD_SQUARES] = winograd_floored(largest * largest, WINOGRAD_KERNEL_FLOOR, total);
    planes[WINOGRAD_SIZES] = least;
}

/* Completes the planes of a tile's 4x4 inputs. */
OF_INLINE void winograd_bound_input(of_vec *planes, const of_vec *inputs) {
    of_vec square[16], sizes[4], squares[4];
    GEMM_UNROLL for (int p = 0; p < 16; p++) square[p] = v_abs(inputs[p]);
    winograd_corners(sizes, square);
    GEMM_UNROLL for (int p = 0; p < 16; p++) square[p] = planes[p] * planes[p];
    winograd_corners(squares, square);
    planes[WINOGRAD_SQUARES] =
        winograd_floored(winograd_largest(squares), WINOGRAD_INPUT_FLOOR, winograd_largest(sizes));
    planes[WINOGRAD_SIZES] =
        v_at_most(v_at_most(sizes[0], sizes[1]), v_at_most(sizes[2], sizes[3]));
}

OF_INLINE uint64_t winograd_lane_bits(of_mask mask) {
#if defined(__SSE2__) && defined(OF_NATIVE_ANY)
    return (uint64_t)OF_NATIVE_ANY(mask);
#else
    uint64_t bits = 0;
    GEMM_UNROLL for (int lane = 0; lane < OF_LANES; lane++) bits |=
        (uint64_t)(mask[lane] & 1 << lane);
    return bits;
#endif
}

/* Bit `k * OF_LANES + lane` is set if `outputs[k]`, which lacks the bias, must be summed directly.
 * NaN or overflow in any step makes the margin NaN or negative. */
OF_INLINE uint64_t winograd_doubts(const winograd_bound *bound, const of_vec *sums,
                                   const of_vec *outputs, of_vec bias) {
    of_vec square[16], squares[4];
    GEMM_UNROLL for (int p = 0; p < 16; p++) {
        const of_vec lifted = sums[p] * WINOGRAD_LIFT;
        square[p] = lifted * lifted;
    }
    winograd_corners(squares, square);
    const of_vec of_squares = sums[WINOGRAD_SQUARES] * bound->of_squares;
    const of_vec of_sizes = (sums[WINOGRAD_SIZES] + v_abs(bias)) * bound->of_sizes;
    uint64_t doubts = 0;
    GEMM_UNROLL for (int k = 0; k < 4; k++) {
        const of_vec allowed = of_sizes + v_abs(outputs[k] + bias) * bound->of_result;
        const of_vec margin = allowed * allowed - (of_squares + squares[k] * bound->of_sums);
        doubts |= winograd_lane_bits(~v_ge(margin, v_splat(0))) << k * OF_LANES;
    }
    return doubts;
}

#endif
#endif
