/* c = a x b, for one pair of matrices or a batch of them.
 *
 * `c` is dense and row-major, [M, N] or [B, M, N]. Its dtype is OF_COMPUTE, or a 16-bit float,
 * in which case the sum is kept in float32 and rounded once. `a` is [M, K] or [B, M, K] and `b` is
 * [K, N] or [B, K, N], with any strides and dtypes. Any size may be zero. Integers wrap. */
#ifndef OF_GEMM_H
#define OF_GEMM_H

#include "gemm_blocks.h"
#include "gemm_vector.h"

typedef struct {
    int64_t batch, row, column;
} gemm_axes;

static inline gemm_axes gemm_shape(const of_tensor *t) {
    return (gemm_axes){t->rank == 3 ? t->shape[0] : 1, t->shape[t->rank - 2],
                       t->shape[t->rank - 1]};
}

/* A dim of size 1 counts as dense, whatever stride it was given. */
GEMM_OUTLINE gemm_axes gemm_strides(const of_tensor *t) {
    gemm_axes shape = gemm_shape(t);
    return (gemm_axes){shape.batch > 1 ? t->strides[0] : 0,
                       shape.row > 1 ? t->strides[t->rank - 2] : 1,
                       shape.column > 1 ? t->strides[t->rank - 1] : 1};
}

/* Plans a product with one row or one column as a GEMV, and says whether it did. */
GEMM_OUTLINE bool gemm_as_vector(gemv_job *job, int threads, const of_tensor *c, const of_tensor *a,
                                 const of_tensor *b) {
    const gemm_axes shape = gemm_shape(c);
    if (shape.row > 1 && shape.column > 1) return false;
    const bool one_row = shape.row == 1;
    /* Dense columns of bytes are quicker as words, which are not packed for so few rows. */
    if (shape.column > 1 && gemm_strides(b).row == 1 && b->dtype == OF_INT8 &&
        gemm_format_of(a->dtype, b->dtype).terms == 4)
        return false;
    *job = (gemv_job){.out = c, .vector = one_row ? a : b, .matrix = one_row ? b : a};
    const gemm_axes vector = gemm_strides(job->vector), matrix = gemm_strides(job->matrix);
    job->batches = shape.batch;
    job->n = shape.row * shape.column;
    job->k = gemm_shape(a).column;
    job->vector_batch_stride = vector.batch;
    job->vector_stride = one_row ? vector.column : vector.row;
    job->batch_stride = matrix.batch;
    job->row_stride = one_row ? matrix.row : matrix.column;
    job->column_stride = one_row ? matrix.column : matrix.row;
    gemv_plan(job, threads);
    return true;
}

static inline gemm_plan gemm_as_blocks(int threads, const of_tensor *c, const of_tensor *a,
                                       const of_tensor *b) {
    const gemm_axes shape = gemm_shape(c);
    return gemm_plan_blocks(threads, c->dtype, shape.batch, shape.row, shape.column,
                            gemm_shape(a).column, gemm_origin_of(b->dtype, gemm_strides(b).column),
                            gemm_format_of(a->dtype, b->dtype));
}

static inline bool gemm_is_empty(const of_tensor *c) {
    const gemm_axes shape = gemm_shape(c);
    return !shape.batch || !shape.row || !shape.column;
}

/* Bytes of scratch for `of_gemm`. Reads no data. */
static inline int64_t of_gemm_scratch(int threads, const of_tensor *c, const of_tensor *a,
                                      const of_tensor *b) {
    gemv_job vector;
    if (gemm_is_empty(c) || !gemm_shape(a).column) return 0;
    if (gemm_as_vector(&vector, threads, c, a, b))
        return gemm_scratch_bytes(threads, vector.threads, vector.per_worker);
    const gemm_plan plan = gemm_as_blocks(threads, c, a, b);
    return gemm_scratch_bytes(threads, plan.grid.threads, plan.per_worker);
}

static inline bool gemm_is_blocked(const of_tensor *c, const of_tensor *a) {
    const gemm_axes shape = gemm_shape(c);
    return shape.batch && shape.row > 1 && shape.column > 1 && gemm_shape(a).column;
}

/* `finish` is called only if the product is blocked. */
static inline void gemm_multiply(const of_context *context, const of_tensor *c, const of_tensor *a,
                                 const of_tensor *b, gemm_finisher finish,
                                 const void *finish_state) {
    gemv_job vector;
    if (gemm_is_empty(c)) return;
    if (!gemm_shape(a).column) {
        memset(c->data, 0, (size_t)(of_numel(c) * of_item_size(c->dtype)));
        return;
    }
    if (gemm_as_vector(&vector, context->threads, c, a, b)) {
        vector.scratch = context->scratch;
        gemm_dispatch(context, vector.threads, gemv_run_task, &vector, vector.tasks);
        return;
    }
    const gemm_axes left = gemm_strides(a), right = gemm_strides(b);
    gemm_job job = {
        .plan = gemm_as_blocks(context->threads, c, a, b),
        .c = c,
        .groups = gemm_shape(c).batch,
        .left = gemm_left_of(a, left.row, gemm_shape(a).column, left.column),
        .left_group_stride = left.batch,
        .right = gemm_source_of(b),
        .right_group_stride = right.batch,
        .right_row_stride = right.row,
        .right_column_stride = right.column,
        .finish = finish,
        .finish_state = finish_state,
    };
    gemm_run_job(context, &job);
}

static inline void of_gemm(const of_context *context, const of_tensor *c, const of_tensor *a,
                           const of_tensor *b) {
    gemm_multiply(context, c, a, b, NULL, NULL);
}

#endif
