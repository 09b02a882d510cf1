/* Multiplies a batch of products, packing the right operand a block at a time. */
#ifndef OF_GEMM_BLOCKS_H
#define OF_GEMM_BLOCKS_H

#include "gemm_grid.h"
#include "gemm_strips.h"

enum {
    GEMM_PAIRED_DEPTH = 256,              /* two sets of panels are then still wide */
    GEMM_BLOCK_BYTES = 448 * GEMM_L2_KB,  /* the packed panels stay in L2 */
    GEMM_PAIRED_BYTES = 288 * GEMM_L2_KB, /* the same, when there are two sets of them */
    GEMM_DISTANT_BYTES = 2048 * 1024,     /* a right operand this large is slow to reach */
    GEMM_MIN_ROWS_AHEAD = 27,             /* four tall strips can pack the next block */
    GEMM_MAX_STAGED_ROWS = 192            /* of float32 sums that wait to be rounded to 16 bits */
};

typedef struct {
    gemm_grid grid;
    gemm_format format;
    int64_t k, tasks;
    int64_t depth;    /* of every block but the last */
    bool looks_ahead; /* there are two sets of panels, one in use and one being packed */
    int64_t second_at, spare_at, offsets_at, staged_at,
        per_worker; /* a worker's scratch, in elements */
} gemm_plan;

/* Where the right operand comes from. */
typedef enum {
    GEMM_DENSE_REALS, /* rows of OF_COMPUTE */
    GEMM_ANY_MATRIX,
    GEMM_UNFOLDED /* a job's `unfold` makes it, as reals */
} gemm_origin;

static inline gemm_origin gemm_origin_of(of_dtype dtype, int64_t stride) {
    return dtype == OF_COMPUTE && stride == 1 ? GEMM_DENSE_REALS : GEMM_ANY_MATRIX;
}

/* No size may be zero. */
GEMM_OUTLINE gemm_plan gemm_plan_blocks(int threads, of_dtype result, int64_t batches, int64_t m,
                                        int64_t n, int64_t k, gemm_origin origin,
                                        gemm_format format) {
    if (origin == GEMM_UNFOLDED && !OF_IS_FLOAT)
        format = GEMM_AS_REALS; /* only floats are narrowed */
    gemm_plan plan = {.format = format, .k = k};
    const bool staged = result != OF_COMPUTE;
    plan.looks_ahead = GEMM_TUNED_FLOAT32 && origin == GEMM_DENSE_REALS &&
                       m >= GEMM_MIN_ROWS_AHEAD && k >= 64 &&
                       (double)n * (double)k * OF_REAL_BYTES >= GEMM_DISTANT_BYTES;
    const int64_t terms = GEMM_HAS_WORDS && origin != GEMM_UNFOLDED ? format.terms : 1;
    const int64_t steps = terms > 1 ? of_ceil_div(k, terms) : k;
    const int64_t height = gemm_block_depth(steps, /* of a panel, as it is packed */
                                            plan.looks_ahead ? GEMM_PAIRED_DEPTH : GEMM_MAX_DEPTH);
    plan.depth = of_min(k, terms * height);
    const int64_t bytes = plan.looks_ahead ? GEMM_PAIRED_BYTES : GEMM_BLOCK_BYTES;
    const gemm_limits most = {.rows = staged ? GEMM_MAX_STAGED_ROWS : m,
                              .columns = of_min(GEMM_MAX_COLUMNS, bytes / OF_REAL_BYTES / height)};
    const gemm_grid grid = plan.grid = gemm_grid_of(threads, batches, m, n, steps, most);
    plan.tasks =
        of_min(grid.parts, grid.threads == 1 ? 1 : (plan.looks_ahead ? 4 : 32) * grid.threads);

    const int64_t columns = of_ceil_div(n, GEMM_COLUMNS * grid.column_parts) * GEMM_COLUMNS;
    plan.second_at = plan.looks_ahead ? gemm_aligned(columns * height) : 0;
    plan.spare_at = plan.second_at + gemm_aligned(columns * height);
    plan.offsets_at = plan.spare_at + gemm_spare_count(plan.depth);
    plan.staged_at = plan.offsets_at + (format.terms == 4 ? gemm_aligned(columns) : 0);
    plan.per_worker = plan.staged_at + (staged ? gemm_aligned(gemm_part_rows(&grid) * columns) : 0);
    return plan;
}

typedef void (*gemm_finisher)(const void *state, const gemm_part *part);

/* Product `batch` is group `batch % groups` of image `batch / groups`; images share `left`. */
typedef struct gemm_job {
    gemm_plan plan;
    const of_tensor *c, *bias;
    int64_t groups;
    gemm_left left;
    int64_t left_group_stride;
    gemm_source right;
    int64_t right_image_stride, right_group_stride, right_row_stride, right_column_stride;
    /* Packs the right operand at `offset`, when it is not a matrix in memory. */
    void (*unfold)(const struct gemm_job *job, of_real *panels, int64_t offset, gemm_span depth,
                   gemm_span columns);
    const void *unfold_state;
    gemm_finisher finish; /* if set, is called on each part once it is written */
    const void *finish_state;
    of_real *scratch;
    bool keeps_denormals, may_have_flushed; /* as in a gemm_word_block, for all of them */
} gemm_job;

/* Where the right operand of a part's product begins. */
static inline int64_t gemm_right_origin(const gemm_job *job, const gemm_part *part) {
    return part->batch / job->groups * job->right_image_stride +
           part->batch % job->groups * job->right_group_stride;
}

static inline int64_t gemm_right_offset(const gemm_job *job, const gemm_part *part, int64_t k) {
    return gemm_right_origin(job, part) + k * job->right_row_stride +
           part->columns.first * job->right_column_stride;
}

/* Packs what the last block has not packed of this one, or leaves that to the first strip. */
static void gemm_prepare_block(const gemm_job *job, const gemm_part *part, gemm_block *block) {
    const int64_t at = job->unfold ? 0 : gemm_right_offset(job, part, block->depth.first);
    if (job->unfold)
        job->unfold(job, block->panels, gemm_right_origin(job, part), block->depth, part->columns);
    if (GEMM_HAS_WORDS && block->words) {
        const gemm_matrix right = {&job->right,           at,
                                   job->right_row_stride, job->right_column_stride,
                                   block->depth.count,    block->columns};
        block->words->depth = right.rows, block->words->columns = right.columns;
        of_pack_words(block->words, job->unfold ? NULL : &right);
        return;
    }
    if (job->unfold) return;
    int64_t done = block->next.panels * GEMM_COLUMNS;
    block->unpacked.corner = NULL;
    if (done) {
        block->panels = block->next.to;
    } else if (GEMM_TUNED_FLOAT32 && job->right.dtype == OF_COMPUTE &&
               job->right_column_stride == 1) {
        block->unpacked = (gemm_unpacked){gemm_reals(&job->right) + at, job->right_row_stride};
        done = block->columns - block->columns % GEMM_COLUMNS;
    }
    if (done < block->columns)
        gemm_pack_matrix(block->panels + done * block->depth.count, &job->right, at + done,
                         job->right_row_stride, job->right_column_stride, block->depth.count,
                         block->columns - done);
    block->next = (gemm_errand){0};
}

/* Has `block` pack the rows from `k` on of `part`, if it has the time. */
static void gemm_assign_errand(const gemm_job *job, const gemm_part *part, int64_t k,
                               gemm_block *block, of_real *scratch) {
    const int64_t rows = of_min(job->plan.depth, job->plan.k - k);
    block->next = (gemm_errand){
        {gemm_reals(&job->right) + gemm_right_offset(job, part, k), job->right_row_stride},
        block->panels == scratch ? scratch + job->plan.second_at : scratch,
        rows,
        of_min(block->columns, part->columns.count) / GEMM_COLUMNS,
        rows * GEMM_COLUMNS};
    if (block->rows < GEMM_MIN_ROWS_AHEAD || 4 * gemm_errand_rows(block) > block->depth.count)
        block->next = (gemm_errand){0};
}

/* `block` carries over from the part before. `following` may be NULL. */
static void gemm_run_part(const gemm_job *job, const gemm_part *part, const gemm_part *following,
                          gemm_block *block, of_real *scratch) {
    const gemm_plan *plan = &job->plan;
    const gemm_span rows = part->rows, columns = part->columns;
    const int64_t m = plan->grid.m, n = plan->grid.n, group = part->batch % job->groups;
    const int64_t corner = (part->batch * m + rows.first) * n + columns.first;
    const bool staged = job->c->dtype != OF_COMPUTE;
    gemm_target target = {scratch + plan->staged_at, columns.count, false};
    if (!staged) target = (gemm_target){(of_real *)job->c->data + corner, n, false};
    block->left_offset = group * job->left_group_stride + rows.first * job->left.row_stride;
    block->rows = rows.count;
    block->columns = columns.count;
    block->bias = job->bias;
    block->first_bias = group * m + rows.first;
    block->out_offset = corner, block->out_row_stride = n;
    for (int64_t k = 0; k < plan->k; k += plan->depth) {
        const bool is_last = k + plan->depth >= plan->k;
        block->depth = (gemm_span){k, of_min(plan->depth, plan->k - k)};
        block->out = staged && is_last ? job->c : NULL;
        gemm_prepare_block(job, part, block);
        if (GEMM_TUNED_FLOAT32 && plan->looks_ahead && (following || !is_last))
            gemm_assign_errand(job, is_last ? following : part, is_last ? 0 : k + plan->depth,
                               block, scratch);
        gemm_run_block(block, target);
        block->bias = NULL;
        target.accumulate = true;
    }
    if (job->finish) job->finish(job->finish_state, part);
}

static void gemm_run_task(void *closure, int64_t task, int worker) {
    gemm_job *job = closure;
    const gemm_plan *plan = &job->plan;
    const gemm_span parts = gemm_share(plan->grid.parts, 1, plan->tasks, task);
    of_real *scratch = job->scratch + worker * plan->per_worker;
    gemm_word_block words = {.format = plan->format,
                             .keeps_denormals = job->keeps_denormals,
                             .has_few_rows = plan->grid.m <= GEMM_FEW_ROWS,
                             .panels = scratch,
                             .offsets = (void *)(scratch + plan->offsets_at)};
    gemm_block block = {.left = &job->left,
                        .panels = scratch,
                        .spare = scratch + plan->spare_at,
                        .looks_ahead = plan->looks_ahead,
                        .words = plan->format.terms > 1 ? &words : NULL};
    gemm_part following = gemm_part_at(&plan->grid, parts.first);
    for (int64_t i = 1; i <= parts.count; i++) {
        const gemm_part part = following;
        if (i < parts.count) following = gemm_part_at(&plan->grid, parts.first + i);
        gemm_run_part(job, &part, i < parts.count ? &following : NULL, &block, scratch);
#if GEMM_TUNED_FLOAT32
        if (words.may_have_flushed)
            __atomic_store_n(&job->may_have_flushed, true, __ATOMIC_RELAXED);
        if (__atomic_load_n(&job->may_have_flushed, __ATOMIC_RELAXED)) return;
#endif
    }
}

/* The two multiply-adds for bfloat16 round differently. If the quick one may have flushed a
 * denormal, the whole job starts again, so that its bits do not depend on how it was cut. */
static inline void gemm_run_job(const of_context *context, gemm_job *job) {
    job->scratch = context->scratch;
    gemm_dispatch(context, job->plan.grid.threads, gemm_run_task, job, job->plan.tasks);
    if (!job->may_have_flushed) return;
    job->may_have_flushed = false, job->keeps_denormals = true;
    gemm_dispatch(context, job->plan.grid.threads, gemm_run_task, job, job->plan.tasks);
}

#endif
