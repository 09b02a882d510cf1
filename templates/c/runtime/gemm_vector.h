/* A vector times a matrix. Each element of the matrix is used once, so it is read in place. */
#ifndef OF_GEMM_VECTOR_H
#define OF_GEMM_VECTOR_H

#include "gemm_blocks.h"

enum {
    GEMV_MAX_COLUMNS = 16384,
    GEMV_ROWS = 4,                   /* streams read side by side */
    GEMV_DEPTH = 256,                /* terms in a partial sum */
    GEMV_DOT_DEPTH = 256 * OF_LANES, /* the same, in each lane of a dot product */
    GEMV_COST = 8                    /* of an element, in multiply-adds of a tile */
};

/* out[n] = vector[k] x matrix[k, n], for each batch. */
typedef struct {
    const of_tensor *out, *vector, *matrix;
    int64_t batches, n, k;
    int64_t vector_batch_stride, vector_stride, batch_stride, row_stride, column_stride;
    bool by_dots; /* the columns are dense, rather than the rows */
    int64_t threads, tasks, parts, depth, width, per_worker;
    of_real *scratch;
} gemv_job;

static inline void gemv_plan(gemv_job *job, int threads) {
    const int64_t units = of_ceil_div(job->n, GEMM_COLUMNS);
    job->by_dots = job->row_stride == 1 && (job->column_stride != 1 || job->n == 1);
    job->threads = gemm_useful_threads(threads, GEMV_COST * (double)job->batches * (double)job->n *
                                                    (double)job->k);
    job->parts = of_ceil_div(job->n, GEMV_MAX_COLUMNS);
    if (job->batches < job->threads)
        job->parts = of_min(units, of_ceil_div(job->parts, job->threads) * job->threads);
    job->tasks = of_min(job->batches * job->parts, job->threads == 1 ? 1 : 32 * job->threads);
    job->depth = of_min(job->k, job->by_dots ? GEMV_DOT_DEPTH : GEMV_DEPTH);
    job->width = gemm_aligned(of_ceil_div(units, job->parts) * GEMM_COLUMNS);
    job->per_worker = 2 * job->width + gemm_aligned(job->depth) +
                      (job->by_dots ? GEMM_ROWS * gemm_aligned(job->depth) : job->width);
}

OF_INLINE void gemv_add_rows(const of_dtype dtype, const int rows, of_real *sums,
                             const of_real *factors, const char *matrix, int64_t row_bytes,
                             int64_t columns) {
    of_vec scales[GEMV_ROWS];
    GEMM_UNROLL for (int r = 0; r < rows; r++) scales[r] = v_splat(factors[r]);
    for (int64_t j = 0; j < columns; j += OF_LANES) {
        const char *place = matrix + j * OF_SIZE_OF(dtype);
        of_vec sum = v_load(sums + j);
        GEMM_UNROLL for (int r = 0; r < rows; r++) sum =
            gemm_fma(scales[r], gemm_load_as(dtype, place + r * row_bytes), sum);
        v_store(sums + j, sum);
    }
}

OF_INLINE void gemv_add_matrix_as(const of_dtype dtype, of_real *sums, const of_real *factors,
                                  const char *matrix, int64_t row_bytes, int64_t depth,
                                  int64_t columns) {
    int64_t k = 0;
    for (; k + GEMV_ROWS <= depth; k += GEMV_ROWS)
        gemv_add_rows(dtype, GEMV_ROWS, sums, factors + k, matrix + k * row_bytes, row_bytes,
                      columns);
    for (; k < depth; k++)
        gemv_add_rows(dtype, 1, sums, factors + k, matrix + k * row_bytes, 0, columns);
}

/* Of dense rows, which are whole vectors of OF_COMPUTE or of a dtype that is widened. */
GEMM_OUTLINE void gemv_add_matrix(of_dtype dtype, of_real *sums, const of_real *factors,
                                  const char *matrix, int64_t row_bytes, int64_t depth,
                                  int64_t columns) {
#define GEMV_CASE(each, is_taken)      \
    if ((is_taken) && dtype == (each)) \
        gemv_add_matrix_as(each, sums, factors, matrix, row_bytes, depth, columns);
    GEMV_CASE(OF_COMPUTE, true)
    GEMM_EACH_WIDENED(GEMV_CASE)
#undef GEMV_CASE
}

/* Adds `depth` scaled rows to `sums`. `row` is room for one that has to be converted. */
static void gemv_by_rows(const gemv_job *job, of_real *sums, of_real *row, const of_real *factors,
                         const char *corner, int64_t depth, int64_t columns) {
    const of_dtype dtype = job->matrix->dtype;
    const int64_t stride = job->row_stride, size = of_item_size(dtype);
    const bool widens = gemm_widens(dtype) && job->n >= OF_LANES;
    if ((dtype != OF_COMPUTE && !widens) || job->column_stride != 1) {
        gemm_clear(row, gemm_aligned(columns));
        for (int64_t k = 0; k < depth; k++) {
            of_convert(row, OF_COMPUTE, 1, corner + k * stride * size, dtype, job->column_stride,
                       columns);
            gemv_add_rows(OF_COMPUTE, 1, sums, factors + k, (const char *)row, 0, columns);
        }
        return;
    }
    const int64_t rest = columns % OF_LANES, whole = columns - rest;
    gemv_add_matrix(dtype, sums, factors, corner, stride * size, depth, whole);
    if (widens && rest) { /* the vector that ends the matrix, and overlaps the one before */
        gemm_clear(row, OF_LANES);
        gemv_add_matrix(dtype, row, factors, corner + (columns - OF_LANES) * size, stride * size,
                        depth, OF_LANES);
        gemm_copy(sums + whole, row + OF_LANES - rest, rest);
        return;
    }
    const of_real *matrix = (const of_real *)(const void *)corner;
    for (int64_t j = whole; j < columns; j++) {
        of_real sum = 0;
        for (int64_t k = 0; k < depth; k++)
            sum = gemm_add(sum, gemm_mul(factors[k], matrix[k * stride + j]));
        sums[j] = sum;
    }
}

/* Multiplies by up to GEMM_ROWS dense columns that are widened. `depth` is whole vectors. */
GEMM_OUTLINE void gemv_widened_dots(of_dtype dtype, of_real *sums, const of_real *factors,
                                    const char *first, int64_t column_bytes, int64_t depth,
                                    int64_t count) {
    const void *columns[GEMM_ROWS];
    of_real totals[GEMM_ROWS] = {0};
    for (int r = 0; r < GEMM_ROWS; r++) columns[r] = first + (r < count ? r * column_bytes : 0);
#define GEMV_CASE(each, is_taken) \
    if ((is_taken) && dtype == (each)) gemm_dot_rows(each, totals, columns, factors, depth);
    GEMM_EACH_WIDENED(GEMV_CASE)
#undef GEMV_CASE
    gemm_copy(sums, totals, count);
}

/* `spare` is room for a strip of columns that have to be converted. */
static void gemv_by_dots(const gemv_job *job, of_real *sums, of_real *spare, const of_real *factors,
                         const char *corner, int64_t depth, int64_t columns) {
    const of_dtype dtype = job->matrix->dtype;
    const int64_t size = of_item_size(dtype), column_bytes = job->column_stride * size;
    const int64_t widened = gemm_widens(dtype) ? depth - depth % OF_LANES : 0;
    gemm_strip strip = {.depth = depth - widened};
    for (int64_t j = 0; j < columns; j += GEMM_ROWS) {
        const char *first = corner + j * column_bytes;
        strip.rows = of_min(GEMM_ROWS, columns - j);
        if (widened)
            gemv_widened_dots(dtype, sums + j, factors, first, column_bytes, widened, strip.rows);
        if (!strip.depth) continue;
        for (int64_t r = 0; r < strip.rows; r++) {
            const void *column = first + r * column_bytes + widened * size;
            strip.a[r] = dtype == OF_COMPUTE ? column : spare + r * depth;
            if (dtype != OF_COMPUTE)
                of_convert(spare + r * depth, OF_COMPUTE, 1, column, dtype, 1, strip.depth);
        }
        for (int64_t r = strip.rows; r < GEMM_ROWS; r++) strip.a[r] = strip.a[0];
        gemm_run_dots(&strip, factors + widened, &(gemm_target){sums + j, 1, widened > 0});
    }
}

static void gemv_run_part(const gemv_job *job, int64_t batch, gemm_span columns, of_real *totals) {
    of_real *partial = totals + job->width, *factors = partial + job->width;
    of_real *spare = factors + gemm_aligned(job->depth);
    for (int64_t k = 0; k < job->k; k += job->depth) {
        const int64_t depth = of_min(job->depth, job->k - k);
        const char *corner =
            of_address(job->matrix, batch * job->batch_stride + k * job->row_stride +
                                        columns.first * job->column_stride);
        of_real *sums = k ? partial : totals;
        of_convert(
            factors, OF_COMPUTE, 1,
            of_address(job->vector, batch * job->vector_batch_stride + k * job->vector_stride),
            job->vector->dtype, job->vector_stride, depth);
        gemm_clear(sums, gemm_aligned(columns.count));
        if (job->by_dots) gemv_by_dots(job, sums, spare, factors, corner, depth, columns.count);
        else gemv_by_rows(job, sums, spare, factors, corner, depth, columns.count);
        for (int64_t j = 0; k && j < columns.count; j += OF_LANES)
            v_store(totals + j, v_add(v_load(totals + j), v_load(partial + j)));
    }
    gemm_write(job->out, batch * job->n + columns.first, totals, columns.count);
}

static void gemv_run_task(void *closure, int64_t task, int worker) {
    const gemv_job *job = closure;
    const gemm_span parts = gemm_share(job->batches * job->parts, 1, job->tasks, task);
    for (int64_t i = parts.first; i < parts.first + parts.count; i++)
        gemv_run_part(job, i / job->parts,
                      gemm_share(job->n, GEMM_COLUMNS, job->parts, i % job->parts),
                      job->scratch + worker * job->per_worker);
}

#endif
