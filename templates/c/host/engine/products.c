/* Rows times packed weights: a linear layer, or a convolution of a channels-last input.
 * Depths, runs included, are counted in the steps of panels.h. Each sum runs through the depth in
 * order, a block at a time, however the work is shared. */

#include "widening.h"
#include "word_tiles.h"

enum {
    PRODUCT_BLOCK_BYTES = 256 * GEMM_L2_KB, /* these weights and the next stay in L2 */
    PRODUCT_MAX_ROWS = 44 * GEMM_ROWS,      /* that meet a block of weights */
    PRODUCT_DELIVERY = 2048                 /* sums that are worth a call of the epilogue */
};

typedef struct {
    rows_problem problem;
    panels weights;
    gemm_grid grid;
    const of_tensor *aside; /* an operand of the epilogue that is as large as the result, if any */
    const of_tensor *zeros; /* for bytes, each row's zero point */
    bool meets_denormals;
    bool has_few_rows; /* so that weights are better widened in registers */
    /* Each worker's scratch has the sums, unless they are made in the result, then a widened block
     * and its totals. These count floats. */
    float *scratch;
    int64_t sums_size, widened_size, scratch_size;
} product_job;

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

#if ROWS_INPUT == OF_FLOAT32
GEMM_OUTLINE void product_run_tiles(const gemm_strip *strip, float *b, int64_t panels,
                                    int64_t vectors, const gemm_target *target) {
    gemm_choose_tiles(GEMM_BY_RUNS, strip, b, panels, vectors, target);
}
#define PRODUCT_STRIP OF_INLINE
#else
#define PRODUCT_STRIP GEMM_OUTLINE
#endif

PRODUCT_STRIP void product_run_strip(const product_job *job, const gemm_strip *strip,
                                     const word_terms *terms, float *b, int64_t columns,
                                     const gemm_target *target) {
    (void)job, (void)terms;
#if ROWS_INPUT == OF_FLOAT32
    gemm_run_strip(product_run_tiles, strip, b, columns, *target);
#elif ROWS_INPUT == OF_BFLOAT16
    if (job->meets_denormals)
        word_run_strip(GEMM_BFLOAT16_DENORMAL, true, strip, terms, b, columns, target);
    else word_run_strip(GEMM_BFLOAT16, false, strip, terms, b, columns, target);
#else
    word_run_strip(gemm_byte_kind(ROWS_INPUT), false, strip, terms, b, columns, target);
#endif
}

/* One thread's rectangle of the result. */
typedef struct {
    gemm_span rows, columns;
    const float *starts[PRODUCT_MAX_ROWS + GEMM_ROWS];
    int32_t negated_zeros[PRODUCT_MAX_ROWS + GEMM_ROWS];
    float *sums, *widened;
    int64_t sums_stride;
    gemm_stream stream;
} product_part;

/* The panels of a part's columns in the block at `k`, and the terms that go with them. */
static float *product_panels(const product_job *job, const product_part *part, int64_t k,
                             word_terms *terms) {
    const gemm_span columns = part->columns;
    const panels *weights = &job->weights;
    const int64_t entry = panels_entry(weights, k, columns.first);
    const int64_t steps = of_min(weights->block_depth, weights->depth - k);
    terms->scales = weights->scales ? weights->scales + entry : NULL;
    const int64_t groups = panels_groups(weights, steps);
    terms->stride = groups * GEMM_COLUMNS;
    if (weights->format == PANELS_READY) {
        terms->totals = weights->totals ? weights->totals + entry : NULL;
        return (float *)panels_block(weights, k, columns.first);
    }
    int32_t *totals = (int32_t *)(part->widened + job->widened_size);
    for (int64_t j = 0; j < columns.count; j += GEMM_COLUMNS)
        widening_run_panel(&(widening){weights, k, columns.first + j,
                                       .to = part->widened + j * steps,
                                       .totals = totals + j * groups});
    terms->totals = totals;
    return part->widened;
}

static void product_run_block(const product_job *job, product_part *part, int64_t k) {
    const rows_problem *problem = &job->problem;
    const panels *weights = &job->weights;
    const gemm_span rows = part->rows, columns = part->columns;
    const int64_t strips = of_ceil_div(rows.count, GEMM_ROWS);
    const int64_t low = rows.count / strips, tall = rows.count % strips;
    gemm_strip strip = {.stream = &part->stream,
                        .depth = of_min(weights->block_depth, weights->depth - k)};
    const bool is_last = k + strip.depth == weights->depth;
    /* Sums that no other block adds to can stay in L1, by using the same memory again. */
    const bool reuses = job->sums_size && weights->block_depth >= weights->depth;
    word_terms terms = {.zeros_vary = job->zeros && job->zeros->strides[0] && problem->rows > 1,
                        .has_groups = weights->group_depth < weights->block_depth};
    float *b = product_panels(job, part, k, &terms);
    for (int64_t i = 0, row = 0, delivered = 0; i < strips; i++) {
        GEMM_UNROLL for (int r = 0; r < GEMM_ROWS; r++) strip.a[r] = part->starts[row + r];
        strip.rows = low + (i < tall);
        terms.negated_zeros = part->negated_zeros + (terms.zeros_vary ? row : 0);
        if (is_last && job->aside) {
            const int64_t stride = job->aside->strides[0];
            part->stream.aside =
                (uintptr_t)of_address(job->aside, (rows.first + row) * stride + columns.first);
            part->stream.aside_row_bytes = (uintptr_t)stride * OF_REAL_BYTES;
        }
        float *waiting = part->sums + (reuses ? 0 : delivered) * part->sums_stride;
        float *c = waiting + (row - delivered) * part->sums_stride;
        product_run_strip(job, &strip, &terms, b, columns.count,
                          &(gemm_target){c, part->sums_stride, k > 0});
        row += strip.rows;
        if (is_last && ((row - delivered) * columns.count >= PRODUCT_DELIVERY || i + 1 == strips)) {
            rows_deliver(problem, waiting, part->sums_stride,
                         (gemm_span){rows.first + delivered, row - delivered}, columns);
            delivered = row;
        }
    }
}

static void product_run_few_rows(const product_job *job, const product_part *part) {
    const gemm_span rows = part->rows, columns = part->columns;
    const bool zeros_vary = job->zeros && job->zeros->strides[0] && job->problem.rows > 1;
    const int64_t stride = rows_packed_width(columns.count);
    int32_t negated_zeros[WIDENING_ROWS];
    widening w = {&job->weights, .negated_zeros = negated_zeros, .row_stride = stride};
    for (; w.k < job->weights.depth; w.k += job->weights.block_depth) {
        for (int64_t j = 0; j < columns.count; j += GEMM_COLUMNS) {
            for (int64_t row = 0; row < rows.count; row += WIDENING_ROWS) {
                for (int r = 0; r < WIDENING_ROWS; r++) {
                    w.a[r] = part->starts[row + r] + w.k;
                    if (PANELS_OF_BYTES)
                        negated_zeros[r] = part->negated_zeros[zeros_vary ? row + r : 0];
                }
                w.column = columns.first + j, w.to = part->sums + row * stride + j;
                w.stored_rows = of_min(WIDENING_ROWS, rows.count - row);
                widening_run_panel(&w);
            }
        }
    }
    rows_deliver(&job->problem, part->sums, stride, rows, columns);
}

static void product_task(void *closure, int64_t index, int worker) {
    const product_job *job = closure;
    const rows_problem *problem = &job->problem;
    const panels *weights = &job->weights;
    const gemm_part place = gemm_part_at(&job->grid, index);
    const gemm_span rows = place.rows, columns = place.columns;
    product_part part;
    part.rows = rows, part.columns = columns;
    float *scratch = job->scratch_size ? job->scratch + worker * job->scratch_size : NULL;
    part.sums =
        job->sums_size ? scratch : problem->out + rows.first * problem->row_stride + columns.first;
    part.sums_stride = job->sums_size ? gemm_aligned(columns.count) : problem->row_stride;
    part.widened = job->widened_size ? scratch + job->sums_size : NULL;
    rows_locate(part.starts, problem->starts, rows.first, rows.count);
    for (int64_t r = 0; r < GEMM_ROWS; r++) part.starts[rows.count + r] = part.starts[0];
    if (PANELS_OF_BYTES) {
        const of_tensor *zeros = job->zeros;
        const int64_t step = problem->rows > 1 ? zeros->strides[0] : 0;
        int32_t *to = part.negated_zeros;
        of_convert(to, OF_INT32, 1, of_address(zeros, rows.first * step), zeros->dtype, step,
                   step ? rows.count : 1);
        for (int64_t r = step ? rows.count + GEMM_ROWS - 1 : 0; r >= 0; r--)
            to[r] = -gemm_byte_shift(ROWS_INPUT) - to[r < rows.count ? r : 0];
    }
    if (job->has_few_rows) {
        product_run_few_rows(job, &part);
        return;
    }
    gemm_span runs[GEMM_MAX_DEPTH];
    const uintptr_t pace = gemm_pace(of_ceil_div(rows.count, GEMM_ROWS));
    part.stream = (gemm_stream){.pace = pace * (uintptr_t)panels_bits(weights) / 32, .runs = runs};
    const int64_t following = (columns.first + columns.count) % problem->columns;
    for (int64_t k = 0, next; k < weights->depth; k = next) {
        next = of_min(k + weights->block_depth, weights->depth);
        part.stream.runs_end = product_runs(runs, problem, k, next - k);
        part.stream.ahead =
            (uintptr_t)(next == weights->depth ? panels_block(weights, 0, following)
                                               : panels_block(weights, next, columns.first));
        if (rows.count <= GEMM_ROWS && weights->format == PANELS_READY) {
            /* One strip reads each weight once, so it fetches just ahead of itself. */
            part.stream.ahead =
                (uintptr_t)panels_block(weights, k, columns.first) + 2 * WIDENING_AHEAD_BYTES;
            part.stream.pace = 4 * GEMM_COLUMNS * OF_REAL_BYTES;
        }
        product_run_block(job, &part, k);
    }
}

static product_job product_job_of(const of_value *args, int threads) {
    product_job job = {.problem = rows_problem_of(args)};
    const rows_problem *problem = &job.problem;
    const panels *weights = &job.weights;
    job.weights = panels_of(problem, args + ROWS_ARGUMENTS);
    job.has_few_rows = weights->format != PANELS_READY && weights->rounded_to == OF_FLOAT32 &&
                       problem->rows <= (weights->format < PANELS_INT8 ? 4 : 2) * WIDENING_ROWS;
    for (int64_t run = 0; job.has_few_rows && run < problem->runs.count; run++)
        job.has_few_rows = problem->runs.items[run] == run * problem->run_length;
    const bool is_in_place = ROWS_INPUT == OF_FLOAT32 && problem->out && !job.has_few_rows;
    const bool has_blocks = weights->block_depth < weights->depth || job.has_few_rows;
    const int64_t kept_rows = has_blocks ? of_min(problem->rows, PRODUCT_MAX_ROWS) : 0;
    const int64_t per_column = of_max(weights->block_depth, is_in_place ? 0 : kept_rows);
    /* A strip's sums wait for the epilogue in L1. */
    const int64_t widest = is_in_place ? INT64_MAX : PRODUCT_DELIVERY / 2;
    const gemm_limits most = {PRODUCT_MAX_ROWS,
                              of_min(PRODUCT_BLOCK_BYTES / OF_REAL_BYTES / per_column, widest),
                              .is_prepacked = true, .whole_vectors = true};
    job.grid = gemm_grid_of(threads, 1, problem->rows, problem->columns, weights->depth, most);
    const int64_t width = of_min(of_max(most.columns, GEMM_COLUMNS) + GEMM_COLUMNS, weights->width);
    if (!is_in_place)
        job.sums_size = gemm_aligned(rows_packed_width(width)) * (kept_rows + 2 * GEMM_ROWS) +
                        2 * PRODUCT_DELIVERY;
    job.scratch_size = job.sums_size;
    if (weights->format != PANELS_READY && !job.has_few_rows) {
        const int64_t steps = panels_steps(weights, 0);
        job.widened_size = gemm_aligned(rows_packed_width(width) * steps);
        job.scratch_size += job.widened_size +
                            gemm_aligned(rows_packed_width(width) * panels_groups(weights, steps));
    }
    return job;
}

/* Whether dense bfloat16 values hold one between 0 and `least`, which is given as its bits. */
static bool product_has_tiny(const uint16_t *values, int64_t count, uint16_t least) {
    typedef uint16_t halves __attribute__((vector_size(OF_VECTOR_BYTES)));
    typedef int16_t truths __attribute__((vector_size(OF_VECTOR_BYTES)));
    truths signs = {0};
    int found = 0;
    for (; count >= 2 * OF_LANES; count -= 2 * OF_LANES, values += 2 * OF_LANES) {
        const halves size = (halves)gemm_load_words(values) & 0x7fff;
        signs |= (truths)((size - least) & -size); /* the top bit is set from 1 to least - 1 */
    }
    for (int lane = 0; lane < 2 * OF_LANES; lane++) found |= signs[lane] < 0;
    for (; count; count--, values++) found |= (*values & 0x7fff) && (*values & 0x7fff) < least;
    return found;
}

of_status of_product_plan(const of_value *args, of_call *call) {
    const product_job job = product_job_of(args, call->context.threads);
    call->scratch_bytes =
        gemm_scratch_bytes(call->context.threads, job.grid.threads, job.scratch_size);
    return OF_OK;
}

/* After those of the rows and the panels come the zero points, and for bfloat16 the values that
 * the rows lie among and the least that the dot instructions can take, or nothing if the weights
 * have a denormal. */
of_status of_product_run(const of_value *args, of_call *call) {
    product_job job = product_job_of(args, call->context.threads);
    const of_value *own = args + ROWS_ARGUMENTS + PANELS_ARGUMENTS;
    const rows_epilogue *epilogue = &job.problem.epilogue;
    job.scratch = call->context.scratch;
    if (PANELS_OF_BYTES) job.zeros = own[0].as.tensor;
    if (ROWS_INPUT == OF_BFLOAT16)
        job.meets_denormals =
            own[1].none || product_has_tiny(own[1].as.tensor->data, own[1].as.tensor->shape[0],
                                            (uint16_t)own[2].as.integer);
    for (int64_t k = 0; ROWS_INPUT == OF_FLOAT32 && k < epilogue->operands.count; k++) {
        const of_tensor *t = &epilogue->operands.items[k];
        if (t->rank == 2 && t->strides[0] && t->strides[1] && t->dtype == OF_FLOAT32) job.aside = t;
    }
    gemm_dispatch(&call->context, job.grid.threads, product_task, &job, job.grid.parts);
    return OF_OK;
}
