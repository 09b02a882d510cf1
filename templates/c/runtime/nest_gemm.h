/* A loop nest's contraction on the GEMM. The left factor is a dense temporary, and the right
 * factor's formula runs in the packing, so that its values never reach main memory. */
#ifndef OF_NEST_GEMM_H
#define OF_NEST_GEMM_H

#include "gemm_blocks.h"
#include "nest.h"

/* Writes `count` values of one line of the right factor, from position `first` on. */
typedef void (*of_factor)(const void *frame, int64_t batch, int64_t line, int64_t first,
                          int64_t count, of_real *to);

typedef struct {
    int64_t batches, m, n, k;
    int64_t exact_terms; /* if not 0, the factors are integers, and a sum of so many is exact */
} of_contraction;

static inline int64_t of_count_of(of_call *call, of_ints sizes) {
    int64_t count = 1;
    for (int64_t d = 0; d < sizes.count; d++)
        count = of_multiply(call, count, of_max(sizes.items[d], 0));
    return count;
}

/* With few rows, packing costs more than it saves. */
static inline bool of_suits_gemm(of_contraction c) {
    return c.batches > 0 && c.m >= 4 && c.n >= 4 && c.k >= 2 &&
           (double)c.m * (double)c.n * (double)c.k >= 2048;
}

/* Of the stretch of the depth that begins at `first`. */
static inline gemm_plan of_plan_contraction(int threads, of_contraction c, int64_t first) {
    const int64_t depth = c.exact_terms ? of_min(c.exact_terms, c.k - first) : c.k;
    return gemm_plan_blocks(threads, OF_COMPUTE, c.batches, c.m, c.n, depth, false);
}

static inline void of_want_gemm_scratch(of_call *call, of_contraction c) {
    const int threads = call->context.threads;
    const int64_t last = c.exact_terms ? (c.k - 1) / c.exact_terms * c.exact_terms : 0;
    for (int i = 0; i < 2 && of_ok(call); i++) {
        const gemm_plan plan = of_plan_contraction(threads, c, i * last);
        const int64_t bytes = gemm_scratch_bytes(threads, plan.grid.threads, plan.per_worker);
        call->scratch_bytes = of_max(call->scratch_bytes, bytes);
    }
}

typedef struct {
    of_factor factor;
    const void *frame;
    of_contraction sizes;
    int64_t first; /* of the depth */
    const of_tensor *product, *totals;
} of_packing;

/* Each line is a column, so a vector's worth of them is made and then transposed. */
static inline void of_pack_columns(const gemm_job *job, of_real *panels, int64_t batch,
                                   gemm_span depth, gemm_span columns) {
    const of_packing *packing = job->unfold_state;
    _Alignas(64) of_real lines[OF_LANES][GEMM_MAX_DEPTH];
    for (int64_t j = 0; j < columns.count; j += OF_LANES) {
        of_real *to = gemm_column(panels, depth.count, j);
        for (int lane = 0; lane < OF_LANES; lane++) {
            if (j + lane >= columns.count) gemm_clear(lines[lane], depth.count);
            else
                packing->factor(packing->frame, batch, columns.first + j + lane,
                                packing->first + depth.first, depth.count, lines[lane]);
        }
#if GEMM_TUNED_FLOAT32
        if (depth.count >= 4) {
            gemm_transpose(to, GEMM_COLUMNS, lines[0], GEMM_MAX_DEPTH, depth.count);
            continue;
        }
#endif
        for (int64_t k = 0; k < depth.count; k++)
            for (int lane = 0; lane < OF_LANES; lane++)
                to[k * GEMM_COLUMNS + lane] = lines[lane][k];
    }
}

static inline void of_pack_rows(const gemm_job *job, of_real *panels, int64_t batch,
                                gemm_span depth, gemm_span columns) {
    const of_packing *packing = job->unfold_state;
    _Alignas(64) of_real line[GEMM_MAX_COLUMNS + OF_LANES];
    gemm_clear(line + columns.count, OF_LANES);
    for (int64_t k = 0; k < depth.count; k++) {
        packing->factor(packing->frame, batch, packing->first + depth.first + k, columns.first,
                        columns.count, line);
        for (int64_t j = 0; j < columns.count; j += OF_LANES)
            v_store(gemm_column(panels + k * GEMM_COLUMNS, depth.count, j), v_load(line + j));
    }
}

static inline void of_add_to_totals(const void *state, const gemm_part *part) {
    const of_packing *p = state;
    for (int64_t row = part->rows.first; row < part->rows.first + part->rows.count; row++) {
        const int64_t at = (part->batch * p->sizes.m + row) * p->sizes.n + part->columns.first;
        const of_real *sums = (const of_real *)p->product->data + at;
        int64_t *totals = (int64_t *)p->totals->data + at;
        for (int64_t j = 0; j < part->columns.count; j += OF_LANES) {
            const of_active active = of_first_lanes((uint64_t)(part->columns.count - j));
            const of_integers more =
                v_widened(OF_CONVERTED(v_load_some(sums + j, active), of_smalls));
            const of_integers before = p->first ? v_load_i64(totals + j, active) : v_int_splat(0);
            v_store_i64(totals + j, active, v_int_add(before, more));
        }
    }
}

/* For integers, `product` takes each stretch of the depth in turn, and `totals` their sum. */
static inline void of_contract(const of_context *context, of_contraction c,
                               const of_tensor *product, const of_tensor *totals,
                               const of_tensor *left, of_factor factor, bool lines_are_columns,
                               const void *frame) {
    of_packing packing = {factor, frame, c, 0, product, totals};
    while (packing.first < c.k) {
        gemm_job job = {
            .plan = of_plan_contraction(context->threads, c, packing.first),
            .c = product,
            .groups = c.batches,
            .left = gemm_left_of(left, c.k, c.k, 1),
            .left_group_stride = c.m * c.k,
            .right_group_stride = 1, /* so that the offset which the packing gets is the batch */
            .unfold = lines_are_columns ? of_pack_columns : of_pack_rows,
            .unfold_state = &packing,
            .finish = totals ? of_add_to_totals : NULL,
            .finish_state = &packing,
        };
        job.left.source.data = of_address(left, packing.first);
        gemm_run_job(context, &job);
        packing.first += job.plan.k;
    }
}

#endif
