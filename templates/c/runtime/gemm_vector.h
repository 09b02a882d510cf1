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

OF_INLINE void gemv_add_rows(const int rows, of_real *sums, const of_real *factors,
                             const of_real *matrix, int64_t row_stride, int64_t columns) {
    of_vec scales[GEMV_ROWS];
    GEMM_UNROLL for (int r = 0; r < rows; r++) scales[r] = v_splat(factors[r]);
    for (int64_t j = 0; j < columns; j += OF_LANES) {
        of_vec sum = v_load(sums + j);
        GEMM_UNROLL for (int r = 0; r < rows; r++) sum =
            gemm_fma(scales[r], v_load(matrix + r * row_stride + j), sum);
        v_store(sums + j, sum);
    }
}

/* Adds `depth` scaled rows to `sums`. `row` is room for one that has to be converted. */
static void gemv_by_rows(const gemv_job *job, of_real *sums, of_real *row, const of_real *factors,
                         const char *corner, int64_t depth, int64_t columns) {
    const of_dtype dtype = job->matrix->dtype;
    const int64_t stride = job->row_stride;
    if (dtype != OF_COMPUTE || job->column_stride != 1) {
        gemm_clear(row, gemm_aligned(columns));
        for (int64_t k = 0; k < depth; k++) {
            of_convert(row, OF_COMPUTE, 1, corner + k * stride * of_item_size(dtype), dtype,
                       job->column_stride, columns);
            gemv_add_rows(1, sums, factors + k, row, 0, columns);
        }
        return;
    }
    const of_real *matrix = (const of_real *)(const void *)corner;
    const int64_t whole = columns - columns % OF_LANES;
    int64_t k = 0;
    for (; k + GEMV_ROWS <= depth; k += GEMV_ROWS)
        gemv_add_rows(GEMV_ROWS, sums, factors + k, matrix + k * stride, stride, whole);
    for (; k < depth; k++) gemv_add_rows(1, sums, factors + k, matrix + k * stride, 0, whole);
    for (int64_t j = whole; j < columns; j++) {
        of_real sum = 0;
        for (k = 0; k < depth; k++)
            sum = gemm_add(sum, gemm_mul(factors[k], matrix[k * stride + j]));
        sums[j] = sum;
    }
}

/* `spare` is room for a strip of columns that have to be converted. */
static void gemv_by_dots(const gemv_job *job, of_real *sums, of_real *spare, const of_real *factors,
                         const char *corner, int64_t depth, int64_t columns) {
    const of_dtype dtype = job->matrix->dtype;
    const int64_t column_bytes = job->column_stride * of_item_size(dtype);
    gemm_strip strip = {.depth = depth};
    for (int64_t j = 0; j < columns; j += GEMM_ROWS) {
        strip.rows = of_min(GEMM_ROWS, columns - j);
        for (int64_t r = 0; r < strip.rows; r++) {
            const void *column = corner + (j + r) * column_bytes;
            strip.a[r] = dtype == OF_COMPUTE ? column : spare + r * depth;
            if (dtype != OF_COMPUTE)
                of_convert(spare + r * depth, OF_COMPUTE, 1, column, dtype, 1, depth);
        }
        for (int64_t r = strip.rows; r < GEMM_ROWS; r++) strip.a[r] = strip.a[0];
        gemm_run_dots(&strip, factors, &(gemm_target){sums + j, 1, false});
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
