/* Cuts a batch of products into blocks that fit the cache, and shares them among threads.
 * The order of every sum follows from the shape alone, so thread counts do not change bits. */
#ifndef OF_GEMM_BLOCKS_H
#define OF_GEMM_BLOCKS_H

#include "gemm_pack.h"

enum {
    GEMM_MAX_DEPTH = 384,               /* a strip stays in L1, and long sums are blocked */
    GEMM_BLOCK_BYTES = 224 * 1024,      /* the packed panels stay in L2 */
    GEMM_MAX_STAGED_ROWS = 192,         /* of float32 sums that wait to be rounded to 16 bits */
    GEMM_MAX_DOTS = OF_LANES / 2,       /* columns past the last whole vector that become dots */
    GEMM_THREAD_WORK = 12000 * OF_LANES /* multiply-adds that pay for another thread */
};

/* How many threads `work` multiply-adds keep busy. */
static inline int64_t gemm_useful_threads(int threads, double work) {
    return work >= (double)threads * GEMM_THREAD_WORK ? threads
                                                      : of_max(1, (int64_t)work / GEMM_THREAD_WORK);
}

/* Part `index` of `size` items, cut into `parts` near-equal runs of whole units. */
GEMM_OUTLINE gemm_span gemm_share(int64_t size, int64_t unit, int64_t parts, int64_t index) {
    if (parts == 1) return (gemm_span){0, size};
    int64_t units = of_ceil_div(size, unit), each = units / parts;
    /* The last parts take the spare units, because the very last unit may be partial. */
    int64_t longer = index - (parts - units % parts);
    int64_t first = (index * each + of_max(longer, 0)) * unit;
    return (gemm_span){first, of_min((each + (longer >= 0)) * unit, size - first)};
}

static inline void gemm_dispatch(const of_context *context, int64_t threads, of_task task,
                                 void *closure, int64_t count) {
    of_context limited = *context;
    if (threads == 1) limited.threads = 1;
    of_parallel(&limited, task, closure, count);
}

/* Packed columns of the right operand, and the rows that meet them. */
typedef struct {
    const gemm_left *left;
    int64_t left_offset, rows;
    const of_tensor *bias; /* one per row, or NULL */
    int64_t first_bias;
    gemm_span depth;
    of_real *panels;
    int64_t columns;
    of_real *spare; /* gemm_spare_count elements */
    gemm_unpacked unpacked; /* if set, the first strip packs the whole panels */
} gemm_block;

static inline int64_t gemm_spare_count(int64_t depth) {
    return (GEMM_ROWS + GEMM_MAX_DOTS) * gemm_aligned(depth);
}

static void gemm_take_strip(gemm_strip *strip, const gemm_block *block, int64_t row) {
    const gemm_left *left = block->left;
    const of_tensor *bias = block->bias;
    const int64_t remaining = block->rows - row;
    const bool in_place = gemm_is_in_place(left);
    const of_real *first = block->spare;
    int64_t offset = block->left_offset + row * left->row_stride;
    int64_t stride = gemm_aligned(block->depth.count);
    strip->rows = remaining > GEMM_ROWS && remaining <= 2 * GEMM_SHORT_ROWS
                      ? GEMM_SHORT_ROWS
                      : of_min(remaining, GEMM_ROWS);
    if (in_place) {
        first = gemm_reals(&left->source) + offset + block->depth.first;
        stride = left->row_stride;
    }
    for (int64_t r = 0; !in_place && r < strip->rows; r++)
        gemm_pack_row(block->spare + r * stride, left, offset + r * left->row_stride, block->depth);
    for (int64_t r = 0; r < GEMM_ROWS; r++)
        strip->a[r] = first + (r < strip->rows ? r * stride : 0);
    if (bias) gemm_read_bias(strip->bias, bias, block->first_bias + row, strip->rows);
}

/* The last panel, when its last vector is partial, goes through a tile on the stack. */
static void gemm_run_ragged(const gemm_strip *strip, of_real *panel, int64_t columns,
                            const gemm_target *target) {
    of_real tile[GEMM_ROWS * GEMM_COLUMNS];
    gemm_run_tiles(strip, panel, 1, of_ceil_div(columns, OF_LANES),
                   &(gemm_target){tile, GEMM_COLUMNS, false});
    for (int64_t r = 0; r < strip->rows; r++) {
        const of_real *sums = tile + r * GEMM_COLUMNS;
        of_real *c = target->c + r * target->row_stride;
        if (!target->accumulate) memcpy(c, sums, (size_t)columns * sizeof *c);
        else for (int64_t j = 0; j < columns; j++) c[j] = gemm_add(sums[j], c[j]);
    }
}

GEMM_OUTLINE void gemm_run_block(const gemm_block *block, gemm_target target) {
    const int64_t depth = block->depth.count, pitch = gemm_aligned(depth);
    /* A few odd columns, as in a 7x7 or 14x14 image, would waste most of a vector. */
    int64_t dots = block->columns % OF_LANES;
    if (dots > GEMM_MAX_DOTS || depth < 16 * dots || depth < OF_LANES) dots = 0;
    const int64_t tiled = block->columns - dots, rest = tiled % GEMM_COLUMNS, whole = tiled - rest;
    of_real *dot_columns = block->spare + GEMM_ROWS * pitch, *c = target.c;
    for (int64_t j = 0; j < dots; j++) {
        const of_real *column = gemm_column(block->panels, depth, tiled + j);
        for (int64_t k = 0; k < depth; k++) dot_columns[j * pitch + k] = column[k * GEMM_COLUMNS];
    }
    gemm_strip strip = {.depth = depth};
    for (int64_t row = 0; row < block->rows; row += strip.rows) {
        gemm_take_strip(&strip, block, row);
        target.c = c + row * target.row_stride;
        if (GEMM_TUNED_FLOAT32 && row == 0 && block->unpacked.corner)
            gemm_run_packing_tiles(&strip, block->panels, whole / GEMM_COLUMNS, &target,
                                   block->unpacked);
        else if (whole)
            gemm_run_tiles(&strip, block->panels, whole / GEMM_COLUMNS, GEMM_VECTORS, &target);
        target.c += whole;
        of_real *last = block->panels + whole * depth;
        if (rest % OF_LANES) gemm_run_ragged(&strip, last, rest, &target);
        else if (rest) gemm_run_tiles(&strip, last, 1, rest / OF_LANES, &target);
        target.c += rest;
        for (int64_t j = 0; j < dots; j++, target.c++)
            gemm_run_dots(&strip, dot_columns + j * pitch, &target);
    }
}

typedef struct {
    int64_t batches, m, n, k;
    int64_t threads, tasks, row_parts, column_parts;
    int64_t depth;                           /* of every block but the last */
    int64_t spare_at, staged_at, per_worker; /* a worker's scratch, in elements */
} gemm_plan;

/* No size may be zero. */
GEMM_OUTLINE gemm_plan gemm_plan_blocks(int threads, of_dtype result, int64_t batches, int64_t m,
                                        int64_t n, int64_t k) {
    gemm_plan plan = {.batches = batches, .m = m, .n = n, .k = k};
    const bool staged = result != OF_COMPUTE;
    const int64_t panels = of_ceil_div(n, GEMM_COLUMNS);
    plan.threads = gemm_useful_threads(threads, (double)batches * (double)(m + GEMM_ROWS) *
                                                    (double)(n + OF_LANES) * (double)(k + 8));
    plan.depth = of_min(k, gemm_aligned(of_ceil_div(k, of_ceil_div(k, GEMM_MAX_DEPTH))));
    int64_t widest = of_min(GEMM_MAX_COLUMNS, GEMM_BLOCK_BYTES / OF_REAL_BYTES / plan.depth);
    plan.column_parts = of_ceil_div(panels, of_max(1, widest / GEMM_COLUMNS));
    plan.row_parts = staged ? of_ceil_div(m, GEMM_MAX_STAGED_ROWS) : 1;

    /* A few blocks must come out even among the threads. Cutting rows packs the columns again,
     * and cutting columns reads the rows again, so the longer side is cut. */
    int64_t blocks = batches * plan.row_parts * plan.column_parts;
    while (blocks % plan.threads && blocks < 8 * plan.threads) {
        bool can_cut_rows = m / (plan.row_parts + 1) >= GEMM_SHORT_ROWS;
        bool can_cut_columns = plan.column_parts < n / GEMM_COLUMNS;
        if (can_cut_rows && (m / plan.row_parts > n || !can_cut_columns)) plan.row_parts++;
        else if (can_cut_columns) plan.column_parts++;
        else break;
        blocks = batches * plan.row_parts * plan.column_parts;
    }
    plan.tasks = of_min(blocks, plan.threads == 1 ? 1 : 32 * plan.threads);

    int64_t columns = of_ceil_div(panels, plan.column_parts) * GEMM_COLUMNS;
    plan.spare_at = gemm_aligned(columns * plan.depth);
    plan.staged_at = plan.spare_at + gemm_spare_count(plan.depth);
    plan.per_worker =
        plan.staged_at + (staged ? gemm_aligned((m / plan.row_parts + 4) * columns) : 0);
    return plan;
}

/* Workers keep their own numbers even when fewer are useful, so each may need a share. */
static inline int64_t gemm_scratch_bytes(int threads, int64_t useful, int64_t per_worker) {
    return (useful == 1 ? 1 : threads) * per_worker * OF_REAL_BYTES;
}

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
    of_real *scratch;
} gemm_job;

static void gemm_run_part(const gemm_job *job, int64_t batch, gemm_span rows, gemm_span columns,
                          of_real *scratch) {
    const gemm_plan *plan = &job->plan;
    const int64_t group = batch % job->groups;
    const int64_t right =
        batch / job->groups * job->right_image_stride + group * job->right_group_stride;
    const int64_t corner = (batch * plan->m + rows.first) * plan->n + columns.first;
    const bool staged = job->c->dtype != OF_COMPUTE;
    gemm_target target = {scratch + plan->staged_at, columns.count, false};
    if (!staged) target = (gemm_target){(of_real *)job->c->data + corner, plan->n, false};
    gemm_block block = {
        .left = &job->left,
        .left_offset = group * job->left_group_stride + rows.first * job->left.row_stride,
        .rows = rows.count,
        .bias = job->bias,
        .first_bias = group * plan->m + rows.first,
        .panels = scratch,
        .columns = columns.count,
        .spare = scratch + plan->spare_at,
    };
    for (int64_t k = 0; k < plan->k; k += plan->depth) {
        block.depth = (gemm_span){k, of_min(plan->depth, plan->k - k)};
        if (job->unfold) {
            job->unfold(job, scratch, right, block.depth, columns);
        } else {
            int64_t at =
                right + k * job->right_row_stride + columns.first * job->right_column_stride;
            int64_t deferred = 0;
            if (GEMM_TUNED_FLOAT32 && job->right.dtype == OF_COMPUTE &&
                job->right_column_stride == 1) {
                block.unpacked =
                    (gemm_unpacked){gemm_reals(&job->right) + at, job->right_row_stride};
                deferred = columns.count - columns.count % GEMM_COLUMNS;
            }
            if (deferred < columns.count)
                gemm_pack_matrix(scratch + deferred * block.depth.count, &job->right, at + deferred,
                                 job->right_row_stride, job->right_column_stride, block.depth.count,
                                 columns.count - deferred);
        }
        gemm_run_block(&block, target);
        block.bias = NULL;
        target.accumulate = true;
    }
    for (int64_t r = 0; staged && r < rows.count; r++)
        gemm_write(job->c, corner + r * plan->n, target.c + r * columns.count, columns.count);
}

static void gemm_run_task(void *closure, int64_t task, int worker) {
    const gemm_job *job = closure;
    const gemm_plan *plan = &job->plan;
    const int64_t parts = plan->row_parts * plan->column_parts;
    const gemm_span blocks = gemm_share(plan->batches * parts, 1, plan->tasks, task);
    for (int64_t i = blocks.first; i < blocks.first + blocks.count; i++) {
        int64_t part = i % parts;
        gemm_run_part(
            job, i / parts, gemm_share(plan->m, 2, plan->row_parts, part / plan->column_parts),
            gemm_share(plan->n, GEMM_COLUMNS, plan->column_parts, part % plan->column_parts),
            job->scratch + worker * plan->per_worker);
    }
}

static inline void gemm_run_job(const of_context *context, gemm_job *job) {
    job->scratch = context->scratch;
    gemm_dispatch(context, job->plan.threads, gemm_run_task, job, job->plan.tasks);
}

#endif
