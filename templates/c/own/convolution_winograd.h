/* A float32 3x3 convolution of stride 1 as 16 products, with 16 multiplications for each 2x2 tile
 * of outputs in place of 36. Outputs whose error is in doubt are then summed directly. If one of
 * those is not finite, the caller starts again. */
#ifndef OF_CONVOLUTION_WINOGRAD_H
#define OF_CONVOLUTION_WINOGRAD_H

#include "convolution_shape.h"
#include "convolution_winograd_patch.h"

#if GEMM_TUNED_FLOAT32

enum {
    WINOGRAD_MIN_INPUTS = 128, /* with fewer, the direct sums take the time that was saved */
    WINOGRAD_MIN_OUTPUTS = 8,
    WINOGRAD_MIN_TILES = 64, /* in a patch, for each of which the weights are transformed anew */
    WINOGRAD_MAX_TILES = 200,
    WINOGRAD_FEW_TILES = OF_LANES / 8, /* past a whole vector: quicker to sum directly */
    WINOGRAD_PLANE = 32768,            /* elements of the input's transform that a plane aims for */
    WINOGRAD_ROWS = 8 * GEMM_ROWS      /* output channels that meet a plane while it is in cache */
};

typedef struct {
    const conv_shape *shape;
    bool transposed;
    int64_t y_tiles, x_tiles, y_parts, x_parts, channel_parts, units, threads, tasks;
    int64_t columns, pitch; /* the room in a row of sums, and of weights */
    int64_t input_plane, weight_plane, sum_plane, half_stride;
    int64_t weights_at, sums_at, halves_at, stage_at, pixels_at, kernels_at, refused_at, per_worker;
    winograd_bound bound;
    const uint16_t *order;  /* of the channels in a sum */
    const uint16_t *places; /* of each channel in that order */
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
        shape->inputs < WINOGRAD_MIN_INPUTS || shape->inputs > WINOGRAD_MAX_CHANNELS ||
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
    const int64_t area = (2 * height + 2) * (2 * width + 2);
    job->stage_at = job->halves_at + 8 * job->half_stride;
    job->pixels_at =
        job->stage_at + gemm_aligned(of_max(OF_LANES * area + WINOGRAD_MARGIN, 4 * job->columns));
    job->kernels_at = job->pixels_at + gemm_aligned(area * shape->inputs);
    job->refused_at = job->kernels_at + gemm_aligned(9 * shape->inputs);
    job->per_worker = job->refused_at + GEMM_LINE;
    return true;
}

typedef struct {
    int64_t image, group;
    gemm_span channels, y, x; /* `y` and `x` count outputs */
} winograd_unit;

static inline int64_t winograd_tiles_along(gemm_span outputs) { return (outputs.count + 1) / 2; }

/* Transforms the unit's input, and keeps a padded, channels-last copy of it for direct sums. */
GEMM_OUTLINE void winograd_take_input(const winograd_job *job, const winograd_unit *unit,
                                      of_real *scratch) {
    const conv_shape *shape = job->shape;
    const conv_axis *y = &shape->y, *x = &shape->x;
    const int64_t *strides = shape->input->strides, channels = shape->inputs;
    const winograd_patch patch = {winograd_tiles_along(unit->y), winograd_tiles_along(unit->x),
                                  scratch + job->halves_at, job->half_stride};
    const int64_t pitch = 2 * patch.width + 2, area = (2 * patch.height + 2) * pitch;
    const int64_t top = unit->y.first - (job->transposed ? 2 - y->padding : y->padding);
    const int64_t left = unit->x.first - (job->transposed ? 2 - x->padding : x->padding);
    const gemm_range rows = conv_inside(top, 1, 2 * patch.height + 2, y->in);
    const gemm_range columns = conv_inside(left, 1, pitch, x->in);
    const int64_t length = columns.high - columns.low;
    const int64_t corner = unit->image * strides[0] + unit->group * channels * strides[1] +
                           top * y->input_stride + (left + columns.low) * x->input_stride;
    of_real *stage = scratch + job->stage_at;
    gemm_clear(patch.halves, job->pixels_at - job->halves_at);
    for (int64_t done = 0; done < channels; done += OF_LANES) {
        const int64_t first = of_min(done, channels - OF_LANES);
        for (int64_t c = 0; c < OF_LANES; c++) {
            for (int64_t i = rows.low; i < rows.high; i++) {
                const int64_t at = corner + (first + c) * strides[1] + i * y->input_stride;
                const of_real *from = gemm_reals(&job->input) + at;
                of_real *to = stage + c * area + i * pitch + columns.low;
                if (x->input_stride != 1) {
                    gemm_read(to, &job->input, at, x->input_stride, length);
                    continue;
                }
                for (int64_t j = 0; j < length; j += GEMM_LINE)
                    GEMM_PREFETCH(from + j, 2 * strides[1] * OF_REAL_BYTES);
                gemm_copy(to, from, length);
            }
        }
        gemm_transpose(scratch + job->pixels_at + first, channels, stage, area, area);
        for (int64_t c = done; c < first + OF_LANES; c++) {
            winograd_deal_input(patch, stage + (c - first) * area);
            winograd_transform_input(patch, scratch + job->places[c] * GEMM_COLUMNS, channels,
                                     job->input_plane);
        }
    }
}

static inline winograd_kernels winograd_kernels_of(const winograd_job *job,
                                                   const winograd_unit *unit, int64_t channel) {
    const conv_shape *shape = job->shape;
    const int64_t *strides = shape->weight->strides;
    const int64_t group_size = job->transposed ? shape->inputs : shape->outputs;
    return (winograd_kernels){(const of_real *)shape->weight->data +
                                  unit->group * group_size * strides[0] +
                                  channel * strides[job->transposed],
                              strides[!job->transposed], shape->inputs, job->transposed};
}

/* How many of a unit's tiles go through the planes. */
static inline int64_t winograd_transformed_tiles(int64_t tiles) {
    const int64_t rest = tiles % OF_LANES;
    return tiles > OF_LANES && rest <= WINOGRAD_FEW_TILES ? tiles - rest : tiles;
}

/* Writes one channel of the unit from a row of each plane of sums. Says whether its direct sums
 * were finite. */
GEMM_OUTLINE bool winograd_write(const winograd_job *job, const winograd_unit *unit,
                                 int64_t channel, const of_real *sums, of_real bias,
                                 of_real *scratch) {
    const conv_shape *shape = job->shape;
    const int64_t width = winograd_tiles_along(unit->x), channels = shape->inputs;
    const int64_t tiles = winograd_tiles_along(unit->y) * width, pitch = shape->x.out;
    const int64_t transformed = winograd_transformed_tiles(tiles);
    of_real *const rows[] = {scratch + job->stage_at, scratch + job->stage_at + 2 * job->columns};
    uint16_t doubted[4 * (WINOGRAD_MAX_TILES + OF_LANES)], *end = doubted; /* 4 * tile + output */
    for (int64_t t = 0; t < transformed; t += OF_LANES) {
        of_vec outputs[4];
        uint64_t doubts =
            winograd_load_outputs(outputs, sums + t, job->sum_plane, &job->bound, v_splat(bias));
        GEMM_UNROLL for (int i = 0; i < 2; i++) {
            const of_vec left = outputs[2 * i] + bias, right = outputs[2 * i + 1] + bias;
            v_store(rows[i] + 2 * t, GEMM_MIX(left, right, GEMM_FIRST_HALVES));
            v_store(rows[i] + 2 * t + OF_LANES, GEMM_MIX(left, right, GEMM_SECOND_HALVES));
        }
        for (; doubts; doubts &= doubts - 1) {
            const int bit = __builtin_ctzll(doubts);
            *end++ = (uint16_t)(4 * (t + bit % OF_LANES) + bit / OF_LANES);
        }
    }
    for (int64_t i = 4 * transformed; i < 4 * tiles; i++) *end++ = (uint16_t)i;

    of_real *kernels = scratch + job->kernels_at;
    const int64_t row_stride = (2 * width + 2) * channels;
    if (end > doubted) winograd_copy_kernels(kernels, winograd_kernels_of(job, unit, channel));
    for (const uint16_t *at = doubted; at < end; at++) {
        const uint32_t tile = *at / 4u, i = *at / 2u % 2, j = *at % 2u;
        const int64_t y = tile / (uint32_t)width * 2 + i, x = tile % (uint32_t)width * 2 + j;
        if (y >= unit->y.count || x >= unit->x.count) continue;
        const of_real *window = scratch + job->pixels_at + y * row_stride + x * channels;
        const of_real sum = winograd_direct_sum(kernels, window, row_stride, channels);
        if (!isfinite(sum)) return false;
        rows[i][2 * tile + j] = sum + bias;
    }

    const int64_t plane = (unit->image * shape->groups + unit->group) * shape->outputs + channel;
    of_real *out = (of_real *)shape->out->data + plane * shape->positions + unit->y.first * pitch +
                   unit->x.first;
    for (int64_t i = 0; i < unit->y.count; i++)
        gemm_copy(out + i * pitch, rows[i & 1] + (i >> 1) * 2 * width, unit->x.count);
    return true;
}

GEMM_SETUP bool winograd_run_unit(const winograd_job *job, const winograd_unit *unit,
                                  of_real *scratch) {
    const conv_shape *shape = job->shape;
    const int64_t tiles = winograd_tiles_along(unit->y) * winograd_tiles_along(unit->x);
    of_real *weights = scratch + job->weights_at, *sums = scratch + job->sums_at;
    winograd_product product = {.order = job->order,
                                .channels = shape->inputs,
                                .left_pitch = job->pitch,
                                .columns = winograd_transformed_tiles(tiles),
                                .sum_pitch = job->columns};
    winograd_take_input(job, unit, scratch);
    for (int64_t done = 0; done < unit->channels.count; done += WINOGRAD_ROWS) {
        const int64_t first = unit->channels.first + done;
        product.rows = of_min(WINOGRAD_ROWS, unit->channels.count - done);
        for (int64_t r = 0; r < product.rows; r++)
            winograd_transform_kernels(weights + r * job->pitch, job->weight_plane,
                                       winograd_kernels_of(job, unit, first + r));
        for (int64_t plane = 0; plane < WINOGRAD_PLANES; plane++) {
            product.left = weights + plane * job->weight_plane;
            product.panels = scratch + plane * job->input_plane;
            product.following = scratch + (plane + 1) % WINOGRAD_PLANES * job->input_plane;
            product.sums = sums + plane * job->sum_plane;
            winograd_multiply(&product);
        }
        of_real biases[WINOGRAD_ROWS] = {0};
        if (shape->bias)
            gemm_read_bias(biases, shape->bias, unit->group * shape->outputs + first, product.rows);
        for (int64_t r = 0; r < product.rows; r++)
            if (!winograd_write(job, unit, first + r, sums + r * job->columns, biases[r], scratch))
                return false;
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

/* Says whether the result is complete. It is not after a sum that is not finite, which may be an
 * infinite weight times padding that a transposed convolution does not have. */
static bool winograd_run(const of_context *context, winograd_job *job) {
    const int workers = job->threads == 1 ? 1 : context->threads;
    const int64_t channels = job->shape->inputs;
    uint16_t order[WINOGRAD_MAX_CHANNELS], places[WINOGRAD_MAX_CHANNELS];
    winograd_shuffle(order, channels);
    for (int64_t i = 0; i < channels; i++) places[order[i]] = (uint16_t)i;
    job->order = order, job->places = places;
    job->bound = winograd_bound_of(channels, WINOGRAD_ROUNDED_IN_STEPS);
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
