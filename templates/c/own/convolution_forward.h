/* Convolution as a product: weights [outputs, inputs x taps] times windows [inputs x taps,
 * positions]. The windows exist one packed block at a time, and the tiles add the bias. */
#ifndef OF_CONVOLUTION_FORWARD_H
#define OF_CONVOLUTION_FORWARD_H

#include "convolution_stem.h"

static inline gemm_range conv_clip(gemm_range range, int64_t first, int64_t count) {
    return (gemm_range){of_min(of_max(range.low - first, 0), count),
                        of_min(of_max(range.high - first, 0), count)};
}

/* Row `channel * taps + tap` holds that tap of every window. The channels of a tap share their
 * edges, so they are the inner loop. */
GEMM_OUTLINE void conv_unfold_taps(const gemm_job *job, of_real *panels, int64_t offset,
                                   gemm_span depth, gemm_span columns) {
    const conv_shape *shape = job->unfold_state;
    const conv_axis *z = &shape->z, *y = &shape->y, *x = &shape->x;
    const int64_t taps = shape->taps, channel_stride = job->right_row_stride;
    const conv_point corner = conv_unravel(columns.first, y->out, x->out);
    gemm_runs runs = {&job->right,
                      conv_window_stride(x),
                      0,
                      channel_stride,
                      of_min(taps, depth.count) * GEMM_COLUMNS,
                      depth.count};
    for (int64_t row = 0; row < of_min(taps, depth.count); row++) {
        const int64_t channel = offset + (depth.first + row) / taps * channel_stride;
        const conv_point tap = conv_unravel((depth.first + row) % taps, y->taps, x->taps);
        const conv_point start = {conv_tap_start(z, tap.z), conv_tap_start(y, tap.y),
                                  conv_tap_start(x, tap.x)};
        const gemm_range across = conv_inside(start.x, x->stride, x->out, x->in);
        conv_point at = corner;
        runs.repeats = of_ceil_div(depth.count - row, taps);
        for (int64_t done = 0, count; done < columns.count; done += count) {
            const int64_t in_z = start.z + at.z * z->stride, in_y = start.y + at.y * y->stride;
            count = of_min(x->out - at.x, columns.count - done);
            gemm_range inside = conv_clip(across, at.x, count);
            int64_t from = 0;
            if (in_z < 0 || in_z >= z->in || in_y < 0 || in_y >= y->in) inside.high = inside.low;
            if (inside.low < inside.high)
                from = channel + in_z * z->input_stride + in_y * y->input_stride +
                       (start.x + (at.x + inside.low) * x->stride) * x->input_stride;
            gemm_pack_runs(&runs, panels + row * GEMM_COLUMNS, (gemm_span){done, count}, inside,
                           from);
            at.x = 0;
            if (++at.y == y->out) at = (conv_point){at.z + 1, 0, 0};
        }
    }
}

static void conv_unfold(const gemm_job *job, of_real *panels, int64_t offset, gemm_span depth,
                        gemm_span columns) {
    int64_t done = 0;
#if GEMM_TUNED_FLOAT32
    const gemm_range stem =
        conv_clip(stem_positions(job->unfold_state), columns.first, columns.count);
    const int64_t low = of_ceil_div(stem.low, GEMM_COLUMNS) * GEMM_COLUMNS;
    const int64_t high = stem.high - stem.high % GEMM_COLUMNS;
    if (depth.count == job->plan.k && low < high) {
        if (low) conv_unfold_taps(job, panels, offset, depth, (gemm_span){columns.first, low});
        stem_unfold(job->unfold_state, panels + low * depth.count, gemm_reals(&job->right) + offset,
                    (gemm_span){columns.first + low, high - low});
        done = high;
    }
#endif
    if (done < columns.count)
        conv_unfold_taps(job, panels + done * depth.count, offset, depth,
                         (gemm_span){columns.first + done, columns.count - done});
}

/* Whether the input is already the matrix of windows. */
static inline bool conv_is_pointwise(const conv_shape *shape) {
    const conv_axis *z = &shape->z, *y = &shape->y, *x = &shape->x;
    return shape->taps == 1 && !(z->padding | y->padding | x->padding) &&
           (z->stride | y->stride | x->stride) == 1 && y->in == y->out && x->in == x->out &&
           (y->out == 1 || y->input_stride == x->in * x->input_stride) &&
           (z->out == 1 || z->input_stride == y->in * x->in * x->input_stride);
}

static inline gemm_plan conv_plan_forward(const conv_shape *shape, int threads) {
    const of_dtype dtype = shape->input->dtype;
    return gemm_plan_blocks(threads, shape->out->dtype, shape->images * shape->groups,
                            shape->outputs, shape->positions, shape->inputs * shape->taps,
                            conv_is_pointwise(shape) ? gemm_origin_of(dtype, shape->x.input_stride)
                                                     : GEMM_UNFOLDED,
                            gemm_format_of(shape->weight->dtype, dtype));
}

static void conv_run_forward(const of_context *context, const conv_shape *shape) {
    const of_tensor *input = shape->input, *weight = shape->weight;
    gemm_job job = {
        .plan = conv_plan_forward(shape, context->threads),
        .c = shape->out,
        .bias = shape->bias,
        .groups = shape->groups,
        .left = conv_weight_rows(shape),
        .left_group_stride = shape->outputs * weight->strides[0],
        .right = gemm_source_of(input),
        .right_image_stride = input->strides[0],
        .right_group_stride = shape->inputs * input->strides[1],
        .right_row_stride = input->strides[1],
        .right_column_stride = shape->x.input_stride,
        .unfold = conv_is_pointwise(shape) ? NULL : conv_unfold,
        .unfold_state = shape,
    };
    gemm_run_job(context, &job);
}

#endif
