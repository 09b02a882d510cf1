/* Rows times packed weights: a linear layer, or a convolution of a channels-last input.
 *
 * The weights are [depth block][panel][depth][GEMM_COLUMNS], the last panel completed with zeros.
 * Each sum runs through the depth in order, a block at a time, however the work is shared. */
#ifndef OF_PRODUCT_H
#define OF_PRODUCT_H

#include "panels.h"
#include "rows.h"

enum {
    PRODUCT_MAX_DEPTH = 384, /* a strip stays in L1, and long sums are blocked */
    /* These weights and the next stay in L2, which is 1 MB or more wherever vectors are widest. */
    PRODUCT_BLOCK_BYTES = (OF_VECTOR_BYTES > 32 ? 256 : 128) * 1024,
    PRODUCT_MAX_ROWS = 44 * GEMM_ROWS, /* that meet a block of weights */
    PRODUCT_AMPLE_ROWS = 8 * GEMM_ROWS /* enough to hide the wait for one */
};

typedef struct {
    rows_problem problem;
    int64_t depth, block_depth;
    int64_t width; /* of the packed weights */
    int64_t row_parts, column_parts;
    const of_tensor *aside; /* an operand of the epilogue that is as large as the result, if any */
} product_job;

typedef struct {
    const float **starts; /* of its rows, with room for GEMM_ROWS more */
    int64_t row, rows, column, columns;
    float *c;
    int64_t row_stride;
    const float *following; /* the weights that the next part begins with */
} product_part;

int64_t of_panel_columns(void) { return GEMM_COLUMNS; }

int64_t of_block_depth(int64_t depth) {
    const int64_t even = of_ceil_div(depth, of_ceil_div(depth, PRODUCT_MAX_DEPTH));
    return of_min(depth, of_ceil_div(even, GEMM_LINE) * GEMM_LINE);
}

/* A last panel with less than a vector never starts a part, which the epilogue could not take. */
static int64_t product_most_parts(const product_job *job) {
    return (job->problem.columns - OF_LANES) / GEMM_COLUMNS + 1;
}

static int64_t product_first_column(const product_job *job, int64_t part) {
    if (part == job->column_parts) return job->problem.columns;
    return rows_cut(product_most_parts(job), job->column_parts, part) * GEMM_COLUMNS;
}

static product_job product_job_of(rows_problem problem) {
    product_job job = {.problem = problem, .depth = problem.runs.count * problem.run_length};
    job.block_depth = of_block_depth(job.depth);
    job.width = of_ceil_div(problem.columns, GEMM_COLUMNS) * GEMM_COLUMNS;
    const int64_t panels = PRODUCT_BLOCK_BYTES / OF_REAL_BYTES / GEMM_COLUMNS / job.block_depth;
    job.column_parts = of_ceil_div(product_most_parts(&job), of_max(panels, 1));
    job.row_parts = of_ceil_div(problem.rows, PRODUCT_MAX_ROWS);
    for (int64_t k = 0; k < problem.epilogue.operands.count; k++) {
        const of_tensor *t = &problem.epilogue.operands.items[k];
        if (t->strides[0] && t->strides[1] && t->dtype == OF_FLOAT32) job.aside = t;
    }
    return job;
}

static const float *product_block(const product_job *job, int64_t k, int64_t column) {
    return job->problem.weights + k * job->width +
           column * of_min(job->block_depth, job->depth - k);
}

/* Lists the runs of a block of the depth, and returns their end. */
static panel_run *product_runs(panel_run *to, const rows_problem *problem, int64_t k,
                               int64_t depth) {
    for (int64_t run = k / problem->run_length, at = k % problem->run_length; depth;
         run++, at = 0) {
        *to = (panel_run){problem->runs.items[run] + at, of_min(depth, problem->run_length - at)};
        depth -= to++->count;
    }
    return to;
}

GEMM_OUTLINE void product_multiply(const product_job *job, const product_part *part) {
    const int64_t strips = of_ceil_div(part->rows, GEMM_ROWS);
    const int64_t low = part->rows / strips, tall = part->rows % strips;
    const int64_t panel_row_bytes = GEMM_COLUMNS * OF_REAL_BYTES;
    panel_run runs[PRODUCT_MAX_DEPTH];
    for (int64_t r = 0; r < GEMM_ROWS; r++) part->starts[part->rows + r] = part->starts[0];
    for (int64_t k = 0; k < job->depth; k += job->block_depth) {
        const int64_t depth = of_min(job->block_depth, job->depth - k);
        const bool is_last = k + depth == job->depth;
        const float *b = product_block(job, k, part->column);
        panel_strip strip = {
            .depth = depth,
            .runs = runs,
            .runs_end = product_runs(runs, &job->problem, k, depth),
            .ahead = (uintptr_t)(is_last ? part->following
                                         : product_block(job, k + depth, part->column)),
            .pace = (uintptr_t)of_min(of_ceil_div(4 * panel_row_bytes, strips), panel_row_bytes),
        };
        for (int64_t i = 0, r = 0; i < strips; i++, r += strip.rows) {
            strip.a = part->starts + r, strip.rows = low + (i < tall);
            if (is_last && job->aside) {
                const int64_t stride = job->aside->strides[0];
                strip.aside =
                    (uintptr_t)of_address(job->aside, (part->row + r) * stride + part->column);
                strip.aside_row_bytes = (uintptr_t)stride * OF_REAL_BYTES;
            }
            panel_multiply(&strip, b, part->columns,
                           (panel_target){part->c + r * part->row_stride, part->row_stride, k > 0});
            if (is_last)
                rows_finish(&job->problem, part->row + r, strip.rows, part->column, part->columns);
        }
    }
}

static void product_task(void *closure, int64_t index, int worker) {
    (void)worker;
    const product_job *job = closure;
    const rows_problem *problem = &job->problem;
    const int64_t down = index / job->column_parts, across = index % job->column_parts;
    const float *starts[PRODUCT_MAX_ROWS + GEMM_ROWS];
    product_part part = {.starts = starts, .row_stride = problem->row_stride};
    part.row = rows_cut(problem->rows, job->row_parts, down);
    part.rows = rows_cut(problem->rows, job->row_parts, down + 1) - part.row;
    part.column = product_first_column(job, across);
    part.columns = product_first_column(job, across + 1) - part.column;
    part.c = problem->out + part.row * problem->row_stride + part.column;
    part.following =
        product_block(job, 0, product_first_column(job, (across + 1) % job->column_parts));
    rows_locate(starts, problem->starts, part.row, part.rows);
    product_multiply(job, &part);
}

of_status of_product_run(const of_value *args, of_call *call) {
    product_job job = product_job_of(rows_problem_of(args));
    const int64_t rows = job.problem.rows, columns = job.problem.columns;
    const int64_t threads = rows_useful_threads(
        &call->context, (double)(rows + GEMM_ROWS) * (double)columns * (double)job.depth);
    /* A thread that keeps its rows from one product to the next finds them in its own cache. */
    if (rows >= PRODUCT_AMPLE_ROWS * threads)
        job.row_parts = of_ceil_div(job.row_parts, threads) * threads;
    /* A few parts must come out even among the threads. Cutting rows reads the weights again, and
     * cutting columns reads the rows again, so the longer side is cut. */
    int64_t parts = job.row_parts * job.column_parts;
    for (; parts % threads && parts < 16 * threads; parts = job.row_parts * job.column_parts) {
        const bool can_cut_rows = rows / (job.row_parts + 1) >= 2 * GEMM_ROWS;
        const bool can_cut_columns = job.column_parts < product_most_parts(&job);
        if (can_cut_rows && (rows > columns || !can_cut_columns)) job.row_parts++;
        else if (can_cut_columns) job.column_parts++;
        else break;
    }
    rows_share_out(&call->context, threads, product_task, &job, parts);
    return OF_OK;
}

#endif
