/* Transposed convolution. A task owns a box of the output. For each tap it multiplies the weights
 * by just the inputs that the tap carries into the box, and adds the products where they land.
 * No zero is stuffed in, so none is multiplied, by an infinity or otherwise. */
#ifndef OF_CONVOLUTION_TRANSPOSED_H
#define OF_CONVOLUTION_TRANSPOSED_H

#include "convolution_shape.h"

enum {
    CONV_BOX_CHANNELS = 48,
    CONV_BOX_POSITIONS = 1024,
    CONV_BOX_DEPTH = 176,
    CONV_BOX_TAPS = 16,
    CONV_BOX_ROWS = 2 * GEMM_ROWS /* channels whose products are scattered together */
};

typedef struct {
    const conv_shape *shape;
    int64_t channels, height, width, depth; /* of a box, and of a block of input channels */
    int64_t channel_parts, y_parts, x_parts, boxes, threads, tasks;
    int64_t taps;                           /* whose weights are packed together */
    int64_t weights_at, panels_at, products_at, spare_at, per_worker;
    gemm_source input;
    gemm_left weights;
    of_real *scratch;
} conv_transposed;

GEMM_OUTLINE void conv_plan_transposed(conv_transposed *job, const conv_shape *shape, int threads) {
    *job = (conv_transposed){.shape = shape};
    job->channels = of_min(shape->outputs, CONV_BOX_CHANNELS);
    job->width = of_min(shape->x.out, CONV_BOX_POSITIONS);
    job->height = of_min(shape->y.out, CONV_BOX_POSITIONS / job->width);
    job->depth = of_ceil_div(shape->inputs, of_ceil_div(shape->inputs, CONV_BOX_DEPTH));
    job->taps = of_min(shape->y.taps * shape->x.taps, CONV_BOX_TAPS);
    job->channel_parts = of_ceil_div(shape->outputs, job->channels);
    job->y_parts = of_ceil_div(shape->y.out, job->height);
    job->x_parts = of_ceil_div(shape->x.out, job->width);
    job->boxes = shape->images * shape->groups * job->channel_parts * shape->z.out * job->y_parts *
                 job->x_parts;
    job->threads = gemm_useful_threads(threads, (double)of_numel(shape->out) * (double)shape->taps *
                                                    (double)(shape->inputs + OF_LANES));
    job->tasks = of_min(job->boxes, 32 * job->threads);
    const int64_t positions = job->height * job->width;
    job->weights_at = gemm_aligned(job->channels * positions + 1); /* a gap may follow the last */
    job->panels_at = job->weights_at + gemm_aligned(job->channels * job->taps * job->depth);
    job->products_at = job->panels_at + gemm_aligned(job->depth * (positions + GEMM_COLUMNS));
    job->spare_at = job->products_at + gemm_aligned(CONV_BOX_ROWS * positions);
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

#define CONV_SPREAD_LOW(lane) ((lane) / 2 + (lane) % 2 * OF_LANES)
#define CONV_SPREAD_HIGH(lane) (CONV_SPREAD_LOW(lane) + OF_LANES / 2)

/* Adds scaled rows, `pitch` apart, where they land in one channel of the box. */
GEMM_OUTLINE void conv_scatter(const conv_shape *shape, const conv_box *box, conv_reach y,
                               conv_reach x, of_real *sums, const of_real *rows, int64_t pitch,
                               of_real scale) {
    const int64_t step = shape->x.stride;
    for (int64_t i = 0; i < y.count; i++) {
        const of_real *from = rows + i * pitch;
        of_real *to = sums + (y.landing + i * shape->y.stride) * box->x.count + x.landing;
        int64_t j = 0;
        for (; step == 1 && j + OF_LANES <= x.count; j += OF_LANES)
            v_store(to + j, v_fma(v_load(from + j), v_splat(scale), v_load(to + j)));
#if GEMM_TUNED_FLOAT32
        /* Adding -0 changes nothing in the lanes between. */
        for (; step == 2 && j + OF_LANES <= x.count; j += OF_LANES) {
            const of_vec terms = v_load(from + j) * scale, gaps = v_splat(-0.0f);
            of_real *low = to + 2 * j, *high = low + OF_LANES;
            v_store(low, v_load(low) +
                             GEMM_SHUFFLE(of_mask, terms, gaps, GEMM_EACH_LANE(CONV_SPREAD_LOW)));
            v_store(high, v_load(high) +
                              GEMM_SHUFFLE(of_mask, terms, gaps, GEMM_EACH_LANE(CONV_SPREAD_HIGH)));
        }
#endif
        for (; j < x.count; j++) to[j * step] = gemm_add(to[j * step], gemm_mul(from[j], scale));
    }
}

/* Packs weights as [channels, taps, depth]. In the tensor the depth is the slowest dim. */
static void conv_pack_weights(const conv_transposed *job, const conv_box *box, gemm_span taps,
                              gemm_span depth, of_real *to) {
    const conv_shape *shape = job->shape;
    const int64_t count = box->channels.count * taps.count;
    const int64_t run = taps.count == shape->taps ? count : taps.count;
    of_real row[CONV_BOX_CHANNELS * CONV_BOX_TAPS];
    for (int64_t k = 0; k < depth.count; k++) {
        const int64_t input = box->group * shape->inputs + depth.first + k;
        for (int64_t c = 0; c * run < count; c++)
            gemm_pack_row(row + c * run, &job->weights, input * job->weights.row_stride,
                          (gemm_span){(box->channels.first + c) * shape->taps + taps.first, run});
        for (int64_t i = 0; i < count; i++) to[i * depth.count + k] = row[i];
    }
}

/* `input` is the offset of a slice in the first of `depth` channels. */
static void conv_add_tap(const conv_transposed *job, const conv_box *box, int64_t tap,
                         int64_t input, const gemm_left *weights, int64_t depth, of_real *sums) {
    const conv_shape *shape = job->shape;
    const conv_reach y = conv_reach_of(&shape->y, tap / shape->x.taps, box->y);
    const conv_reach x = conv_reach_of(&shape->x, tap % shape->x.taps, box->x);
    const int64_t area = box->y.count * box->x.count;
    if (!y.count || !x.count) return;
    input += y.first * shape->y.input_stride + x.first * shape->x.input_stride;
    if (depth == 1 && job->input.dtype == OF_COMPUTE && shape->x.input_stride == 1) {
        /* With nothing to sum over, the products are the input, scaled. */
        for (int64_t c = 0; c < box->channels.count; c++)
            conv_scatter(shape, box, y, x, sums + c * area, gemm_reals(&job->input) + input,
                         shape->y.input_stride,
                         gemm_reals(&weights->source)[c * weights->row_stride]);
        return;
    }
    of_real *products = sums + job->products_at;
    gemm_block block = {
        .left = weights,
        .depth = {0, depth},
        .panels = sums + job->panels_at,
        .columns = y.count * x.count,
        .spare = sums + job->spare_at,
    };
    const gemm_runs runs = {&job->input, shape->x.input_stride, depth, shape->input->strides[1],
                            GEMM_COLUMNS, depth};
    for (int64_t i = 0; i < y.count; i++)
        gemm_pack_runs(&runs, block.panels, (gemm_span){i * x.count, x.count},
                       (gemm_range){0, x.count}, input + i * shape->y.input_stride);
    for (int64_t row = 0; row < box->channels.count; row += CONV_BOX_ROWS) {
        block.rows = of_min(CONV_BOX_ROWS, box->channels.count - row);
        block.left_offset = row * weights->row_stride;
        gemm_run_block(&block, (gemm_target){products, block.columns, false});
        for (int64_t r = 0; r < block.rows; r++)
            conv_scatter(shape, box, y, x, sums + (row + r) * area, products + r * block.columns,
                         x.count, 1);
    }
}

/* Adds the slice of the input, if any, that one tap in z carries into the box. */
static void conv_add_slice(const conv_transposed *job, const conv_box *box, int64_t z_tap,
                           of_real *sums) {
    const conv_shape *shape = job->shape;
    const conv_reach z = conv_reach_of(&shape->z, z_tap, (gemm_span){box->z, 1});
    const int64_t *strides = shape->input->strides, taps = shape->y.taps * shape->x.taps;
    const int64_t slice = box->image * strides[0] + z.first * shape->z.input_stride;
    of_real *packed = sums + job->weights_at;
    for (int64_t k = 0; z.count && k < shape->inputs; k += job->depth) {
        const int64_t depth = of_min(job->depth, shape->inputs - k);
        const int64_t input = slice + (box->group * shape->inputs + k) * strides[1];
        for (int64_t first = 0; first < taps; first += job->taps) {
            const int64_t count = of_min(job->taps, taps - first);
            gemm_left weights = {{NULL, OF_COMPUTE, 0, 0}, count * depth, 1, {depth}, {1}};
            conv_pack_weights(job, box, (gemm_span){z_tap * taps + first, count},
                              (gemm_span){k, depth}, packed);
            for (int64_t i = 0; i < count; i++) {
                weights.source.data = (const char *)(packed + i * depth);
                conv_add_tap(job, box, first + i, input, &weights, depth, sums);
            }
        }
    }
}

static void conv_run_box(const conv_transposed *job, const conv_box *box, of_real *sums) {
    const conv_shape *shape = job->shape;
    const of_tensor *bias = shape->bias;
    const int64_t area = box->y.count * box->x.count;
    const int64_t first = box->group * shape->outputs + box->channels.first;
    if (!bias) gemm_clear(sums, box->channels.count * area);
    for (int64_t c = 0; bias && c < box->channels.count; c++)
        of_convert(sums + c * area, OF_COMPUTE, 1, of_address(bias, (first + c) * bias->strides[0]),
                   bias->dtype, 0, area);
    for (int64_t tap = 0; tap < shape->z.taps; tap++) conv_add_slice(job, box, tap, sums);
    /* A box has whole rows or a single one, so each channel's part is contiguous. */
    const int64_t corner = (box->image * shape->out->shape[1] + first) * shape->positions +
                           (box->z * shape->y.out + box->y.first) * shape->x.out + box->x.first;
    for (int64_t c = 0; c < box->channels.count; c++)
        gemm_write(shape->out, corner + c * shape->positions, sums + c * area, area);
}

static void conv_transposed_task(void *closure, int64_t task, int worker) {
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
