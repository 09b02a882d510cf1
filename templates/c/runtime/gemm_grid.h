/* Cuts a batch of products into parts that fit the cache, and shares them among threads.
 * The order of every sum follows from the shape alone, so thread counts do not change bits. */
#ifndef OF_GEMM_GRID_H
#define OF_GEMM_GRID_H

#include "gemm_step.h"

/* Cores with AVX-512 have 1 MB of L2 or more, where others may have half of that. */
enum { GEMM_L2_KB = OF_LANES * OF_REAL_BYTES == 64 ? 1024 : 512 };

enum {
    GEMM_MAX_DEPTH = 384,               /* a strip stays in L1, and long sums are blocked */
    GEMM_THREAD_WORK = 12000 * OF_LANES /* multiply-adds that pay for another thread */
};

/* How many threads `work` multiply-adds keep busy. */
static inline int64_t gemm_useful_threads(int threads, double work) {
    return work >= (double)threads * GEMM_THREAD_WORK ? threads
                                                      : of_max(1, (int64_t)work / GEMM_THREAD_WORK);
}

/* Workers keep their own numbers even when fewer are useful, so each may need a share. */
static inline int64_t gemm_scratch_bytes(int threads, int64_t useful, int64_t per_worker) {
    return (useful == 1 ? 1 : threads) * per_worker * OF_REAL_BYTES;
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

/* Of every block but the last. */
static inline int64_t gemm_block_depth(int64_t k, int64_t deepest) {
    return of_min(k, gemm_aligned(of_ceil_div(k, of_ceil_div(k, deepest))));
}

/* The largest part that suits a way of packing. */
typedef struct {
    int64_t rows, columns;
    bool is_prepacked;  /* so more row parts cost no packing, only a read of the panels */
    bool whole_vectors; /* no part has fewer columns than a vector; the last may pass `columns` */
} gemm_limits;

typedef struct {
    int64_t batches, m, n;
    int64_t threads, row_parts, column_parts, parts;
    int64_t tail; /* columns that join the part before them */
} gemm_grid;

/* No size may be zero. `cost` is that of one element of the result, in multiply-adds. */
GEMM_OUTLINE gemm_grid gemm_grid_of(int threads, int64_t batches, int64_t m, int64_t n,
                                    int64_t cost, gemm_limits most) {
    gemm_grid grid = {.batches = batches, .m = m, .n = n};
    grid.threads = gemm_useful_threads(threads, (double)batches * (double)(m + GEMM_ROWS) *
                                                    (double)(n + OF_LANES) * (double)(cost + 8));
    if (most.whole_vectors && n % GEMM_COLUMNS < OF_LANES) grid.tail = n % GEMM_COLUMNS;
    grid.column_parts = of_ceil_div(of_ceil_div(n - grid.tail, GEMM_COLUMNS),
                                    of_max(1, most.columns / GEMM_COLUMNS));
    grid.row_parts = of_ceil_div(m, most.rows);
    /* A thread that keeps its rows from one product to the next finds them in its own cache.
     * Eight strips hide the wait for their panels. */
    if (most.is_prepacked && m >= 8 * GEMM_ROWS * grid.threads)
        grid.row_parts = of_ceil_div(grid.row_parts, grid.threads) * grid.threads;

    /* A few parts must come out even among the threads. Cutting rows packs or reads the columns
     * again, and cutting columns reads the rows again, so the longer side is cut. */
    const int64_t few = (most.is_prepacked ? 16 : 8) * grid.threads;
    for (;;) {
        grid.parts = batches * grid.row_parts * grid.column_parts;
        if (grid.parts % grid.threads == 0 || grid.parts >= few) return grid;
        const bool can_cut_rows = m / (grid.row_parts + 1) >= GEMM_SHORT_ROWS;
        const bool can_cut_columns = grid.column_parts < n / GEMM_COLUMNS;
        if (can_cut_rows && (m / grid.row_parts > n || !can_cut_columns)) grid.row_parts++;
        else if (can_cut_columns) grid.column_parts++;
        else return grid;
    }
}

/* The most that any part has. */
static inline int64_t gemm_part_rows(const gemm_grid *grid) {
    return 2 * of_ceil_div(grid->m, 2 * grid->row_parts);
}

/* A rectangle of one product's result. */
typedef struct {
    int64_t batch;
    gemm_span rows, columns;
} gemm_part;

GEMM_OUTLINE gemm_part gemm_part_at(const gemm_grid *grid, int64_t index) {
    const int64_t across = index % grid->column_parts, down = index / grid->column_parts;
    gemm_part part = {down / grid->row_parts,
                      gemm_share(grid->m, 2, grid->row_parts, down % grid->row_parts),
                      gemm_share(grid->n - grid->tail, GEMM_COLUMNS, grid->column_parts, across)};
    if (across + 1 == grid->column_parts) part.columns.count += grid->tail;
    return part;
}

#endif
