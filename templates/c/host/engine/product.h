/* Rows times packed weights: a linear layer, or a convolution of a channels-last input.
 *
 * The weights are [depth block][panel][depth][GEMM_COLUMNS], the last panel completed with zeros.
 * Each sum runs through the depth in order, a block at a time, however the work is shared. */
#ifndef OF_PRODUCT_H
#define OF_PRODUCT_H

#include "gemm_tile.h"
#include "rows.h"

enum {
    PRODUCT_BLOCK_BYTES = 256 * GEMM_L2_KB, /* these weights and the next stay in L2 */
    PRODUCT_MAX_ROWS = 44 * GEMM_ROWS       /* that meet a block of weights */
};

typedef struct {
    rows_problem problem;
    gemm_grid grid;
    int64_t depth, block_depth;
    const of_tensor *aside; /* an operand of the epilogue that is as large as the result, if any */
} product_job;

int64_t of_panel_columns(void) { return GEMM_COLUMNS; }

int64_t of_block_depth(int64_t depth) { return gemm_block_depth(depth, GEMM_MAX_DEPTH); }

static float *product_block(const product_job *job, int64_t k, int64_t column) {
    return job->problem.weights + k * rows_packed_width(job->problem.columns) +
           column * of_min(job->block_depth, job->depth - k);
}

/* Lists the runs of a block of the depth, and returns their end. */
static gemm_span *product_runs(gemm_span *to, const rows_problem *problem, int64_t k,
                               int64_t depth) {
    for (int64_t run = k / problem->run_length, at = k % problem->run_length; depth;
         run++, at = 0) {
        *to = (gemm_span){problem->runs.items[run] + at, of_min(depth, problem->run_length - at)};
        depth -= to++->count;
    }
    return to;
}

GEMM_OUTLINE void product_run_tiles(const gemm_strip *strip, float *b, int64_t panels,
                                    int64_t vectors, const gemm_target *target) {
    gemm_choose_tiles(GEMM_BY_RUNS, strip, b, panels, vectors, target);
}

static void product_task(void *closure, int64_t index, int worker) {
    (void)worker;
    const product_job *job = closure;
    const rows_problem *problem = &job->problem;
    const gemm_part part = gemm_part_at(&job->grid, index);
    const gemm_span rows = part.rows, columns = part.columns;
    const int64_t strips = of_ceil_div(rows.count, GEMM_ROWS);
    const int64_t low = rows.count / strips, tall = rows.count % strips;
    const int64_t following = (columns.first + columns.count) % problem->columns;
    const float *starts[PRODUCT_MAX_ROWS + GEMM_ROWS];
    rows_locate(starts, problem->starts, rows.first, rows.count);
    for (int64_t r = 0; r < GEMM_ROWS; r++) starts[rows.count + r] = starts[0];
    gemm_span runs[GEMM_MAX_DEPTH];
    gemm_stream stream = {.pace = gemm_pace(strips), .runs = runs};
    gemm_strip strip = {.stream = &stream};
    for (int64_t k = 0; k < job->depth; k += job->block_depth) {
        strip.depth = of_min(job->block_depth, job->depth - k);
        const bool is_last = k + strip.depth == job->depth;
        float *panels = product_block(job, k, columns.first);
        stream.runs_end = product_runs(runs, problem, k, strip.depth);
        stream.ahead = (uintptr_t)(is_last ? product_block(job, 0, following)
                                           : product_block(job, k + strip.depth, columns.first));
        for (int64_t i = 0, row = rows.first; i < strips; i++, row += strip.rows) {
            GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) strip.a[r] =
                starts[row - rows.first + r];
            strip.rows = low + (i < tall);
            if (is_last && job->aside) {
                const int64_t stride = job->aside->strides[0];
                stream.aside = (uintptr_t)of_address(job->aside, row * stride + columns.first);
                stream.aside_row_bytes = (uintptr_t)stride * OF_REAL_BYTES;
            }
            float *c = problem->out + row * problem->row_stride + columns.first;
            gemm_run_strip(product_run_tiles, &strip, panels, columns.count,
                           (gemm_target){c, problem->row_stride, k > 0});
            if (is_last) rows_finish(problem, row, strip.rows, columns.first, columns.count);
        }
    }
}

of_status of_product_run(const of_value *args, of_call *call) {
    const rows_problem problem = rows_problem_of(args);
    product_job job = {.problem = problem, .depth = problem.runs.count * problem.run_length};
    job.block_depth = of_block_depth(job.depth);
    const gemm_limits most = {PRODUCT_MAX_ROWS,
                              PRODUCT_BLOCK_BYTES / OF_REAL_BYTES / job.block_depth,
                              .is_prepacked = true, .whole_vectors = true};
    job.grid =
        gemm_grid_of(call->context.threads, 1, problem.rows, problem.columns, job.depth, most);
    for (int64_t k = 0; k < problem.epilogue.operands.count; k++) {
        const of_tensor *t = &problem.epilogue.operands.items[k];
        if (t->strides[0] && t->strides[1] && t->dtype == OF_FLOAT32) job.aside = t;
    }
    gemm_dispatch(&call->context, job.grid.threads, product_task, &job, job.grid.parts);
    return OF_OK;
}

#endif
