/* A depthwise convolution, or a pool, of a channels-last input. A run is one tap, the weights are
 * [taps][channels], and the lanes are channels. Sums of levels are exact in float32. */

#include "affine.h"
#include "narrow.h"

#ifndef DEPTHWISE_AFFINE
#define DEPTHWISE_AFFINE 0 /* whether that is its epilogue, so that the sums are never stored */
#endif

#ifdef __clang__
#define DEPTHWISE_UNROLL GEMM_UNROLL
#else
#define DEPTHWISE_UNROLL _Pragma("GCC unroll 32")
#endif

enum {
    DEPTHWISE_ROWS = 7,           /* that share each load of weights */
    DEPTHWISE_PART_BYTES = 16384, /* of sums, which the epilogue finds in L1 */
    DEPTHWISE_MAX_PART = 16 * DEPTHWISE_ROWS,
    DEPTHWISE_MAX_WIDTH = 5,
    DEPTHWISE_COST = 4 /* of a tap, in multiply-adds of a product */
};

typedef struct {
    rows_problem problem;
    affine epilogue;
    int64_t threads;
    int width;
    float *scratch; /* for the sums, unless they are made in the result */
    int64_t scratch_size;
} depthwise_job;

OF_INLINE void depthwise_store(const depthwise_job *job, const of_vec *sums,
                               const float *const *outs, int64_t rows, int64_t column) {
    affine_terms terms;
    if (DEPTHWISE_AFFINE) terms = affine_terms_at(&job->epilogue, column);
    GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) {
        if (r >= rows) break;
        v_store((float *)outs[r] + column,
                DEPTHWISE_AFFINE ? affine_clamped(&terms, affine_scaled(&terms, sums[r]))
                                 : sums[r]);
    }
}

/* The last vector overlaps the one before. */
OF_INLINE void depthwise_strip(const bool is_maximum, const depthwise_job *job,
                               const float *const *starts, const float *const *outs, int64_t rows) {
    const rows_problem *problem = &job->problem;
    const int64_t columns = problem->columns, taps = problem->runs.count;
    const int64_t *runs = problem->runs.items;
    const float *a[DEPTHWISE_ROWS];
    GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) a[r] = starts[r < rows ? r : 0];
    for (int64_t done = 0; done < columns; done += OF_LANES) {
        const int64_t j = of_min(done, columns - OF_LANES);
        of_vec sums[DEPTHWISE_ROWS];
        GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) sums[r] =
            v_splat(is_maximum ? -INFINITY : 0);
        for (int64_t tap = 0; tap < taps; tap++) {
            const of_vec weight =
                is_maximum ? v_splat(0) : v_load(problem->weights + tap * columns + j);
            const int64_t at = runs[tap] + j;
            GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) {
                const of_vec x = v_load_as(ROWS_INPUT, a[r], at);
                if (!is_maximum) sums[r] = gemm_fma(x, weight, sums[r]);
                else
                    sums[r] =
                        OF_SIZE_OF(ROWS_INPUT) == 1 ? v_at_least(sums[r], x) : v_max(sums[r], x);
            }
        }
        depthwise_store(job, sums, outs, rows, j);
    }
}

/* For a full strip of windows that are `stride` taps apart, with lines of `width` neighbouring
 * taps. Each element is then loaded once for all the windows that it is in. */
OF_INLINE void depthwise_slide(const int width, const int stride, const depthwise_job *job,
                               const float *start, const float *const *outs) {
    const rows_problem *problem = &job->problem;
    const int64_t columns = problem->columns, taps = problem->runs.count;
    for (int64_t done = 0; done < columns; done += OF_LANES) {
        const int64_t j = of_min(done, columns - OF_LANES);
        of_vec sums[DEPTHWISE_ROWS], weights[DEPTHWISE_MAX_WIDTH];
        GEMM_UNROLL for (int r = 0; r < DEPTHWISE_ROWS; r++) sums[r] = v_splat(0);
        for (int64_t tap = 0; tap < taps; tap += width) {
            int64_t at = problem->runs.items[tap] + j;
            GEMM_UNROLL for (int t = 0; t < width; t++) weights[t] =
                v_load(problem->weights + (tap + t) * columns + j);
            DEPTHWISE_UNROLL for (int i = 0; i < (DEPTHWISE_ROWS - 1) * stride + width;
                                  i++, at += columns) {
                const of_vec x = v_load_as(ROWS_INPUT, start, at);
                GEMM_UNROLL for (int t = 0; t < width; t++) {
                    const int r = (i - t) / stride;
                    if (i < t || (i - t) % stride || r >= DEPTHWISE_ROWS) continue;
                    of_vec sum = sums[r];
                    GEMM_ACCUMULATE(sum, x, weights[t]);
                    sums[r] = sum;
                }
            }
        }
        depthwise_store(job, sums, outs, DEPTHWISE_ROWS, j);
    }
}

/* 3 or 5 if the taps come in lines of so many neighbours, and otherwise 0. */
static int depthwise_width(const rows_problem *problem) {
    for (int width = DEPTHWISE_MAX_WIDTH; width >= 3; width -= 2) {
        bool fits = problem->runs.count % width == 0;
        for (int64_t tap = 1; fits && tap < problem->runs.count; tap++)
            fits = tap % width == 0 ||
                   problem->runs.items[tap] - problem->runs.items[tap - 1] == problem->columns;
        if (fits) return width;
    }
    return 0;
}

static int64_t depthwise_part_rows(const rows_problem *problem) {
    const int64_t strips = DEPTHWISE_PART_BYTES / OF_REAL_BYTES / DEPTHWISE_ROWS / problem->columns;
    return of_min(of_max(strips, 1) * DEPTHWISE_ROWS, DEPTHWISE_MAX_PART);
}

OF_INLINE void depthwise_part(const bool is_maximum, const depthwise_job *job, int64_t index,
                              int worker) {
    const rows_problem *problem = &job->problem;
    const int64_t most = depthwise_part_rows(problem), first = index * most;
    const int64_t rows = of_min(most, problem->rows - first);
    const int64_t stride = problem->out ? problem->row_stride : problem->columns;
    float *sums =
        problem->out ? problem->out + first * stride : job->scratch + worker * job->scratch_size;
    const float *starts[DEPTHWISE_MAX_PART], *outs[DEPTHWISE_MAX_PART];
    if (DEPTHWISE_AFFINE) affine_locate(outs, problem->result, (gemm_span){first, rows});
    else
        for (int64_t r = 0; r < rows; r++) outs[r] = sums + r * stride;
    rows_locate(starts, problem->starts, first, rows);
    const int64_t inner = problem->starts->rank - 1, length = problem->starts->shape[inner];
    const int64_t apart = problem->starts->strides[inner];
    const bool slides =
        !is_maximum && job->width && (apart == problem->columns || apart == 2 * problem->columns);
    for (int64_t r = 0, end; r < rows; r = end) {
        end = slides && length >= DEPTHWISE_ROWS ? of_min(rows, r + length - (first + r) % length)
                                                 : rows;
        const bool is_long = slides && length >= DEPTHWISE_ROWS && end - r >= DEPTHWISE_ROWS;
        for (; r < end; r += DEPTHWISE_ROWS) {
            if (!is_long) {
                depthwise_strip(is_maximum, job, starts + r, outs + r,
                                of_min(DEPTHWISE_ROWS, end - r));
                continue;
            }
            const int64_t at =
                of_min(r, end - DEPTHWISE_ROWS); /* the last overlaps the one before */
#define DEPTHWISE_SLIDE(width)                                                         \
    (apart == problem->columns ? depthwise_slide(width, 1, job, starts[at], outs + at) \
                               : depthwise_slide(width, 2, job, starts[at], outs + at))
            if (job->width == 3) DEPTHWISE_SLIDE(3);
            else DEPTHWISE_SLIDE(5);
#undef DEPTHWISE_SLIDE
        }
    }
    if (!DEPTHWISE_AFFINE)
        rows_deliver(problem, sums, stride, (gemm_span){first, rows},
                     (gemm_span){0, problem->columns});
}

static depthwise_job depthwise_job_of(const of_value *args, const of_context *context) {
    const rows_problem problem = rows_problem_of(args);
    const double taps = (double)problem.rows * (double)problem.columns * (double)problem.runs.count;
    return (depthwise_job){
        problem,
        DEPTHWISE_AFFINE ? affine_of(args) : (affine){0},
        gemm_useful_threads(context->threads, DEPTHWISE_COST * taps),
        depthwise_width(&problem),
        context->scratch,
        problem.out ? 0 : gemm_aligned(depthwise_part_rows(&problem) * problem.columns)};
}

of_status of_depthwise_plan(const of_value *args, of_call *call) {
    const depthwise_job job = depthwise_job_of(args, &call->context);
    call->scratch_bytes = gemm_scratch_bytes(call->context.threads, job.threads, job.scratch_size);
    return OF_OK;
}

static void depthwise_sums(void *job, int64_t index, int worker) {
    depthwise_part(false, job, index, worker);
}

static void depthwise_maxima(void *job, int64_t index, int worker) {
    depthwise_part(true, job, index, worker);
}

static of_status depthwise_run(of_task task, const of_value *args, of_call *call) {
    depthwise_job job = depthwise_job_of(args, &call->context);
    gemm_dispatch(&call->context, job.threads, task, &job,
                  of_ceil_div(job.problem.rows, depthwise_part_rows(&job.problem)));
    return OF_OK;
}

of_status of_depthwise_run(const of_value *args, of_call *call) {
    return depthwise_run(depthwise_sums, args, call);
}

of_status of_maximum_plan(const of_value *args, of_call *call) {
    return of_depthwise_plan(args, call);
}

of_status of_maximum_run(const of_value *args, of_call *call) {
    return depthwise_run(depthwise_maxima, args, call);
}
