/* A depthwise convolution of a channels-last input. A run is one tap, the weights are
 * [taps][channels], and the lanes are channels. */
#ifndef OF_DEPTHWISE_H
#define OF_DEPTHWISE_H

#include "rows.h"

enum {
    DEPTHWISE_ROWS = 6,           /* that share each load of weights */
    DEPTHWISE_PART_BYTES = 16384, /* of sums, which the epilogue finds in L1 */
    DEPTHWISE_MAX_PART = 16 * DEPTHWISE_ROWS,
    DEPTHWISE_COST = 4 /* of a tap, in multiply-adds of a product */
};

/* The last vector overlaps the one before. */
static void depthwise_strip(const rows_problem *problem, const float *const *starts, float *out,
                            int64_t rows) {
    const int64_t columns = problem->columns, taps = problem->runs.count;
    const int64_t row_stride = problem->row_stride, *runs = problem->runs.items;
    const float *a[DEPTHWISE_ROWS];
    GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) a[r] = starts[r < rows ? r : 0];
    for (int64_t done = 0; done < columns; done += OF_LANES) {
        const int64_t j = of_min(done, columns - OF_LANES);
        const float *weights = problem->weights + j;
        of_vec sums[DEPTHWISE_ROWS];
        GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) sums[r] = v_splat(0);
        for (int64_t tap = 0; tap < taps; tap++) {
            const of_vec weight = v_load(weights + tap * columns);
            const int64_t at = runs[tap] + j;
            GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) sums[r] =
                gemm_fma(v_load(a[r] + at), weight, sums[r]);
        }
        GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) {
            if (r < rows) v_store(out + r * row_stride + j, sums[r]);
        }
    }
}

static int64_t depthwise_part_rows(const rows_problem *problem) {
    const int64_t strips = DEPTHWISE_PART_BYTES / OF_REAL_BYTES / DEPTHWISE_ROWS / problem->columns;
    return of_min(of_max(strips, 1) * DEPTHWISE_ROWS, DEPTHWISE_MAX_PART);
}

static void depthwise_part(void *closure, int64_t index, int worker) {
    (void)worker;
    const rows_problem *problem = closure;
    const int64_t most = depthwise_part_rows(problem), first = index * most;
    const int64_t rows = of_min(most, problem->rows - first);
    const float *starts[DEPTHWISE_MAX_PART];
    rows_locate(starts, problem->starts, first, rows);
    for (int64_t r = 0; r < rows; r += DEPTHWISE_ROWS)
        depthwise_strip(problem, starts + r, problem->out + (first + r) * problem->row_stride,
                        of_min(DEPTHWISE_ROWS, rows - r));
    rows_finish(problem, first, rows, 0, problem->columns);
}

of_status of_depthwise_run(const of_value *args, of_call *call) {
    rows_problem problem = rows_problem_of(args);
    const double taps = (double)problem.rows * (double)problem.columns * (double)problem.runs.count;
    gemm_dispatch(&call->context, gemm_useful_threads(call->context.threads, DEPTHWISE_COST * taps),
                  depthwise_part, &problem,
                  of_ceil_div(problem.rows, depthwise_part_rows(&problem)));
    return OF_OK;
}

#endif
