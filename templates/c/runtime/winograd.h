/* A float32 3x3 convolution of stride 1 as 16 products, with 16 multiplications for each 2x2 tile
 * of outputs in place of 36. Outputs whose error is in doubt are then summed directly.
 *
 * The rows of each product are tiles, and its columns are output channels. Pixels are channels-last
 * and weights are packed, and a `winograd_layout` says where to find them so. */
#ifndef OF_WINOGRAD_H
#define OF_WINOGRAD_H

#include "gemm_grid.h"
#include "winograd_transforms.h"

#if GEMM_TUNED_FLOAT32

/* Tiles that lie side by side. */
typedef struct {
    int64_t image, y, x, height, width; /* in outputs; `height` is 2, or 1 at an odd edge */
    int64_t tile;                       /* the first, counted within the part */
    const float *input;                 /* the layout sets this and the rest */
    float *out;
    int64_t input_pitch, out_pitch, out_step; /* to the next row, and the next output in a row */
} winograd_band;

/* For a span of columns. */
typedef struct {
    float *planes; /* as `winograd_pack` leaves them */
    int64_t plane_stride;
    const float *following; /* the planes that will be wanted next */
    const float *bias;
    int64_t out_column; /* where in a pixel of a band's `out` the span begins */
} winograd_weights;

typedef struct winograd_job winograd_job;

/* The tiles that one task takes. */
typedef struct {
    const winograd_job *job;
    int64_t group, tiles;
    winograd_band *bands, *bands_end;
    float *own; /* the layout's scratch */
} winograd_part;

typedef struct {
    void (*open_band)(const winograd_part *part, winograd_band *band);
    winograd_weights (*weights)(const winograd_part *part, gemm_span columns);
    /* [OF_LANES columns][3][3][channels], for direct sums. */
    const float *(*kernels)(const winograd_part *part, int64_t column);
    void (*close_band)(const winograd_part *part, const winograd_band *band, gemm_span columns);
    int weight_roundings;
    bool gives_up; /* at a sum that is not finite */
} winograd_layout;

struct winograd_job {
    const winograd_layout *layout;
    int64_t groups, images, height, width, channels, columns; /* `columns` is OF_LANES or more */
    int64_t own_count;                                        /* of the layout's scratch */
    /* `winograd_plan` sets these. */
    gemm_grid grid;
    int64_t x_tiles, y_tiles, most_tiles, most_bands, most_columns;
    int64_t pitch, input_plane, sum_pitch, sum_plane;
    int64_t inputs_at, sums_at, doubts_at, bands_at, own_at; /* a worker's scratch, in elements */
    /* `winograd_run` sets these. */
    winograd_bound bound;
    const uint16_t *order;
    float *scratch;
};

/* Rows and planes lie an odd number of lines apart, so that they fall in different cache sets. */
static inline int64_t winograd_spaced(int64_t count) { return gemm_aligned(count) | GEMM_LINE; }

/* `most.rows` tiles are transformed together, and meet `most.columns` columns at a time. With few
 * tiles, threads take other columns of the same ones, and each transforms them. */
GEMM_SETUP void winograd_plan(winograd_job *job, int threads, gemm_limits most) {
    job->y_tiles = of_ceil_div(job->height, 2), job->x_tiles = of_ceil_div(job->width, 2);
    job->most_columns = most.columns;
    most.columns = job->columns + GEMM_COLUMNS, most.whole_vectors = true;
    job->grid = gemm_grid_of(threads, job->groups, job->images * job->y_tiles * job->x_tiles,
                             job->columns, WINOGRAD_PLANES * job->channels, most);
    const int64_t tiles = job->most_tiles = gemm_part_rows(&job->grid);
    job->most_bands = tiles / job->x_tiles + 2;
    job->pitch = winograd_spaced(job->channels);
    job->sum_pitch = winograd_spaced(of_min(job->columns, job->most_columns + OF_LANES));
    job->input_plane = winograd_spaced(tiles * job->pitch);
    job->sum_plane = winograd_spaced(tiles * job->sum_pitch);
    job->inputs_at = GEMM_LINE; /* the first element says whether the worker has given up */
    job->sums_at = job->inputs_at + WINOGRAD_PLANES * job->input_plane;
    job->doubts_at = job->sums_at + WINOGRAD_PLANES * job->sum_plane;
    job->bands_at = job->doubts_at + gemm_aligned(2 * tiles * job->sum_pitch / OF_LANES);
    job->own_at = job->bands_at +
                  gemm_aligned(job->most_bands * (int64_t)sizeof(winograd_band) / OF_REAL_BYTES);
}

static inline int64_t winograd_scratch_bytes(const winograd_job *job, int threads) {
    return gemm_scratch_bytes(threads, job->grid.threads, job->own_at + job->own_count);
}

/* Transforms each tile's input into one row of each plane. Past an odd edge the input is repeated:
 * it reaches only outputs that do not exist. */
GEMM_OUTLINE void winograd_take_band(const winograd_job *job, const winograd_band *band,
                                     float *to) {
    const int64_t channels = job->channels, plane = job->input_plane, pitch = band->input_pitch;
    const int64_t down[] = {0, pitch, 2 * pitch, (band->height + 1) * pitch};
    for (int64_t x = 0; x < band->width; x += 2, to += job->pitch) {
        const int64_t across[] = {0, channels, 2 * channels,
                                  (x + 1 < band->width ? 3 : 2) * channels};
        const float *input = band->input + x * channels;
        for (int64_t done = 0; done < channels; done += OF_LANES) {
            const int64_t c = of_min(done, channels - OF_LANES);
            of_vec inputs[16];
            GEMM_UNROLL for (int p = 0; p < 16; p++) inputs[p] =
                v_load(input + down[p / 4] + across[p % 4] + c);
            winograd_store_input(to + c, plane, inputs);
        }
    }
}

/* Turns one row of each plane of sums into each tile's outputs. `doubts` is [vector][tile]. */
GEMM_OUTLINE void winograd_write_band(const winograd_job *job, const winograd_band *band,
                                      const winograd_weights *weights, int64_t columns,
                                      const float *sums, uint64_t *doubts) {
    const int64_t plane = job->sum_plane, below = (band->height - 1) * band->out_pitch;
    const winograd_bound bound = job->bound;
    const float *bias = weights->bias;
    for (int64_t x = 0; x < band->width; x += 2, sums += job->sum_pitch, doubts++) {
        /* At an odd edge an output that does not exist is written first, in its neighbour's place.
         */
        const int64_t right = x + 1 < band->width ? band->out_step : 0;
        float *out = band->out + x * band->out_step + weights->out_column;
        for (int64_t done = 0, at = 0; done < columns; done += OF_LANES, at += job->most_tiles) {
            const int64_t c = of_min(done, columns - OF_LANES);
            of_vec outputs[4];
            doubts[at] = winograd_load_outputs(outputs, sums + c, plane, &bound, v_load(bias + c));
            GEMM_UNROLL for (int k = 3; k >= 0; k--)
                v_store(out + k / 2 * below + k % 2 * right + c, outputs[k]);
        }
    }
}

/* Replaces the doubted outputs in one vector of columns. Says whether to go on. */
GEMM_OUTLINE bool winograd_mend(const winograd_part *part, int64_t column, int64_t out_column,
                                const uint64_t *doubts) {
    const winograd_layout *layout = part->job->layout;
    const int64_t channels = part->job->channels;
    const float *kernels = NULL;
    for (const winograd_band *band = part->bands; band < part->bands_end; band++) {
        for (int64_t left = 0; left < band->width; left += 2) {
            for (uint64_t bits = *doubts++; bits; bits &= bits - 1) {
                const int bit = __builtin_ctzll(bits), lane = bit % OF_LANES;
                const int64_t y = bit / OF_LANES / 2, x = left + bit / OF_LANES % 2;
                if (y >= band->height || x >= band->width) continue;
                if (!kernels) kernels = layout->kernels(part, column);
                const float *window = band->input + y * band->input_pitch + x * channels;
                const float sum = winograd_direct_sum(kernels + lane * 9 * channels, window,
                                                      band->input_pitch, channels);
                if (layout->gives_up && !isfinite(sum)) return false;
                band->out[y * band->out_pitch + x * band->out_step + out_column + lane] = sum;
            }
        }
    }
    return true;
}

GEMM_SETUP bool winograd_run_columns(const winograd_part *part, gemm_span columns, float *scratch) {
    const winograd_job *job = part->job;
    const winograd_weights weights = job->layout->weights(part, columns);
    float *sums = scratch + job->sums_at;
    uint64_t *doubts = (uint64_t *)(void *)(scratch + job->doubts_at);
    winograd_product product = {.order = job->order,
                                .channels = job->channels,
                                .rows = part->tiles,
                                .left_pitch = job->pitch,
                                .columns = columns.count,
                                .sum_pitch = job->sum_pitch};
    for (int64_t p = 0; p < WINOGRAD_PLANES; p++) {
        product.left = scratch + job->inputs_at + p * job->input_plane;
        product.panels = weights.planes + p * weights.plane_stride;
        product.following =
            p + 1 < WINOGRAD_PLANES ? product.panels + weights.plane_stride : weights.following;
        product.sums = sums + p * job->sum_plane;
        winograd_multiply(&product);
    }
    for (const winograd_band *band = part->bands; band < part->bands_end; band++)
        winograd_write_band(job, band, &weights, columns.count, sums + band->tile * job->sum_pitch,
                            doubts + band->tile);
    /* The tiles are the inner loop, so that a few columns' kernels stay in cache. */
    for (int64_t done = 0; done < columns.count; done += OF_LANES, doubts += job->most_tiles) {
        const int64_t c = of_min(done, columns.count - OF_LANES);
        if (!winograd_mend(part, columns.first + c, weights.out_column + c, doubts)) return false;
    }
    for (const winograd_band *band = part->bands; band < part->bands_end; band++)
        job->layout->close_band(part, band, columns);
    return true;
}

GEMM_SETUP void winograd_task(void *closure, int64_t index, int worker) {
    const winograd_job *job = closure;
    float *scratch = job->scratch + worker * (job->own_at + job->own_count),
          *has_given_up = scratch;
    if (*has_given_up != 0) return;
    const gemm_part cut = gemm_part_at(&job->grid, index);
    winograd_band *bands = (winograd_band *)(void *)(scratch + job->bands_at);
    winograd_part part = {job, cut.batch, cut.rows.count, bands, bands, scratch + job->own_at};
    for (int64_t tile = 0; tile < part.tiles; tile += of_ceil_div(part.bands_end++->width, 2)) {
        const int64_t at = cut.rows.first + tile, line = at / job->x_tiles;
        const int64_t x = at % job->x_tiles * 2, y = line % job->y_tiles * 2;
        *part.bands_end = (winograd_band){.image = line / job->y_tiles,
                                          .y = y,
                                          .x = x,
                                          .height = of_min(2, job->height - y),
                                          .width = of_min(2 * (part.tiles - tile), job->width - x),
                                          .tile = tile};
        job->layout->open_band(&part, part.bands_end);
        winograd_take_band(job, part.bands_end, scratch + job->inputs_at + tile * job->pitch);
    }
    for (int64_t done = 0, count; done < cut.columns.count && *has_given_up == 0; done += count) {
        count = cut.columns.count - done;
        if (count >= job->most_columns + OF_LANES) count = job->most_columns;
        *has_given_up =
            !winograd_run_columns(&part, (gemm_span){cut.columns.first + done, count}, scratch);
    }
}

/* Says whether the result is complete, which it is unless the layout gives up. */
static bool winograd_run(const of_context *context, winograd_job *job) {
    const int64_t workers = job->grid.threads == 1 ? 1 : context->threads;
    const int64_t per_worker = job->own_at + job->own_count;
    uint16_t order[WINOGRAD_MAX_CHANNELS];
    winograd_shuffle(order, job->channels);
    job->order = order;
    job->bound = winograd_bound_of(job->channels, job->layout->weight_roundings);
    job->scratch = context->scratch;
    for (int64_t i = 0; i < workers; i++) job->scratch[i * per_worker] = 0;
    gemm_dispatch(context, job->grid.threads, winograd_task, job, job->grid.parts);
    for (int64_t i = 0; i < workers; i++)
        if (job->scratch[i * per_worker] != 0) return false;
    return true;
}

#endif
#endif
