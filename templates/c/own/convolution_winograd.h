/* A float32 3x3 convolution of stride 1 as 16 products, with 16 multiplications for each 2x2 tile
 * of outputs in place of 36. If the data turns out not to suit that, the caller starts again. */
#ifndef OF_CONVOLUTION_WINOGRAD_H
#define OF_CONVOLUTION_WINOGRAD_H

#include "convolution_shape.h"
#include "convolution_winograd_transforms.h"

#if GEMM_TUNED_FLOAT32

enum {
    WINOGRAD_MIN_INPUTS = 32, /* with fewer, ordinary data would fail the tests */
    WINOGRAD_MAX_INPUTS = 1024,
    WINOGRAD_MIN_OUTPUTS = 2,
    WINOGRAD_MIN_TILES = 64, /* in a patch, for each of which the weights are transformed anew */
    WINOGRAD_MAX_TILES = 200,
    WINOGRAD_PLANE = 32768,       /* elements of the input's transform that a plane aims for */
    WINOGRAD_ROWS = 8 * GEMM_ROWS /* output channels that meet a plane while it is in cache */
};

typedef struct {
    const conv_shape *shape;
    bool transposed;
    int64_t y_tiles, x_tiles, y_parts, x_parts, channel_parts, units, threads, tasks;
    int64_t columns, pitch; /* the room in a row of sums, and of weights */
    int64_t input_plane, weight_plane, sum_plane, half_stride;
    int64_t weights_at, sums_at, halves_at, sizes_at, stage_at, spare_at, refused_at, per_worker;
    gemm_source input;
    of_real *scratch;
} winograd_job;

/* Planes lie an odd number of lines apart, so that they fall in different cache sets. */
static inline int64_t winograd_plane(int64_t count) { return gemm_aligned(count) | GEMM_LINE; }

static inline bool winograd_takes_axis(const conv_axis *axis) {
    return axis->taps == 3 && axis->stride == 1 && axis->dilation == 1 && axis->padding <= 2;
}

/* Says whether this path takes the call. */
GEMM_SETUP bool winograd_plan(winograd_job *job, const conv_shape *shape, bool transposed,
                              int threads) {
    const of_tensor *weight = shape->weight;
    if (weight->dtype != OF_COMPUTE || weight->rank != 4 || !winograd_takes_axis(&shape->y) ||
        !winograd_takes_axis(&shape->x) || weight->strides[2] != 3 || weight->strides[3] != 1 ||
        shape->inputs < WINOGRAD_MIN_INPUTS || shape->inputs > WINOGRAD_MAX_INPUTS ||
        shape->outputs < WINOGRAD_MIN_OUTPUTS || of_min(shape->y.out, shape->x.out) < 4)
        return false;
    *job = (winograd_job){.shape = shape, .transposed = transposed, .channel_parts = 1};
    job->y_tiles = of_ceil_div(shape->y.out, 2);
    job->x_tiles = of_ceil_div(shape->x.out, 2);
    if (job->y_tiles * job->x_tiles < 2 * OF_LANES) return false;
    const int64_t tiles =
        of_max(WINOGRAD_MIN_TILES, of_min(WINOGRAD_MAX_TILES, WINOGRAD_PLANE / shape->inputs));
    job->x_parts = of_ceil_div(job->x_tiles, tiles);
    const int64_t width = of_ceil_div(job->x_tiles, job->x_parts);
    job->y_parts = of_ceil_div(job->y_tiles, tiles / width);
    const int64_t height = of_ceil_div(job->y_tiles, job->y_parts);
    const int64_t patches = shape->images * shape->groups * job->y_parts * job->x_parts;
    job->threads =
        gemm_useful_threads(threads, 4.0 * (double)of_numel(shape->out) * (double)shape->inputs);
    while (patches * job->channel_parts % job->threads &&
           patches * job->channel_parts < 4 * job->threads &&
           shape->outputs / (job->channel_parts + 1) >= 2 * GEMM_ROWS)
        job->channel_parts++;
    job->units = patches * job->channel_parts;
    job->tasks = of_min(job->units, job->threads == 1 ? 1 : 32 * job->threads);

    job->columns = of_ceil_div(height * width, GEMM_COLUMNS) * GEMM_COLUMNS;
    job->pitch = gemm_aligned(shape->inputs);
    job->input_plane = winograd_plane(job->columns * shape->inputs);
    const int64_t rows = of_min(WINOGRAD_ROWS, shape->outputs);
    job->weight_plane = winograd_plane(rows * job->pitch);
    job->sum_plane = winograd_plane(rows * job->columns);
    job->half_stride = winograd_plane((height + 1) * width + OF_LANES);
    job->weights_at = WINOGRAD_PLANES * job->input_plane;
    job->sums_at = job->weights_at + WINOGRAD_PLANES * job->weight_plane;
    job->halves_at = job->sums_at + WINOGRAD_PLANES * job->sum_plane;
    job->sizes_at = job->halves_at + 8 * job->half_stride;
    job->stage_at = job->sizes_at + 4 * gemm_aligned(width) * (2 * height + 2);
    job->spare_at = job->stage_at + gemm_aligned((2 * height + 2) * (2 * width + 2) +
                                                 4 * GEMM_COLUMNS + 2 * WINOGRAD_MARGIN);
    job->refused_at = job->spare_at + gemm_spare_count(shape->inputs);
    job->per_worker = job->refused_at + GEMM_LINE;
    return true;
}

typedef struct {
    int64_t image, group;
    gemm_span channels, y, x; /* `y` and `x` count outputs */
} winograd_unit;

/* Transforms the unit's input, and says whether it suits. */
GEMM_SETUP bool winograd_take_input(const winograd_job *job, const winograd_unit *unit,
                                    of_real *scratch) {
    const conv_shape *shape = job->shape;
    const conv_axis *y = &shape->y, *x = &shape->x;
    const int64_t *strides = shape->input->strides;
    const int64_t height = (unit->y.count + 1) / 2, width = (unit->x.count + 1) / 2;
    const int64_t top = unit->y.first - (job->transposed ? 2 - y->padding : y->padding);
    const int64_t left = unit->x.first - (job->transposed ? 2 - x->padding : x->padding);
    winograd_patch patch = {.height = height,
                            .width = width,
                            .rows = conv_inside(top, 1, 2 * height + 2, y->in),
                            .columns = conv_inside(left, 1, 2 * width + 2, x->in),
                            .halves = scratch + job->halves_at,
                            .half_stride = job->half_stride,
                            .sizes = (winograd_sizes *)(void *)(scratch + job->sizes_at)};
    const int64_t rows = patch.rows.high - patch.rows.low;
    const int64_t columns = patch.columns.high - patch.columns.low;
    const int64_t reach = (rows - 1) * y->input_stride;
    const int64_t corner = unit->image * strides[0] + unit->group * shape->inputs * strides[1] +
                           (top + patch.rows.low) * y->input_stride +
                           (left + patch.columns.low) * x->input_stride;
    of_real *stage = scratch + job->stage_at + WINOGRAD_MARGIN;
    gemm_clear(patch.halves, job->stage_at - job->halves_at);
    for (int64_t c = 0; c < shape->inputs; c++) {
        const int64_t at = corner + c * strides[1];
        if (x->input_stride == 1 && at + of_min(reach, 0) - 2 >= job->input.lowest &&
            at + of_max(reach, 0) + 2 * width + WINOGRAD_MARGIN <= job->input.highest) {
            patch.input = gemm_reals(&job->input) + at, patch.row_stride = y->input_stride;
            for (int64_t i = 0; i < rows; i++)
                for (int64_t j = 0; j < columns; j += GEMM_LINE)
                    GEMM_PREFETCH(patch.input,
                                  (strides[1] + i * y->input_stride + j) * OF_REAL_BYTES);
        } else {
            patch.input = stage, patch.row_stride = columns;
            for (int64_t i = 0; i < rows; i++)
                gemm_read(stage + i * columns, &job->input, at + i * y->input_stride,
                          x->input_stride, columns);
        }
        winograd_input_rows(&patch);
        winograd_input_columns(&patch, scratch + c * GEMM_COLUMNS, shape->inputs, job->input_plane);
    }
    return winograd_suits_input(&patch, unit->y.count, unit->x.count);
}

/* Transforms the weights of some output channels. Only one patch tests them. */
GEMM_SETUP bool winograd_take_weights(const winograd_job *job, const winograd_unit *unit,
                                      gemm_span channels, of_real *to) {
    const conv_shape *shape = job->shape;
    const int64_t *strides = shape->weight->strides, stride = strides[!job->transposed];
    const int64_t group_size = job->transposed ? shape->inputs : shape->outputs;
    const bool tests = !(unit->image | unit->y.first | unit->x.first);
    for (int64_t r = 0; r < channels.count; r++) {
        const of_real *kernels = (const of_real *)shape->weight->data +
                                 unit->group * group_size * strides[0] +
                                 (channels.first + r) * strides[job->transposed];
        if (tests && !winograd_suits_weights(kernels, stride, shape->inputs)) return false;
        winograd_weights(to + r * job->pitch, job->weight_plane, kernels, stride, shape->inputs,
                         job->transposed);
    }
    return true;
}

static void winograd_write(const winograd_job *job, const winograd_unit *unit, gemm_span channels,
                           int64_t tiles, of_real *scratch) {
    const conv_shape *shape = job->shape;
    const int64_t first = unit->group * shape->outputs + channels.first, pitch = shape->x.out;
    const int64_t width = unit->x.count + unit->x.count % 2;
    of_real *upper = scratch + job->stage_at, *lower = upper + 2 * job->columns;
    of_real biases[WINOGRAD_ROWS] = {0};
    if (shape->bias) gemm_read_bias(biases, shape->bias, first, channels.count);
    for (int64_t r = 0; r < channels.count; r++) {
        of_real *out = (of_real *)shape->out->data + unit->y.first * pitch + unit->x.first +
                       (unit->image * shape->out->shape[1] + first + r) * shape->positions;
        winograd_outputs(upper, lower, scratch + job->sums_at + r * job->columns, job->sum_plane,
                         tiles, biases[r]);
        for (int64_t i = 0; i < unit->y.count; i++)
            gemm_copy(out + i * pitch, (i & 1 ? lower : upper) + (i >> 1) * width, unit->x.count);
    }
}

GEMM_SETUP bool winograd_run_unit(const winograd_job *job, const winograd_unit *unit,
                                  of_real *scratch) {
    const int64_t depth = job->shape->inputs;
    const int64_t tiles = (unit->y.count + 1) / 2 * ((unit->x.count + 1) / 2);
    const gemm_left weights = {
        {(const char *)(scratch + job->weights_at), OF_COMPUTE, 0, 0}, job->pitch, 1, {depth}, {1}};
    /* The sums have room for a whole last vector, which is quicker than any but a few dots. */
    const bool by_dots = tiles % OF_LANES * 64 <= depth && tiles % OF_LANES <= GEMM_MAX_DOTS;
    gemm_block block = {.left = &weights,
                        .depth = {0, depth},
                        .columns = by_dots ? tiles : of_ceil_div(tiles, OF_LANES) * OF_LANES,
                        .spare = scratch + job->spare_at};
    if (!winograd_take_input(job, unit, scratch)) return false;
    for (int64_t done = 0; done < unit->channels.count; done += WINOGRAD_ROWS) {
        block.rows = of_min(WINOGRAD_ROWS, unit->channels.count - done);
        const gemm_span channels = {unit->channels.first + done, block.rows};
        if (!winograd_take_weights(job, unit, channels, scratch + job->weights_at)) return false;
        for (int64_t plane = 0; plane < WINOGRAD_PLANES; plane++) {
            block.left_offset = plane * job->weight_plane;
            block.panels = scratch + plane * job->input_plane;
            gemm_run_block(&block, (gemm_target){scratch + job->sums_at + plane * job->sum_plane,
                                                 job->columns, false});
        }
        winograd_write(job, unit, channels, tiles, scratch);
    }
    return true;
}

GEMM_SETUP void winograd_task(void *closure, int64_t task, int worker) {
    const winograd_job *job = closure;
    const conv_shape *shape = job->shape;
    const gemm_span units = gemm_share(job->units, 1, job->tasks, task);
    of_real *scratch = job->scratch + worker * job->per_worker,
            *refused = scratch + job->refused_at;
    for (int64_t i = units.first; i < units.first + units.count && *refused == 0; i++) {
        const conv_point inner = conv_unravel(i, job->y_parts, job->x_parts);
        const conv_point outer = conv_unravel(inner.z, shape->groups, job->channel_parts);
        const winograd_unit unit = {outer.z, outer.y,
                                    gemm_share(shape->outputs, 2, job->channel_parts, outer.x),
                                    gemm_share(shape->y.out, 2, job->y_parts, inner.y),
                                    gemm_share(shape->x.out, 2, job->x_parts, inner.x)};
        *refused = !winograd_run_unit(job, &unit, scratch);
    }
}

/* Says whether all the data suited, and so whether the result is complete. */
static bool winograd_run(const of_context *context, winograd_job *job) {
    const int workers = job->threads == 1 ? 1 : context->threads;
    job->input = gemm_source_of(job->shape->input);
    job->scratch = context->scratch;
    of_real *refused = job->scratch + job->refused_at;
    for (int i = 0; i < workers; i++) refused[i * job->per_worker] = 0;
    gemm_dispatch(context, job->threads, winograd_task, job, job->tasks);
    for (int i = 0; i < workers; i++)
        if (refused[i * job->per_worker] != 0) return false;
    return true;
}

#endif
#endif
