/* Depthwise convolution with any window. A tile of the input is staged with its padding, and split
 * by column modulo the stride, so that every tap is one plain vector load at a fixed offset. */
#ifndef OF_CONVOLUTION_DEPTHWISE_H
#define OF_CONVOLUTION_DEPTHWISE_H

#include "convolution_shape.h"

enum {
    DEPTHWISE_MAX_OUTPUTS = 3, /* per input channel; more of them fill a register tile */
    DEPTHWISE_MAX_TAPS = 1024,
    DEPTHWISE_MAX_STRIDE = 8,
    DEPTHWISE_MAX_WIDTH = 512,
    DEPTHWISE_STAGE = 6144,      /* elements that a tile aims for */
    DEPTHWISE_MAX_STAGE = 65536, /* elements that one block of rows may need */
    DEPTHWISE_SUMS = 8,          /* vectors summed together */
    DEPTHWISE_COST = 3           /* of a multiply-add, in those of a register tile */
};

typedef struct {
    const conv_shape *shape;
    int64_t height, width; /* of a tile of outputs */
    int64_t block_rows;    /* that are summed together */
    int64_t pitch, rows;   /* the stage is [z taps, rows, x stride, pitch] */
    int64_t y_parts, x_parts, tiles, threads, tasks;
    int64_t sums_at, weights_at, per_worker;
    gemm_source input;
    gemm_left weights;
    of_real *scratch;
} depthwise_job;

static inline int64_t depthwise_reach(const conv_axis *axis) {
    return (axis->taps - 1) * axis->dilation + 1;
}

static inline int64_t depthwise_threads(const conv_shape *shape, int threads) {
    return gemm_useful_threads(threads,
                               DEPTHWISE_COST * (double)of_numel(shape->out) * (double)shape->taps);
}

/* Says whether this path takes the call. */
GEMM_SETUP bool depthwise_plan(depthwise_job *job, const conv_shape *shape, int threads) {
    const conv_axis *y = &shape->y, *x = &shape->x;
    if (shape->inputs > 1 || shape->outputs > DEPTHWISE_MAX_OUTPUTS ||
        shape->taps > DEPTHWISE_MAX_TAPS || of_max(y->stride, x->stride) > DEPTHWISE_MAX_STRIDE ||
        of_max(depthwise_reach(y), depthwise_reach(x)) > DEPTHWISE_MAX_STAGE)
        return false;
    *job = (depthwise_job){.shape = shape, .width = of_min(x->out, DEPTHWISE_MAX_WIDTH)};
    job->block_rows = y->out > 1 ? DEPTHWISE_SUMS : 1;
    const int64_t block_width = DEPTHWISE_SUMS / job->block_rows * OF_LANES;
    const int64_t width = of_ceil_div(job->width, block_width) * block_width;
    job->pitch = width + of_ceil_div((depthwise_reach(x) - 1) / x->stride, OF_LANES) * OF_LANES;
    const int64_t per_row = shape->z.taps * x->stride * job->pitch;
    if (per_row * (job->block_rows * y->stride + depthwise_reach(y)) > DEPTHWISE_MAX_STAGE)
        return false;
    const int64_t wanted = of_max(DEPTHWISE_STAGE / per_row, depthwise_reach(y)) / y->stride;
    job->height = of_ceil_div(of_min(wanted + 1, y->out), job->block_rows) * job->block_rows;
    job->rows = (job->height - 1) * y->stride + depthwise_reach(y);
    job->y_parts = of_ceil_div(y->out, job->height);
    job->x_parts = of_ceil_div(x->out, job->width);
    job->tiles = shape->images * shape->groups * shape->z.out * job->y_parts * job->x_parts;
    job->threads = depthwise_threads(shape, threads);
    job->tasks = of_min(job->tiles, job->threads == 1 ? 1 : 4 * job->threads);
    job->sums_at = gemm_aligned(job->rows * per_row);
    job->weights_at = job->sums_at + gemm_aligned(job->height * width);
    job->per_worker = job->weights_at + gemm_aligned(shape->taps);
    return true;
}

static void depthwise_stage(const depthwise_job *job, of_real *stage, int64_t channel,
                            int64_t out_z, gemm_span rows, gemm_span columns) {
    const conv_axis *z = &job->shape->z, *y = &job->shape->y, *x = &job->shape->x;
    const int64_t row_pitch = x->stride * job->pitch, top = rows.first * y->stride - y->padding;
    const gemm_range down = conv_inside(top, 1, job->rows, y->in);
    const gemm_runs runs = {
        &job->input, conv_window_stride(x), down.high - down.low, y->input_stride, row_pitch, 1};
    for (int64_t tap = 0; runs.repeats && tap < z->taps; tap++) {
        const int64_t in_z = conv_tap_start(z, tap) + out_z * z->stride;
        if (in_z < 0 || in_z >= z->in) continue;
        const int64_t corner =
            channel + in_z * z->input_stride + (top + down.low) * y->input_stride;
        for (int64_t phase = 0; phase < x->stride; phase++) {
            const int64_t left = columns.first * x->stride - x->padding + phase;
            const gemm_range across = conv_inside(left, x->stride, job->pitch, x->in);
            of_real *to = stage + (tap * job->rows + down.low) * row_pitch + phase * job->pitch;
            if (across.low < across.high)
                gemm_pack_runs(&runs, to, (gemm_span){0, across.high}, across,
                               corner + (left + across.low * x->stride) * x->input_stride);
        }
    }
}

/* Where the taps lie in the stage. Two taps a stride apart in y read the same rows, one output
 * row later, so as a pair they need half the loads. Pairs come first. */
typedef struct {
    int32_t offsets[DEPTHWISE_MAX_TAPS], indices[DEPTHWISE_MAX_TAPS];
    int64_t pairs, count;
} depthwise_taps;

static void depthwise_list_taps(depthwise_taps *taps, const depthwise_job *job) {
    const conv_axis *y = &job->shape->y, *x = &job->shape->x;
    const bool pairing = y->dilation == 1 && y->out > 1;
    taps->count = 0;
    for (int pass = 0; pass < 2; pass++) {
        taps->pairs = taps->count;
        for (int64_t i = 0; i < job->shape->taps; i++) {
            const conv_point tap = conv_unravel(i, y->taps, x->taps);
            const int64_t row = tap.z * job->rows + tap.y * y->dilation,
                          column = tap.x * x->dilation;
            const bool follows = pairing && tap.y / y->stride % 2;
            const bool leads = pairing && tap.y + y->stride < y->taps;
            if (follows || leads == pass) continue;
            taps->indices[taps->count] = (int32_t)i;
            taps->offsets[taps->count++] =
                (int32_t)((row * x->stride + column % x->stride) * job->pitch + column / x->stride);
        }
    }
}

/* Computes DEPTHWISE_SUMS vectors, from inputs `from_step` apart to outputs `to_step` apart. */
GEMM_OUTLINE void depthwise_sum(const depthwise_taps *taps, const of_real *weights, int64_t partner,
                                of_real bias, const of_real *from, int64_t from_step, of_real *to,
                                int64_t to_step) {
    of_vec sums[DEPTHWISE_SUMS];
    GEMM_UNROLL for (int i = 0; i < DEPTHWISE_SUMS; i++) sums[i] = v_splat(0);
    for (int64_t t = 0; t < taps->pairs; t++) {
        const of_real *input = from + taps->offsets[t], *weight = weights + taps->indices[t];
        const of_vec upper = v_splat(weight[0]), lower = v_splat(weight[partner]);
        GEMM_UNROLL for (int i = 0; i <= DEPTHWISE_SUMS; i++) {
            of_vec row = v_load(input + i * from_step);
            GEMM_KEEP_IN_REGISTER(row);
            if (i < DEPTHWISE_SUMS) sums[i] = gemm_fma(upper, row, sums[i]);
            if (i > 0) sums[i - 1] = gemm_fma(lower, row, sums[i - 1]);
        }
    }
    for (int64_t t = taps->pairs; t < taps->count; t++) {
        const of_real *input = from + taps->offsets[t];
        const of_vec weight = v_splat(weights[taps->indices[t]]);
        GEMM_UNROLL for (int i = 0; i < DEPTHWISE_SUMS; i++) sums[i] =
            gemm_fma(weight, v_load(input + i * from_step), sums[i]);
    }
    GEMM_UNROLL for (int i = 0; i < DEPTHWISE_SUMS; i++)
        v_store(to + i * to_step, v_add(sums[i], v_splat(bias)));
}

/* Fills a dense tile. The last vector of a row spills into the next row, so it goes first. */
static void depthwise_fill(const depthwise_job *job, const depthwise_taps *taps, of_real *tile,
                           const of_real *stage, const of_real *weights, of_real bias,
                           int64_t height, int64_t width) {
    const conv_axis *y = &job->shape->y, *x = &job->shape->x;
    const int64_t step = y->stride * x->stride * job->pitch;
    if (y->out == 1) {
        for (int64_t j = 0; j < width; j += DEPTHWISE_SUMS * OF_LANES)
            depthwise_sum(taps, weights, 0, bias, stage + j, OF_LANES, tile + j, OF_LANES);
        return;
    }
    for (int64_t j = (width - 1) / OF_LANES * OF_LANES; j >= 0; j -= OF_LANES)
        for (int64_t i = 0; i < height; i += DEPTHWISE_SUMS)
            depthwise_sum(taps, weights, y->stride * x->taps, bias, stage + i * step + j, step,
                          tile + i * width + j, width);
}

static void depthwise_task(void *closure, int64_t task, int worker) {
    const depthwise_job *job = closure;
    const conv_shape *shape = job->shape;
    const conv_axis *y = &shape->y, *x = &shape->x;
    const int64_t *strides = shape->input->strides;
    const gemm_span tiles = gemm_share(job->tiles, 1, job->tasks, task);
    const bool same_padding = job->y_parts == 1 && job->x_parts == 1 && shape->z.out == 1;
    of_real *stage = job->scratch + worker * job->per_worker;
    of_real *tile = stage + job->sums_at, *packed = stage + job->weights_at;
    depthwise_taps taps;
    depthwise_list_taps(&taps, job);
    for (int64_t i = tiles.first; i < tiles.first + tiles.count; i++) {
        const conv_point part = conv_unravel(i, job->y_parts, job->x_parts);
        const conv_point plane = conv_unravel(part.z, shape->groups, shape->z.out);
        const int64_t image = plane.z, group = plane.y, z = plane.x;
        const gemm_span rows = gemm_share(y->out, job->block_rows, job->y_parts, part.y);
        const gemm_span columns = gemm_share(x->out, 1, job->x_parts, part.x);
        const int64_t run = job->x_parts == 1 ? rows.count * columns.count : columns.count;
        if (i == tiles.first || !same_padding) gemm_clear(stage, job->sums_at);
        depthwise_stage(job, stage, image * strides[0] + group * strides[1], z, rows, columns);
        for (int64_t c = group * shape->outputs; c < (group + 1) * shape->outputs; c++) {
            const int64_t corner = (image * shape->out->shape[1] + c) * shape->positions +
                                   (z * y->out + rows.first) * x->out + columns.first;
            const int64_t offset = c * job->weights.row_stride;
            const of_real *weights = packed;
            of_real bias = 0;
            if (shape->bias) gemm_read_bias(&bias, shape->bias, c, 1);
            if (gemm_is_in_place(&job->weights))
                weights = gemm_reals(&job->weights.source) + offset;
            else gemm_pack_row(packed, &job->weights, offset, (gemm_span){0, shape->taps});
            depthwise_fill(job, &taps, tile, stage, weights, bias, rows.count, columns.count);
            for (int64_t line = 0; line * run < rows.count * columns.count; line++)
                gemm_write(shape->out, corner + line * x->out, tile + line * run, run);
        }
    }
}

static void depthwise_run(const of_context *context, depthwise_job *job) {
    job->input = gemm_source_of(job->shape->input);
    job->weights = conv_weight_rows(job->shape);
    job->scratch = context->scratch;
    gemm_dispatch(context, job->threads, depthwise_task, job, job->tasks);
}

#endif
