/* A float32 product with many rows, one block of depth, and the epilogue of affine.h. With so few
 * steps to a tile, a separate pass over the sums would take a third of the time. */
#include "affine.h"
#include "gemm_tile.h"

enum { PART_ROWS = 44 * GEMM_ROWS, PART_BYTES = 256 * GEMM_L2_KB /* of weights */ };

typedef struct {
    rows_problem problem;
    affine epilogue;
    gemm_grid grid;
    int64_t depth;
} affine_job;

/* The slots past the last row repeat it, so that every tile is full. */
typedef struct {
    const float *starts[PART_ROWS + GEMM_ROWS], *outs[PART_ROWS + GEMM_ROWS];
    const float *residuals[PART_ROWS + GEMM_ROWS];
    gemm_stream stream;
} affine_part;

#if defined(__AVX512F__) && OF_VECTOR_BYTES == 64
#define FIRST_LANES(count) (uint16_t)((1u << (count)) - 1)
OF_INLINE of_vec load_first(const float *from, int64_t count) {
    return __builtin_ia32_loadups512_mask(from, v_splat(0), FIRST_LANES(count));
}
OF_INLINE void store_first(float *to, of_vec x, int64_t count) {
    __builtin_ia32_storeups512_mask(to, x, FIRST_LANES(count));
}
#else
GEMM_OUTLINE of_vec load_first(const float *from, int64_t count) {
    of_vec x = v_splat(0);
    gemm_copy((float *)&x, from, count);
    return x;
}
GEMM_OUTLINE void store_first(float *to, of_vec x, int64_t count) {
    gemm_copy(to, (const float *)&x, count);
}
#endif

/* One vector of a tile's columns, of which `count` exist. */
OF_INLINE void finish_column(const bool is_whole, const affine *epilogue, const affine_part *part,
                             of_vec sums[][GEMM_VECTORS], int v, int64_t row, int64_t column,
                             int64_t count) {
    const affine_terms terms = affine_terms_at(epilogue, column);
    of_vec x[GEMM_ROWS];
    GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) x[r] = affine_scaled(&terms, sums[r][v]);
    if (epilogue->residual) {
        GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) {
            const float *from = part->residuals[row + r] + column;
            x[r] += is_whole ? v_load(from) : load_first(from, count);
        }
    }
    GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) {
        float *to = (float *)part->outs[row + r] + column;
        if (is_whole) v_store(to, affine_clamped(&terms, x[r]));
        else store_first(to, affine_clamped(&terms, x[r]), count);
    }
}

OF_INLINE void run_tiles(const int vectors, const affine_job *job, affine_part *part, int64_t rows,
                         int64_t first, int64_t end) {
    const affine epilogue = job->epilogue;
    gemm_stream stream = part->stream;
    for (int64_t row = 0; row < rows; row += GEMM_ROWS) {
        const float *a[GEMM_ROWS];
        GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) a[r] = part->starts[row + r];
        float *b = job->problem.weights + first * job->depth;
        for (int64_t column = first; column < end; column += GEMM_COLUMNS) {
            of_vec sums[GEMM_ROWS][GEMM_VECTORS];
            GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) {
                GEMM_UNROLL for (int j = 0; j < vectors * OF_LANES; j += GEMM_LINE) {
                    GEMM_PREFETCH(part->outs[row + r], (column + j) * OF_REAL_BYTES);
                    if (epilogue.residual)
                        GEMM_PREFETCH(part->residuals[row + r], (column + j) * OF_REAL_BYTES);
                }
            }
            gemm_clear_tile(GEMM_ROWS, vectors, sums);
            for (const gemm_span *run = stream.runs; run < stream.runs_end; run++)
                b = gemm_stream_steps(GEMM_ROWS, vectors, GEMM_BY_RUNS, sums, a, b, run->first,
                                      run->first + run->count, &stream);
            GEMM_UNROLL for (int v = 0; v < vectors; v++) {
                const int64_t at = column + v * OF_LANES;
                if (v + 1 < vectors || end - at >= OF_LANES)
                    finish_column(true, &epilogue, part, sums, v, row, at, OF_LANES);
                else finish_column(false, &epilogue, part, sums, v, row, at, end - at);
            }
        }
    }
    part->stream = stream;
}

static void affine_task(void *closure, int64_t index, int worker) {
    (void)worker;
    const affine_job *job = closure;
    const rows_problem *problem = &job->problem;
    const gemm_part place = gemm_part_at(&job->grid, index);
    const int64_t rows = place.rows.count, first = place.columns.first;
    const int64_t end = first + place.columns.count;
    const of_tensor *residual = job->epilogue.residual;
    affine_part part;
    gemm_span runs[GEMM_MAX_DEPTH];
    rows_locate(part.starts, problem->starts, place.rows.first, rows);
    affine_locate(part.outs, problem->result, place.rows);
    if (residual) affine_locate(part.residuals, residual, place.rows);
    for (int64_t r = rows; r < rows + GEMM_ROWS; r++) {
        part.starts[r] = part.starts[rows - 1], part.outs[r] = part.outs[rows - 1];
        if (residual) part.residuals[r] = part.residuals[rows - 1];
    }
    for (int64_t run = 0; run < problem->runs.count; run++)
        runs[run] = (gemm_span){problem->runs.items[run], problem->run_length};
    part.stream =
        (gemm_stream){.ahead = (uintptr_t)(problem->weights + end % problem->columns * job->depth),
                      .pace = gemm_pace(of_ceil_div(rows, GEMM_ROWS)),
                      .runs = runs,
                      .runs_end = runs + problem->runs.count};
    const int64_t rest = of_ceil_div(end - first, OF_LANES) % GEMM_VECTORS;
    const int64_t narrow = rest ? end / GEMM_COLUMNS * GEMM_COLUMNS : end;
    if (narrow > first) run_tiles(GEMM_VECTORS, job, &part, rows, first, narrow);
    if (rest == 1) run_tiles(1, job, &part, rows, narrow, end);
#if OF_VECTOR_REGISTERS > 16
    if (rest == 2) run_tiles(2, job, &part, rows, narrow, end);
    if (rest == 3) run_tiles(3, job, &part, rows, narrow, end);
#endif
}

of_status of_product_plan(const of_value *args, of_call *call) {
    (void)args;
    call->scratch_bytes = 0;
    return OF_OK;
}

of_status of_product_run(const of_value *args, of_call *call) {
    affine_job job = {rows_problem_of(args), affine_of(args), {0}, 0};
    const rows_problem *problem = &job.problem;
    job.depth = problem->runs.count * problem->run_length;
    const gemm_limits most = {PART_ROWS, PART_BYTES / OF_REAL_BYTES / job.depth, true, false};
    job.grid =
        gemm_grid_of(call->context.threads, 1, problem->rows, problem->columns, job.depth, most);
    gemm_dispatch(&call->context, job.grid.threads, affine_task, &job, job.grid.parts);
    return OF_OK;
}
