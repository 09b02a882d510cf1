/* A 3x3 convolution of stride 1 on a channels-last input, by Winograd's F(2x2, 3x3).
 *
 * The arguments are those of the direct product, but for the weights, which are laid out by
 * runner/backends/cpu/winograd.py. Outputs whose error is in doubt are summed directly. */
#ifndef OF_ENGINE_WINOGRAD_H
#define OF_ENGINE_WINOGRAD_H

#include "own/convolution_winograd_transforms.h"
#include "product.h"

enum {
    WINOGRAD_NEAR_BYTES = 360 * 1024, /* weights this small stay in L2, beside a few tiles */
    WINOGRAD_FEW_TILES = 4 * GEMM_ROWS,
    WINOGRAD_MAX_TILES = PRODUCT_MAX_ROWS / 4,
    WINOGRAD_MAX_COLUMNS = 128
};

typedef struct {
    product_job plane; /* only cuts the columns into parts */
    rows_problem problem;
    int64_t height, width, channels, y_tiles, x_tiles, tiles;
    int64_t threads, tile_parts, column_groups;
    int64_t pitch, input_plane, sum_pitch, sum_plane, per_worker; /* scratch, in elements */
    float *scratch;
    const float *planes, *kernels, *bias;
    const uint16_t *order;
    winograd_bound bound;
} winograd_job;

typedef struct {
    const float *input;
    int64_t row;           /* of its first output */
    int64_t height, width; /* 2, or 1 at an odd edge */
} winograd_tile;

/* Rows and planes lie an odd number of lines apart, so that they fall in different cache sets. */
static int64_t winograd_spaced(int64_t count) {
    return (of_ceil_div(count, GEMM_LINE) | 1) * GEMM_LINE;
}

static winograd_job winograd_job_of(const of_value *args, const of_context *context) {
    static const int64_t one_run[] = {0};
    winograd_job job = {.problem = rows_problem_of(args), .column_groups = 1};
    rows_problem bare = job.problem;
    bare.epilogue = (rows_epilogue){0};
    job.channels = bare.run_length / 3;
    bare.runs = (of_ints){one_run, 1}, bare.run_length = job.channels;
    job.plane = product_job_of(bare);
    job.planes = bare.weights;
    job.kernels = job.planes + WINOGRAD_PLANES * job.channels * job.plane.width;
    job.bias = job.kernels + 9 * job.channels * bare.columns;
    job.height = bare.starts->shape[1], job.width = bare.starts->shape[2];
    job.y_tiles = of_ceil_div(job.height, 2), job.x_tiles = of_ceil_div(job.width, 2);
    job.tiles = bare.starts->shape[0] * job.y_tiles * job.x_tiles;
    job.threads = rows_useful_threads(context, WINOGRAD_PLANES * (double)job.tiles *
                                                   (double)job.channels * (double)bare.columns);

    const int64_t weight_bytes = WINOGRAD_PLANES * job.channels * job.plane.width * OF_REAL_BYTES;
    const bool is_near = weight_bytes <= WINOGRAD_NEAR_BYTES;
    const int64_t panels = product_most_parts(&job.plane);
    int64_t *column_parts = &job.plane.column_parts;
    *column_parts = of_max(*column_parts, of_ceil_div(panels * GEMM_COLUMNS, WINOGRAD_MAX_COLUMNS));
    job.tile_parts = of_ceil_div(job.tiles, is_near ? WINOGRAD_FEW_TILES : WINOGRAD_MAX_TILES);
    /* With few tiles, threads take other columns of the same ones, and each transforms them. */
    if (job.tile_parts < job.threads) {
        job.column_groups = of_min(of_ceil_div(job.threads, job.tile_parts), panels);
        *column_parts =
            of_min(of_ceil_div(*column_parts, job.column_groups) * job.column_groups, panels);
    } else {
        job.tile_parts = of_min(of_ceil_div(job.tile_parts, job.threads) * job.threads, job.tiles);
    }
    const int64_t tiles = of_ceil_div(job.tiles, job.tile_parts);
    job.pitch = winograd_spaced(job.channels);
    job.sum_pitch = winograd_spaced(of_ceil_div(panels, *column_parts) * GEMM_COLUMNS + OF_LANES);
    job.input_plane = winograd_spaced(tiles * job.pitch);
    job.sum_plane = winograd_spaced(tiles * job.sum_pitch);
    job.per_worker = WINOGRAD_PLANES * (job.input_plane + job.sum_plane);
    return job;
}

/* Transforms a tile's input into one row of each plane. Past an odd edge the input is repeated: it
 * reaches only outputs that do not exist. */
GEMM_OUTLINE void winograd_take_input(const winograd_job *job, const winograd_tile *tile,
                                      float *to) {
    const int64_t *strides = job->problem.starts->strides;
    const int64_t down[] = {0, strides[1], 2 * strides[1], (tile->height + 1) * strides[1]};
    const int64_t across[] = {0, strides[2], 2 * strides[2], (tile->width + 1) * strides[2]};
    const int64_t channels = job->channels, plane = job->input_plane;
    const float *input = tile->input;
    for (int64_t done = 0; done < channels; done += OF_LANES) {
        const int64_t c = of_min(done, channels - OF_LANES);
        of_vec inputs[16];
        GEMM_UNROLL for (int p = 0; p < 16; p++) inputs[p] =
            v_load(input + down[p / 4] + across[p % 4] + c);
        winograd_store_input(to + c, plane, inputs);
    }
}

static float *winograd_output(const winograd_job *job, const winograd_tile *tile, int64_t i,
                              int64_t j) {
    return job->problem.out + (tile->row + i * job->width + j) * job->problem.row_stride;
}

/* Turns one row of each plane of sums into a tile's outputs, with `doubts` for each vector. */
GEMM_OUTLINE void winograd_write(const winograd_job *job, const winograd_tile *tile,
                                 const float *sums, int64_t column, int64_t columns,
                                 uint64_t *doubts) {
    const int64_t plane = job->sum_plane;
    const winograd_bound bound = job->bound;
    /* At an odd edge the output that does not exist is written first, in its neighbour's place. */
    const int64_t right = (tile->width - 1) * job->problem.row_stride;
    float *const out[] = {winograd_output(job, tile, 0, 0) + column,
                          winograd_output(job, tile, tile->height - 1, 0) + column};
    for (int64_t done = 0; done < columns; done += OF_LANES) {
        const int64_t c = of_min(done, columns - OF_LANES);
        of_vec outputs[4];
        *doubts++ =
            winograd_load_outputs(outputs, sums + c, plane, &bound, v_load(job->bias + column + c));
        GEMM_UNROLL for (int k = 3; k >= 0; k--)
            v_store(out[k / 2] + k % 2 * right + c, outputs[k]);
    }
}

/* Replaces a tile's doubted outputs in the vector that starts at `column`. */
static void winograd_mend(const winograd_job *job, const winograd_tile *tile, int64_t column,
                          uint64_t doubts) {
    const int64_t *strides = job->problem.starts->strides, channels = job->channels;
    for (; doubts; doubts &= doubts - 1) {
        const int bit = __builtin_ctzll(doubts), i = bit / OF_LANES / 2, j = bit / OF_LANES % 2;
        const int64_t c = column + bit % OF_LANES;
        if (i >= tile->height || j >= tile->width) continue;
        winograd_output(job, tile, i, j)[c] =
            winograd_direct_sum(job->kernels + c * 9 * channels,
                                tile->input + i * strides[1] + j * channels, strides[1], channels);
    }
}

static winograd_tile winograd_tile_at(const winograd_job *job, int64_t index) {
    const of_tensor *starts = job->problem.starts;
    const int64_t line = index / job->x_tiles, image = line / job->y_tiles;
    const int64_t x = index % job->x_tiles * 2, y = line % job->y_tiles * 2;
    const int64_t at = image * starts->strides[0] + y * starts->strides[1] + x * starts->strides[2];
    return (winograd_tile){(const float *)starts->data + at,
                           (image * job->height + y) * job->width + x, of_min(2, job->height - y),
                           of_min(2, job->width - x)};
}

/* The epilogue takes neighbouring tiles together, a row of outputs at a time. */
static void winograd_finish(const winograd_job *job, const winograd_tile *tiles, int64_t count,
                            int64_t column, int64_t columns) {
    for (int64_t t = 0, x; t < count; t += of_ceil_div(x, 2)) {
        x = of_min(job->width - tiles[t].row % job->width, 2 * (count - t));
        for (int64_t i = 0; i < tiles[t].height; i++)
            rows_finish(&job->problem, tiles[t].row + i * job->width, x, column, columns);
    }
}

static void winograd_task(void *closure, int64_t index, int worker) {
    const winograd_job *job = closure;
    const int64_t down = index / job->column_groups, group = index % job->column_groups;
    const int64_t first = rows_cut(job->tiles, job->tile_parts, down);
    const int64_t count = rows_cut(job->tiles, job->tile_parts, down + 1) - first;
    float *inputs = job->scratch + worker * job->per_worker;
    float *sums = inputs + WINOGRAD_PLANES * job->input_plane;
    winograd_tile tiles[WINOGRAD_MAX_TILES];
    for (int64_t t = 0; t < count; t++) {
        tiles[t] = winograd_tile_at(job, first + t);
        winograd_take_input(job, &tiles[t], inputs + t * job->pitch);
    }
    const int64_t plane_size = job->channels * job->plane.width, parts = job->plane.column_parts;
    winograd_product product = {.order = job->order,
                                .channels = job->channels,
                                .rows = count,
                                .left_pitch = job->pitch,
                                .sum_pitch = job->sum_pitch};
    const int64_t end = rows_cut(parts, job->column_groups, group + 1);
    for (int64_t across = rows_cut(parts, job->column_groups, group); across < end; across++) {
        const int64_t column = product_first_column(&job->plane, across);
        const int64_t columns = product_first_column(&job->plane, across + 1) - column;
        const int64_t following = product_first_column(&job->plane, (across + 1) % parts);
        product.columns = columns;
        for (int64_t p = 0; p < WINOGRAD_PLANES; p++) {
            product.left = inputs + p * job->input_plane;
            product.panels = job->planes + p * plane_size + column * job->channels;
            product.following = p + 1 < WINOGRAD_PLANES ? product.panels + plane_size
                                                        : job->planes + following * job->channels;
            product.sums = sums + p * job->sum_plane;
            winograd_multiply(&product);
        }
        uint64_t doubts[WINOGRAD_MAX_TILES][WINOGRAD_MAX_COLUMNS / OF_LANES + 1];
        for (int64_t t = 0; t < count; t++)
            winograd_write(job, &tiles[t], sums + t * job->sum_pitch, column, columns, doubts[t]);
        /* The tiles are the inner loop, so that a few columns' kernels stay in cache. */
        for (int64_t done = 0; done < columns; done += OF_LANES)
            for (int64_t t = 0; t < count; t++)
                winograd_mend(job, &tiles[t], column + of_min(done, columns - OF_LANES),
                              doubts[t][done / OF_LANES]);
        winograd_finish(job, tiles, count, column, columns);
    }
}

of_status of_winograd_plan(const of_value *args, of_call *call) {
    const winograd_job job = winograd_job_of(args, &call->context);
    call->scratch_bytes = call->context.threads * job.per_worker * OF_REAL_BYTES;
    return OF_OK;
}

of_status of_winograd_run(const of_value *args, of_call *call) {
    winograd_job job = winograd_job_of(args, &call->context);
    uint16_t order[WINOGRAD_MAX_CHANNELS];
    winograd_shuffle(order, job.channels);
    job.order = order;
    job.bound = winograd_bound_of(job.channels, WINOGRAD_ROUNDED_ONCE);
    job.scratch = call->context.scratch;
    rows_share_out(&call->context, job.threads, winograd_task, &job,
                   job.tile_parts * job.column_groups);
    return OF_OK;
}

#endif
