/* The transforms of Winograd's F(2x2, 3x3), and the tests of whether the data suits them.
 *
 * An output depends on its own window alone, but each input of a channel meets every weight of
 * that channel's kernel, and the extra products cancel. They are as small as the true ones unless
 * the large inputs of a window all fall on small weights. Both tests keep that improbable: many
 * inputs must share each window's size, and each tap must be a fair part of most kernels. They
 * also refuse NaN, infinities, and sizes at which a step could overflow or underflow. */
#ifndef OF_CONVOLUTION_WINOGRAD_TRANSFORMS_H
#define OF_CONVOLUTION_WINOGRAD_TRANSFORMS_H

#include "gemm_pack.h"

#if GEMM_TUNED_FLOAT32

enum {
    WINOGRAD_PLANES = 16,
    WINOGRAD_MARGIN = 2 * OF_LANES + 2, /* how far a load may pass the end of a row */
    WINOGRAD_MIN_SPREAD = 12, /* rows of a window, over all channels, that must share its size */
    WINOGRAD_FAINT = 16       /* a weight is faint if this many times under its kernel's mean */
};

OF_INLINE of_vec winograd_abs(of_vec v) { return gemm_masked(v, (of_mask){0} + INT32_MAX); }

static inline bool winograd_is_moderate(of_real size) { return size > 1e-12f && size < 1e12f; }

OF_INLINE void winograd_spread_taps(of_vec *to, int step, of_vec a, of_vec b, of_vec c) {
    const of_vec ends = (a + c) * 0.5f;
    to[0] = a, to[step] = ends + b * 0.5f, to[2 * step] = ends - b * 0.5f, to[3 * step] = c;
}

/* Transforms one output channel's kernels, which are `stride` apart, into a row of each plane. */
GEMM_OUTLINE void winograd_weights(of_real *to, int64_t plane_stride, const of_real *kernels,
                                   int64_t stride, int64_t channels, bool flipped) {
    /* Flipping a kernel exchanges the outer rows of its transform, and the outer columns. */
    const int64_t first = flipped ? 3 * plane_stride : 0, last = 3 * plane_stride - first;
    const int64_t places[4] = {first, plane_stride, 2 * plane_stride, last};
    for (int64_t done = 0; done < channels; done += OF_LANES) {
        const int64_t c = of_min(done, channels - OF_LANES);
        of_vec taps[9], rows[12], row[4];
        gemm_load_transposed(taps + 5, kernels + c * stride + 5, stride);
        gemm_load_transposed(taps + 4, kernels + c * stride + 4, stride);
        gemm_load_transposed(taps, kernels + c * stride, stride);
        GEMM_UNROLL for (int j = 0; j < 3; j++)
            winograd_spread_taps(rows + j, 3, taps[j], taps[3 + j], taps[6 + j]);
        GEMM_UNROLL for (int i = 0; i < 4; i++) {
            winograd_spread_taps(row, 1, rows[3 * i], rows[3 * i + 1], rows[3 * i + 2]);
            GEMM_UNROLL for (int j = 0; j < 4; j++)
                v_store(to + 4 * places[i] + places[j] + c, row[j]);
        }
    }
}

/* Whether the kernels in which a tap is faint weigh under a third of them all, for every tap. */
GEMM_OUTLINE bool winograd_suits_weights(const of_real *kernels, int64_t stride, int64_t channels) {
    of_vec faint[9], total = v_splat(0);
    GEMM_UNROLL for (int t = 0; t < 9; t++) faint[t] = v_splat(0);
    for (int64_t done = 0; done < channels; done += OF_LANES) {
        const of_real *from = kernels + of_min(done, channels - OF_LANES) * stride;
        of_vec taps[9];
        GEMM_UNROLL for (int i = 0; i < (9 * OF_LANES + 15) / 16; i++)
            GEMM_PREFETCH(from, (9 * channels + 16 * i) * OF_REAL_BYTES);
        gemm_load_transposed(taps + 5, from + 5, stride);
        gemm_load_transposed(taps + 4, from + 4, stride);
        gemm_load_transposed(taps, from, stride);
        GEMM_UNROLL for (int t = 0; t < 9; t++) taps[t] = winograd_abs(taps[t]);
        const of_vec size = (taps[0] + taps[1] + taps[2]) + (taps[3] + taps[4] + taps[5]) +
                            (taps[6] + taps[7] + taps[8]);
        const of_vec limit = size * (1.0f / (9 * WINOGRAD_FAINT));
        total += size;
        GEMM_UNROLL for (int t = 0; t < 9; t++) faint[t] += gemm_masked(size, taps[t] < limit);
    }
    const of_real size = gemm_sum_lanes(total);
    bool suits = size == 0 || winograd_is_moderate(size);
    GEMM_UNROLL for (int t = 0; t < 9; t++) suits &= 3 * gemm_sum_lanes(faint[t]) <= size;
    return suits;
}

/* Over all channels, the sums and squares of the sizes of a row of each tile's two windows. */
typedef struct {
    of_vec sums[2], squares[2];
} winograd_sizes;

/* A rectangle of tiles, and one channel of the input beneath it. */
typedef struct {
    int64_t height, width;    /* in tiles */
    gemm_range rows, columns; /* which of its inputs are not padding */
    const of_real *input;     /* the first of those */
    int64_t row_stride;
    of_real *halves; /* [4, even or odd row, half_stride]: the rows, once transformed */
    int64_t half_stride;
    winograd_sizes *sizes; /* [vectors of tiles, rows] */
} winograd_patch;

/* Transforms along x. The last vector of a row spills into the next row, so it goes first. */
GEMM_OUTLINE void winograd_input_rows(const winograd_patch *patch) {
    static const of_real zeros[WINOGRAD_MARGIN];
    const of_mask evens = {GEMM_EACH_LANE(GEMM_TWICE)};
    const int64_t rows = 2 * patch->height + 2, width = patch->width, half = patch->half_stride;
    const int64_t top = patch->rows.low, bottom = patch->rows.high, stride = patch->row_stride;
    for (int64_t x = (width - 1) & -(int64_t)OF_LANES; x >= 0; x -= OF_LANES) {
        winograd_sizes *sizes = patch->sizes + x / OF_LANES * rows;
        const of_real *input = patch->input + (2 * x - patch->columns.low);
        of_real *halves = patch->halves + x;
        of_mask masks[4];
        GEMM_UNROLL for (int j = 0; j < 4; j++) {
            const of_mask at = evens + (of_signed)(2 * x + j);
            masks[j] =
                (at >= (of_signed)patch->columns.low) & (at < (of_signed)patch->columns.high);
        }
        for (int64_t y = 0; y < rows; y++) {
            const of_real *from = y >= top && y < bottom ? input + (y - top) * stride : zeros;
            of_real *to = halves + (y & 1) * half + (y >> 1) * width;
            of_vec d[4];
            gemm_load_pairs(d, from);
            gemm_load_pairs(d + 2, from + 2);
            GEMM_UNROLL for (int j = 0; j < 4; j++) d[j] = gemm_masked(d[j], masks[j]);
            v_store(to, d[0] - d[2]);
            v_store(to + 2 * half, d[1] + d[2]);
            v_store(to + 4 * half, d[2] - d[1]);
            v_store(to + 6 * half, d[1] - d[3]);
            const of_vec middle = winograd_abs(d[1]) + winograd_abs(d[2]);
            GEMM_UNROLL for (int j = 0; j < 2; j++) {
                const of_vec size = middle + winograd_abs(d[3 * j]);
                sizes[y].sums[j] += size;
                sizes[y].squares[j] += size * size;
            }
        }
    }
}

/* Transforms along y, into one row of the panels of each plane. */
GEMM_OUTLINE void winograd_input_columns(const winograd_patch *patch, of_real *panels,
                                         int64_t depth, int64_t plane_stride) {
    const int64_t width = patch->width, half = patch->half_stride, tiles = patch->height * width;
    for (int j = 0; j < 4; j++, panels += plane_stride) {
        const of_real *even = patch->halves + 2 * j * half, *odd = even + half;
        for (int64_t t = 0; t < tiles; t += OF_LANES) {
            const of_vec d1 = v_load(odd + t), d2 = v_load(even + t + width);
            of_real *to = gemm_column(panels, depth, t);
            v_store(to, v_load(even + t) - d2);
            v_store(to + 4 * plane_stride, d1 + d2);
            v_store(to + 8 * plane_stride, d2 - d1);
            v_store(to + 12 * plane_stride, d1 - v_load(odd + t + width));
        }
    }
}

/* Judges the windows of the first `height` by `width` outputs, once all channels are in. */
GEMM_SETUP bool winograd_suits_input(const winograd_patch *patch, int64_t height, int64_t width) {
    const of_mask evens = {GEMM_EACH_LANE(GEMM_TWICE)};
    of_mask unsuited = {0};
    for (int64_t x = 0; x < patch->width; x += OF_LANES) {
        const winograd_sizes *row = patch->sizes + x / OF_LANES * (2 * patch->height + 2);
        for (int64_t i = 0; i < 2 * height; i++) {
            const winograd_sizes *at = row + i / 2;
            const int j = i % 2;
            const of_vec sum = at[0].sums[j] + at[1].sums[j] + at[2].sums[j];
            const of_vec squares = at[0].squares[j] + at[1].squares[j] + at[2].squares[j];
            const of_mask suits = (sum > 1e-12f) & (sum < 1e12f) &
                                  (sum * sum >= (of_real)WINOGRAD_MIN_SPREAD * squares);
            unsuited |= ~suits & (sum != 0) & (evens < (of_signed)(width - 2 * x - j));
        }
    }
    return gemm_sum_lanes(v_number(unsuited)) == 0;
}

/* Turns one row of each plane into the upper and the lower outputs of its tiles. */
GEMM_OUTLINE void winograd_outputs(of_real *upper, of_real *lower, const of_real *sums,
                                   int64_t plane_stride, int64_t tiles, of_real bias) {
    for (int64_t t = 0; t < tiles; t += OF_LANES) {
        of_vec rows[2][4];
        GEMM_UNROLL for (int j = 0; j < 4; j++) {
            const of_real *from = sums + j * plane_stride + t;
            const of_vec m1 = v_load(from + 4 * plane_stride), m2 = v_load(from + 8 * plane_stride);
            rows[0][j] = v_load(from) + (m1 + m2);
            rows[1][j] = (m1 - m2) - v_load(from + 12 * plane_stride);
        }
        GEMM_UNROLL for (int i = 0; i < 2; i++) {
            const of_vec *m = rows[i];
            const of_vec left = m[0] + (m[1] + m[2]) + bias, right = (m[1] - m[2]) - m[3] + bias;
            of_real *to = (i ? lower : upper) + 2 * t;
            v_store(to, GEMM_MIX(left, right, GEMM_FIRST_HALVES));
            v_store(to + OF_LANES, GEMM_MIX(left, right, GEMM_SECOND_HALVES));
        }
    }
}

#endif
#endif
