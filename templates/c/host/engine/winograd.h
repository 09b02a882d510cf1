/* A 3x3 convolution of stride 1 on a channels-last input, by Winograd's F(2x2, 3x3).
 *
 * The arguments are those of the direct product, whose weights are followed by the 16 planes of
 * their transform. own/convolution_winograd_transforms.h says when the method is accurate. Here
 * the weights were tested at load, and a tile whose input does not suit is summed directly. */
#ifndef OF_ENGINE_WINOGRAD_H
#define OF_ENGINE_WINOGRAD_H

#include "product.h"

enum {
    WINOGRAD_PLANES = 16,
    WINOGRAD_MIN_SPREAD = 12, /* rows of a window, over all channels, that must share its size */
    WINOGRAD_NEAR_BYTES = 320 * 1024, /* weights this small stay in L2, beside a few tiles */
    WINOGRAD_FEW_TILES = 4 * GEMM_ROWS,
    WINOGRAD_MAX_TILES = PRODUCT_MAX_ROWS / 4,
    WINOGRAD_MAX_COLUMNS = 128
};

typedef struct {
    product_job direct, plane; /* neither has the epilogue */
    rows_problem problem;
    int64_t height, width, channels, y_tiles, x_tiles, tiles;
    int64_t threads, tile_parts, column_groups;
    int64_t pitch, input_plane, sum_pitch, sum_plane, per_worker; /* scratch, in elements */
    float *scratch;
} winograd_job;

typedef struct {
    const float *input;
    int64_t row;           /* of its first output */
    int64_t height, width; /* 2, or 1 at an odd edge */
    bool suits;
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
    job.direct = product_job_of(bare);
    job.channels = job.direct.depth / 9;
    bare.runs = (of_ints){one_run, 1}, bare.run_length = job.channels;
    job.plane = product_job_of(bare);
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

OF_INLINE of_vec winograd_abs(of_vec v) { return (of_vec)((of_mask)v & INT32_MAX); }

/* Transforms a tile's input into one row of each plane, and says whether it suits. Past an odd
 * edge the input is repeated: it reaches only outputs that do not exist. */
GEMM_OUTLINE bool winograd_take_input(const winograd_job *job, const winograd_tile *tile,
                                      float *to) {
    const int64_t *strides = job->problem.starts->strides;
    const int64_t down[] = {0, strides[1], 2 * strides[1], (tile->height + 1) * strides[1]};
    const int64_t across[] = {0, strides[2], 2 * strides[2], (tile->width + 1) * strides[2]};
    const int64_t channels = job->channels, plane = job->input_plane;
    for (int64_t done = 0; done < channels; done += OF_LANES) {
        const int64_t c = of_min(done, channels - OF_LANES);
        of_vec rows[4][4];
        GEMM_UNROLL for (int i = 0; i < 4; i++) {
            of_vec d[4];
            GEMM_UNROLL for (int j = 0; j < 4; j++) d[j] =
                v_load(tile->input + down[i] + across[j] + c);
            rows[i][0] = d[0] - d[2], rows[i][1] = d[1] + d[2];
            rows[i][2] = d[2] - d[1], rows[i][3] = d[1] - d[3];
        }
        GEMM_UNROLL for (int j = 0; j < 4; j++) {
            v_store(to + j * plane + c, rows[0][j] - rows[2][j]);
            v_store(to + (4 + j) * plane + c, rows[1][j] + rows[2][j]);
            v_store(to + (8 + j) * plane + c, rows[2][j] - rows[1][j]);
            v_store(to + (12 + j) * plane + c, rows[1][j] - rows[3][j]);
        }
    }
    of_vec sums[4][2], squares[4][2];
    GEMM_UNROLL for (int i = 0; i < 4; i++) {
        sums[i][0] = sums[i][1] = squares[i][0] = squares[i][1] = v_splat(0);
        for (int64_t done = 0; done < channels; done += OF_LANES) {
            const float *row = tile->input + down[i] + of_min(done, channels - OF_LANES);
            const of_vec middle =
                winograd_abs(v_load(row + across[1])) + winograd_abs(v_load(row + across[2]));
            GEMM_UNROLL for (int j = 0; j < 2; j++) {
                const of_vec size = middle + winograd_abs(v_load(row + across[3 * j]));
                sums[i][j] += size;
                squares[i][j] += size * size;
            }
        }
    }
    bool suits = true;
    GEMM_UNROLL for (int window = 0; window < 4; window++) {
        const int i = window / 2, j = window % 2;
        const float sum = gemm_sum_lanes(sums[i][j] + sums[i + 1][j] + sums[i + 2][j]);
        const float square = gemm_sum_lanes(squares[i][j] + squares[i + 1][j] + squares[i + 2][j]);
        suits &=
            sum == 0 || (sum > 1e-12f && sum < 1e12f && sum * sum >= WINOGRAD_MIN_SPREAD * square);
    }
    return suits;
}

static float *winograd_output(const winograd_job *job, const winograd_tile *tile, int64_t i,
                              int64_t j) {
    return job->problem.out + (tile->row + i * job->width + j) * job->problem.row_stride;
}

/* Turns one row of each plane of sums into a tile's outputs. */
GEMM_OUTLINE void winograd_write(const winograd_job *job, const winograd_tile *tile,
                                 const float *sums, int64_t column, int64_t columns) {
    const int64_t plane = job->sum_plane, height = tile->height;
    /* At an odd edge the output that does not exist is written first, in its neighbour's place. */
    const int64_t right = (tile->width - 1) * job->problem.row_stride;
    float *const out[] = {winograd_output(job, tile, 0, 0) + column,
                          winograd_output(job, tile, height - 1, 0) + column};
    for (int64_t done = 0; done < columns; done += OF_LANES) {
        const int64_t c = of_min(done, columns - OF_LANES);
        of_vec rows[2][4];
        GEMM_UNROLL for (int j = 0; j < 4; j++) {
            const float *from = sums + j * plane + c;
            const of_vec m1 = v_load(from + 4 * plane), m2 = v_load(from + 8 * plane);
            rows[0][j] = v_load(from) + (m1 + m2);
            rows[1][j] = (m1 - m2) - v_load(from + 12 * plane);
        }
        GEMM_UNROLL for (int i = 1; i >= 0; i--) {
            const of_vec *m = rows[i];
            v_store(out[i] + right + c, (m[1] - m[2]) - m[3]);
            v_store(out[i] + c, m[0] + (m[1] + m[2]));
        }
    }
}

/* Replaces the outputs of the tiles that do not suit. `part` has the columns, and room for sums. */
static void winograd_mend(const winograd_job *job, const winograd_tile *tiles, int64_t count,
                          product_part part) {
    const int64_t *strides = job->problem.starts->strides;
    float *outputs[PRODUCT_MAX_ROWS];
    part.rows = 0;
    for (const winograd_tile *tile = tiles; tile < tiles + count; tile++) {
        for (int64_t i = 0; !tile->suits && i < tile->height; i++) {
            for (int64_t j = 0; j < tile->width; j++) {
                outputs[part.rows] = winograd_output(job, tile, i, j) + part.column;
                part.starts[part.rows++] = tile->input + i * strides[1] + j * strides[2];
            }
        }
    }
    if (part.rows) product_multiply(&job->direct, &part);
    for (int64_t r = 0; r < part.rows; r++)
        memcpy(outputs[r], part.c + r * part.row_stride, (size_t)part.columns * sizeof(float));
}

static winograd_tile winograd_tile_at(const winograd_job *job, int64_t index) {
    const of_tensor *starts = job->problem.starts;
    const int64_t line = index / job->x_tiles, image = line / job->y_tiles;
    const int64_t x = index % job->x_tiles * 2, y = line % job->y_tiles * 2;
    const int64_t at = image * starts->strides[0] + y * starts->strides[1] + x * starts->strides[2];
    return (winograd_tile){(const float *)starts->data + at,
                           (image * job->height + y) * job->width + x, of_min(2, job->height - y),
                           of_min(2, job->width - x), true};
}

/* The epilogue takes neighbouring tiles together, a row of outputs at a time. */
static void winograd_finish(const winograd_job *job, const winograd_tile *tiles, int64_t count,
                            const product_part *part) {
    for (int64_t t = 0, x; t < count; t += of_ceil_div(x, 2)) {
        x = of_min(job->width - tiles[t].row % job->width, 2 * (count - t));
        for (int64_t i = 0; i < tiles[t].height; i++)
            rows_finish(&job->problem, tiles[t].row + i * job->width, x, part->column,
                        part->columns);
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
        tiles[t].suits = winograd_take_input(job, &tiles[t], inputs + t * job->pitch);
    }
    const float *starts[PRODUCT_MAX_ROWS + GEMM_ROWS];
    const int64_t plane_size = job->channels * job->plane.width, parts = job->plane.column_parts;
    const float *planes = job->problem.weights + 9 * plane_size;
    product_job plane = job->plane;
    product_part part = {.starts = starts, .rows = count, .row_stride = job->sum_pitch};
    const int64_t end = rows_cut(parts, job->column_groups, group + 1);
    for (int64_t across = rows_cut(parts, job->column_groups, group); across < end; across++) {
        part.column = product_first_column(&plane, across);
        part.columns = product_first_column(&plane, across + 1) - part.column;
        for (int64_t p = 0; p < WINOGRAD_PLANES; p++) {
            const int64_t next = (p + 1) % WINOGRAD_PLANES;
            plane.problem.weights = planes + next * plane_size;
            part.following = product_block(
                &plane, 0, next ? part.column : product_first_column(&plane, (across + 1) % parts));
            plane.problem.weights = planes + p * plane_size;
            for (int64_t t = 0; t < count; t++)
                starts[t] = inputs + p * job->input_plane + t * job->pitch;
            part.c = sums + p * job->sum_plane;
            product_multiply(&plane, &part);
        }
        for (int64_t t = 0; t < count; t++)
            winograd_write(job, &tiles[t], sums + t * job->sum_pitch, part.column, part.columns);
        part.c = sums;
        winograd_mend(job, tiles, count, part);
        winograd_finish(job, tiles, count, &part);
    }
}

of_status of_winograd_plan(const of_value *args, of_call *call) {
    const winograd_job job = winograd_job_of(args, &call->context);
    call->scratch_bytes = call->context.threads * job.per_worker * OF_REAL_BYTES;
    return OF_OK;
}

of_status of_winograd_run(const of_value *args, of_call *call) {
    winograd_job job = winograd_job_of(args, &call->context);
    job.scratch = call->context.scratch;
    rows_share_out(&call->context, job.threads, winograd_task, &job,
                   job.tile_parts * job.column_groups);
    return OF_OK;
}

#endif
