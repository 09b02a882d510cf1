/* Unfolds the windows of a network's first layer: few channels, long rows and a stride of 2. There
 * is little arithmetic for each input, so each pair of loads serves two taps. */
#ifndef OF_CONVOLUTION_STEM_H
#define OF_CONVOLUTION_STEM_H

#include "convolution_shape.h"

#if GEMM_TUNED_FLOAT32

enum { STEM_MAX_TAPS = 8 };

/* The positions that `stem_unfold` can take. Their windows miss the first and last rows, so a load
 * that passes either end of its row stays within the tensor. */
static gemm_range stem_positions(const conv_shape *shape) {
    const conv_axis *y = &shape->y, *x = &shape->x;
    if (shape->input->dtype != OF_COMPUTE || x->stride != 2 || x->dilation > 1 || y->dilation > 1 ||
        x->input_stride != 1 || x->taps < 2 || of_max(x->taps, x->padding) > STEM_MAX_TAPS ||
        x->in < 2 * (OF_LANES + STEM_MAX_TAPS) || x->in > INT32_MAX / 2 ||
        y->input_stride < x->in || y->in < y->taps + 2 || shape->z.in > 1 || shape->z.padding)
        return (gemm_range){0, 0};
    const gemm_range rows = conv_inside(-y->padding - 1, y->stride, y->out, y->in - y->taps - 1);
    return (gemm_range){rows.low * x->out, rows.high * x->out};
}

/* Fills the lanes from `low` on of one vector in every row of a panel, and keeps those before. */
OF_INLINE void stem_unfold_vector(const bool keep, const conv_shape *shape, of_real *to,
                                  const of_real *row, int64_t left, int64_t low) {
    const of_mask evens = {GEMM_EACH_LANE(GEMM_TWICE)}, kept = gemm_lane_mask(0, low);
    const int64_t width = shape->x.taps, height = shape->y.taps, channels = shape->inputs;
    const int64_t row_stride = shape->y.input_stride, channel_stride = shape->input->strides[1];
    for (int64_t tap = 0; tap < width; tap += 2) {
        of_mask masks[2];
        GEMM_UNROLL for (int i = 0; i < 2; i++) {
            const of_mask at = evens + (of_signed)(left + tap + i);
            masks[i] = (at >= 0) & (at < (of_signed)shape->x.in);
        }
        for (int64_t c = 0; c < channels; c++) {
            for (int64_t y = 0; y < height; y++) {
                const of_real *from = row + (c * channel_stride + y * row_stride + left + tap);
                of_real *place = to + ((c * height + y) * width + tap) * GEMM_COLUMNS;
                of_vec pair[2];
                gemm_load_pairs(pair, from);
                GEMM_UNROLL for (int i = 0; i < 2; i++, place += GEMM_COLUMNS) {
                    if (i && tap + 1 == width) break;
                    const of_vec taps = gemm_masked(pair[i], masks[i]);
                    v_store(place, keep ? v_select(kept, v_load(place), taps) : taps);
                }
            }
        }
    }
}

/* Packs the whole depth for whole panels. */
GEMM_OUTLINE void stem_unfold(const conv_shape *shape, of_real *panels, const of_real *input,
                              gemm_span columns) {
    const conv_axis *y = &shape->y, *x = &shape->x;
    conv_point at = conv_unravel(columns.first, y->out, x->out);
    for (int64_t done = 0, count; done < columns.count; done += count) {
        const int64_t low = done % OF_LANES, left = 2 * (at.x - low) - x->padding;
        const of_real *row = input + (at.y * y->stride - y->padding) * y->input_stride;
        of_real *to = gemm_column(panels, shape->inputs * shape->taps, done - low);
        if (low) stem_unfold_vector(true, shape, to, row, left, low);
        else stem_unfold_vector(false, shape, to, row, left, 0);
        count = of_min(OF_LANES - low, x->out - at.x);
        if ((at.x += count) == x->out) at.x = 0, at.y++;
    }
}

#endif
#endif
