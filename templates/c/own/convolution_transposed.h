/* Transposed convolution. A task owns a box of the output. It multiplies the inputs that reach the
 * box by the weights of each channel and tap, and adds the products where they land.
 * No zero is stuffed in, so none is multiplied, by an infinity or otherwise. */
#ifndef OF_CONVOLUTION_TRANSPOSED_H
#define OF_CONVOLUTION_TRANSPOSED_H

#include "convolution_shape.h"

enum {
    CONV_BOX_INPUTS = 512,   /* that one tap carries into a box */
    CONV_BOX_OUTPUTS = 4096, /* in each of its channels */
    CONV_BOX_SUMS = 32768,
    CONV_BOX_DEPTH = 256,
    CONV_BOX_TAPS = 64,
    CONV_BOX_ROWS = 8 * GEMM_ROWS /* pairs of a channel and a tap that are multiplied together */
};

typedef struct {
    const conv_shape *shape;
    int64_t depth; /* of a block of input channels */
    int64_t channel_parts, y_parts, x_parts, boxes, threads, tasks;
    int64_t taps; /* that share one packing of the input: all those in y and x, or one */
    int64_t weights_at, panels_at, products_at, spare_at, per_worker;
    gemm_source input;
    gemm_left weights;
    of_real *scratch;
} conv_transposed;

/* At most how many inputs `taps` neighbouring taps carry into `outputs` neighbouring outputs. */
static inline int64_t conv_inputs_needed(const conv_axis *axis, int64_t taps, int64_t outputs) {
    const double span = (double)(taps - 1) * (double)axis->dilation + (double)(outputs - 1);
    const double inputs = span / (double)axis->stride + 1.001;
    return inputs < (double)axis->in ? (int64_t)inputs : axis->in;
}

GEMM_SETUP void conv_plan_transposed(conv_transposed *job, const conv_shape *shape, int threads) {
    const conv_axis *y = &shape->y, *x = &shape->x;
    *job = (conv_transposed){.shape = shape, .taps = y->taps * x->taps};
    job->depth = of_ceil_div(shape->inputs, of_ceil_div(shape->inputs, CONV_BOX_DEPTH));
    const int64_t inputs = of_min(CONV_BOX_INPUTS, GEMM_BLOCK_BYTES / OF_REAL_BYTES / job->depth);
    /* A box of few rows would spend most of its work on the inputs around it. */
    const int64_t across = (y->taps > y->stride ? 64 : inputs) * of_min(x->stride, 8);
    job->x_parts = of_ceil_div(x->out, across);
    const int64_t width = of_ceil_div(x->out, job->x_parts);
    const int64_t rows = of_max(1, inputs / conv_inputs_needed(x, 1, width)) * of_min(y->stride, 8);
    job->y_parts = of_ceil_div(y->out, of_min(rows, CONV_BOX_OUTPUTS / width));
    const int64_t height = of_ceil_div(y->out, job->y_parts), area = height * width;
    const int64_t one_tap = conv_inputs_needed(y, 1, height) * conv_inputs_needed(x, 1, width);
    int64_t columns =
        conv_inputs_needed(y, y->taps, height) * conv_inputs_needed(x, x->taps, width);
    if (job->taps > CONV_BOX_TAPS || columns > 2 * one_tap + 16) job->taps = 1, columns = one_tap;

    job->threads =
        gemm_useful_threads(threads, (double)of_numel(shape->input) * (double)shape->taps *
                                         (double)(shape->outputs + OF_LANES));
    const int64_t places =
        shape->images * shape->groups * shape->z.out * job->y_parts * job->x_parts;
    /* Channels come in twelves if they can, so that the rows fill whole tiles. */
    const int64_t most = of_max(CONV_BOX_SUMS / area / 12, 1) * 12;
    job->channel_parts = of_ceil_div(shape->outputs, of_min(most, 96));
    while (places * job->channel_parts % job->threads &&
           places * job->channel_parts < 4 * job->threads &&
           job->channel_parts < shape->outputs / 2)
        job->channel_parts++;
    job->boxes = places * job->channel_parts;
    job->tasks = of_min(job->boxes, job->threads == 1 ? 1 : 32 * job->threads);
    const int64_t channels = of_ceil_div(shape->outputs, job->channel_parts);
    const int64_t together = of_min(CONV_BOX_ROWS, channels * job->taps);
    /* The last vector of a row may pass its end. */
    job->weights_at = gemm_aligned(channels * area + 2 * OF_LANES);
    job->panels_at = job->weights_at + gemm_aligned(together * job->depth);
    job->products_at = job->panels_at + gemm_aligned(job->depth * (columns + 2 * GEMM_COLUMNS));
    job->spare_at = job->products_at + gemm_aligned(together * (columns + 2 * OF_LANES));
    job->per_worker = job->spare_at + gemm_spare_count(job->depth);
}

typedef struct {
    int64_t image, group, z;
    gemm_span channels, y, x;
} conv_box;

/* The inputs that a tap carries into a span of the output, and where in it the first lands. */
typedef struct {
    int64_t first, count, landing;
} conv_reach;

static conv_reach conv_reach_of(const conv_axis *axis, int64_t tap, gemm_span out) {
    const int64_t start = conv_tap_start(axis, tap) - out.first;
    const gemm_range inside = conv_inside(start, axis->stride, axis->in, out.count);
    if (inside.low == inside.high) return (conv_reach){0, 0, 0};
    return (conv_reach){inside.low, inside.high - inside.low, start + inside.low * axis->stride};
}

/* Adds scaled rows, `pitch` apart, where they land in one channel of the box. */
GEMM_OUTLINE void conv_scatter(const conv_shape *shape, const conv_box *box, conv_reach y,
                               conv_reach x, of_real *sums, const of_real *from, int64_t pitch,
                               of_real scale) {
    const int64_t step = shape->x.stride, down = y.count > 1 ? shape->y.stride * box->x.count : 0;
    sums += y.landing * box->x.count + x.landing;
#if GEMM_TUNED_FLOAT32
    /* Adding -0 changes nothing in the lanes between, or past the end. */
    if (step <= 2) {
        const of_vec gaps = v_splat(-0.0f);
        for (int64_t j = 0; j < x.count; j += OF_LANES) {
            const of_mask inside = gemm_lane_mask(0, of_min(x.count - j, OF_LANES));
            for (int64_t i = 0; i < y.count; i++) {
                const of_vec terms = v_select(inside, v_load(from + i * pitch + j) * scale, gaps);
                of_real *low = sums + i * down + j * step, *high = low + OF_LANES;
                if (step == 1) {
                    v_store(low, v_load(low) + terms);
                    continue;
                }
                v_store(low, v_load(low) + GEMM_MIX(terms, gaps, GEMM_FIRST_HALVES));
                v_store(high, v_load(high) + GEMM_MIX(terms, gaps, GEMM_SECOND_HALVES));
            }
        }
        return;
    }
#endif
    for (int64_t i = 0; i < y.count; i++) {
        of_real *to = sums + i * down;
        for (int64_t j = 0; j < x.count; j++)
            to[j * step] = gemm_add(to[j * step], gemm_mul(from[i * pitch + j], scale));
    }
}

/* Row `channel * taps.count + tap` of a box's weights. In the tensor the depth is the slowest dim.
 */
GEMM_SETUP void conv_pack_weights(const conv_transposed *job, const conv_box *box, gemm_span taps,
                                  gemm_span rows, gemm_span depth, of_real *to) {
    const conv_shape *shape = job->shape;
    const gemm_left *weights = &job->weights;
    const gemm_left columns = {weights->source, 1, 1, {shape->inputs}, {weights->row_stride}};
    const int64_t group = box->group * shape->inputs * weights->row_stride;
    const int64_t run = taps.count == shape->taps && gemm_is_in_place(weights) ? rows.count : 1;
    for (int64_t r = 0; r < rows.count; r += run) {
        const int64_t row = rows.first + r, channel = box->channels.first + row / taps.count;
        const int64_t index = channel * shape->taps + taps.first + row % taps.count;
        gemm_pack_left(to + r * depth.count, depth.count, &columns,
                       group + gemm_depth_offset(weights, index), run, depth);
    }
}

static inline void conv_widen(gemm_range *hull, conv_reach reach) {
    *hull =
        (gemm_range){of_min(hull->low, reach.first), of_max(hull->high, reach.first + reach.count)};
}

/* `input` is the offset of a slice in the first channel of `depth`. */
static void conv_add_taps(const conv_transposed *job, const conv_box *box, gemm_span taps,
                          int64_t input, gemm_span depth, of_real *sums) {
    const conv_shape *shape = job->shape;
    conv_reach ys[CONV_BOX_TAPS], xs[CONV_BOX_TAPS];
    gemm_range y = {INT64_MAX, 0}, x = y;
    for (int64_t i = 0; i < taps.count; i++) {
        const conv_point tap = conv_unravel(taps.first + i, shape->y.taps, shape->x.taps);
        ys[i] = conv_reach_of(&shape->y, tap.y, box->y);
        xs[i] = conv_reach_of(&shape->x, tap.x, box->x);
        if (!xs[i].count) ys[i].count = 0;
        if (ys[i].count) conv_widen(&y, ys[i]), conv_widen(&x, xs[i]);
    }
    if (!y.high) return;
    const int64_t width = x.high - x.low, columns = (y.high - y.low) * width;
    const int64_t rows = box->channels.count * taps.count, area = box->y.count * box->x.count;
    of_real *packed = sums + job->weights_at, *products = sums + job->products_at;
    const gemm_left weights = {
        {(const char *)packed, OF_COMPUTE, 0, 0}, depth.count, 1, {depth.count}, {1}};
    gemm_block block = {
        .left = &weights,
        .depth = {0, depth.count},
        .panels = sums + job->panels_at,
        .columns = of_ceil_div(columns, OF_LANES) * OF_LANES,
        .spare = sums + job->spare_at,
    };
    const gemm_runs runs = {&job->input,  shape->x.input_stride,
                            depth.count,  shape->input->strides[1],
                            GEMM_COLUMNS, depth.count};
    const int64_t run = shape->y.input_stride == width * shape->x.input_stride ? columns : width;
    input += y.low * shape->y.input_stride + x.low * shape->x.input_stride;
    for (int64_t i = 0; i * run < columns; i++)
        gemm_pack_runs(&runs, block.panels, (gemm_span){i * run, run}, (gemm_range){0, run},
                       input + i * shape->y.input_stride);
    /* With nothing to sum over, the products are the input, scaled. */
    const bool scales = depth.count == 1;
    for (int64_t row = 0, channel = 0, tap = 0; row < rows; row += CONV_BOX_ROWS) {
        block.rows = of_min(CONV_BOX_ROWS, rows - row);
        conv_pack_weights(job, box, taps, (gemm_span){row, block.rows}, depth, packed);
        if (!scales) gemm_run_block(&block, (gemm_target){products, block.columns, false});
        for (int64_t r = 0; r < block.rows; r++) {
            const of_real *from = scales ? block.panels : products + r * block.columns;
            if (ys[tap].count)
                conv_scatter(shape, box, ys[tap], xs[tap], sums + channel * area,
                             from + (ys[tap].first - y.low) * width + (xs[tap].first - x.low),
                             width, scales ? packed[r] : 1);
            if (++tap == taps.count) tap = 0, channel++;
        }
    }
}

/* Adds the slice of the input, if any, that one tap in z carries into the box. */
GEMM_SETUP void conv_add_slice(const conv_transposed *job, const conv_box *box, int64_t z_tap,
                               of_real *sums) {
    const conv_shape *shape = job->shape;
    const conv_reach z = conv_reach_of(&shape->z, z_tap, (gemm_span){box->z, 1});
    const int64_t *strides = shape->input->strides, taps = shape->y.taps * shape->x.taps;
    const int64_t slice = box->image * strides[0] + z.first * shape->z.input_stride;
    for (int64_t k = 0; z.count && k < shape->inputs; k += job->depth)
        for (int64_t first = 0; first < taps; first += job->taps)
            conv_add_taps(job, box, (gemm_span){z_tap * taps + first, job->taps},
                          slice + (box->group * shape->inputs + k) * strides[1],
                          (gemm_span){k, of_min(job->depth, shape->inputs - k)}, sums);
}

GEMM_SETUP void conv_run_box(const conv_transposed *job, const conv_box *box, of_real *sums) {
    const conv_shape *shape = job->shape;
    const of_tensor *bias = shape->bias;
    const int64_t area = box->y.count * box->x.count;
    const int64_t first = box->group * shape->outputs + box->channels.first;
    gemm_clear(sums, box->channels.count * area);
    for (int64_t tap = 0; tap < shape->z.taps; tap++) conv_add_slice(job, box, tap, sums);
    for (int64_t c = 0; bias && c < box->channels.count; c++) {
        of_real value, *plane = sums + c * area;
        int64_t i = 0;
        gemm_read_bias(&value, bias, first + c, 1);
        for (; i + OF_LANES <= area; i += OF_LANES)
            v_store(plane + i, v_add(v_load(plane + i), v_splat(value)));
        for (; i < area; i++) plane[i] = gemm_add(plane[i], value);
    }
    const int64_t corner = (box->image * shape->out->shape[1] + first) * shape->positions +
                           (box->z * shape->y.out + box->y.first) * shape->x.out + box->x.first;
    const int64_t run = box->x.count == shape->x.out ? area : box->x.count;
    for (int64_t c = 0; c < box->channels.count; c++)
        for (int64_t i = 0; i * run < area; i++)
            gemm_write(shape->out, corner + c * shape->positions + i * shape->x.out,
                       sums + c * area + i * run, run);
}

GEMM_SETUP void conv_transposed_task(void *closure, int64_t task, int worker) {
    const conv_transposed *job = closure;
    const conv_shape *shape = job->shape;
    const gemm_span boxes = gemm_share(job->boxes, 1, job->tasks, task);
    for (int64_t i = boxes.first; i < boxes.first + boxes.count; i++) {
        const conv_point inner = conv_unravel(i, job->y_parts, job->x_parts);
        const conv_point outer = conv_unravel(inner.z, job->channel_parts, shape->z.out);
        const conv_box box = {outer.z / shape->groups,
                              outer.z % shape->groups,
                              outer.x,
                              gemm_share(shape->outputs, 1, job->channel_parts, outer.y),
                              gemm_share(shape->y.out, 1, job->y_parts, inner.y),
                              gemm_share(shape->x.out, 1, job->x_parts, inner.x)};
        conv_run_box(job, &box, job->scratch + worker * job->per_worker);
    }
}

static void conv_run_transposed(const of_context *context, const conv_shape *shape) {
    conv_transposed job;
    conv_plan_transposed(&job, shape, context->threads);
    job.input = gemm_source_of(shape->input);
    job.weights = conv_weight_rows(shape);
    job.scratch = context->scratch;
    gemm_dispatch(context, job.threads, conv_transposed_task, &job, job.tasks);
}

#endif
