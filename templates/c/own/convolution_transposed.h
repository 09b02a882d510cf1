/* Transposed convolution. A task owns a box of the output. For each tap it multiplies the weights
 * by just the inputs that the tap carries into the box, and adds the products where they land.
 * No zero is stuffed in, so none is multiplied, by an infinity or otherwise. */
#ifndef OF_CONVOLUTION_TRANSPOSED_H
#define OF_CONVOLUTION_TRANSPOSED_H

#include "convolution_shape.h"

enum {
    CONV_BOX_CHANNELS = 48,
    CONV_BOX_POSITIONS = 1024,
    CONV_BOX_DEPTH = 128,
    CONV_BOX_ROWS = 2 * GEMM_ROWS /* channels whose products are scattered together */
};

typedef struct {
    const conv_shape *shape;
    int64_t channels, height, width, depth; /* of a box, and of a block of input channels */
    int64_t channel_parts, y_parts, x_parts, boxes, threads, tasks;
    int64_t panels_at, products_at, spare_at, per_worker;
    gemm_source input;
    gemm_left weights;
    of_real *scratch;
} conv_transposed;

GEMM_OUTLINE void conv_plan_transposed(conv_transposed *job, const conv_shape *shape, int threads) {
    *job = (conv_transposed){.shape = shape};
    job->channels = of_min(shape->outputs, CONV_BOX_CHANNELS);
    job->width = of_min(shape->x.out, CONV_BOX_POSITIONS);
    job->height = of_min(shape->y.out, CONV_BOX_POSITIONS / job->width);
    job->depth = of_min(shape->inputs, CONV_BOX_DEPTH);
    job->channel_parts = of_ceil_div(shape->outputs, job->channels);
    job->y_parts = of_ceil_div(shape->y.out, job->height);
    job->x_parts = of_ceil_div(shape->x.out, job->width);
    job->boxes = shape->images * shape->groups * job->channel_parts * shape->z.out * job->y_parts *
                 job->x_parts;
    job->threads = gemm_useful_threads(threads, (double)of_numel(shape->out) * (double)shape->taps *
                                                    (double)(shape->inputs + OF_LANES));
    job->tasks = of_min(job->boxes, 32 * job->threads);
    const int64_t positions = job->height * job->width;
    job->panels_at = gemm_aligned(job->channels * positions);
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
    const conv_range inside = conv_inside(start, axis->stride, axis->in, out.count);
    if (inside.low == inside.high) return (conv_reach){0, 0, 0};
    return (conv_reach){inside.low, inside.high - inside.low, start + inside.low * axis->stride};
}

static void conv_add_tap(const conv_transposed *job, const conv_box *box, conv_point tap,
                         of_real *sums) {
    const conv_shape *shape = job->shape;
    const conv_reach z = conv_reach_of(&shape->z, tap.z, (gemm_span){box->z, 1});
    const conv_reach y = conv_reach_of(&shape->y, tap.y, box->y);
    const conv_reach x = conv_reach_of(&shape->x, tap.x, box->x);
    if (!z.count || !y.count || !x.count) return;
    const int64_t *input_strides = shape->input->strides, *weight_strides = shape->weight->strides;
    const int64_t first_input = box->group * shape->inputs;
    const int64_t input = box->image * input_strides[0] + first_input * input_strides[1] +
                          z.first * shape->z.input_stride + y.first * shape->y.input_stride +
                          x.first * shape->x.input_stride;
    const int64_t weight = first_input * weight_strides[0] + tap.z * shape->z.weight_stride +
                           tap.y * shape->y.weight_stride + tap.x * shape->x.weight_stride;
    of_real *products = sums + job->products_at;
    gemm_block block = {.left = &job->weights,
                        .panels = sums + job->panels_at,
                        .columns = y.count * x.count,
                        .spare = sums + job->spare_at};
    for (int64_t k = 0; k < shape->inputs; k += job->depth) {
        block.depth = (gemm_span){k, of_min(job->depth, shape->inputs - k)};
        const gemm_runs runs = {&job->input, shape->x.input_stride, block.depth.count,
                                input_strides[1], GEMM_COLUMNS};
        for (int64_t i = 0; i < y.count; i++)
            conv_pack_run(&runs, block.panels, block.depth.count, i * x.count, x.count,
                          (conv_range){0, x.count},
                          input + k * input_strides[1] + i * shape->y.input_stride);
        for (int64_t row = 0; row < box->channels.count; row += CONV_BOX_ROWS) {
            block.rows = of_min(CONV_BOX_ROWS, box->channels.count - row);
            block.left_offset = weight + (box->channels.first + row) * weight_strides[1];
            gemm_run_block(&block, (gemm_target){products, block.columns, false});
            const of_real *from = products;
            for (int64_t r = row; r < row + block.rows; r++) {
                for (int64_t i = 0; i < y.count; i++, from += x.count) {
                    const int64_t line = r * box->y.count + y.landing + i * shape->y.stride;
                    const int64_t step = shape->x.stride;
                    of_real *to = sums + line * box->x.count + x.landing;
                    int64_t j = 0;
                    for (; step == 1 && j + OF_LANES <= x.count; j += OF_LANES)
                        v_store(to + j, v_add(v_load(to + j), v_load(from + j)));
                    for (; j < x.count; j++) to[j * step] = gemm_add(to[j * step], from[j]);
                }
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
    for (int64_t tap = 0; tap < shape->taps; tap++)
        conv_add_tap(job, box, conv_unravel(tap, shape->y.taps, shape->x.taps), sums);
    /* A box has whole rows or a single one, so each channel's part is contiguous. */
    const int64_t corner = (box->image * shape->out->shape[1] + first) * shape->positions +
                           (box->z * shape->y.out + box->y.first) * shape->x.out + box->x.first;
    for (int64_t c = 0; c < box->channels.count; c++)
        of_convert(of_address(shape->out, corner + c * shape->positions), shape->out->dtype, 1,
                   sums + c * area, OF_COMPUTE, 1, area);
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
    const of_tensor *weight = shape->weight;
    conv_transposed job;
    conv_plan_transposed(&job, shape, context->threads);
    job.input = gemm_source_of(shape->input);
    job.weights = gemm_left_of(weight, weight->strides[1], shape->inputs, weight->strides[0]);
    job.scratch = context->scratch;
    gemm_dispatch(context, job.threads, conv_transposed_task, &job, job.tasks);
}

#endif
