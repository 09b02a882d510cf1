/* The weights' gradient as a product: `out` [outputs, images x positions] times the windows of
 * `input` [images x positions, inputs x taps]. The shape describes a plain convolution whose
 * `weight` is the result; a transposed one has its two sides exchanged. */
#ifndef OF_CONVOLUTION_BACKWARD_WEIGHT_H
#define OF_CONVOLUTION_BACKWARD_WEIGHT_H

#include "convolution_forward.h"
#include "pieces.h"
#include "shares.h"

enum { CONV_DOTS_TOGETHER = 32 };

/* A tensor as a matrix, with one row for each channel. */
GEMM_OUTLINE gemm_left conv_channel_rows(const of_tensor *t) {
    gemm_left rows = gemm_left_of(t, t->strides[1], t->shape[0], t->strides[0]);
    for (int64_t d = 2; d < t->rank; d++) gemm_extend_depth(&rows, t->shape[d], t->strides[d]);
    return rows;
}

OF_INLINE void conv_copy_run(of_real *to, const of_tensor *input, int64_t offset, int64_t stride,
                             int64_t count) {
    if (input->dtype != OF_COMPUTE) {
        of_read(to, OF_COMPUTE, OF_COMPUTE, input, offset, stride, count);
        return;
    }
    const of_real *from = (const of_real *)input->data + offset;
    if (stride == 1) {
        gemm_copy(to, from, count);
        return;
    }
    int64_t i = 0;
#if GEMM_TUNED_FLOAT32
    /* A load takes in the element after its last, so the run's last is left to the next loop. */
    for (; stride == 2 && count > OF_LANES && i < count - 1; i = of_min(i + OF_LANES, count - 1)) {
        const int64_t at = of_min(i, count - 1 - OF_LANES);
        v_store(to + at, gemm_load_every_other(from + 2 * at));
    }
#endif
    for (; i < count; i++) to[i] = from[i * stride];
}

/* What one weight, number `column` of its row, meets in a span of the windows of all images. */
GEMM_OUTLINE void conv_read_column(of_real *to, const conv_shape *shape, int64_t offset,
                                   int64_t column, gemm_span windows) {
    const conv_axis *z = &shape->z, *y = &shape->y, *x = &shape->x;
    const int64_t *strides = shape->input->strides;
    const conv_point tap = conv_unravel(column % shape->taps, y->taps, x->taps);
    const conv_point start = {conv_tap_start(z, tap.z), conv_tap_start(y, tap.y),
                              conv_tap_start(x, tap.x)};
    const gemm_range across = conv_inside(start.x, x->stride, x->out, x->in);
    conv_point at = conv_unravel(windows.first % shape->positions, y->out, x->out);
    int64_t image = windows.first / shape->positions;
    offset += column / shape->taps * strides[1];
    const gemm_range down = conv_inside(start.y, y->stride, y->out, y->in);
    const int64_t step = conv_window_stride(x), row_step = conv_window_stride(y);
    /* If rows are as far apart as in the output, they are copied as one and then cut apart. */
    const bool joined = row_step == x->out * step;
    gemm_clear(to, windows.count);
    for (int64_t done = 0, count; done < windows.count; done += count) {
        const int64_t in_z = start.z + at.z * z->stride, first = at.y * x->out + at.x;
        count = of_min(y->out * x->out - first, windows.count - done);
        if (in_z >= 0 && in_z < z->in && across.low < across.high && down.low < down.high) {
            const int64_t corner = offset + image * strides[0] + in_z * z->input_stride +
                                   (start.y + down.low * y->stride) * y->input_stride +
                                   (start.x + across.low * x->stride) * x->input_stride;
            const int64_t top = of_max(at.y, down.low), end = first + count;
            const int64_t bottom = of_min((end - 1) / x->out + 1, down.high);
            const int64_t rows = joined ? bottom - top : 1;
            for (int64_t row = top; row < bottom; row += rows) {
                const int64_t left = row * x->out + across.low, low = of_max(left, first);
                const int64_t high = of_min((row + rows - 1) * x->out + across.high, end);
                if (low < high)
                    conv_copy_run(to + (done + low - first), shape->input,
                                  corner + (row - down.low) * row_step + (low - left) * step, step,
                                  high - low);
            }
            for (int64_t gap = across.high; joined && gap < x->out + across.low; gap++)
                for (int64_t i = (top - 1) * x->out + gap; i < end; i += x->out)
                    if (i >= first) to[done + i - first] = 0;
        }
        at = (conv_point){at.z + 1, 0, 0};
        if (at.z == z->out) at.z = 0, image++;
    }
}

static void conv_unfold_columns(const gemm_job *job, of_real *panels, int64_t offset,
                                gemm_span depth, gemm_span columns) {
    of_real read[OF_LANES * GEMM_MAX_DEPTH];
    for (int64_t done = 0; done < columns.count; done += OF_LANES) {
        const int64_t count = of_min(OF_LANES, columns.count - done);
        const gemm_source source = {(const char *)read, OF_COMPUTE, 0, OF_LANES * depth.count - 1};
        for (int64_t j = 0; j < count; j++)
            conv_read_column(read + j * depth.count, job->unfold_state, offset,
                             columns.first + done + j, depth);
        gemm_clear(read + count * depth.count, (OF_LANES - count) * depth.count);
        gemm_pack_matrix(gemm_column(panels, depth.count, done), &source, 0, 1, depth.count,
                         depth.count, OF_LANES);
    }
}

/* With one output in a group, as in a depthwise convolution, packing would not pay. */
static void conv_weight_dots(const void *closure, int64_t first, int64_t end, int worker) {
    (void)worker;
    const conv_shape *shape = closure;
    const gemm_left rows = conv_channel_rows(shape->out);
    const int64_t length = shape->images * shape->positions, width = shape->inputs * shape->taps;
    const int64_t parts = of_ceil_div(width, CONV_DOTS_TOGETHER);
    of_real left[PIECE], right[PIECE];
    for (int64_t part = first; part < end; part++) {
        const int64_t group = part / parts, column = part % parts * CONV_DOTS_TOGETHER;
        const int64_t columns = of_min(CONV_DOTS_TOGETHER, width - column);
        piece_total totals[CONV_DOTS_TOGETHER] = {0};
        for (int64_t done = 0; done < length; done += PIECE) {
            const gemm_span windows = {done, of_min(PIECE, length - done)};
            gemm_clear(left + windows.count, -windows.count & (4 * OF_LANES - 1));
            gemm_clear(right + windows.count, -windows.count & (4 * OF_LANES - 1));
            gemm_pack_row(left, &rows, group * rows.row_stride, windows);
            for (int64_t j = 0; j < columns; j++) {
                conv_read_column(right, shape, group * shape->inputs * shape->input->strides[1],
                                 column + j, windows);
                of_vec sums[4] = {v_splat(0), v_splat(0), v_splat(0), v_splat(0)};
                for (int64_t i = 0; i < windows.count; i += 4 * OF_LANES) {
                    GEMM_UNROLL for (int v = 0; v < 4; v++) sums[v] = gemm_fma(
                        v_load(left + i + v * OF_LANES), v_load(right + i + v * OF_LANES), sums[v]);
                }
                const of_vec sum = v_add(v_add(sums[0], sums[1]), v_add(sums[2], sums[3]));
                totals[j] = piece_add(totals[j], gemm_sum_lanes(sum));
            }
        }
        for (int64_t j = 0; j < columns; j++) left[j] = (of_real)totals[j];
        gemm_write(shape->weight, group * width + column, left, columns);
    }
}

static inline gemm_plan conv_plan_weight(const conv_shape *shape, int threads) {
    return gemm_plan_blocks(threads, shape->weight->dtype, shape->groups, shape->outputs,
                            shape->inputs * shape->taps, shape->images * shape->positions,
                            GEMM_UNFOLDED, GEMM_AS_REALS);
}

static int64_t conv_weight_scratch(int threads, const conv_shape *shape) {
    if (shape->outputs == 1) return 0;
    const gemm_plan plan = conv_plan_weight(shape, threads);
    return gemm_scratch_bytes(threads, plan.grid.threads, plan.per_worker);
}

static void conv_run_weight(const of_context *context, const conv_shape *shape) {
    if (shape->outputs == 1) {
        const int64_t parts = of_ceil_div(shape->inputs * shape->taps, CONV_DOTS_TOGETHER);
        const int64_t length = shape->images * shape->positions;
        of_share(context, shape->groups * parts,
                 (double)length * (double)of_min(shape->taps, CONV_DOTS_TOGETHER), conv_weight_dots,
                 shape);
        return;
    }
    gemm_job job = {
        .plan = conv_plan_weight(shape, context->threads),
        .c = shape->weight,
        .groups = shape->groups,
        .left = conv_channel_rows(shape->out),
        .left_group_stride = shape->outputs * shape->out->strides[1],
        .right_group_stride = shape->inputs * shape->input->strides[1],
        .unfold = conv_unfold_columns,
        .unfold_state = shape,
    };
    gemm_run_job(context, &job);
}

#endif
