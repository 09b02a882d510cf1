/* A loop nest's contraction on the GEMM. The left factor is a dense temporary, and the right
 * factor's formula runs in the packing, so that its values never reach main memory. One that is
 * just a narrow tensor is packed straight from that. */
#ifndef OF_NEST_GEMM_H
#define OF_NEST_GEMM_H

#include "gemm_blocks.h"
#include "nest.h"

/* Writes `count` values of one line of the right factor, from position `first` on. */
typedef void (*of_factor)(const void *frame, int64_t batch, int64_t line, int64_t first,
                          int64_t count, of_real *to);

typedef struct {
    of_factor factor;
    const void *frame;
    bool lines_are_columns;
    int64_t first_batch;
} of_right;

/* A right factor that lies in memory, if `tensor` is set. */
typedef struct {
    const of_tensor *tensor;
    int64_t batch_stride, row_stride, column_stride;
} of_matrices;

#define OF_NO_MATRICES ((of_matrices){NULL, 0, 0, 0})

/* Whether one stride walks these dims, outermost first. */
static inline bool of_merges(const of_tensor *t, of_ints dims, int64_t *stride) {
    int64_t inner = 1;
    *stride = 0;
    for (int64_t i = dims.count - 1; i >= 0; i--) {
        const int64_t d = dims.items[i];
        if (t->shape[d] <= 1) continue;
        if (inner == 1) *stride = t->strides[d];
        else if (t->strides[d] != inner * *stride) return false;
        inner *= t->shape[d];
    }
    return true;
}

static inline of_matrices of_matrices_in(const of_tensor *t, of_ints batch, of_ints depth,
                                         of_ints columns) {
    of_matrices found = {t, 0, 0, 0};
    return gemm_widens(t->dtype) && t->origin == OF_STORED &&
                   of_merges(t, batch, &found.batch_stride) &&
                   of_merges(t, depth, &found.row_stride) &&
                   of_merges(t, columns, &found.column_stride)
               ? found
               : OF_NO_MATRICES;
}

typedef struct {
    int64_t batches, m, n, k;
    int64_t exact_terms; /* if not 0, the factors are integers, and a sum of so many is exact */
    gemm_format format;
    of_matrices right;
} of_contraction;

static inline int64_t of_count_of(of_call *call, of_ints sizes) {
    int64_t count = 1;
    for (int64_t d = 0; d < sizes.count; d++)
        count = of_multiply(call, count, of_max(sizes.items[d], 0));
    return count;
}

/* With few rows, packing costs more than it saves. Dense columns of words need none. */
static inline bool of_suits_gemm(of_contraction c) {
    const bool are_words = c.right.tensor && c.right.row_stride == 1;
    return c.batches > 0 && c.m >= 4 / (are_words ? c.format.terms : 1) && c.n >= 4 && c.k >= 2 &&
           (double)c.m * (double)c.n * (double)c.k >= 2048;
}

/* Of the stretch of the depth that begins at `first`. */
static inline gemm_plan of_plan_contraction(int threads, of_contraction c, int64_t first) {
    const int64_t depth = c.exact_terms ? of_min(c.exact_terms, c.k - first) : c.k;
    return gemm_plan_blocks(threads, OF_COMPUTE, c.batches, c.m, c.n, depth,
                            c.right.tensor ? GEMM_ANY_MATRIX : GEMM_UNFOLDED, c.format);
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
    of_right right;
    of_contraction sizes;
    int64_t first; /* of the depth */
    const of_tensor *product, *totals;
    bool ends_as_reals; /* the last stretch leaves the totals in `product` */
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
                packing->right.factor(packing->right.frame, packing->right.first_batch + batch,
                                      columns.first + j + lane, packing->first + depth.first,
                                      depth.count, lines[lane]);
        }
        gemm_transpose_lines(to, GEMM_COLUMNS, lines[0], GEMM_MAX_DEPTH, depth.count);
    }
}

static inline void of_pack_rows(const gemm_job *job, of_real *panels, int64_t batch,
                                gemm_span depth, gemm_span columns) {
    const of_packing *packing = job->unfold_state;
    _Alignas(64) of_real line[GEMM_MAX_COLUMNS + OF_LANES];
    gemm_clear(line + columns.count, OF_LANES);
    for (int64_t k = 0; k < depth.count; k++) {
        packing->right.factor(packing->right.frame, packing->right.first_batch + batch,
                              packing->first + depth.first + k, columns.first, columns.count, line);
        for (int64_t j = 0; j < columns.count; j += OF_LANES)
            v_store(gemm_column(panels + k * GEMM_COLUMNS, depth.count, j), v_load(line + j));
    }
}

static inline void of_add_to_totals(const void *state, const gemm_part *part) {
    const of_packing *p = state;
    for (int64_t row = part->rows.first; row < part->rows.first + part->rows.count; row++) {
        const int64_t at = (part->batch * p->sizes.m + row) * p->sizes.n + part->columns.first;
        of_real *sums = (of_real *)p->product->data + at;
        int64_t *totals = (int64_t *)p->totals->data + at;
        for (int64_t j = 0; j < part->columns.count; j += OF_LANES) {
            const of_active active = of_first_lanes((uint64_t)(part->columns.count - j));
            const of_integers more =
                v_widened(OF_CONVERTED(v_load_some(sums + j, active), of_smalls));
            const of_integers before = p->first ? v_load_i64(totals + j, active) : v_int_splat(0);
            if (p->ends_as_reals) v_store_some(sums + j, active, v_real(v_int_add(before, more)));
            else v_store_i64(totals + j, active, v_int_add(before, more));
        }
    }
}

static inline void of_pack_from(gemm_job *job, of_matrices right, int64_t batch, int64_t row) {
    const int64_t origin = batch * right.batch_stride + row * right.row_stride;
    job->unfold = NULL;
    job->right = gemm_source_of(right.tensor);
    job->right.data = of_address(right.tensor, origin);
    job->right.lowest -= origin, job->right.highest -= origin;
    job->right_group_stride = right.batch_stride;
    job->right_row_stride = right.row_stride, job->right_column_stride = right.column_stride;
}

/* For integers, `product` takes each stretch of the depth in turn, and `totals` their sum.
 * With `gives_reals`, only `product` need have that sum at the end. */
static inline void of_contract(const of_context *context, of_contraction c, const of_tensor *left,
                               of_right right, const of_tensor *product, const of_tensor *totals,
                               bool gives_reals) {
    of_packing packing = {right, c, 0, product, totals, false};
    if (gives_reals && c.k <= c.exact_terms) totals = NULL;
    while (packing.first < c.k) {
        gemm_job job = {
            .plan = of_plan_contraction(context->threads, c, packing.first),
            .c = product,
            .groups = c.batches,
            .left = gemm_left_of(left, c.k, c.k, 1),
            .left_group_stride = c.m * c.k,
            .right_group_stride = 1, /* so that the offset which the packing gets is the batch */
            .unfold = right.lines_are_columns ? of_pack_columns : of_pack_rows,
            .unfold_state = &packing,
            .finish = totals ? of_add_to_totals : NULL,
            .finish_state = &packing,
        };
        job.left.source.data = of_address(left, packing.first);
        if (c.right.tensor) of_pack_from(&job, c.right, right.first_batch, packing.first);
        packing.ends_as_reals = gives_reals && packing.first + job.plan.k == c.k;
        gemm_run_job(context, &job);
        packing.first += job.plan.k;
    }
}

/* Where data picks each row's right factor, `batches` counts the choices and `m` all the rows. */
typedef struct {
    const of_tensor *keys, *order, *counts, *left, *product;
} of_grouping;

static inline bool of_suits_grouped_gemm(of_contraction c) {
    return of_suits_gemm(c) && c.m / 8 >= c.batches;
}

/* A group may have any number of rows, and one thread's parts are the widest. */
static inline void of_want_grouped_gemm_scratch(of_call *call, of_contraction c) {
    if (!of_ok(call)) return;
    const int64_t each = of_plan_contraction(1, c, 0).per_worker * OF_REAL_BYTES;
    call->scratch_bytes = of_max(call->scratch_bytes, each * call->context.threads);
}

static inline int64_t of_key_at(const of_grouping *g, of_contraction c, int64_t row) {
    return of_min(of_max(((const int64_t *)g->keys->data)[row], 0), c.batches - 1);
}

static inline void of_contract_groups(const of_context *context, of_contraction c,
                                      const of_tensor *left, of_right right,
                                      const of_tensor *product, of_grouping g) {
    int64_t *order = g.order->data, *ends = g.counts->data;
    memset(ends, 0, (size_t)c.batches * sizeof *ends);
    for (int64_t row = 0; row < c.m; row++) ends[of_key_at(&g, c, row)]++;
    for (int64_t key = 0, start = 0; key < c.batches; key++) {
        start += ends[key];
        ends[key] = start - ends[key];
    }
    for (int64_t row = 0; row < c.m; row++) order[ends[of_key_at(&g, c, row)]++] = row;
    const size_t depth = (size_t)c.k * OF_REAL_BYTES, width = (size_t)c.n * OF_REAL_BYTES;
    for (int64_t key = 0; key < c.batches; key++) {
        const int64_t first = key ? ends[key - 1] : 0;
        const of_contraction group = {1, ends[key] - first, c.n, c.k, 0, c.format, c.right};
        for (int64_t i = 0; i < group.m; i++)
            memcpy(of_address(g.left, i * c.k), of_address(left, order[first + i] * c.k), depth);
        right.first_batch = key;
        if (group.m) of_contract(context, group, g.left, right, g.product, NULL, false);
        for (int64_t i = 0; i < group.m; i++)
            memcpy(of_address(product, order[first + i] * c.n), of_address(g.product, i * c.n),
                   width);
    }
}

#endif
